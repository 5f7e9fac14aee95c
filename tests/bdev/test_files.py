"""uring and aio bdevs on files and on kernel block devices."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import without_io_uring
from support.blk import IOERR, SECTOR, UNMAP, Op, extent
from support.host import device_flushes, loop_device, mounted
from support.memory import KIB, MIB
from support.rig import FILE_KINDS, INVALID_PARAMS, refused


@pytest.fixture(params=FILE_KINDS)
def kind(request):
    return request.param


def open_flags(daemon, path):
    for number in daemon.descriptors_for(path):
        yield int(Path(f"/proc/{daemon.pid}/fdinfo/{number}").read_text().split()[3], 8)


def test_block_device_is_served_with_direct_io(rig, kind):
    with loop_device(rig.file("image", 4 * MIB), 4096) as device:
        rig.rpc(f"bdev_{kind}_create", name="disk", filename=device)
        bdev = rig.describe("disk")
        assert (bdev["block_size"], bdev["num_blocks"]) == (4096, 1024)
        assert any(flags & os.O_DIRECT for flags in open_flags(rig.daemon, device))

        rig.export("vm0", "disk")
        disk = rig.connect()
        model = bytearray(os.urandom(64 * KIB))
        disk.write(0, model, out_sizes=[16] + [SECTOR] * 128, indirect=True)
        for sector, flags in ((8, 0), (24, UNMAP)):
            disk.finish([disk.submit(Op.WRITE_ZEROES, 0, extent(sector, 8, flags))])
            model[sector * SECTOR : (sector + 8) * SECTOR] = bytes(4096)
        disk.finish([disk.submit(Op.DISCARD, 0, extent(128, 128))])
        assert disk.read(0, 64 * KIB, skew=3) == model
        disk.flush()
        assert rig.file("image").read_bytes()[: 64 * KIB] == model


def test_block_device_grows(rig, kind):
    with loop_device(rig.file("image", 4 * MIB)) as device:
        rig.bdev("disk", kind, filename=device)
        rig.file("image", 6 * MIB)
        subprocess.run(["losetup", "--set-capacity", device], check=True)
        rig.rpc(f"bdev_{kind}_rescan", name="disk")
        assert rig.describe("disk")["num_blocks"] == 6 * MIB // SECTOR


@pytest.mark.parametrize("write_through", [False, True])
def test_flush_and_write_through_reach_the_drive(rig, kind, write_through):
    """The loop driver has a volatile cache and no FUA, so the kernel flushes it for both."""
    with loop_device(rig.file("image", 4 * MIB)) as device:
        rig.rpc(
            "bdev_split_create", base_bdev=rig.bdev("disk", kind, filename=device), split_count=2
        )
        rig.export("vm0", "diskp1", write_through=write_through)
        disk = rig.connect()
        for request in [
            {"op": Op.WRITE, "payload": bytes(4096)},
            {"op": Op.WRITE, "payload": bytes(4096), "skew": 1},
            {"op": Op.WRITE_ZEROES, "payload": extent(0, 8)},
        ]:
            before = device_flushes(device)
            disk.finish([disk.submit(**request)])
            if not write_through:
                assert request["op"] != Op.WRITE or device_flushes(device) == before
                disk.flush()
            assert device_flushes(device) > before, request["op"]


def test_full_file_system_fails_the_write_alone(rig, kind):
    with mounted("tmpfs", rig.folder / "small", "-t", "tmpfs", "-o", "size=1m") as folder:
        image = folder / "image"
        image.touch()
        os.truncate(image, 4 * MIB)
        rig.export("vm0", rig.bdev("disk", kind, filename=str(image)))
        disk = rig.connect()
        disk.verify()
        # The kernel takes part of this one, which must not pass for success.
        assert disk.run(Op.WRITE, 8, b"k" * 2 * MIB).status == IOERR
        disk.verify()
        disk.finish([disk.submit(Op.WRITE_ZEROES, 0, extent(0, 8))])
        assert disk.read(0, 4096) == bytes(4096)


def test_read_beyond_a_file_that_was_cut_fails(rig, kind):
    disk = rig.disk(kind)
    rig.file(size=MIB)
    assert disk.run(Op.READ, 2048 - 8, read=8 * KIB).status == IOERR
    assert disk.run(Op.READ, 4096, read=8 * KIB).status == IOERR
    disk.verify()


def test_odd_tail_of_a_file_is_left_alone(rig, kind):
    rig.bdev("disk", kind, MIB + 1000, 4096)
    assert rig.describe("disk")["num_blocks"] == 256
    assert rig.file("disk").stat().st_size == MIB + 1000


def test_read_only_bdev(rig, kind):
    rig.bdev("disk", kind, readonly=True)
    modes = {flags & os.O_ACCMODE for flags in open_flags(rig.daemon, rig.file("disk"))}
    assert modes == {os.O_RDONLY}
    assert rig.describe("disk")["supported_io_types"]["write"] is False
    rig.export("vm0", "disk", readonly=True)
    disk = rig.connect()
    assert disk.run(Op.WRITE, 0, b"k" * SECTOR).status == IOERR
    assert disk.read(0, SECTOR) == bytes(SECTOR)


def test_unusable_file_is_refused(rig, kind):
    os.mkfifo(rig.folder / "fifo")
    rig.file("empty", 0)
    for name, code in [
        ("absent", -2),
        (".", INVALID_PARAMS),
        ("fifo", INVALID_PARAMS),
        ("empty.img", INVALID_PARAMS),
    ]:
        with refused(code, rig.folder / name):
            rig.bdev("disk", kind, filename=str(rig.folder / name))
    assert not (rig.folder / "absent").exists()
    assert rig.bdev_names() == []


def test_deleting_keeps_the_file_and_closes_it(rig, kind):
    rig.disk(kind).write(0, b"k" * SECTOR)
    rig.rpc(f"bdev_{kind}_delete", name="vm0-disk", force=True)
    assert rig.file().read_bytes()[:SECTOR] == b"k" * SECTOR
    assert not list(open_flags(rig.daemon, rig.file()))


def test_aio_serves_a_host_that_forbids_io_uring(start_rig):
    rig = start_rig(prefix=[sys.executable, "-I", without_io_uring.__file__])
    with refused(-1, "io_uring", "bdev_aio_create"):
        rig.bdev("disk", "uring")
    disk = rig.disk("aio")
    disk.verify()
    disk.finish([disk.submit(op, 0, extent(0, 8)) for op in (Op.DISCARD, Op.WRITE_ZEROES)])
    disk.flush()
    assert disk.read(0, 4096) == bytes(4096)
