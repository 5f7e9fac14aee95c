"""No two writers ever share a disk."""

import fcntl
import os
import subprocess

import pytest

from support.blk import SECTOR
from support.host import loop_device, mounted
from support.memory import MIB
from support.rig import FILE_KINDS, refused

file_kinds = pytest.mark.parametrize("kind", FILE_KINDS)


@pytest.mark.parametrize(("first", "second"), [(False, False), (False, True), (True, False)])
def test_writer_shares_a_bdev_with_no_one(rig, first, second):
    rig.bdev("disk")
    assert not rig.describe("disk")["claimed"]
    rig.export("vm0", "disk", readonly=first)
    assert rig.describe("disk")["claimed"]
    before = rig.state()
    with refused(-16, "disk", "vm0"):
        rig.export("vm1", "disk", readonly=second)
    with refused(-16, "disk", "vm0"):
        rig.rpc("bdev_split_create", base_bdev="disk", split_count=2)
    assert rig.state() == before
    rig.rpc("vhost_delete_controller", ctrlr="vm0")
    rig.export("vm1", "disk", readonly=second)


def test_read_only_controllers_share_a_bdev(rig):
    rig.file("disk", MIB).write_bytes(b"k" * SECTOR)
    rig.bdev("disk", "uring")
    for name in ("vm0", "vm1", "vm2"):
        rig.export(name, "disk", readonly=True)
        assert rig.connect(name).read(0, SECTOR) == b"k" * SECTOR


def test_split_claims_its_base(rig):
    rig.rpc("bdev_split_create", base_bdev=rig.bdev("disk"), split_count=2)
    with refused(-16, "disk"):
        rig.export("vm0", "disk")
    rig.rpc("bdev_split_delete", base_bdev="disk")
    rig.export("vm0", "disk")


@file_kinds
def test_file_is_locked_under_every_name(rig, kind):
    rig.bdev("disk", "uring")
    image = rig.file("disk")
    os.link(image, rig.folder / "hard")
    os.symlink(image, rig.folder / "soft")
    for path in (image, rig.folder / "hard", rig.folder / "soft"):
        for readonly in (False, True):
            with refused(-16, path):
                rig.bdev("twin", kind, filename=str(path), readonly=readonly)
    # A refused attempt opens and closes the file, which would drop a POSIX lock.
    with image.open("r+b") as other, pytest.raises(BlockingIOError):
        fcntl.lockf(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    rig.rpc("bdev_uring_delete", name="disk")
    rig.bdev("twin", kind, filename=str(image))


def test_read_only_bdevs_share_a_file(rig):
    image = str(rig.file("image", MIB))
    for kind in FILE_KINDS:
        rig.bdev(kind, kind, filename=image, readonly=True)
    with refused(-16, image):
        rig.bdev("writer", "uring", filename=image)


def test_lock_holds_between_daemons_and_ends_with_a_kill(rig, start_rig):
    other = start_rig()
    other.bdev("disk", "aio")
    with refused(-16, rig.file("disk")):
        rig.bdev("disk", "uring")
    other.daemon.kill()
    rig.bdev("disk", "uring")


@file_kinds
def test_file_that_qemu_has_locked_is_refused(rig, kind):
    """QEMU takes read locks on single bytes from 100 on, even when it writes."""
    with rig.file("disk", 4 * MIB).open("rb") as image:
        fcntl.lockf(image, fcntl.LOCK_SH, 2, 100)
        with refused(-16, image.name):
            rig.bdev("disk", kind, filename=image.name)


@file_kinds
def test_mounted_device_is_refused(rig, kind):
    image = rig.file("image", 8 * MIB)
    with loop_device(image) as device:
        subprocess.run(["mkfs.ext4", "-q", device], check=True)
        with mounted(device, rig.folder / "mount"):
            for path in (device, str(image)):
                with refused(-16, path, "mounted"):
                    rig.bdev("disk", kind, filename=path)
        assert rig.bdev_names() == []


@file_kinds
def test_served_device_cannot_be_taken_by_another(rig, kind):
    with loop_device(rig.file("image", MIB)) as device:
        rig.bdev("disk", kind, filename=device)
        with refused(-16, device):
            rig.bdev("twin", kind, filename=device)
        # This is the claim that mount and mkfs make.
        with pytest.raises(OSError, match="busy"):
            os.open(device, os.O_RDONLY | os.O_EXCL)


def test_stopping_with_a_bdev_between_a_base_and_its_parts(start_rig):
    rig = start_rig()
    for name in ("base", "between"):
        rig.bdev(name)
    assert rig.rpc("bdev_split_create", base_bdev="base", split_count=2) == ["basep0", "basep1"]
    rig.daemon.stop()
