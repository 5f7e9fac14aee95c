"""Disk images that SeaBIOS or OVMF boots into the same Linux as a direct boot does."""

import shutil
import tempfile
from pathlib import Path

from . import host
from .errors import GuestError
from .initramfs import build_initramfs
from .kernel import guest_kernel
from .machine import Machine, quote

_OVMF_CODE = Path("/usr/share/OVMF/OVMF_CODE_4M.fd")
_OVMF_VARIABLES = Path("/usr/share/OVMF/OVMF_VARS_4M.fd")
_SYSTEMD_BOOT = Path("/usr/lib/systemd/boot/efi/systemd-bootx64.efi")
_SPARE_BYTES = 16 << 20


def _installed(path: Path) -> Path:
    if not path.exists():
        raise GuestError(f"{path} is missing; `scripts/install-packages test` installs it")
    return path


def uefi_arguments(folder: Path) -> list[str]:
    """Returns QEMU's arguments for OVMF, with a private copy of its variables in `folder`."""
    variables = shutil.copyfile(_installed(_OVMF_VARIABLES), folder / "ovmf-variables")
    return [
        *("-drive", f"if=pflash,format=raw,readonly=on,file={_installed(_OVMF_CODE)}"),
        *("-drive", f"if=pflash,format=raw,file={quote(variables)}"),
    ]


def write_boot_disk(image: Path, machine: Machine) -> None:
    """Creates a FAT image with the machine's Linux, and syslinux or systemd-boot to start it."""
    kernel = guest_kernel()
    command_line = machine.kernel_command_line()
    files = {"vmlinuz": kernel.vmlinuz.read_bytes(), "initrd": build_initramfs(kernel, machine)}
    if machine.uefi:
        entry = f"linux /vmlinuz\ninitrd /initrd\noptions {command_line}\n"
        files["loader/entries/linux.conf"] = entry.encode()
        files["EFI/BOOT/BOOTX64.EFI"] = _installed(_SYSTEMD_BOOT).read_bytes()
    else:
        entry = f"default linux\nlabel linux\nlinux vmlinuz\ninitrd initrd\nappend {command_line}\n"
        files["syslinux.cfg"] = entry.encode()

    size_mib = (sum(map(len, files.values())) + _SPARE_BYTES) >> 20
    host.run("mkfs.fat", "-C", image, str(size_mib * 1024))
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        host.run("mcopy", "-s", "-i", image, *Path(folder).iterdir(), "::")
    if not machine.uefi:
        host.run("syslinux", "--install", image)
