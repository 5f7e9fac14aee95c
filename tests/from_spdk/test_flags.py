"""The flags of SPDK's vhost."""

import errno
import json
import os
import signal

import pytest

from nvme.simulated import Bay
from support.rig import CPUS, INVALID_PARAMS, ONE_CORE, refused
from support.waiting import wait_until

METHOD_NOT_FOUND = -32601
# What `vhost --help` of SPDK 26.05 lists, and has no meaning here.
IGNORED = """
    --disable-cpumask-locks, -p 0, --main-core 0, --iova-mode va, --base-virtaddr 0x200000000000,
    --huge-dir /nowhere, -R, --huge-unlink, -n 4, --mem-channels 4, -s 1G, --mem-size 1024,
    --msg-mempool-size 262143, --no-huge, --enforce-numa, -i -1, --shm-id 3, -g,
    --single-file-segments, --vfio-vf-token 6f3b1c1e-7d1a-4f0e-9d55-0c2f4a8b9e10,
    --num-trace-entries 0, -e 0x8, --tpoint-group bdev:0xf, -d, --limit-coredump, --env-context x
"""


def null(name):
    params = {"name": name, "num_blocks": 8, "block_size": 512}
    return {"method": "bdev_null_create", "params": params}


def config(tmp_path, *calls):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]}, indent=1))
    return path


def test_flags_without_a_meaning_are_logged(start_rig):
    flags = [each.split() for each in IGNORED.split(",")]
    rig = start_rig(*(word for flag in flags for word in flag))
    log = rig.daemon.log()
    assert [flag for flag, *_ in flags if f" {flag} is ignored" not in log] == []
    rig.disk().verify()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *(
            (["--lcores", text], "--lcores")
            for text in ["", "0@", "(0", "0,0", "0@1@2", "(0)x", "0,", "1-0", "9999", "a"]
        ),
        (["--lcores", "0", "-m", "1"], "not both"),
        (["-A", "01:00.0", "-B", "02:00.0"], "not both"),
        (["--pci-allowed", "nvme0"], "not a PCI address"),
        (["-L", "vhots"], "no log flag 'vhots'"),
        (["--disk-identity", "intel"], "--disk-identity"),
        (["--no-rpc-server", "--wait-for-rpc"], "for ever"),
    ],
    ids=str,
)
def test_bad_flags(start_daemon, flags, cause):
    assert cause in start_daemon(*flags, start=False).refusal()


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
@pytest.mark.parametrize(
    ("text", "places"),
    [
        ("{0},{1}", lambda a, b: {a: a, b: b}),
        ("100@{1},101@{0}", lambda a, b: {100: b, 101: a}),
        ("(100-101)@({0},{1})", lambda a, b: {100: a, 101: b}),
        ("(100,102)@{1}", lambda a, b: {100: b}),
    ],
)
def test_lcores_name_the_reactors(start_rig, text, places):
    rig, places = start_rig("--lcores", text.format(*CPUS)), places(*CPUS[:2])
    reactors = rig.rpc("framework_get_reactors")["reactors"]
    found = {each["lcore"]: os.sched_getaffinity(each["tid"]) for each in reactors}
    assert found == {lcore: {cpu} for lcore, cpu in places.items()}

    lcore = max(places)
    rig.serve(cpumask=f"{1 << lcore:x}")
    rig.connect().verify()
    assert rig.controller()["cpumask"] == hex(1 << lcore)
    assert [queue["lcore"] for queue in rig.rpc("vhost_get_queues")] == [lcore]
    with refused(INVALID_PARAMS, "outside"):
        rig.serve("vm1", cpumask="[103]")


@pytest.mark.parametrize(
    ("flag", "listed", "usable"),
    [("-A", [0, 2], [0, 2]), ("--pci-blocked", [0, 2], [1]), ("-u", [], [])],
)
def test_drives_are_kept_out(start_rig, flag, listed, usable):
    rig = start_rig(*ONE_CORE)
    bay = Bay(rig)
    addresses = [bay.plug().address for _ in range(3)]
    short = [addresses[index].removeprefix("0000:") for index in listed]
    rig.daemon.restart(*ONE_CORE, *([word for each in short for word in (flag, each)] or [flag]))
    bay = Bay(rig)
    for index, drive in enumerate([bay.plug() for _ in range(3)]):
        if index in usable:
            drive.connect().verify()
            continue
        with refused(-errno.EPERM, drive.address, flag):
            drive.attach()
        with refused(-errno.EPERM, flag):
            rig.rpc("bdev_nvme_selftest", traddr=drive.address, destroy="any")


def test_a_drive_is_not_looked_for_in_a_blocked_slot(start_rig):
    rig = start_rig(*ONE_CORE)
    drive = Bay(rig).plug()
    drive.attach()
    serial = drive.info()["serial_number"]
    elsewhere = {"name": "n", "trtype": "pcie", "traddr": "0000:77:00.0", "serial_number": serial}

    rig.daemon.restart()
    Bay(rig).plug()
    assert rig.rpc("bdev_nvme_attach_controller", **elsewhere) == ["nn1"]
    rig.daemon.restart(*ONE_CORE, "-B", drive.address)
    Bay(rig).plug()
    with refused(-errno.ENODEV):
        rig.rpc("bdev_nvme_attach_controller", **elsewhere)


def test_errors_of_the_configuration_can_be_ignored(start_rig, tmp_path):
    path = config(tmp_path, null("a"), {"method": "bdev_ocf_create"}, null("a"), null("b"))
    rig = start_rig("-c", path, "--json-ignore-init-errors")
    assert rig.bdev_names() == ["a", "b"]
    errors = [line for line in rig.daemon.log().splitlines() if " error: " in line]
    assert len(errors) == 2
    assert "line 14: bdev_ocf_create" in errors[0]
    assert "File exists" in errors[1]


def test_only_allowed_methods_can_be_called(start_rig, tmp_path):
    allowed = "--rpcs-allowed", "rpc_get_methods,bdev_get_bdevs, bdev_null"
    rig = start_rig(*allowed, "-c", config(tmp_path, null("a")))
    assert rig.bdev_names() == ["a"]
    assert rig.rpc("rpc_get_methods") == ["bdev_get_bdevs", "rpc_get_methods"]
    for method in ("bdev_null_delete", "bdev_get", "accel_set_options"):
        with refused(METHOD_NOT_FOUND, "--rpcs-allowed"):
            rig.rpc(method, name="a")


def test_no_rpc_server(start_rig, tmp_path):
    serve = {"method": "vhost_create_blk_controller", "params": {"ctrlr": "vm0", "dev_name": "a"}}
    pidfile = tmp_path / "pid"
    flags = "--no-rpc-server", "-f", pidfile, "-c", config(tmp_path, null("a"), serve)
    rig = start_rig(*flags, start=False)
    rig.daemon.spawn()
    wait_until(pidfile.exists, "the daemon to be ready")
    assert rig.connect().geometry().capacity == 8
    assert list(rig.daemon.dir.glob("*.sock")) == []
    rig.disconnect()
    rig.daemon.process.send_signal(signal.SIGTERM)
    assert rig.daemon.wait() == 0


def test_flags_of_the_log(start_rig):
    quiet = start_rig("--silence-noticelog")
    quiet.rpc("bdev_split_create", base_bdev="absent", split_count=1)
    (line,) = quiet.daemon.log().splitlines()
    assert " warning: " in line

    talkative = start_rig("-L", "vhost", "--logflag", "blob")
    talkative.disk()
    assert "detail: controller 'vm0' has vhost-user message 1," in talkative.daemon.log()
    assert "'blob' has no effect" in talkative.daemon.log()
