"""A move that is cut short by a kill, a power cut or a failing drive."""

import itertools

import pytest

from move.steps import CHANGES, DECIDING, start_move, start_stepwise, step_to, stop_at
from move.stores import Stores
from support.blk import OK, SECTOR, Op
from support.memory import KIB, MIB
from support.reboot import another_boot
from support.waiting import wait_until


def test_a_kill_at_each_flush_leaves_one_volume_with_every_write(stores):
    """It has no state folder, and at first each store is there without the other."""
    rig, guest, seen = stores.rig, stores.serve("old/v", mib=1, flushes=False), set()
    guest.work(40)
    home, away = "old", "new"

    def kill_at(count, writer):
        nonlocal home, away
        job = start_stepwise(stores, stores.client.bdev_lvol_move, f"{home}/v", away)
        is_under_way = step_to(stores, job, writer, count)
        for _ in range(5):
            guest.turn()
            stores.transits()
        rig.daemon.kill()
        rig.daemon.start()
        alone = []
        for name in home, away:
            stores.attach(name)
            alone.append(stores.transits().get(f"{name}/v", len(stores.volumes())))
            stores.detach(name)
        seen.add(tuple(alone))
        for name in (home, away) if count % 2 else (away, home):
            stores.attach(name)
        stores.wait_resolved()
        (alias,) = stores.volumes()
        if alone[0] != 1:
            home, away = away, home
        assert (alias, stores.used(away)) == (f"{home}/v", 0)
        rig.export("vm0", alias)
        guest.disk.reconnect()
        guest.verify()
        return is_under_way

    # A guest causes flushes too, more in one move than in the next, so a sweep can skip a state.
    states = {(1, 0), (1, "arrived"), ("handed_over", "arrived"), ("handed_over", 1), (0, 1)}
    for writer in [guest] + [None] * 10:
        for count in itertools.count():
            if not kill_at(count, writer):
                break
        if not writer and seen >= states:
            break
    assert seen == states


@pytest.mark.parametrize("failing", ["old", "new"])
def test_a_failure_in_the_deciding_commit_keeps_the_volume_at_home(stores, failing):
    guest = stores.serve("old/v", mib=1, flushes=False)
    # A first write would wait for the commit that is held and fail with it. An overwrite does not.
    guest.zeroes = False
    guest.fill()
    job = stop_at(stores, guest if failing == "old" else None, DECIDING)
    stores.faults["new"].release()
    if failing == "new":
        stores.faults["new"].set(fail=CHANGES)
        writes = stores.faults["new"]["write"]
        write = guest.disk.submit(Op.WRITE, 1, b"y" * 512)
        guest.contents[512:1024] = b"y" * 512
        wait_until(lambda: stores.faults["new"]["write"] > writes, "a write to fail")
    stores.faults["old"].set(fail=["flush"] * (failing == "old"))
    assert wait_until(lambda: stores.ended(job), "the job")["state"] == "failed"
    if failing == "new":
        guest.disk.finish([write])
        assert write.status == OK
    guest.verify()
    guest.disk.write(0, b"x" * 512)
    guest.contents[:512] = b"x" * 512
    stores.rig.daemon.kill()
    stores.rig.daemon.start()
    for name in "new", "old":
        stores.attach(name)
    if failing == "old":
        # The commit that failed has reached the file, and its other side has been deleted.
        assert stores.transits() == {"old/v": "handed_over"}
        assert "ringway volume resolve" in stores.ringway("doctor", status=None)
        assert "--destroy-data" in stores.ringway("volume", "resolve", "old/v", "--keep", status=1)
        stores.ringway("volume", "resolve", "old/v", "--keep", "--destroy-data")
    stores.wait_resolved()
    stores.rig.export("vm0", "old/v")
    guest.disk.reconnect()
    guest.verify()


@pytest.mark.parametrize("answer", ["failure", "success"])
def test_a_destination_that_stalls_after_the_deciding_commit_costs_no_request(stores, answer):
    guest = stores.serve("old/v", mib=1, flushes=False)
    guest.fill()
    job = stop_at(stores, None, DECIDING)
    stores.faults["new"].set(hold=["write"])
    write = guest.disk.submit(Op.WRITE, 0, b"x" * 512)
    guest.contents[:512] = b"x" * 512
    stores.faults["new"].wait_held(1)
    stores.faults["old"].release()
    wait_until(lambda: "is put off" in stores.rig.daemon.log(), "the switch")
    stores.faults["new"].set(fail=["write"] * (answer == "failure"))
    guest.disk.finish([write])
    assert write.status == OK
    job = wait_until(lambda: stores.ended(job), "the job")
    assert (job["state"], *stores.volumes()) == (
        ("failed", "old/v") if answer == "failure" else ("done", "new/v")
    )
    guest.work()
    guest.verify()


