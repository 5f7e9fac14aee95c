"""What a first write costs, and what becomes of it in a crash."""

import os
import random
import shutil

import pytest

from lvol.pool import CLUSTER, Pool, patch, sector
from lvol.reader import Reader
from support.blk import IOERR, Op
from support.memory import KIB, MIB
from support.rig import INVALID_PARAMS, refused
from support.waiting import wait_until

# test_memory_log.py has what differs with a memory log.
DAEMON_OPTIONS = {"tmpfs": False}


def clone_of(pool, data):
    pool.load("golden", data)
    pool.client.bdev_lvol_set_read_only("pool/golden")
    pool.client.bdev_lvol_clone("pool/golden", "vm")
    return pool.connect("vm")


def traffic(rig):
    (counts,) = rig.rpc("bdev_get_iostat", name="base")["bdevs"]
    return counts["bytes_read"], counts["bytes_written"]


def copy_before_checkpoint(pool, disk, writes):
    """The drive as a kill would leave it, with these writes only in the log."""
    pool.fault.set(hold=["flush"])
    for at, data in writes.items():
        disk.write(at // 512, data)
    shutil.copy(pool.path, copy := pool.rig.file("copy"))
    pool.fault.release()
    pool.detach()
    shutil.copy(copy, pool.path)


def test_a_first_write_copies_nothing_and_waits_for_no_flush(rig):
    pool = Pool(rig, faulty=True)
    disk = clone_of(pool, b"g" * MIB)
    read, written = traffic(rig)
    pool.fault.set(hold=["flush"])
    for cluster in range(16):
        disk.write(sector(cluster) + 8, b"n" * 4096)
    assert traffic(rig) == (read, written + 16 * (4096 + 512))
    pool.fault.release()
    assert disk.read(0, 12 * KIB) == b"g" * 4096 + b"n" * 4096 + b"g" * 4096


def test_an_acknowledged_first_write_is_on_the_drive_for_any_host(rig):
    pool = Pool(rig, faulty=True)
    writes = {4096: b"a" * 4096, CLUSTER - 512: b"b" * 1024, 2 * CLUSTER: b"c" * CLUSTER}
    expected = bytearray(b"g" * MIB)
    copy_before_checkpoint(pool, clone_of(pool, bytes(expected)), writes)
    for at, data in writes.items():
        expected[at : at + len(data)] = data
    assert Reader(pool.path).contents()["vm"] == expected
    pool.adopt(readonly=True)
    assert pool.contents("vm") == expected


def test_an_intent_whose_data_was_lost_shows_nothing_of_the_cluster(rig):
    pool = Pool(rig, faulty=True)
    copy_before_checkpoint(pool, clone_of(pool, b"g" * MIB), {0: b"a" * 8192, 8192: b"b" * 4096})
    patch(pool.path, pool.path.read_bytes().index(b"a" * 8192) + 4096, b"another's data")
    pool.adopt()
    assert pool.contents("vm")[:16384] == b"g" * 8192 + b"b" * 4096 + b"g" * 4096


def test_a_buffer_that_changes_during_a_write_does_not_undo_it(rig):
    pool = Pool(rig, faulty=True)
    disk = clone_of(pool, b"g" * MIB)
    pool.fault.set(hold=["write", "flush"])
    request = disk.submit(Op.WRITE, 0, b"a" * 4096)
    pool.fault.wait_held(2)
    disk.memory.write(request.chain[1].address, b"b" * 512)
    pool.fault.set(hold=["flush"])
    disk.finish([request])
    copy_before_checkpoint(pool, disk, {})
    pool.adopt()
    assert pool.contents("vm")[512:4096] == b"a" * 3584


def test_a_second_write_waits_until_the_first_is_in_the_tables(rig):
    pool = Pool(rig, faulty=True)
    disk = clone_of(pool, b"g" * MIB)
    pool.fault.set(hold=["flush"])
    disk.write(0, b"a" * 4096)
    second = disk.submit(Op.WRITE, 0, b"b" * 512)
    pool.fault.wait_held(1)
    disk.verify(8)
    assert (disk.is_done(second), disk.read(0, 512)) == (False, b"a" * 512)
    pool.fault.release()
    disk.finish([second])
    assert disk.read(0, 1024) == b"b" * 512 + b"a" * 512


def test_small_appends_do_not_wait_for_a_checkpoint_in_each_part(rig):
    pool = Pool(rig, faulty=True)
    disk = clone_of(pool, b"g" * MIB)
    flushes, data = pool.fault["flush"], os.urandom(CLUSTER)
    for at in range(0, CLUSTER, 2048):
        disk.write(at // 512, data[at : at + 2048])
    # A checkpoint in each of the 16 parts would take 32.
    assert pool.fault["flush"] - flushes <= 12
    assert disk.read(0, CLUSTER + 512) == data + b"g" * 512


def test_two_volumes_that_are_written_in_order_each_get_adjacent_clusters(rig):
    pool = Pool(rig, clusters=256)
    for name in "ab":
        pool.create(name)
    disks = [pool.connect(name) for name in "ab"]
    for cluster in range(16):
        for disk in disks:
            disk.write(sector(cluster), b"x" * 4096)
    pool.detach()
    places = Reader(pool.path).places
    for layer in (1, 2):
        assert [places[layer, i + 1] - places[layer, i] for i in range(15)].count(1) >= 13


@pytest.mark.parametrize("kind", ["uring", "aio"])
def test_a_volume_of_512_byte_blocks_on_a_drive_of_4096(rig, kind):
    pool = Pool(rig, kind=kind, block_size=4096)
    with refused(INVALID_PARAMS, "block_size"):
        pool.client.bdev_lvol_create("pool", "odd", 1, block_size=520)
    pool.client.bdev_lvol_create("pool", "vm", 1, block_size=512)
    disk, chance, expected = pool.connect("vm"), random.Random(1), bytearray(MIB)
    assert (disk.geometry().blk_size, disk.geometry().physical_block_exp) == (512, 3)
    for turn in range(4):
        load = []
        for at in chance.sample(range(120 * 512, 184 * 512, 1536), 20):
            expected[at : at + 1536] = data = chance.randbytes(1536)
            load.append(disk.submit(Op.WRITE, at // 512, data))
        disk.finish(load)
        assert disk.read(119, 67 * 512) == expected[119 * 512 : 186 * 512]
        if turn == 1:
            pool.client.bdev_lvol_snapshot("pool/vm", "snap")
    pool.client.bdev_lvol_clone("pool/snap", "clone")
    pool.reopen()
    assert pool.contents("vm") == expected
    assert {volume["block_size"] for volume in pool.volumes().values()} == {512}


def test_a_request_in_more_segments_than_a_fragment_takes(rig):
    pool = Pool(rig)
    disk = clone_of(pool, golden := os.urandom(MIB))
    disk.write(8, b"n" * 4096)
    sizes = [1] * 200 + [12 * KIB - 200, 1]
    assert disk.read(0, 12 * KIB, in_sizes=sizes, indirect=True) == (
        golden[:4096] + b"n" * 4096 + golden[8192 : 12 * KIB]
    )


def test_a_failed_first_write_cannot_come_true_later(rig):
    pool = Pool(rig, faulty=True)
    disk = clone_of(pool, b"g" * MIB)
    disk.write(sector(1), b"a" * 4096)
    pool.fault.set(fail=["read"])
    assert disk.run(Op.WRITE, 0, b"b" * 512).status == IOERR
    pool.fault.release()
    reader = Reader(pool.path)
    assert not any(reader.image[reader.area(4)[0] :][:4096])
    assert reader.contents()["vm"][:512] == b"g" * 512


def test_an_idle_store_empties_its_log_into_the_tables(rig):
    pool = Pool(rig, faulty=True)
    disk = clone_of(pool, b"g" * MIB)
    flushes = pool.fault["flush"]
    disk.write(0, b"a" * 4096)
    wait_until(lambda: pool.fault["flush"] == flushes + 2, "a checkpoint")
    patch(pool.path, Reader(pool.path).area(4)[0], bytes(512))
    assert Reader(pool.path).contents()["vm"][:4097] == b"a" * 4096 + b"g"
