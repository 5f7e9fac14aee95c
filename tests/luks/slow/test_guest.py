"""A real guest boots from an encrypted volume and rides through a kill, and dm-crypt reads that."""

import os
import shutil

from guest.rig import MIB, Export, await_writes, booted, sparse_file
from luks.vault import Vault, qemu_luks
from ringway_vm import Disk, Machine
from ringway_vm.bootdisk import write_boot_disk
from ringway_vm.fio import Fio
from support.nbd import tool


def served(vault, name):
    vault.client.vhost_create_blk_controller(name, f"pool/{name}")
    return Export(f"pool/{name}", Disk(vault.daemon.socket(name), queues=2))


def test_a_guest_boots_survives_a_kill_and_leaves_no_plaintext(start_rig, tmp_path):
    vault = Vault(start_rig("--state-dir", tmp_path / "state"), size=512 * MIB)
    write_boot_disk(boot := tmp_path / "boot", Machine())
    free_mib = boot.stat().st_size // MIB
    sparse_file(boot, free_mib + 32)
    vault.rig.bdev("image", "uring", filename=str(boot))
    vault.create("vm", f"{free_mib + 32}M", "--from-bdev", "image")
    vault.create("data", "8M", "--block-size", "4K")
    vm, data, secret = served(vault, "vm"), served(vault, "data"), os.urandom(12).hex()

    with booted([vm, data], boot_disk=vm.disk) as guest:
        device = guest.device(vm.disk)
        assert int(guest.run(f"blockdev --getsize64 {device}").stdout) == (free_mib + 32) * MIB
        guest.run(f"modprobe ext4; mkfs.ext4 -q {guest.device(data.disk)}")
        guest.run(f"mount {guest.device(data.disk)} /mnt")
        busy = {"size_mib": 8, "offset_mib": free_mib + 16, "time_based": 1, "runtime": 600}
        fio = Fio(guest, device, verify_backlog=64, **busy)
        for round_ in range(2):
            await_writes(vault.daemon, [vm], fio, count=100)
            guest.run(f"seq -f {secret}%g 9999 >/mnt/{secret}{round_}; sync -f /mnt")
            vault.daemon.kill()
            vault.daemon.start()
        await_writes(vault.daemon, [vm], fio, count=100)
        assert fio.stop().verified_bytes > 0
        guest.run(f"dd if=/mnt/{secret}0 of={device} bs=1M seek={free_mib} conv=fsync; umount /mnt")

        # The kernel's dm-crypt reads the LUKS2 volume's export, with its sectors of 4 KiB.
        vault.volume("snapshot", "pool/data", "kept")
        vault.volume("export", "pool/kept", guest.shared / "data.luks")
        shutil.copy(vault.key, guest.shared / "key")
        guest.run("modprobe -a loop dm-crypt xts ecb aes_generic; cp /shared/data.luks /tmp")
        guest.run("DM_DISABLE_UDEV=1 cryptsetup open --key-file /shared/key /tmp/data.luks data")
        guest.run("mount /dev/mapper/data /mnt")
        guest.run(f"seq -f {secret}%g 9999 | cmp - /mnt/{secret}1")

    vault.volume("snapshot", "pool/vm", "last")
    vault.volume("export", "pool/last", image := tmp_path / "vm.luks")
    *options, opening = qemu_luks(image, vault.key)
    tool("qemu-img", "convert", *options, "--image-opts", opening, tmp_path / "plain")
    plain, drive = (tmp_path / "plain").read_bytes(), vault.drive.read_bytes()
    for text in (secret.encode(), b"SYSLINUX", b"HdrS\x0f\x02"):
        assert text in plain
        assert text not in drive
    sectors = {plain[at : at + 512] for at in range(0, len(plain), 512)} - {bytes(512)}
    assert sectors.isdisjoint(drive[at : at + 512] for at in range(0, len(drive), 512))
