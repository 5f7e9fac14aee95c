"""First writes of a daemon whose sockets are on tmpfs, and what becomes of them in a crash."""

import errno
import os
import shutil

import pytest

from lvol.pool import CLUSTER, Pool, patch, sector
from lvol.reader import Reader
from lvol.test_first_writes import clone_of, traffic
from support.blk import IOERR, Op
from support.memory import MIB
from support.reboot import another_boot
from support.rig import ONE_CORE, refused
from support.waiting import wait_until

GOLDEN = b"g" * MIB
WRITES = [(0, b"a" * 4096), (CLUSTER, b"b" * 8192), (2 * CLUSTER + 512, b"c" * 512)]
AGAIN = (CLUSTER + 512, b"d" * 1024)


def logs(rig):
    return list(rig.daemon.socket_dir.glob(".store-*"))


def written(writes, disk=None):
    contents = bytearray(GOLDEN)
    for at, data in writes:
        contents[at : at + len(data)] = data
        if disk:
            disk.write(at // 512, data)
    return contents


def on_drive(pool):
    return Reader(pool.path).contents()["vm"]


def kill(rig):
    rig.daemon.kill()
    rig.disconnect()
    rig.faults.clear()
    rig.daemon.start()


@pytest.fixture
def killed(start_rig):
    """A store that only the memory log knows all writes of. No checkpoint could come between."""
    pool = Pool(start_rig(*ONE_CORE), faulty=True)
    disk = clone_of(pool, GOLDEN)
    pool.fault.set(hold=["flush"])
    written([*WRITES, AGAIN], disk)
    kill(pool.rig)
    assert on_drive(pool) == written(WRITES[:1])
    return pool


def test_first_and_second_writes_cost_only_their_own_bytes(rig):
    pool = Pool(rig, faulty=True)
    disk = clone_of(pool, GOLDEN)
    pool.fault.set(hold=["flush"])
    read, wrote = traffic(rig)
    for data in (b"1", b"2"):
        for cluster in range(16):
            disk.write(sector(cluster) + 8, data * 4096)
    # One sector of the drive's log points to the memory log.
    assert traffic(rig) == (read, wrote + 32 * 4096 + 512)
    pool.fault.release()
    assert disk.read(sector(3), 12288) == b"g" * 4096 + b"2" * 4096 + b"g" * 4096


@pytest.mark.parametrize("writes", [WRITES, [*WRITES, AGAIN]], ids=["log", "checkpoint"])
def test_a_flush_puts_first_writes_on_the_drive(rig, writes):
    pool = Pool(rig)
    expected = written(writes, disk := clone_of(pool, GOLDEN))
    disk.flush()
    assert on_drive(pool) == expected


def test_a_write_that_was_flushed_is_not_overwritten_before_the_tables_have_it(rig):
    pool = Pool(rig, faulty=True)
    disk = clone_of(pool, GOLDEN)
    pool.fault.set(hold=["flush"])
    written(WRITES, disk)
    requests = [disk.submit(Op.FLUSH), disk.submit(Op.WRITE, 0, b"n" * 512)]
    pool.fault.wait_held(2)
    assert disk.read(0, 512) == b"a" * 512
    pool.fault.release()
    disk.finish(requests)
    assert disk.read(0, 1024) == b"n" * 512 + b"a" * 512


def test_one_volume_s_flush_does_not_slow_another_s_second_writes(rig):
    pool = Pool(rig, faulty=True)
    pool.create("other")
    disk, other = clone_of(pool, GOLDEN), pool.connect("other")
    pool.fault.set(hold=["flush"])
    written(WRITES, disk)
    other.write(0, b"o" * 4096)
    flush = other.submit(Op.FLUSH)
    wait_until(lambda: pool.fault["held"], "the flush")
    expected = written([*WRITES, AGAIN], disk)
    pool.fault.release()
    other.finish([flush])
    assert disk.read(0, 3 * CLUSTER) == expected[: 3 * CLUSTER]


def test_acknowledged_writes_survive_kills_and_are_then_saved(killed):
    expected = written([*WRITES, AGAIN])
    killed.adopt(readonly=True)
    assert killed.contents("vm") == expected
    kill(killed.rig)
    (old,) = logs(killed.rig)
    killed.adopt()
    wait_until(lambda: not old.exists(), "the notes to be saved")
    assert on_drive(killed) == expected


def after_repair(pool, *words):
    """The store is refused, and opens when its losses have been accepted."""
    with refused(-errno.EUCLEAN, "--repair", *words):
        pool.adopt()
    pool.client.bdev_lvol_check_lvstore(bdev_name="base", repair=True)
    pool.client.bdev_examine("base")
    return pool.contents("vm")


def test_a_drive_that_has_lost_a_write_shows_only_what_can_be_verified(killed):
    patch(killed.path, killed.path.read_bytes().index(b"c" * 512), b"another's data")
    assert after_repair(killed, "may have lost 2 writes") == written(WRITES[:1])


@pytest.mark.parametrize("writes", [WRITES, [*WRITES, AGAIN]], ids=["log", "checkpoint"])
def test_after_the_drive_has_failed_no_note_is_believed(start_rig, writes):
    pool = Pool(start_rig(*ONE_CORE), faulty=True)
    pool.create("other")
    disk, other = clone_of(pool, GOLDEN), pool.connect("other")
    pool.fault.set(hold=["flush"])
    written(writes, disk)
    for data in (b"x", b"y"):
        other.write(0, data * 4096)
    pool.fault.set(hold=[], fail=["write", "flush"])
    assert disk.run(Op.FLUSH).status == IOERR
    (log,) = logs(pool.rig)
    wait_until(lambda: log.read_bytes()[13], "a flush to fail")
    kill(pool.rig)
    patch(pool.path, pool.path.read_bytes().index(b"y" * 4096), b"another's data")
    kept = [write for write in WRITES if AGAIN not in writes or write[0] != CLUSTER]
    assert after_repair(pool, "may have lost") == written(kept)
    assert pool.contents("other") == bytes(MIB)


@pytest.mark.parametrize("fate", ["gone", "another's", "short"])
def test_without_its_notes_a_store_opens_only_after_a_repair(killed, fate):
    (log,) = logs(killed.rig)
    if fate == "gone":
        log.unlink()
    elif fate == "short":
        os.truncate(log, 4096)
    else:
        log.chmod(0o666)
    assert after_repair(killed, "socket folder") == written(WRITES[:1])


def test_a_store_that_was_changed_elsewhere_ignores_its_old_notes(killed, start_rig):
    elsewhere = start_rig(*ONE_CORE)
    elsewhere.bdev("base", "uring", filename=str(killed.path))
    elsewhere.rpc("bdev_lvol_check_lvstore", bdev_name="base", repair=True)
    elsewhere.daemon.stop()
    killed.adopt()
    assert killed.contents("vm") == written(WRITES[:1])


def test_after_a_reboot_a_store_opens_without_its_notes(killed, start_rig, tmp_path):
    later = start_rig(*ONE_CORE, prefix=another_boot(tmp_path))
    later.daemon.client.bdev_examine(later.bdev("base", "uring", filename=str(killed.path)))
    assert later.daemon.client.bdev_lvol_read("pool/vm", 0, MIB) == written(WRITES[:1])


def test_a_copy_leaves_its_original_s_notes_alone(start_rig):
    pool = Pool(rig := start_rig(*ONE_CORE), faulty=True)
    disk = clone_of(pool, GOLDEN)
    pool.fault.set(hold=["flush"])
    expected = written(WRITES, disk)
    shutil.copy(pool.path, copy := rig.file("copy"))
    pool.client.bdev_examine(rig.bdev("copy", "uring", filename=str(copy)), copy_as="other")
    assert pool.client.bdev_lvol_read("other/vm", 0, MIB) == written(WRITES[:1])
    kill(rig)
    pool.adopt()
    assert pool.contents("vm") == expected


def test_an_idle_store_does_not_need_its_notes(start_rig):
    pool = Pool(rig := start_rig(*ONE_CORE))
    expected = written([*WRITES, AGAIN], clone_of(pool, GOLDEN))
    (log,) = logs(rig)
    wait_until(lambda: log.read_bytes()[12] == 0, "the log to be emptied")
    kill(rig)
    assert (logs(rig), on_drive(pool)) == ([], expected)
    pool.attach()
    assert pool.contents("vm") == expected


def test_a_clean_stop_leaves_no_notes(start_rig):
    pool = Pool(rig := start_rig(*ONE_CORE))
    expected = written([*WRITES, AGAIN], clone_of(pool, GOLDEN))
    rig.daemon.stop()
    assert (logs(rig), on_drive(pool)) == ([], expected)
