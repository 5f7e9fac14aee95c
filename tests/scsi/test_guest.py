"""Linux and firmware on SCSI disks."""

import hashlib
import re

import pytest

from guest.rig import MIB, sparse_file
from ringway_vm import Guest, Machine, ScsiController
from ringway_vm.bootdisk import write_boot_disk
from ringway_vm.fio import Fio
from ringway_vm.kernel import guest_kernel
from support.waiting import wait_until

COMPLAINT = re.compile(r"error, dev sd|is not a head|out of range|BUG:|WARNING:")
RING_PACKED = 34


def counters(rig, bdev):
    return rig.rpc("bdev_get_iostat", name=bdev)["bdevs"][0]


def test_both_rings_and_changes_under_load(scsi, rig):
    controllers = {}
    for name in ("split", "packed"):
        scsi.create(name, packed_ring=name == "packed")
        scsi.add(rig.bdev(name, "uring", 16 * MIB), ctrlr=name)
        controllers[name] = ScsiController(rig.daemon.socket(name), 2, packed=name == "packed")

    with Guest(Machine(disks=list(controllers.values()))) as guest:
        devices = {name: guest.scsi_device(each) for name, each in controllers.items()}
        Fio(guest, *devices.values(), size_mib=8, bsrange="4k-256k").wait()
        for name, device in devices.items():
            seen = guest.run(f"dd if={device} iflag=direct bs=1M | md5sum").stdout.split()[0]
            assert seen == hashlib.md5(rig.file(name).read_bytes()).hexdigest()
            bits = guest.run(f"cat /sys/block/{device[5:]}/device/../../../features").stdout
            assert bits[RING_PACKED] == str(int(name == "packed"))

        load = Fio(guest, *devices.values(), size_mib=8, loops=10000, verify_backlog=16, iodepth=4)
        before = counters(rig, "packed")["num_read_ops"]
        wait_until(lambda: counters(rig, "packed")["num_read_ops"] > before + 100, "the load")
        for (name, controller), (target, lun) in zip(
            controllers.items(), [(0, 3), (254, 0)], strict=True
        ):
            scsi.add(rig.bdev("new", "uring", 4 * MIB), target, name, lun=lun)
            device = guest.scsi_device(controller, target, lun)
            rig.file("new", 8 * MIB)
            rig.rpc("bdev_uring_rescan", name="new")
            size = f"$(</sys/block/{device[5:]}/size)"
            guest.run(f"until [ {size} = {8 * MIB // 512} ]; do sleep 0.05; done")
            guest.run(f"echo {name} | dd of={device} bs=1M seek=7 conv=fsync")
            assert rig.file("new").read_bytes()[7 * MIB :].startswith(name.encode())
            assert not COMPLAINT.search(guest.console()), guest.console()
            scsi.remove(target, name, lun=lun)
            guest.run(f"while [ -e {device} ]; do sleep 0.05; done")
            rig.rpc("bdev_uring_delete", name="new")
        assert load.stop().verified_bytes

        guest.run(
            f"blkdiscard -f -l 1M {devices['split']}; blkdiscard -fz -l 1M {devices['packed']}"
        )
        assert counters(rig, "split")["bytes_unmapped"] == MIB
        assert rig.file("packed").read_bytes()[:MIB] == bytes(MIB)


@pytest.mark.parametrize("uefi", [False, True], ids=["seabios", "ovmf"])
def test_boot(scsi, rig, uefi):
    image = rig.file("boot")
    controller = ScsiController(rig.daemon.socket("vm0"), 2, packed=uefi)
    machine = Machine(disks=[controller], boot_disk=controller, uefi=uefi)
    write_boot_disk(image, machine)
    used_mib = image.stat().st_size // MIB
    scsi.create()
    scsi.add(rig.bdev("boot", "uring", filename=str(sparse_file(image, used_mib + 1))))

    with Guest(machine) as guest:
        assert counters(rig, "boot")["bytes_read"] > guest_kernel().vmlinuz.stat().st_size
        device = guest.scsi_device(controller)
        guest.run(f"echo booted | dd of={device} bs=1M seek={used_mib} conv=fsync")
        assert image.read_bytes()[used_mib * MIB :].startswith(b"booted")
