"""One Linux guest with a disk for each thing that vhost-user-blk can do."""

import contextlib
import os
import subprocess

import pytest

from guest.rig import MIB, Feature, GuestDisk, booted, export_bdev, export_file, iostat, sparse_file
from ringway_vm.fio import Fio
from support.daemon import Daemon
from support.waiting import wait_until

SIZE_MIB = 32
FILE_DISKS = {
    "uring-512-split": {},
    "uring-4k-packed": {"block_size": 4096, "packed": True},
    "aio-512-packed": {"backend": "aio", "packed": True, "event_idx": False},
    "aio-4k-split": {"backend": "aio", "block_size": 4096, "event_idx": False, "queue_size": 1024},
    "no-indirect-split": {"options": ["indirect_desc=off"]},
    "no-indirect-packed": {"options": ["indirect_desc=off"], "packed": True},
    "write-through": {"controller": {"write_through": True}},
    "read-only": {"controller": {"readonly": True}},
    "a-name-of-more-than-twenty-bytes": {},
}
BOTH_BACKENDS = ["uring-512-split", "aio-512-packed"]


@pytest.fixture(scope="module")
def daemon():
    with contextlib.closing(Daemon()) as daemon:
        yield daemon.start()


@pytest.fixture(scope="module")
def exports(daemon, tmp_path_factory):
    folder = tmp_path_factory.mktemp("disks")
    (folder / "read-only").write_bytes(os.urandom(MIB))
    exports = [
        export_file(daemon, sparse_file(folder / name, SIZE_MIB), **options)
        for name, options in FILE_DISKS.items()
    ]
    base = sparse_file(folder / "base", 2 * SIZE_MIB)
    daemon.rpc("bdev_uring_create", name="base", filename=str(base), block_size=512)
    parts = daemon.rpc("bdev_split_create", base_bdev="base", split_count=2)
    exports += [export_bdev(daemon, name, base, n * SIZE_MIB * MIB) for n, name in enumerate(parts)]
    for kind in ("malloc", "null"):
        daemon.rpc(f"bdev_{kind}_create", name=kind, num_blocks=SIZE_MIB * 256, block_size=4096)
        exports.append(export_bdev(daemon, kind))
    return {export.name: export for export in exports}


@pytest.fixture(scope="module")
def guest(exports):
    with booted(exports.values(), modules=["ext4"], kernel_arguments=["hugepages=16"]) as guest:
        yield guest


@pytest.fixture
def disk(guest, exports, name):
    return GuestDisk(guest, exports[name])


def write_random(disk, size_mib):
    data = os.urandom(size_mib * MIB)
    (disk.guest.shared / "data").write_bytes(data)
    disk.guest.run(f"dd if=/shared/data of={disk.path} bs=1M oflag=direct conv=fsync")
    assert disk.export.read(0, len(data)) == data
    return data


@pytest.mark.parametrize(
    ("name", "block_size", "indirect"),
    [
        ("uring-512-split", 512, True),
        ("uring-4k-packed", 4096, True),
        ("aio-512-packed", 512, True),
        ("aio-4k-split", 4096, True),
        ("no-indirect-split", 512, False),
        ("no-indirect-packed", 512, False),
        ("malloc", 4096, True),
    ],
)
def test_fio_verifies(disk, block_size, indirect):
    assert int(disk.attribute("queue/logical_block_size")) == block_size
    assert (Feature.INDIRECT_DESC in disk.features()) == indirect
    disk.verify(bsrange=f"{block_size}-32k")


def test_the_parts_of_a_split_bdev_stay_apart(guest, exports):
    first, second = (GuestDisk(guest, exports[name]) for name in ("basep0", "basep1"))
    assert first.size() == second.size() == SIZE_MIB * MIB
    data = write_random(second, 1)
    first.verify(size_mib=4, offset_mib=SIZE_MIB - 4)
    assert second.export.read(0, MIB) == data
    second.assert_matches_file(1)


@pytest.mark.parametrize("name", ["uring-512-split", "uring-4k-packed"])
def test_ext4_is_made_used_and_checked(guest, disk):
    data = os.urandom(3 * MIB + 17)
    (guest.shared / "data").write_bytes(data)
    guest.run(f"""
        mkfs.ext4 -q -F -b 4096 {disk.path}
        mount -t ext4 {disk.path} /mnt
        cp /shared/data /mnt/data
        for n in {{1..100}}; do echo $n >/mnt/small$n; done
        umount /mnt
        blockdev --flushbufs {disk.path}
        e2fsck -f -n {disk.path}
        mount -t ext4 -o ro {disk.path} /mnt
        cmp /shared/data /mnt/data
        umount /mnt
    """)
    read = ["/sbin/debugfs", "-R", "cat data", disk.export.file]
    assert subprocess.run(read, capture_output=True, check=True).stdout == data


