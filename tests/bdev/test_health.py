"""Each bdev's status."""

import errno
import os
import re
import subprocess

import pytest

from support.blk import IOERR, OK, Op
from support.host import freezable_file_system, loop_device
from support.memory import KIB, MIB
from support.rig import refused
from support.waiting import DEADLINE, wait_until

NO_ERRORS = {"read": 0, "write": 0, "flush": 0, "discard": 0, "write_zeroes": 0}


def health(rig, name):
    (found,) = rig.rpc("bdev_get_health", name=name)
    return found


def verdict(rig, name):
    found = health(rig, name)
    return found["status"], found["reason"], found["origin"]


def wait_for(rig, name, status):
    wait_until(lambda: health(rig, name)["status"] == status, f"{name} to be {status}")
    return health(rig, name)


def volumes(rig, base, *names):
    rig.rpc("bdev_lvol_create_lvstore", bdev_name=base, lvs_name="pool", on_full="error")
    for name in names:
        rig.rpc(
            "bdev_lvol_create", lvs_name="pool", lvol_name=name, size_in_mib=64, thin_provision=True
        )


def fill(disk, step):
    """Write until a write fails."""
    for offset in range(0, 64 * MIB, step):
        if disk.run(Op.WRITE, offset // 512, bytes(4 * KIB)).status != OK:
            return
    pytest.fail("no write has failed")


def test_a_guests_mistakes_and_rate_limits_leave_a_disk_ok(rig):
    disk = rig.disk()
    assert disk.run(Op.READ, 1 << 30, read=512).status == IOERR
    found = health(rig, "vm0-disk")
    del found["status_age_ms"]
    nothing = dict.fromkeys(["alias", "base", "reason", "origin", "cause", "last_error"])
    assert found == nothing | {
        "name": "vm0-disk",
        "status": "ok",
        "in_flight": 0,
        "oldest_request_ms": 0,
        "errors": NO_ERRORS | {"read": 1},
    }
    rig.rpc("bdev_set_qos_limit", name="vm0-disk", rw_mbytes_per_sec=1)
    for _ in range(4):
        disk.submit(Op.READ, 0, read=MIB)
    wait_until(lambda: health(rig, "vm0-disk")["in_flight"] in (1, 2), "the limit to hold reads")
    assert health(rig, "vm0-disk")["oldest_request_ms"] < 500
    with refused(-errno.ENODEV, "absent"):
        health(rig, "absent")


def test_a_frozen_disk_is_slow_and_then_hung_with_all_that_is_on_it(start_rig, tmp_path):
    """Meanwhile, since each takes seconds: errors come and go, and so does a lack of space."""
    rig = start_rig()
    (tmp_path / "small").mkdir()
    with (
        freezable_file_system(tmp_path, 32 * MIB) as (mount, frozen),
        freezable_file_system(tmp_path / "small", MIB) as (small, _),
    ):
        (mount / "image").write_bytes(bytes(24 * MIB))
        volumes(rig, rig.bdev("base", "uring", filename=str(mount / "image")), "busy", "idle")
        rig.export("busy", "pool/busy")
        busy = rig.connect("busy")
        busy.verify()

        fault = rig.serve_faulty("faulty")
        faulty = rig.connect("faulty")
        (small / "ballast").write_bytes(bytes(2 * MIB))
        (small / "image").touch()
        os.truncate(small / "image", 64 * MIB)
        rig.export("sparse", rig.bdev("sparse", "uring", filename=str(small / "image")))
        sparse = rig.connect("sparse")

        with frozen():
            request = busy.submit(Op.WRITE, 0, bytes(4 * KIB))
            fault.set(fail=["write"])
            assert faulty.run(Op.WRITE, 0, bytes(512)).status == IOERR
            found = health(rig, fault.name)
            assert (found["status"], found["reason"]) == ("failed", "io_errors")
            assert found["errors"] == NO_ERRORS | {"write": 1}
            assert found["last_error"]["code"] == -errno.EIO
            fill(sparse, 4 * KIB)
            assert verdict(rig, "sparse") == ("full", "no_space", "sparse")
            sparse.verify(0)

            assert wait_for(rig, "base", "slow")["oldest_request_ms"] >= 1000
            # With nobody asking.
            wait_until(lambda: "'base' is hung" in rig.daemon.log(), "the log", DEADLINE + 10)
            for name, in_flight in (("base", 1), ("pool/busy", 1), ("pool/idle", 0)):
                assert verdict(rig, name) == ("hung", "no_answer", "base")
                assert min(health(rig, name)["in_flight"], 1) == in_flight
            assert health(rig, "pool/busy")["oldest_request_ms"] >= 10_000

            # Time alone has cured neither, nor has a write that needed no space.
            assert verdict(rig, fault.name)[0] == "failed"
            assert verdict(rig, "sparse")[0] == "full"
            fault.release()
            faulty.verify()
            assert verdict(rig, fault.name)[0] == "ok"
            (small / "ballast").unlink()
            wait_for(rig, "sparse", "ok")
        busy.finish([request])
        wait_for(rig, "pool/busy", "ok")
        events = rig.rpc("events_get", id=0)["events"]
        told = [e["text"] for e in events if (e["type"], e["name"]) == ("status", "base")]
        assert [text.partition(":")[0] for text in told] == ["slow", "hung", "ok"]
        assert re.findall(r"bdev 'base' is (\w+)", rig.daemon.log()) == ["slow", "hung", "ok"]
        rig.disconnect()
        rig.daemon.stop()


def test_what_happens_to_a_file_behind_the_daemons_back_is_noticed(rig):
    for name in ("deleted", "replaced", "truncated", "grown"):
        rig.bdev(name, "aio")
    rig.rpc("bdev_split_create", base_bdev="deleted", split_count=1)
    with loop_device(rig.file("device", 2 * MIB)) as device:
        rig.bdev("device", "uring", filename=device)
        rig.file("deleted").unlink()
        rig.file("other", 4 * MIB).rename(rig.file("replaced"))
        rig.file("truncated", MIB)
        rig.file("grown", 8 * MIB)
        rig.file("device", 0)
        subprocess.run(["losetup", "--set-capacity", device], check=True)

        for name, status in (("deleted",) * 2, ("replaced",) * 2, ("device", "device_gone")):
            assert wait_for(rig, name, "missing")["reason"] == status
        assert str(rig.file("deleted")) in health(rig, "deleted")["cause"]
        assert verdict(rig, "deletedp0") == ("missing", "deleted", "deleted")
        assert f"from {4 * MIB} to {MIB} bytes" in wait_for(rig, "truncated", "failed")["cause"]
        assert verdict(rig, "grown")[0] == "ok"

        rig.file("truncated", 4 * MIB)
        rig.file("grown").unlink()
        wait_for(rig, "grown", "missing")
        assert verdict(rig, "truncated") == ("failed", "truncated", "truncated")
        rig.clear()


def test_thin_volumes_are_full_while_their_store_is(start_rig):
    rig = start_rig()
    volumes(rig, rig.bdev("base", size=24 * MIB), "greedy", "thin")
    rig.rpc("bdev_lvol_create", lvs_name="pool", lvol_name="thick", size_in_mib=4)
    rig.export("vm0", "pool/greedy")
    fill(rig.connect(), MIB)
    for name in ("pool/greedy", "pool/thin"):
        assert verdict(rig, name)[:2] == ("full", "store_full")
    assert (verdict(rig, "pool/thick")[0], verdict(rig, "base")[0]) == ("ok", "ok")
    rig.rpc("bdev_lvol_delete", name="pool/thick")
    assert verdict(rig, "pool/thin")[0] == "ok"
