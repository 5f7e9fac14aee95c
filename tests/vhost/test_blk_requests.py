"""What each virtio-blk request does, and the status that it gets (virtio 1.2, section 5.2.6)."""

import os

import pytest

from support.blk import IOERR, OK, SECTOR, UNMAP, UNSUPP, UNTOUCHED, BlkFeature, Op, extent
from support.memory import KIB, MIB

SECTORS = 4 * MIB // SECTOR
RANGE_OPS = [Op.DISCARD, Op.WRITE_ZEROES]


def on_range(disk, op, sector, size):
    """Run any of the four requests that name a range, and return its status."""
    if op in RANGE_OPS:
        return disk.run(op, 0, extent(sector, size // SECTOR)).status
    if op == Op.WRITE:
        return disk.run(op, sector, b"w" * size).status
    return disk.run(op, sector, read=size).status


@pytest.mark.parametrize("block_size", [512, 4096])
def test_sectors_are_512_bytes_whatever_the_block_size(rig, packed, block_size):
    disk = rig.disk("uring", block_size=block_size, packed=packed)
    data = os.urandom(8 * KIB)
    disk.write(24, data)
    assert rig.file().read_bytes() == (bytes(24 * SECTOR) + data).ljust(4 * MIB, b"\0")
    assert disk.read(32, 4 * KIB) == data[4 * KIB :]
    disk.verify(SECTORS - block_size // SECTOR, block_size)


@pytest.mark.parametrize("name", ["d", "exactly-20-character", "a-name-of-more-than-20-bytes"])
def test_serial_is_the_bdev_name_cut_or_padded_to_20_bytes(rig, name):
    rig.export("vm0", rig.bdev(name))
    request = rig.connect().run(Op.GET_ID, read=20, in_sizes=[7, 14])
    assert (request.status, request.used_length) == (OK, 21)
    assert request.data == name.encode()[:20].ljust(20, b"\0")


def test_serial_stays_inside_a_short_buffer(rig):
    request = rig.disk().run(Op.GET_ID, read=3)
    assert (request.status, request.data) in [(OK, b"vm0"), (IOERR, UNTOUCHED * 3)]


@pytest.mark.parametrize("op", [2, 3, 7, 10, 14, 99, 0x10000, 0xFFFF_FFFF])
def test_unknown_request_is_unsupported(rig, op):
    disk = rig.disk()
    assert disk.run(op).status == UNSUPP
    assert disk.run(op, 0, b"x" * SECTOR, read=SECTOR).status == UNSUPP
    assert disk.read(0, SECTOR) == bytes(SECTOR)


@pytest.mark.parametrize("op", [Op.READ, Op.WRITE, *RANGE_OPS], ids=lambda op: op.name)
def test_range_outside_the_disk_fails(rig, op):
    disk = rig.disk()
    disk.write(0, b"k" * KIB)
    disk.write(SECTORS - 2, b"k" * KIB)
    # The last three come back into range if a multiplication or a sum overflows.
    for sector in (SECTORS - 1, SECTORS, 1 << 32, 1 << 55, (1 << 55) - 1, (1 << 64) - 1):
        assert on_range(disk, op, sector, KIB) == IOERR, sector
    assert disk.read(0, KIB) == disk.read(SECTORS - 2, KIB) == b"k" * KIB
    assert on_range(disk, op, SECTORS - 2, KIB) == OK


@pytest.mark.parametrize("op", [Op.READ, Op.WRITE])
@pytest.mark.parametrize(
    ("block_size", "sector", "size"), [(512, 0, 513), (512, 0, 1), (4096, 1, 4096), (4096, 0, 512)]
)
def test_part_of_a_block_fails(rig, op, block_size, sector, size):
    disk = rig.disk(block_size=block_size)
    assert on_range(disk, op, sector, size) == IOERR
    assert disk.read(0, 8 * KIB) == bytes(8 * KIB)


def test_request_with_no_data_is_answered(rig):
    disk = rig.disk("uring")
    for request in [(Op.READ,), (Op.WRITE,), *((op, 0, extent(0, 0)) for op in RANGE_OPS)]:
        assert disk.run(*request).status in (OK, IOERR)
    disk.verify()


@pytest.mark.parametrize(
    ("op", "flags"), [(Op.DISCARD, UNMAP), (Op.DISCARD, 2), (Op.WRITE_ZEROES, 1 << 31)]
)
def test_unknown_range_flag_is_unsupported(rig, op, flags):
    disk = rig.disk()
    disk.write(0, b"k" * SECTOR)
    assert disk.run(op, 0, extent(0, 1, flags)).status == UNSUPP
    assert disk.read(0, SECTOR) == b"k" * SECTOR


@pytest.mark.parametrize("op", RANGE_OPS)
def test_anything_but_one_range_fails(rig, op):
    disk = rig.disk()
    disk.write(0, b"k" * KIB)
    for payload in (b"", extent(0, 1)[:15], extent(0, 1) + extent(1, 1)):
        assert disk.run(op, 0, payload).status in (IOERR, UNSUPP)
    assert disk.read(0, KIB) == b"k" * KIB


def test_read_only_controller_changes_nothing(rig):
    rig.file(size=4 * MIB).write_bytes(b"k" * KIB)
    rig.serve(kind="uring", readonly=True)
    disk = rig.connect()
    assert disk.offered & BlkFeature.RO
    assert on_range(disk, Op.WRITE, 0, KIB) == IOERR
    for op in RANGE_OPS:
        assert on_range(disk, op, 0, KIB) in (IOERR, UNSUPP)
    assert disk.read(0, KIB) == b"k" * KIB
    disk.flush()


def test_read_only_binds_a_driver_that_ignores_the_feature(rig):
    rig.serve(readonly=True)
    assert on_range(rig.connect(without=BlkFeature.RO), Op.WRITE, 0, KIB) == IOERR


def test_device_error_fails_that_request_alone(rig, packed):
    fault = rig.serve_faulty()
    disk = rig.connect(packed=packed)
    requests = {
        "read": (Op.READ, 0, b"", SECTOR),
        "write": (Op.WRITE, 0, bytes(SECTOR)),
        "flush": (Op.FLUSH,),
        "discard": (Op.DISCARD, 0, extent(0, 8)),
        "write_zeroes": (Op.WRITE_ZEROES, 0, extent(0, 8)),
    }
    for failing in requests:
        fault.set(fail=[failing])
        posted = {name: disk.submit(*request) for name, request in requests.items()}
        statuses = {name: disk.wait(request).status for name, request in posted.items()}
        assert statuses == dict.fromkeys(requests, OK) | {failing: IOERR}


def test_flush_waits_for_the_device_and_holds_nothing_up(rig):
    fault = rig.serve_faulty()
    disk = rig.connect()
    fault.set(hold=["flush"])
    flush = disk.submit(Op.FLUSH)
    fault.wait_held(1)
    disk.verify()
    assert not disk.is_done(flush)
    fault.release()
    disk.finish([flush])
    assert (fault["flush"], fault["fua_writes"]) == (1, 0)


def test_write_through_controller_makes_every_write_durable(rig):
    fault = rig.serve_faulty(write_through=True)
    disk = rig.connect()
    assert not disk.offered & (BlkFeature.FLUSH | BlkFeature.CONFIG_WCE)
    for sector in range(3):
        disk.verify(sector)
    assert fault["write"] == fault["fua_writes"] == 3


def test_write_through_follows_the_driver_that_has_no_flush(rig):
    """Firmware often lacks flush, and the kernel that follows on the same connection has it."""
    fault = rig.serve_faulty()
    disk = rig.connect(without=BlkFeature.FLUSH)
    disk.verify()
    assert fault["fua_writes"] == 1
    disk.stop_queue(0)
    disk.features |= BlkFeature.FLUSH.value
    disk.start()
    disk.verify()
    assert (fault["write"], fault["fua_writes"]) == (2, 1)
