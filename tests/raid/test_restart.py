"""What a mirror does at a start: which legs it believes, and what it copies."""

import errno
import json
import os
import shutil

import pytest

from raid.arrays import DATA_OFFSET, REGION, Mirror, describe, read_super, write_at, write_super
from support.memory import MIB
from support.rig import ONE_CORE, refused
from support.waiting import wait_until


@pytest.fixture
def rig(start_rig, tmp_path):
    return start_rig(*ONE_CORE, "--state-dir", tmp_path / "state", env={"RINGWAY_HOST_ID": "one"})


def connect(rig):
    wait_until(lambda: rig.rpc("vhost_get_controllers"), "the disk")
    return rig.connect()


def why(mirror):
    array = mirror.describe()
    assert "md" not in mirror.rig.bdev_names()
    return array["state"], array["error"]["reason"]


def test_after_a_crash_only_dirty_regions_are_copied_and_after_a_stop_none(rig):
    mirror = Mirror(rig, size=8 * REGION)
    rig.connect().verify()
    mirror.restart("a", "b", kill=False)
    assert (rig.rpc("job_get_jobs"), mirror.describe()["dirty_bytes"]) == ([], 0)

    connect(rig).write(5 * REGION // 512, b"a" * 512)
    # As a write that the crash lets reach only one leg.
    write_at(rig.file("b"), DATA_OFFSET + 5 * REGION, b"b" * 512)
    mirror.restart("a", "b")
    assert {connect(rig).read(5 * REGION // 512, 512)} == {b"a" * 512}
    mirror.wait(a="in_sync", b="in_sync")
    job = mirror.last_job()
    assert (job["kind"], job["state"], job["total_bytes"]) == ("resync", "done", REGION)
    assert mirror.data("a") == mirror.data("b")


def test_a_stale_leg_is_never_served(rig):
    mirror = Mirror(rig)
    disk = rig.connect()
    disk.write(0, b"old!" * 128)
    mirror.restart("a", "b", kill=False)
    disk = connect(rig)
    rig.rpc("bdev_uring_delete", name="a")
    disk.write(0, b"new!" * 128)
    rig.disconnect()
    rig.daemon.stop()
    rig.file("b").rename(rig.file("b").with_suffix(".away"))
    rig.daemon.start()
    mirror.drive("a")
    wait_until(lambda: "is not online" in rig.daemon.log(), "its wait for legs to end")
    assert why(mirror) == ("configuring", "raid_incomplete")
    (waiting,) = [m for m in rig.rpc("state_get_missing") if m["kind"] == "blk"]
    assert waiting["cause"]["name"] == "b"
    with refused(-errno.EEXIST, "already an array"):
        rig.bdev("md")

    mirror.bring_back("b")
    assert connect(rig).read(0, 512) == b"new!" * 128
    mirror.wait(a="in_sync", b="in_sync")
    assert mirror.data("a")[:512] == b"new!" * 128


def test_a_drive_that_dies_while_the_daemon_is_stopped_is_done_without(rig):
    mirror = Mirror(rig)
    mirror.restart("b", kill=False)
    connect(rig).write(0, b"b" * 512)
    mirror.wait(a="missing", b="in_sync")

    # The leg that has run alone knows that it has, and the other is no longer vouched for.
    mirror.restart("b")
    assert connect(rig).read(0, 512) == b"b" * 512
    assert not list((rig.folder / "state").glob("raid-*"))
    mirror.restart("a")
    assert why(mirror) == ("configuring", "raid_incomplete")


def test_after_split_brain_neither_leg_is_overwritten_without_an_order(rig):
    mirror = Mirror(rig)
    rig.rpc("bdev_uring_delete", name="b")
    rig.connect().write(0, b"a" * 512)
    mirror.restart("b")
    mirror.drive("b")
    assert why(mirror) == ("configuring", "raid_incomplete")
    rig.rpc("bdev_raid_start", name="md", from_base_bdev="b")
    connect(rig).write(0, b"b" * 512)

    # Each leg now says that it is the only one in sync. The saved state knows which was chosen.
    mirror.restart("a")
    assert why(mirror) == ("configuring", "raid_incomplete")
    mirror.restart("a", "b")
    assert connect(rig).read(0, 512) == b"b" * 512
    mirror.wait(a="left_out", b="in_sync")
    with refused(-errno.EEXIST, "used without the other"):
        rig.rpc("bdev_raid_add_base_bdev", raid_bdev="md", base_bdev="a")

    rig.rpc("bdev_raid_delete", name="md", force=True)
    rig.rpc("bdev_raid_create", name="md", raid_level="raid1", base_bdevs=["a", "b"])
    assert why(mirror) == ("configuring", "raid_split_brain")
    assert (mirror.data("a")[:512], mirror.data("b")[:512]) == (b"a" * 512, b"b" * 512)
    rig.rpc("bdev_raid_start", name="md", from_base_bdev="a")
    rig.rpc("bdev_raid_add_base_bdev", raid_bdev="md", base_bdev="b", force=True)
    mirror.wait(a="in_sync", b="in_sync")
    assert mirror.data("b")[:512] == b"a" * 512


def test_an_old_copy_of_a_leg_does_not_count(rig):
    mirror = Mirror(rig)
    shutil.copy(rig.file("a"), rig.folder / "backup")
    rig.connect().write(0, b"x" * 512)
    mirror.restart("a", "b", kill=False)
    rig.daemon.stop()
    shutil.copy(rig.folder / "backup", rig.file("a"))
    rig.daemon.start()
    assert connect(rig).read(0, 512) == b"x" * 512
    mirror.wait(a="in_sync", b="in_sync")
    assert mirror.last_job()["total_bytes"] == mirror.size
    assert mirror.data("a") == mirror.data("b")


def test_a_superblock_that_this_host_did_not_write_is_not_believed(rig):
    mirror = Mirror(rig, serve=False)
    rig.rpc("bdev_raid_delete", name="md")
    real = read_super(rig.file("a"))

    def assemble(**changes):
        write_super(rig.file("a"), real._replace(**changes))
        rig.rpc("bdev_raid_create", name="md", raid_level="raid1", base_bdevs=["a", "b"])
        return mirror.describe()

    # A guest that is given an old leg can read its superblock, and calls it the only one in sync.
    assert assemble(in_sync=1, generation=real.generation + 9)["error"]["reason"] == "raid_foreign"
    rig.rpc("bdev_raid_delete", name="md")
    for absurd in [
        {"slot": 200},
        {"in_sync": 0xFF},
        {"region_bytes": 512},
        {"region_bytes": 0},
        {"data_offset": 0},
        {"data_bytes": (1 << 64) - MIB},
        {"block_size": 3},
        {"level": 0},
        {"generation": (1 << 64) - 1},
        {"version": 2},
    ]:
        assert assemble(**absurd)["state"] == "configuring"
        with refused(-errno.EAGAIN, "damaged" if "version" not in absurd else "newer"):
            rig.rpc("bdev_raid_start", name="md", adopt=True)
        rig.rpc("bdev_raid_delete", name="md")

    assemble(seal=bytes(16))
    rig.rpc("bdev_raid_start", name="md", adopt=True)
    rig.rpc("bdev_raid_delete", name="md")
    write_at(rig.file("a"), 100, b"rot")
    write_at(rig.file("b"), 8192, b"rot")
    rig.rpc("bdev_raid_create", name="md", raid_level="raid1", base_bdevs=["b", "a"])
    mirror.wait(a="in_sync", b="in_sync")
    assert mirror.last_job()["total_bytes"] == mirror.size

    rig.rpc("bdev_raid_delete", name="md", clear_sb=True)
    assert rig.file("a").read_bytes()[:MIB] == bytes(MIB)


def test_a_store_on_a_mirror_comes_back_and_so_does_a_saved_configuration(rig, start_rig):
    mirror, data = Mirror(rig, serve=False), os.urandom(65536)
    rig.rpc("bdev_lvol_create_lvstore", bdev_name="md", lvs_name="pool")
    rig.rpc("bdev_lvol_create", lvs_name="pool", lvol_name="v", size_in_mib=4, thin_provision=True)
    rig.export("vm0", "pool/v")
    disk = rig.connect()
    disk.write(0, data)
    rig.rpc("bdev_uring_delete", name="a")
    rig.rpc("bdev_lvol_snapshot", lvol_name="pool/v", snapshot_name="s")
    disk.write(0, data[:4096][::-1])
    (health,) = rig.rpc("bdev_get_health", name="pool/v")
    assert (health["status"], health["origin"]) == ("degraded", "md")
    mirror.restart("a", "b")
    assert connect(rig).read(0, len(data)) == data[:4096][::-1] + data[4096:]

    mirror.drive("a")
    mirror.wait(a="in_sync", b="in_sync")
    saved = [
        {"subsystem": name, "config": rig.rpc("framework_get_config", name=name)}
        for name in ("bdev", "vhost_blk")
    ]
    (rig.folder / "config").write_text(json.dumps({"subsystems": saved}))
    rig.disconnect()
    rig.daemon.stop()
    other = start_rig("-c", rig.folder / "config", env={"RINGWAY_HOST_ID": "one"})
    assert other.connect().read(8, 4096) == data[4096:8192]


def test_an_array_waits_for_its_bdevs_and_one_in_ram_is_made_anew(rig):
    rig.rpc("bdev_raid_create", name="md", raid_level="raid1", base_bdevs=["a", "b"])
    rig.bdev("a")
    assert describe(rig.daemon)["state"] == "configuring"
    rig.bdev("b")
    rig.export("vm0", "md")
    rig.crash()
    connect(rig).verify()
