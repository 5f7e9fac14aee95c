"""Configuration files, and SPDK's own client."""

import fcntl
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.blk import SECTOR, BlkFeature, Op
from support.memory import MIB
from support.rig import CPUS, ONE_CORE
from support.vhost_user import Feature
from support.waiting import DEADLINE, wait_until

# What `save_config` printed for SPDK 26.05's vhost. It names a file disk.img of 64 MiB.
SAVED_BY_SPDK = Path(__file__).parent / "data" / "saved-by-spdk-26.05.json"

SMALL = """\
{"subsystems": [
  {"subsystem": "bdev", "config": [
    {"method": "bdev_malloc_create",
     "params": {"name": "ram", "num_blocks": 64, "block_size": 512}}]},
  {"subsystem": "vhost_blk", "config": [
    {"method": "vhost_create_blk_controller", "params": {"ctrlr": "vm0", "dev_name": "ram"}}]}
]}
"""


def spdk_rpc(rig, line, stdin=None, status=0):
    command = [Path(sys.executable).with_name("spdk-rpc"), "-s", rig.daemon.rpc_socket]
    run = subprocess.run(
        [*command, *line.split()],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
        check=False,
    )
    assert run.returncode == status, run.stdout + run.stderr
    return run.stdout + run.stderr * status


def described(rig):
    controllers = [entry | {"socket": None} for entry in rig.rpc("vhost_get_controllers")]
    return sorted(rig.rpc("bdev_get_bdevs"), key=lambda bdev: bdev["name"]), controllers


def load(start_rig, tmp_path, text, how, *args):
    """Start a daemon with this configuration. Its folder has a disk.img."""
    path = tmp_path / "config.json"
    path.write_text(text)
    flags = {"-c": ["-c", path], "load_config": [], "--wait-for-rpc": ["--wait-for-rpc"]}[how]
    rig = start_rig(*flags, *args, start=False)
    (rig.daemon.dir / "disk.img").symlink_to(rig.file("disk", 64 * MIB))
    rig.daemon.start()
    if how != "-c":
        spdk_rpc(rig, "load_config", text)
    return rig


def test_spdk_client_drives_the_daemon(rig):
    # Given no command, it runs those on its standard input.
    script = f"""
        bdev_null_create null 8 512
        bdev_null_resize null 16
        bdev_malloc_create -b ram 4 4096
        bdev_malloc_create 1 512
        bdev_uring_create {rig.file("u", MIB)} uring
        bdev_aio_create {rig.file("a", 4 * MIB)} aio 512
        bdev_uring_rescan uring
        bdev_aio_rescan aio
        bdev_split_create aio 2
        bdev_wait_for_examine
        framework_wait_init
        framework_get_reactors
        spdk_get_version
        vhost_create_blk_controller vm0 aiop1
        vhost_create_blk_controller --readonly --packed-ring vm1 ram
        vhost_controller_set_coalescing vm1 80 100000
        vhost_get_controllers
        bdev_enable_histogram --histogram aiop1
        bdev_get_histogram aiop1
        bdev_reset_iostat
    """
    spdk_rpc(rig, "", script.strip())
    assert rig.bdev_names() == ["null", "ram", "Malloc0", "uring", "aio", "aiop0", "aiop1"]
    assert json.loads(spdk_rpc(rig, "bdev_get_bdevs -b null"))[0]["num_blocks"] == 32768
    rig.connect().verify()
    (counters,) = json.loads(spdk_rpc(rig, "bdev_get_iostat --names aiop1"))["bdevs"]
    assert counters["bytes_written"] == 4096
    assert "File exists" in spdk_rpc(rig, "bdev_null_create null 8 512", status=1)

    rig.disconnect()
    rig.wait_sessions(0)
    script = """
        vhost_delete_controller vm0
        vhost_delete_controller vm1
        bdev_split_delete aio
        bdev_aio_delete aio
        bdev_uring_delete uring
        bdev_malloc_delete ram
        bdev_malloc_delete Malloc0
        bdev_null_delete null
    """
    spdk_rpc(rig, "", script.strip())
    assert rig.state() == ([], [], [])


@pytest.mark.parametrize("how", ["-c", "load_config"])
def test_saved_configuration_rebuilds_everything(rig, start_rig, tmp_path, how):
    rig.bdev("null", "null", physical_block_size=4096)
    rig.rpc("bdev_null_resize", name="null", new_size=9)
    rig.bdev("ram", "malloc", uuid="1b4e28ba-2fa1-41d2-883f-0016d3cca427")
    rig.bdev("aio", "aio", readonly=True)
    rig.bdev("uring", "uring", 9 * MIB, 4096)
    rig.rpc("bdev_split_create", base_bdev="uring", split_count=2)
    rig.rpc("bdev_split_create", base_bdev="uringp0", split_count=3, split_size_mb=1)
    rig.export("vm0", "uringp1", write_through=True, packed_ring=True)
    rig.export("vm1", "aio", readonly=True, packed_ring=False)
    rig.rpc("vhost_controller_set_coalescing", ctrlr="vm1", delay_base_us=80, iops_threshold=9000)
    rig.connect().write(0, b"k" * 4096)
    rig.disconnect()
    rig.wait_sessions(0)
    # Parts must stay where they are, although equal shares of the base would now be larger.
    rig.file("uring", 20 * MIB)
    rig.rpc("bdev_uring_rescan", name="uring")
    saved, before = spdk_rpc(rig, "save_config"), described(rig)
    rig.clear()

    again = load(start_rig, tmp_path, saved, how, *ONE_CORE)
    assert described(again) == before
    assert spdk_rpc(again, "save_config") == saved
    disk = again.connect(packed=True)
    assert not disk.offered & BlkFeature.FLUSH
    assert disk.read(0, 4096) == b"k" * 4096
    assert not again.connect("vm1").offered & Feature.RING_PACKED


