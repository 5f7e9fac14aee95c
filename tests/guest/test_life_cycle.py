"""Disks grow, the daemon restarts and the guest reboots, and the data stays right."""

import contextlib
import json
import operator
import os

import pytest

from guest.rig import MIB, Export, GuestDisk, booted, iostat, sparse_file
from ringway_vm import Disk
from ringway_vm.fio import Fio
from support.daemon import Daemon
from support.waiting import DEADLINE, wait_until

# The load writes no block twice, so that a lost write cannot hide. It must not run out of disk.
LOAD_MIB = 4096
BACKLOG = 64
RESTARTS = 3
RINGS = {"split": "uring", "packed": "aio"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("disks")


def write_config(folder):
    """Each kind of ring has a plain disk, and one whose requests can be held."""
    bdevs, controllers = [], []

    def add(calls, method, **params):
        calls.append({"method": method, "params": params})

    for ring, backend in RINGS.items():
        for name, file, size_mib in ((ring, ring, LOAD_MIB), (f"{ring}-base", f"{ring}-held", 4)):
            filename = str(sparse_file(folder / file, size_mib))
            add(bdevs, f"bdev_{backend}_create", name=name, filename=filename, block_size=512)
        add(bdevs, "test_fault_create", name=f"{ring}-held", base_bdev=f"{ring}-base")
        for name in (ring, f"{ring}-held"):
            params = {"ctrlr": name, "dev_name": name, "packed_ring": ring == "packed"}
            add(controllers, "vhost_create_blk_controller", **params)
    subsystems = [
        {"subsystem": "bdev", "config": bdevs},
        {"subsystem": "vhost_blk", "config": controllers},
    ]
    (folder / "config.json").write_text(json.dumps({"subsystems": subsystems}))
    return folder / "config.json"


@pytest.fixture(scope="module")
def daemon(folder):
    with contextlib.closing(Daemon("-c", write_config(folder))) as daemon:
        yield daemon.start()
        print(daemon.log())
    for ring in RINGS:
        (folder / ring).unlink()


@pytest.fixture(scope="module")
def exports(daemon, folder):
    return {
        name: Export(name, Disk(daemon.socket(name), 2, packed=ring == "packed"), folder / name)
        for ring in RINGS
        for name in (ring, f"{ring}-held")
    }


@pytest.fixture(scope="module")
def guest(exports):
    with booted(exports.values()) as guest:
        yield guest


@pytest.fixture
def disks(guest, exports):
    return [GuestDisk(guest, exports[ring]) for ring in RINGS]


def writes(daemon, disks):
    return [iostat(daemon, disk.export)["num_write_ops"] for disk in disks]


@contextlib.contextmanager
def verified_load(daemon, guest, disks):
    """Runs fio on all disks. Yields a function that waits until each has made progress."""

    def progress():
        def made():
            assert fio.job.running(), fio.job.wait()
            return all(map(operator.gt, writes(daemon, disks), goals))

        goals = [count + 8 * BACKLOG for count in writes(daemon, disks)]
        wait_until(made, "fio to make progress on each disk")

    for disk in disks:
        guest.run(f"blkdiscard --force {disk.path}", DEADLINE)
    paths = [disk.path for disk in disks]
    fio = Fio(guest, *paths, size_mib=LOAD_MIB, verify_backlog=BACKLOG)
    try:
        progress()
        yield progress
    finally:
        # This waits for every request, so one that was lost runs into the deadline.
        fio.stop(DEADLINE)


def test_disks_grow_under_load(daemon, guest, disks):
    with verified_load(daemon, guest, disks) as progress:
        for disk in disks:
            assert disk.size() == LOAD_MIB * MIB
            sparse_file(disk.export.file, LOAD_MIB + 4)
            daemon.rpc(f"bdev_{RINGS[disk.export.name]}_rescan", name=disk.export.name)
        wait_until(
            lambda: all(disk.size() == (LOAD_MIB + 4) * MIB for disk in disks),
            "the guest to see the new sizes",
        )
        progress()
    for disk in disks:
        disk.verify(size_mib=4, offset_mib=LOAD_MIB)


@pytest.mark.parametrize("end", [Daemon.stop, Daemon.kill], ids=["sigterm", "sigkill"])
def test_the_daemon_restarts_under_load(daemon, guest, disks, end):
    with verified_load(daemon, guest, disks) as progress:
        for _ in range(RESTARTS):
            end(daemon)
            daemon.start()
            progress()
    for disk in disks:
        assert disk.attribute("inflight").split() == ["0", "0"]


def test_writes_in_flight_at_a_sigkill_are_recovered(daemon, guest, exports):
    def wait_held(disk, count):
        fault = {"name": disk.export.name}
        wait_until(lambda: daemon.rpc("test_fault_get", **fault)["held"] == count, "a held write")

    disks = [GuestDisk(guest, exports[f"{ring}-held"]) for ring in RINGS]
    data = os.urandom(4 * 65536)
    (guest.shared / "data").write_bytes(data)
    writers = []
    for disk in disks:
        daemon.rpc("test_fault_set", name=disk.export.name, hold=["write"])
        for block in range(4):
            write = f"dd if=/shared/data of={disk.path} oflag=direct bs=64k count=1"
            writers.append(guest.start(f"taskset -c {block % 2} {write} skip={block} seek={block}"))
            wait_held(disk, block + 1)
        # Reads overtake the writes and wrap each ring, so only the in-flight record has them now.
        for cpu in range(2):
            guest.run(f"taskset -c {cpu} dd if={disk.path} of=/dev/null iflag=direct count=150")
        assert disk.export.read(0, len(data)) == bytes(len(data))

    daemon.kill()
    daemon.start()

    for writer in writers:
        writer.wait()
    for disk in disks:
        assert disk.export.read(0, len(data)) == data
        assert iostat(daemon, disk.export)["num_write_ops"] == 4
        disk.verify(size_mib=2)


@pytest.mark.parametrize("orderly", [True, False], ids=["reboot", "reset-under-load"])
def test_the_guest_starts_again(daemon, guest, disks, orderly):
    boot_id = "cat /proc/sys/kernel/random/boot_id"
    first_boot = guest.run(boot_id).stdout
    for disk in disks:
        guest.run(f"echo written before | dd of={disk.path} conv=fsync")

    if orderly:
        guest.reboot()
    else:
        before = writes(daemon, disks)
        Fio(guest, *(disk.path for disk in disks), size_mib=1024, offset_mib=8)
        wait_until(lambda: all(map(operator.gt, writes(daemon, disks), before)), "fio to start")
        guest.reset()

    assert guest.run(boot_id).stdout != first_boot
    for disk in (GuestDisk(guest, disk.export) for disk in disks):
        assert guest.run(f"head -n 1 {disk.path}").stdout == "written before\n"
        disk.verify(size_mib=4)
