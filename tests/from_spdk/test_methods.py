"""The methods that the daemon has for SPDK's scripts, and the leniency that those expect."""

import errno
import json
import os
import socket
import time

import pytest

from ringway import Client, RpcError
from support.blk import Op
from support.memory import MIB
from support.rig import CORE, INVALID_PARAMS, ONE_CORE, refused
from support.scsi import Initiator
from support.waiting import DEADLINE, wait_until


def logged(rig, action):
    before = len(rig.daemon.log())
    action()
    return rig.daemon.log()[before:]


def test_print_level(start_rig):
    rig = start_rig(*ONE_CORE, "-L", "rpc")
    assert rig.rpc("log_get_print_level") == "INFO"
    for level, kinds in [
        ("error", []),
        ("WARNING", ["warning:"]),
        ("NOTICE", ["warning:", "info:"]),
        ("INFO", ["warning:", "info:", "detail:"]),
        ("DEBUG", ["warning:", "info:", "detail:"]),
        ("DISABLED", []),
    ]:
        rig.rpc("log_set_print_level", level=level)
        assert rig.rpc("log_get_print_level") == level.upper()
        split = {"base_bdev": level, "split_count": 1}
        lines = logged(rig, lambda split=split: rig.rpc("bdev_split_create", **split))
        assert [line.split()[1] for line in lines.splitlines()] == kinds
    with refused(INVALID_PARAMS, "level"):
        rig.rpc("log_set_print_level", level="LOUD")


