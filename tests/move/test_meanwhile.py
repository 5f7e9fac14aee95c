"""What else happens to a volume while it is being moved."""

import errno
import uuid

import pytest

from images.host import ImageHost
from images.test_backup import export
from move.steps import finish, start_move
from move.stores import Stores
from support import nbd
from support.blk import OK, Op
from support.memory import MIB
from support.rig import refused
from support.waiting import wait_until


def test_a_delta_is_not_lost_to_a_move(rig):
    host = ImageHost(rig, size=32 * MIB)
    client = host.client
    client.bdev_lvol_create_lvstore(rig.bdev("other", size=32 * MIB), "new")
    client.bdev_lvol_create("pool", "vm", 4, thin_provision=True)
    for day in "mon", "tue":
        with host.writing("vm") as call:
            call(nbd.WRITE, data=day.encode() * 512)
            call(nbd.WRITE, MIB, data=b"x" * 64 * 1024)
        client.bdev_lvol_snapshot("pool/vm", day)
    mon, tue = export(host, "mon"), export(host, "tue", "mon")
    host.volume("import", mon, "pool/v")
    job = client.bdev_lvol_move("pool/v", "new", bytes_per_sec=1)["id"]
    wait_until(lambda: client.job_get_jobs(job)[0]["done_bytes"], "the first block")
    assert host.spawn("volume", "import", tue, "pool/v").wait() == 1
    client.job_set_rate(job, 0)
    client.job_wait(job)
    assert {each["alias"] for each in client.bdev_lvol_get_lvols("new")} == {"new/v"}


def test_nothing_changes_a_family_that_is_being_evacuated(stores):
    rig, client = stores.rig, stores.client
    client.bdev_lvol_create("old", "v", 1, thin_provision=True)
    client.bdev_lvol_snapshot("old/v", "s")
    client.bdev_lvol_create("old", "other", 1, thin_provision=True)
    client.bdev_lvol_snapshot("old/other", "t")
    snapshot = stores.volumes()["old/s"]["uuid"]
    rig.bdev("ram", size=MIB)
    stores.faults["new"].set(hold=["flush"])
    job = client.bdev_lvol_evacuate("old", "new")
    wait_until(lambda: stores.faults["new"]["held"], "the first copy")
    group = [{"lvol_name": f"old/{name}", "snapshot_name": f"{name}2"} for name in ("other", "v")]
    delta = {"lvs_name": "old", "lvol_name": "v", "size": MIB, "snapshot_name": "next"}
    for method, params in [
        ("import", delta | {"image_id": str(uuid.uuid4()), "base_id": snapshot}),
        ("rollback", {"name": "old/v", "snapshot_name": "s"}),
        ("set_parent", {"lvol_name": "old/v", "parent_name": "old/t"}),
        ("set_parent", {"lvol_name": "old/other", "parent_name": "old/s"}),
        ("set_parent_bdev", {"lvol_name": "old/s", "parent_name": "ram"}),
        ("start_shallow_copy", {"src_lvol_name": "old/s", "dst_bdev_name": "ram"}),
        ("inflate", {"name": "old/v"}),
        ("decouple_parent", {"name": "old/v"}),
        ("rename", {"old_name": "old/v", "new_name": "w"}),
        ("set_read_only", {"name": "old/v"}),
        ("snapshot_group", {"snapshots": group}),
        ("clone", {"snapshot_name": "old/s", "clone_name": "c"}),
        ("delete", {"name": "old/s"}),
    ]:
        with refused(-errno.EBUSY, "is being moved"):
            rig.rpc(f"bdev_lvol_{method}", **params)
    stores.faults["new"].release()
    assert finish(stores, job)["state"] == "done"
    assert set(stores.volumes()) == {"new/v", "new/s", "new/other", "new/t"}


def test_an_ancestor_of_a_volume_that_is_being_moved_keeps_its_parent(stores):
    guest = stores.serve("old/v")
    stores.client.bdev_lvol_snapshot("old/v", "s")
    job = start_move(stores, guest)
    with refused(-errno.EBUSY, "is being moved"):
        stores.rig.rpc(
            "bdev_lvol_set_parent_bdev", lvol_name="old/s", parent_name=stores.rig.bdev("ram")
        )
    stores.client.bdev_lvol_delete("old/s")
    assert finish(stores, job, guest)["state"] == "done"
    guest.verify()


def test_a_lazy_image_moves_only_once_it_is_flattened(stores):
    stores.client.bdev_lvol_create("old", "plain", 1)
    stores.client.bdev_lvol_clone_bdev(stores.rig.bdev("image", size=MIB), "old", "v")
    for words in ("volume", "move", "old/v", "new"), ("store", "evacuate", "old", "new"):
        output = stores.ringway(*words, status=1)
        assert "'old/v' still reads from bdev 'image'; inflate it first, or flatten" in output
    assert not stores.client.job_get_jobs()
    stores.ringway("volume", "flatten", "old/v")
    stores.ringway("store", "evacuate", "old", "new")
    assert set(stores.volumes()) == {"new/plain", "new/v"}


def serve_in_a_full_store(stores):
    client = stores.client
    client.bdev_lvol_create("old", "v", 4, thin_provision=True)
    stores.rig.export("vm0", "old/v")
    disk = stores.rig.connect()
    disk.write(0, b"a" * 64 * 1024)
    free = client.bdev_lvol_get_lvstores("old")[0]["free_clusters"]
    client.bdev_lvol_create("old", "hog", free // 16)
    return disk


def hold_a_write(stores, disk):
    write = disk.submit(Op.WRITE, 4096, b"w" * 2 * MIB)
    wait_until(lambda: stores.volumes()["old/v"]["held_writes"], "the store to be full")
    return write


def make_room(stores, disk, write):
    assert not disk.is_done(write)
    stores.client.bdev_lvol_delete("old/hog")
    disk.finish([write])
    assert write.status == OK
    assert disk.read(4096, 2 * MIB) == b"w" * 2 * MIB


@pytest.mark.parametrize("end", ["cancel", "close", "switch"])
def test_a_held_write_does_not_block_the_end_of_a_move(stores, end):
    disk = serve_in_a_full_store(stores)
    job = stores.client.bdev_lvol_move("old/v", "new", bytes_per_sec=1)
    wait_until(lambda: stores.client.job_get_jobs(job["id"])[0]["done_bytes"], "the first block")
    write = hold_a_write(stores, disk)
    if end == "cancel":
        stores.client.job_cancel(job["id"])
    elif end == "close":
        stores.client.bdev_lvol_close_lvstore("new", force=True)
    assert finish(stores, job)["state"] == ("failed" if end == "switch" else "cancelled")
    make_room(stores, disk, write)


def test_a_held_write_does_not_block_the_end_of_a_migration(start_rig):
    home = Stores(start_rig(), "old", faulty=False)
    away = Stores(start_rig(), "far", faulty=False)
    move = {"id": str(uuid.uuid4()), "vm": str(uuid.uuid4())}
    socket = away.rig.daemon.dir / "receive"
    disk = serve_in_a_full_store(home)
    like = {"lvol_uuid": home.volumes()["old/v"]["uuid"], "size": 4 * MIB, "block_size": 512}
    away.rig.rpc(
        "bdev_lvol_receive", lvs_name="far", lvol_name="v", socket=str(socket), **like, **move
    )
    home.rig.rpc("bdev_lvol_send", name="old/v", uri=nbd.uri(socket), **move)
    write = hold_a_write(home, disk)
    home.rig.rpc("bdev_lvol_resolve_transit", name="old/v", id=move["id"], keep=True)
    make_room(home, disk, write)
