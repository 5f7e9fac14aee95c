"""SeaBIOS and OVMF load Linux from a Ringway disk."""

import pytest

from guest.rig import MIB, GuestDisk, booted, export_file, iostat, sparse_file
from ringway_vm import Machine
from ringway_vm.bootdisk import write_boot_disk
from ringway_vm.kernel import guest_kernel


@pytest.mark.parametrize("uefi", [False, True], ids=["seabios", "ovmf"])
def test_firmware_starts_one_queue_of_eight_and_the_kernel_two(daemon, tmp_path, uefi):
    image = tmp_path / "boot"
    write_boot_disk(image, Machine(uefi=uefi))
    used_mib = image.stat().st_size // MIB
    # Firmware knows split rings only, so the ring's layout changes along with its address.
    export = export_file(daemon, sparse_file(image, used_mib + 8), queues=8, packed=uefi)

    with booted([export], boot_disk=export.disk, uefi=uefi) as guest:
        assert iostat(daemon, export)["bytes_read"] > guest_kernel().vmlinuz.stat().st_size
        assert (guest.run("test -d /sys/firmware/efi", check=False).status == 0) == uefi
        GuestDisk(guest, export).verify(offset_mib=used_mib)
