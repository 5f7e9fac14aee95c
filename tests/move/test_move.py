"""Moving a volume to another store."""

import errno
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from move.scribe import Scribe
from move.steps import CHANGES, finish, start_move, start_slowly
from move.stores import Stores
from perf import tool
from ringway.monitoring.metrics import DaemonCollector
from scsi.rig import ScsiRig
from support.blk import Op
from support.daemon import THREAD_SANITIZED
from support.memory import KIB, MIB
from support.rig import CPUS, INVALID_PARAMS, refused
from support.scsi import GOOD, Action, inquiry
from support.waiting import wait_until


def test_a_volume_keeps_all_that_it_has(start_rig, tmp_path):
    rig = start_rig("--state-dir", tmp_path / "state")
    stores = Stores(rig, "old", "new", faulty=False)
    guest = stores.serve("old/v")
    stores.client.bdev_lvol_snapshot("old/v", "before")
    rig.rpc("bdev_set_qos_limit", name="old/v", rw_ios_per_sec=50000)
    before, controller = rig.describe("old/v"), rig.controller()
    job = start_move(stores, guest)
    guest.work(50)
    assert stores.transits() == {"new/v": "arriving"}
    assert "arriving" in stores.ringway("volume", "transits")
    assert "move of old/v, new" in stores.ringway("top", "-n1", "-i0.1")
    states = next(m for m in DaemonCollector(stores.client).collect() if "transit" in m.name)
    assert [sample.labels["state"] for sample in states.samples] == ["arriving"]
    for method, params in [
        ("resize", {"name": "old/v", "size_in_mib": 8}),
        ("snapshot", {"lvol_name": "old/v", "snapshot_name": "s"}),
        ("delete", {"name": "old/v", "force": True}),
        ("move", {"name": "old/v", "lvs_name": "new"}),
    ]:
        with refused(-errno.EBUSY, "is being moved"):
            rig.rpc(f"bdev_lvol_{method}", **params)
    with refused(-errno.EEXIST, "new/v"):
        stores.client.bdev_lvol_create("new", "v", 1)

    assert finish(stores, job, guest)["state"] == "done"
    guest.verify()
    after = rig.describe("new/v")
    for key in "name", "uuid", "num_blocks", "assigned_rate_limits", "claimed_by":
        assert after[key] == before[key]
    assert rig.controller() == controller
    assert (set(stores.volumes()), stores.transits()) == ({"old/before", "new/v"}, {})
    stores.client.bdev_lvol_delete_lvstore("old")
    guest.work()
    rig.daemon.kill()
    rig.daemon.start()
    guest.disk.reconnect()
    guest.verify()
    assert rig.describe("new/v")["assigned_rate_limits"] == before["assigned_rate_limits"]


def test_it_ends_under_a_guest_that_never_rests(start_rig):
    rig = start_rig("-m", f"[{','.join(map(str, CPUS[:2]))}]")
    stores = Stores(rig, "old", "new", faulty=False)
    stores.client.bdev_lvol_create("old", "v", 8, thin_provision=True)
    rig.export("vm0", "old/v")
    flags = "--queues=2", "--interrupts", "--json", "-t", 600

    def wait_for_writes(name):
        def writes():
            return rig.rpc("bdev_get_iostat", name=name)["bdevs"][0]["num_write_ops"]

        goal = writes() + 1000
        wait_until(lambda: writes() > goal, "writes")

    with tool.started("vhost", *tool.VERIFIED_MIX, *flags, rig.daemon.socket("vm0")) as perf:
        for source, destination in ("old/v", "new/w"), ("new/w", "old/v"):
            wait_for_writes(source)
            assert f"to {destination}" in stores.ringway("volume", "move", source, destination)
        wait_for_writes("old/v")
        perf.process.send_signal(signal.SIGINT)
        assert perf.result()["total"]["blocks_read_back"] > 0
    assert stores.used("new") == 0