def test_a_saved_disk_and_its_limit_wait_for_the_new_store(start_rig, tmp_path):
    rig = start_rig("--state-dir", tmp_path / "state")
    stores = Stores(rig, "old", "new")
    guest = stores.serve("old/v", mib=1, flushes=False)
    rig.rpc("bdev_set_qos_limit", name="old/v", rw_ios_per_sec=50000)
    stop_at(stores, guest, DECIDING)
    rig.daemon.kill()
    rig.daemon.start()
    stores.attach("old")
    wait_until(stores.transits, "the old store")
    assert not stores.volumes()
    assert not rig.rpc("vhost_get_controllers")
    stores.attach("new")
    wait_until(lambda: not rig.rpc("state_get_missing"), "the disk")
    guest.disk.reconnect()
    guest.verify()
    assert rig.describe("new/v")["assigned_rate_limits"]["rw_ios_per_sec"] == 50000


BLOCK = 4 * KIB


def cuts_of_a_move(stores):
    """Yield the flushed writes and the drives' contents, for a power cut before each flush.

    A drive then has only what it had at its last flush, or all that it was sent.
    """
    rig = stores.rig
    stores.client.bdev_lvol_create("old", "v", 1, thin_provision=True)
    rig.export("vm0", "old/v")
    disk = rig.connect()
    disk.write(0, b"-" * 64 * BLOCK)
    disk.finish([disk.submit(Op.FLUSH)])
    durable = {name: rig.file(name).read_bytes() for name in stores.faults}
    flushed, request, is_flush = 0, None, True

    def next_held():
        nonlocal flushed, request, is_flush
        if flushed < 60 and (not request or disk.is_done(request)):
            assert not request or request.status == OK
            flushed += bool(request) and is_flush
            is_flush = not is_flush
            write = Op.WRITE, flushed * BLOCK // SECTOR, bytes([flushed]) * BLOCK
            request = disk.submit(Op.FLUSH) if is_flush else disk.submit(*write)
            rig.settle()
            return next_held()
        # The guest's flush gets through both drives before the source's next commit does.
        return next((name for name in ("new", "old") if stores.faults[name]["held"]), None)

    job = start_stepwise(stores, stores.client.bdev_lvol_move, "old/v", "new")
    while (name := wait_until(lambda: stores.ended(job) or next_held(), "a flush")) in (
        "old",
        "new",
    ):
        sent = {each: rig.file(each).read_bytes() for each in durable}
        for images in durable, durable | {"old": sent["old"]}, durable | {"new": sent["new"]}:
            yield flushed, dict(images)
        durable[name] = sent[name]
        stores.faults[name].set(hold=["flush"], let=1)
    assert stores.ended(job)["state"] == "done"
    yield flushed, durable


def test_a_power_cut_at_each_flush_leaves_one_volume_with_every_flushed_write(start_rig, tmp_path):
    stores = Stores(start_rig(), "old", "new", size=8 * MIB)
    after = Stores(start_rig(prefix=another_boot(tmp_path)), faulty=False)
    after.rig.folder = tmp_path / "after"
    after.rig.folder.mkdir()
    homes, tried = set(), set()
    for flushed, images in cuts_of_a_move(stores):
        if (key := (flushed, *map(hash, images.values()))) in tried:
            continue
        tried.add(key)
        for name, image in images.items():
            after.rig.file(name).write_bytes(image)
            after.attach(name)
            after.client.bdev_examine(f"{name}-drive")
        after.wait_resolved()
        (alias,) = after.volumes()
        homes.add(alias)
        expected = b"".join(bytes([n]) * BLOCK for n in range(flushed))
        rest = after.client.bdev_lvol_read(alias, 0, 64 * BLOCK)
        is_right = rest.startswith(expected) and set(rest[len(expected) + BLOCK :]) == {*b"-"}
        assert is_right, f"{alias} lacks one of {flushed} flushed writes"
        for name in images:
            after.rig.rpc("bdev_uring_delete", name=f"{name}-drive")
    assert homes == {"old/v", "new/v"}


def test_a_stop_of_the_daemon_undoes_a_move(start_rig, tmp_path):
    rig = start_rig("--state-dir", tmp_path / "state")
    stores = Stores(rig, "old", "new", faulty=False)
    guest = stores.serve("old/v")
    start_move(stores, guest)
    rig.daemon.stop()
    rig.daemon.start()
    guest.disk.reconnect()
    guest.verify()
    stores.wait_resolved()
    assert (set(stores.volumes()), stores.used("new")) == ({"old/v"}, 0)