@pytest.mark.skipif(os.geteuid() != 0, reason="a /dev/log of its own needs root")
def test_level_of_the_system_log(start_rig, tmp_path):
    (dev := tmp_path / "dev").mkdir()
    script = """set -e; mkdir "$0/shm"; touch "$0/null"
        mount --bind /dev/shm "$0/shm"; mount --bind /dev/null "$0/null"
        mount --rbind "$0" /dev; exec "$@"
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind(str(dev / "log"))
        syslog.settimeout(DEADLINE)
        rig = start_rig(*ONE_CORE, prefix=["unshare", "--mount", "sh", "-c", script, dev])
        assert rig.rpc("log_get_level") == "DISABLED"
        rig.rpc("bdev_split_create", base_bdev="unheard", split_count=1)
        rig.rpc("log_set_level", level="WARNING")
        assert (rig.rpc("log_get_level"), rig.rpc("log_get_print_level")) == ("WARNING", "INFO")
        for name in ("first", "second"):
            rig.rpc("bdev_split_create", base_bdev=name, split_count=1)
            expected = f"<28>ringwayd[{rig.daemon.pid}]: there is no bdev '{name}'"
            assert syslog.recv(2048).decode().startswith(expected)
        # A system log that has stopped reading holds nothing up.
        rig.rpc("log_set_level", level="INFO")
        rig.rpc("log_set_flag", flag="rpc")
        for _ in range(700):
            rig.rpc("log_get_level")


def test_flags_switch_details_on_and_off(start_rig):
    rig = start_rig(*ONE_CORE)
    rig.rpc("vhost_create_scsi_controller", ctrlr="s")

    def work():
        rig.bdev("a")
        rig.rpc("vhost_scsi_controller_add_target", ctrlr="s", scsi_target_num=0, bdev_name="a")
        initiator = rig.adopt(Initiator(rig.daemon.socket("s"))).open()
        initiator.attentions()
        rig.disconnect()
        rig.wait_sessions(0, "s")
        rig.rpc("bdev_malloc_delete", name="a", force=True)

    lines = {
        "bdev": "bdev 'a' is opened by controller 's'",
        "rpc": "called bdev_malloc_delete: done",
        "scsi": "to bdev 'a' ends with sense 0629",
        "vhost": "controller 's' has vhost-user message",
    }
    for pattern, topics in [*((key, {key}) for key in lines), ("VHOST_S*", {"vhost", "scsi"})]:
        rig.rpc("log_set_flag", flag=pattern)
        log = logged(rig, work)
        assert {topic for topic, line in lines.items() if line in log} == topics
        rig.rpc("log_clear_flag", flag="all")
    assert "detail" not in logged(rig, work)

    rig.rpc("log_set_flag", flag="lvol*")
    assert [name for name, on in rig.rpc("log_get_flags").items() if on] == ["lvol", "lvol_rpc"]
    with refused(INVALID_PARAMS, "nonsense"):
        rig.rpc("log_set_flag", flag="nonsense")


def test_thread_stats(rig):
    (before,) = rig.rpc("thread_get_stats")["threads"]
    rig.disk().verify()
    answer = rig.rpc("thread_get_stats")
    (after,), reactors = answer["threads"], rig.rpc("framework_get_reactors")
    assert (after["name"], after["cpumask"]) == (f"reactor_{CORE}", f"{1 << CORE:x}")
    assert answer["tick_rate"] == reactors["tick_rate"]
    assert before["busy"] < after["busy"] <= reactors["reactors"][0]["busy"]
    assert before["idle"] < after["idle"]
    assert after["active_pollers_count"] > 0


def test_queue_depth_is_sampled(rig):
    def figures(name="vm0-fault"):
        return rig.rpc("bdev_get_iostat", name=name)["bdevs"][0]

    fault = rig.serve_faulty()
    disk = rig.connect()
    assert "queue_depth" not in figures()
    for name in ("vm0-fault", "vm0-disk"):
        rig.rpc("bdev_set_qd_sampling_period", name=name, period=1000)
    assert (figures()["queue_depth_polling_period"], figures()["io_time"]) == (1000, 0)

    fault.set(hold=["read"])
    began = time.monotonic()
    requests = [disk.submit(Op.READ, 8 * index, read=512) for index in range(5)]
    wait_until(lambda: figures()["queue_depth"] == 5, "a sample of five requests")
    first = figures()
    last = wait_until(
        lambda: (now := figures())["io_time"] > first["io_time"] + 20_000 and now, "time"
    )
    busy = last["io_time"] - first["io_time"]
    assert busy <= (time.monotonic() - began) * 1e6
    assert last["weighted_io_time"] - first["weighted_io_time"] == pytest.approx(5 * busy, rel=0.01)
    assert figures("vm0-disk")["io_time"] == 0

    fault.release()
    disk.finish(requests)
    wait_until(lambda: figures()["queue_depth"] == 0, "a sample of no request")
    rig.rpc("bdev_set_qd_sampling_period", name="vm0-fault", period=0)
    assert "io_time" not in figures()
    with refused(-errno.ENODEV):
        rig.rpc("bdev_set_qd_sampling_period", name="absent", period=1)


def test_sampling_ends_with_its_bdev(rig):
    for _ in range(3):
        rig.bdev("a")
        assert "io_time" not in rig.rpc("bdev_get_iostat", name="a")["bdevs"][0]
        rig.rpc("bdev_set_qd_sampling_period", name="a", period=1)
        rig.rpc("bdev_malloc_delete", name="a")


def test_whole_numbers_may_be_written_as_reals(start_rig, tmp_path):
    (
        path := tmp_path / "config.json"
    ).write_text("""{"subsystems": [{"subsystem": "bdev", "config": [
        {"method": "bdev_null_create",
         "params": {"name": "a", "num_blocks": 65536.0, "block_size": 5.12e2}}]}]}""")
    rig = start_rig("-c", path)
    rig.rpc("bdev_set_qos_limit", name="a", rw_ios_per_sec=2e4)
    found = rig.describe("a")
    assert (found["num_blocks"], found["block_size"]) == (65536, 512)
    assert found["assigned_rate_limits"]["rw_ios_per_sec"] == 20000
    for inexact in (8.5, 2.0**53, 1e300):
        with refused(INVALID_PARAMS, "num_blocks"):
            rig.rpc("bdev_null_create", name="b", num_blocks=inexact, block_size=512)


@pytest.mark.parametrize("base_first", [True, False])
def test_a_split_count_is_clamped(rig, base_first):
    if base_first:
        rig.bdev("a", size=8 * MIB)
    names = rig.rpc("bdev_split_create", base_bdev="a", split_count=5, split_size_mb=3)
    if not base_first:
        rig.bdev("a", size=8 * MIB)
    assert names == (["ap0", "ap1"] if base_first else [])
    assert rig.bdev_names() == ["a", "ap0", "ap1"]
    assert rig.describe("ap1")["driver_specific"]["split"]["offset_blocks"] == 6144
    assert '"split_count": 2' in json.dumps(rig.rpc("framework_get_config", name="bdev"))


def test_a_saved_split_is_not_clamped_to_a_file_that_has_shrunk(start_rig, tmp_path):
    rig = start_rig(*ONE_CORE, "--state-dir", tmp_path / "state")
    rig.rpc("bdev_split_create", base_bdev=rig.bdev("a", "aio"), split_count=4, split_size_mb=1)
    rig.daemon.stop()
    rig.file("a", 2 * MIB)
    rig.daemon.start()
    assert "ap0" not in rig.bdev_names()
    rig.daemon.stop()
    rig.file("a", 4 * MIB)
    rig.daemon.start()
    assert "ap3" in rig.bdev_names()


def test_a_saved_file_may_have_what_a_single_call_may_not(rig):
    (path := rig.file("guest")).write_bytes(b"QFI\xfb\0\0\0\3".ljust(MIB, b"\0"))
    calls = [
        ("bdev_aio_create", {"name": "a", "filename": str(path)}),
        ("bdev_aio_create", {"name": "b", "filename": str(rig.file("b", MIB)), "nowait": True}),
        (
            "bdev_null_create",
            {"name": "c", "num_blocks": 8, "block_size": 512, "optimal_write_size": 8},
        ),
    ]
    for method, params in calls:
        with pytest.raises(RpcError):
            rig.rpc(method, **params)
    with Client(rig.daemon.rpc_socket) as loader:
        loader.call("iobuf_set_options", small_pool_count=8192)
        for method, params in calls:
            loader.call(method, **params)
    assert rig.bdev_names() == ["a", "b", "c"]
    assert "bdev_aio_create: 'nowait' has no effect" in rig.daemon.log()