@pytest.mark.parametrize("trouble", ["cancel", "fail", "hang", "close", "full"])
def test_trouble_at_the_destination_costs_only_the_job(stores, trouble):
    guest = stores.serve("old/v")
    job = start_move(stores, guest)
    if trouble == "cancel":
        stores.client.job_cancel(job["id"])
    elif trouble == "close":
        with refused(-errno.EBUSY, "is being moved"):
            stores.client.bdev_lvol_close_lvstore("new")
        stores.client.bdev_lvol_close_lvstore("new", force=True)
    elif trouble == "full":
        free = stores.client.bdev_lvol_get_lvstores("new")[0]["free_clusters"] * 32 * KIB
        stores.client.bdev_lvol_create("new", "hog", free // MIB - 1)
    else:
        stores.faults["new"].set(**{"fail" if trouble == "fail" else "hold": CHANGES})
    guest.work(40)
    guest.verify()
    if trouble == "hang":
        stores.client.bdev_lvol_create("old", "other", 1)
        stores.faults["new"].release()
    assert finish(stores, job, guest)["state"] == (
        "cancelled" if trouble in ("cancel", "close") else "failed"
    )
    stores.faults["new"].release()
    if trouble == "fail":
        stores.client.bdev_lvol_close_lvstore("new", force=True)
    if trouble in ("fail", "close"):
        stores.client.bdev_examine("new-drive")
    stores.wait_resolved()
    if trouble == "full":
        stores.client.bdev_lvol_delete("new/hog")
    assert stores.used("new") == 0
    assert finish(stores, stores.client.bdev_lvol_move("old/v", "new"), guest)["state"] == "done"
    guest.verify()


def test_a_split_follows_and_closing_the_source_ends_a_move(stores):
    rig, client = stores.rig, stores.client
    client.bdev_lvol_create("old", "v", 8, thin_provision=True)
    parts = rig.rpc("bdev_split_create", base_bdev="old/v", split_count=2)
    rig.export("vm0", parts[1])
    guest = Scribe(rig.connect())
    guest.work()
    assert finish(stores, client.bdev_lvol_move("old/v", "new"), guest)["state"] == "done"
    guest.verify()
    job = start_slowly(stores, guest, lambda **rate: client.bdev_lvol_move("new/v", "old", **rate))
    guest.verify()
    client.bdev_lvol_close_lvstore("new", force=True)
    assert stores.ended(job)["state"] == "cancelled"
    stores.wait_resolved()
    assert stores.used("old") == 0


def test_refusals(stores, tmp_path):
    client = stores.client
    client.bdev_lvol_create("old", "v", 30, thin_provision=False)
    client.bdev_lvol_create("new", "v", 30, thin_provision=False)
    client.bdev_lvol_create("old", "w", 1, thin_provision=True)
    client.bdev_lvol_snapshot("old/w", "s")
    for code, words, name, store, new_name in [
        (INVALID_PARAMS, "both the source", "old/v", "old", None),
        (-errno.EEXIST, "new/v", "old/v", "new", None),
        (-errno.ENOSPC, "free clusters", "old/v", "new", "other"),
        (INVALID_PARAMS, "name", "old/w", "new", "a/b"),
        (-errno.EBUSY, "has clones", "old/s", "new", None),
        (-errno.ENODEV, "absent", "old/w", "absent", None),
    ]:
        with refused(code, words):
            client.bdev_lvol_move(name, store, lvol_name=new_name)
    with refused(-errno.EEXIST, "new/v"):
        client.bdev_lvol_evacuate("old", "new")
    assert not client.job_get_jobs()


def test_apply_does_not_put_an_empty_volume_in_place_of_one_that_has_moved(stores, tmp_path):
    def apply(store, status):
        volumes, disks = (
            [{"name": f"{store}/v", "size": "1M"}],
            [{"name": "vm0", "bdev": f"{store}/v"}],
        )
        (tmp_path / "host.json").write_text(json.dumps({"volumes": volumes, "disks": disks}))
        return stores.ringway("apply", tmp_path / "host.json", status=status)

    apply("old", 0)
    stores.ringway("volume", "move", "old/v", "new")
    assert "declare it as new/v" in apply("old", 1)
    assert "Nothing to" in apply("new", 0)


def test_a_scsi_lun_keeps_its_reservation(stores):
    stores.client.bdev_lvol_create("old", "v", 1, thin_provision=False)
    initiator = ScsiRig(stores.rig).serve("old/v")
    initiator.write(0, b"s" * 512)
    assert initiator.reserve_out(Action.REGISTER, 0, 7) == GOOD
    keys = initiator.keys()
    stores.ringway("volume", "move", "old/v", "new")
    assert (initiator.attentions(), initiator.keys()) == ([], keys)
    assert initiator.read(0) == b"s" * 512
    assert not stores.volumes()["new/v"]["is_thin_provisioned"]


def test_a_scsi_lun_has_one_serial_at_every_moment_of_a_move(start_rig):
    stores = Stores(start_rig(program=THREAD_SANITIZED), "old", "new")
    uuid = stores.client.bdev_lvol_create("old", "v", 1, thin_provision=True)
    initiator = ScsiRig(stores.rig).serve("old/v")

    def there_and_back():
        for _ in range(5):
            stores.ringway("volume", "move", "old/v", "new")
            stores.ringway("volume", "move", "new/v", "old")

    serials = set()
    with ThreadPoolExecutor() as pool:
        moves = pool.submit(there_and_back)
        while not moves.done():
            serials.add(initiator.ask(inquiry(0x80), 255)[4:].decode())
    moves.result()
    assert serials == {uuid.replace("-", "")}


def test_a_write_that_waits_for_space_is_not_left_behind(stores):
    """It is in the volume already, so it would land there unseen by a mirror."""
    client = stores.client
    client.bdev_lvol_create("old", "v", 4, thin_provision=True)
    client.bdev_lvol_create(
        "old", "hog", client.bdev_lvol_get_lvstores("old")[0]["free_clusters"] // 16
    )
    stores.rig.export("vm0", "old/v")
    disk = stores.rig.connect()
    write = disk.submit(Op.WRITE, 0, b"w" * 2 * MIB)
    wait_until(lambda: stores.volumes()["old/v"]["held_writes"], "the store to be full")
    with refused(-errno.ENOSPC, "wait for space"):
        client.bdev_lvol_move("old/v", "new")
    stores.ringway("volume", "move", "old/hog", "new")
    disk.finish([write])


def test_a_store_on_a_volume_is_refused_and_one_on_its_split_follows(stores):
    rig, client = stores.rig, stores.client
    client.bdev_lvol_create("old", "v", 24, thin_provision=True)
    client.bdev_lvol_create_lvstore("old/v", "inner", cluster_sz=64 * KIB)
    for start in (
        lambda: client.bdev_lvol_move("old/v", "new"),
        lambda: client.bdev_lvol_evacuate("old", "new"),
    ):
        with refused(-errno.EBUSY, "store 'inner'", "cannot follow"):
            start()
    client.bdev_lvol_delete_lvstore("inner")
    (part,) = rig.rpc("bdev_split_create", base_bdev="old/v", split_count=1)
    client.bdev_lvol_create_lvstore(part, "inner", cluster_sz=64 * KIB)
    guest = stores.serve("inner/w")
    with refused(INVALID_PARAMS, "is on volume 'old/v'"):
        client.bdev_lvol_move("old/v", "inner")
    job = start_move(stores, guest)
    client.bdev_lvol_snapshot("inner/w", "meanwhile")
    assert finish(stores, job, guest)["state"] == "done"
    client.bdev_lvol_delete_lvstore("old")
    client.bdev_lvol_delete("inner/meanwhile")
    guest.work()
    guest.verify()


def test_a_user_that_comes_during_the_copy_and_cannot_follow_ends_the_move(stores):
    stores.client.bdev_lvol_create("old", "v", 24, thin_provision=True)
    stores.faults["new"].set(hold=["flush"])
    job = stores.client.bdev_lvol_move("old/v", "new")
    stores.client.bdev_lvol_create_lvstore("old/v", "inner", cluster_sz=64 * KIB)
    guest = stores.serve("inner/w")
    stores.faults["new"].release()
    assert "cannot follow" in finish(stores, job, guest)["error"]["message"]
    guest.verify()
    stores.wait_resolved()
    assert (set(stores.volumes()), stores.used("new")) == ({"old/v", "inner/w"}, 0)