@pytest.mark.parametrize("name", BOTH_BACKENDS)
def test_discard_frees_its_range_only(daemon, guest, disk):
    assert Feature.DISCARD in disk.features()
    data = write_random(disk, 4)
    unmapped = iostat(daemon, disk.export)["bytes_unmapped"]
    guest.run(f"blkdiscard --force --offset 1M --length 2M {disk.path}")
    assert iostat(daemon, disk.export)["bytes_unmapped"] == unmapped + 2 * MIB
    with disk.export.file.open("rb") as file:
        assert os.lseek(file.fileno(), MIB, os.SEEK_DATA) == 3 * MIB
    assert disk.export.read(0, MIB) == data[:MIB]
    assert disk.export.read(3 * MIB, MIB) == data[3 * MIB :]


@pytest.mark.parametrize("name", [*BOTH_BACKENDS, "basep1"])
def test_write_zeroes_clears_its_range_only(guest, disk):
    assert Feature.WRITE_ZEROES in disk.features()
    data = write_random(disk, 2)
    start, length = 3 * 512, MIB + 512
    # Unlike blkdiscard --zeroout, this never falls back on ordinary writes.
    guest.run(f"fallocate --punch-hole --offset {start} --length {length} {disk.path}")
    assert disk.export.read(0, 2 * MIB) == data[:start] + bytes(length) + data[start + length :]
    disk.assert_matches_file(2)


@pytest.mark.parametrize("name", ["malloc", "a-name-of-more-than-twenty-bytes"])
def test_the_serial_is_the_name_cut_to_20_bytes(disk, name):
    assert disk.attribute("serial") == name[:20]


@pytest.mark.parametrize("name", ["read-only"])
def test_a_read_only_disk_is_read_and_not_written(guest, disk):
    assert Feature.RO in disk.features()
    data = disk.export.read(0, MIB)
    write = guest.run(f"dd if=/dev/zero of={disk.path} bs=4k count=1 oflag=direct", check=False)
    assert write.status != 0
    assert disk.export.read(0, MIB) == data
    disk.assert_matches_file(1)


@pytest.mark.parametrize(
    ("name", "mode"), [("uring-512-split", "write back"), ("write-through", "write through")]
)
def test_the_guest_sees_the_cache_mode_and_cannot_change_it(guest, disk, mode):
    def flushes():
        return int(disk.attribute("stat").split()[15])

    assert Feature.CONFIG_WCE not in disk.features()
    other = "write through" if mode == "write back" else "write back"
    assert guest.run(f"echo {other} >{disk.sysfs}/cache_type", check=False).status != 0
    assert disk.attribute("cache_type") == disk.attribute("queue/write_cache") == mode

    before = flushes()
    write_random(disk, 1)
    assert (flushes() > before) == (mode == "write back")


@pytest.mark.parametrize("name", BOTH_BACKENDS)
def test_a_request_of_8_mib_arrives_whole(daemon, guest, disk):
    guest.run(f"echo 8192 >{disk.sysfs}/queue/max_sectors_kb")
    before = iostat(daemon, disk.export)
    # Only on hugepages does such a buffer have few enough segments.
    Fio(guest, disk.path, size_mib=16, bs="8m", iodepth=1, iomem="shmhuge").wait()
    after = iostat(daemon, disk.export)
    for count, size in (("num_write_ops", "bytes_written"), ("num_read_ops", "bytes_read")):
        assert (after[count] - before[count], after[size] - before[size]) == (2, 16 * MIB)
    disk.assert_matches_file(16)


@pytest.mark.parametrize("name", BOTH_BACKENDS)
def test_coalescing_loses_no_interrupt(daemon, disk, name):
    coalesce = "vhost_controller_set_coalescing"
    daemon.rpc(coalesce, ctrlr=name, delay_base_us=500, iops_threshold=100)
    try:
        (controller,) = daemon.rpc("vhost_get_controllers", name=name)
        assert controller["delay_base_us"] == 500
        disk.verify(size_mib=4, bsrange="4k-4k")
        # At depth 1, no later completion can make up for an interrupt that was held back.
        Fio(disk.guest, disk.path, size_mib=1, bs="4k", iodepth=1).wait()
    finally:
        daemon.rpc(coalesce, ctrlr=name, delay_base_us=0, iops_threshold=100)


@pytest.mark.parametrize("name", ["null"])
def test_a_null_disk_grows(daemon, guest, disk):
    assert disk.size() == SIZE_MIB * MIB
    daemon.rpc("bdev_null_resize", name="null", new_size=2 * SIZE_MIB)
    wait_until(lambda: disk.size() == 2 * SIZE_MIB * MIB, "the guest to see the new size")
    guest.run(f"dd if=/dev/zero of={disk.path} bs=1M seek={SIZE_MIB} count=1 oflag=direct")
    assert iostat(daemon, disk.export)["bytes_written"] == MIB