def test_controller_without_its_bdev_does_not_spoil_a_saved_configuration(rig, start_rig, tmp_path):
    rig.serve("vm0")
    rig.serve("vm1")
    rig.rpc("bdev_malloc_delete", name="vm0-disk")
    load(start_rig, tmp_path, spdk_rpc(rig, "save_config"), "-c").connect("vm1").verify()


@pytest.mark.skipif(0 not in CPUS, reason="the saved controllers ask for CPU 0")
@pytest.mark.parametrize("how", ["-c", "load_config", "--wait-for-rpc"])
def test_configuration_saved_by_spdk(start_rig, tmp_path, how):
    """It has tuning calls that mean nothing here, and lists a split before its base."""
    rig = load(start_rig, tmp_path, SAVED_BY_SPDK.read_text(), how)
    assert sorted(rig.bdev_names()) == ["Aio0", "Aio0p0", "Aio0p1", "Malloc0", "Null0"]
    assert rig.describe("Null0")["uuid"] in SAVED_BY_SPDK.read_text()
    assert rig.controller("vhost.0")["delay_base_us"] == 80
    assert "iobuf_set_options" in rig.daemon.log()
    disk = rig.connect("vhost.0")
    assert disk.geometry().capacity == 32 * MIB // SECTOR
    assert disk.run(Op.GET_ID, read=20).data.rstrip(b"\0") == b"Aio0p0"
    disk.verify()
    assert rig.connect("vhost.1").offered & BlkFeature.RO


@pytest.mark.parametrize("flag", ["--config", "--json"])
def test_file_with_a_bom_and_crlf_loads(start_rig, tmp_path, flag):
    path = tmp_path / "config.json"
    path.write_text(SMALL, encoding="utf-8-sig", newline="\r\n")
    start_rig(flag, path).connect().verify()


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ('"ram", "num', '"ram" "num', 4, ""),
        ("]}\n]}\n", "]}", 6, ""),
        ('"num_blocks": 64', '"num_blocks": 64, "num_blocks": 8', 4, "num_blocks"),
        ('"dev_name": "ram"', '"dev_name": "rom"', 6, "No such device"),
        ('"dev_name"', '"devname"', 6, "name"),
        ("bdev_malloc_create", "bdev_mallok_create", 3, "bdev_mallok_create"),
    ],
    ids=["comma", "cut short", "key twice", "no such bdev", "parameter", "method"],
)
def test_broken_file_is_reported_with_its_line(
    start_daemon, tmp_path, newline, old, new, line, cause
):
    path = tmp_path / "config.json"
    path.write_text(SMALL.replace(old, new), newline=newline)
    daemon = start_daemon("-c", path, start=False)
    log = daemon.refusal()
    assert re.search(rf"config\.json: line {line}\b", log)
    assert cause in log
    assert not list(daemon.socket_dir.iterdir())


@pytest.mark.parametrize(
    "text",
    [None, "", "[]", '{"subsystem": []}', '{"subsystems": [{"config": 5}]}', "[" * 100_000],
    ids=lambda text: repr(text)[:40],
)
def test_file_that_is_no_configuration_is_refused(start_daemon, tmp_path, text):
    path = tmp_path / "config.json"
    if text is not None:
        path.write_text(text)
    assert str(path) in start_daemon("-c", path, start=False).refusal()


def test_a_split_that_waits_for_a_larger_base_is_saved_so_that_it_loads(start_daemon, tmp_path):
    first = start_daemon(*ONE_CORE).client
    first.call("bdev_split_create", base_bdev="small", split_count=2, split_size_mb=6)
    first.call("bdev_null_create", name="small", num_blocks=8192, block_size=512)
    saved = first.call("framework_get_config", name="bdev")
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": saved}]}))

    second = start_daemon(*ONE_CORE, "-c", path).client
    assert [bdev["name"] for bdev in second.bdev_get_bdevs()] == ["small"]
    assert second.call("framework_get_config", name="bdev") == saved


@pytest.mark.parametrize("released", [True, False])
def test_a_configuration_waits_for_a_lock_until_it_is_told_to_stop(start_rig, tmp_path, released):
    rig = start_rig("-c", path := tmp_path / "config.json", start=False)
    params = {"name": "disk", "filename": str(rig.file("disk", MIB))}
    calls = [{"method": "bdev_uring_create", "params": params}]
    path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]}))
    with rig.file("disk").open() as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        rig.daemon.spawn()
        wait_until(lambda: "waiting up to 30 s" in rig.daemon.log(), "the daemon to wait")
        if not released:
            rig.daemon.process.terminate()
            assert rig.daemon.wait() == 1
            return
    assert rig.bdev_names() == ["disk"]
