"""The guest's kernel: the distribution's package, unpacked in the cache and never installed."""

import fcntl
import functools
import gzip
import hashlib
import lzma
import platform
import re
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path

from . import host
from .errors import GuestError

# Debian's, then Ubuntu's.
_METAPACKAGES = ("linux-image-amd64", "linux-image-generic")
# Debian 12 has the kernel of Debian 13 beside its own.
_NEWER_METAPACKAGES = ("linux-image-6.12-amd64",)
_KERNEL_PART = re.compile(r"Depends: (linux-(?:image|binary|modules|modules-extra)-\d\S*)")


@dataclass(frozen=True)
class Kernel:
    """A folder with the kernel's images and lib/modules/VERSION."""

    root: Path

    @property
    def modules(self) -> Path:
        return next((self.root / "lib/modules").iterdir())

    @property
    def vmlinuz(self) -> Path:
        """The compressed image, which a boot loader takes."""
        return self.root / "vmlinuz"

    @property
    def quickest(self) -> Path:
        """The image for -kernel. An emulated CPU would spend seconds on decompression."""
        vmlinux = self.root / "vmlinux"
        return vmlinux if vmlinux.exists() else self.vmlinuz


def decompress(data: bytes) -> bytes:
    """Undoes whichever compression a distribution gave a kernel or a module."""
    if data.startswith(b"\xfd7zXZ"):
        return lzma.decompress(data)
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        return host.run("zstd", "--decompress", "--stdout", stdin=data)
    if data.startswith(b"\x1f\x8b"):
        return gzip.decompress(data)
    return data


@functools.cache
def guest_kernel(newer: bool = False) -> Kernel:
    """Returns the cached kernel, and makes it first if this file, its recipe, has changed.

    `newer` takes the distribution's later kernel, where it has two.
    """
    if platform.machine() != "x86_64":
        raise GuestError("a guest runs the host's programs, so the host must be x86-64")
    cache = host.cache_folder()
    name = f"kernel-{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]}"
    root = cache / (f"{name}-newer" if newer else name)
    if root.exists():
        return Kernel(root)
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            for stale in cache.glob("kernel-*"):
                if not stale.name.startswith(name):
                    shutil.rmtree(stale)
            work = cache / "kernel-unfinished"
            _build(work, newer).rename(root)
            shutil.rmtree(work)
    return Kernel(root)


def _build(work: Path, newer: bool) -> Path:
    root = work / "root"
    (root / "lib/modules").mkdir(parents=True)
    if shutil.which("apt-get"):
        for package in _download(work, newer):
            host.run("dpkg-deb", "--extract", package, work / "files")
        vmlinuz, modules = _find_kernel(work / "files")
        modules.rename(root / "lib/modules" / modules.name)
        vmlinuz = vmlinuz if vmlinuz.exists() else Kernel(root).modules / "vmlinuz"
    else:
        vmlinuz, modules = _find_kernel(Path("/"))
        shutil.copytree(modules, root / "lib/modules" / modules.name, symlinks=True)
    host.run("depmod", "--basedir", root, modules.name)
    image = vmlinuz.read_bytes()
    (root / "vmlinuz").write_bytes(image)
    if vmlinux := _pvh_image(image):
        (root / "vmlinux").write_bytes(vmlinux)
    return root


def _find_kernel(files: Path) -> tuple[Path, Path]:
    for modules in sorted([*files.glob("lib/modules/*"), *files.glob("usr/lib/modules/*")]):
        for vmlinuz in (files / f"boot/vmlinuz-{modules.name}", modules / "vmlinuz"):
            if vmlinuz.exists():
                return vmlinuz, modules
    raise GuestError(f"there is no kernel with modules under {files}")


def _download(work: Path, newer: bool) -> list[Path]:
    try:
        host.run("apt-get", "download", *_package_names([], newer), cwd=work)
    except GuestError:
        # The system's package lists are absent or old. Lists of our own need no root.
        (work / "lists/partial").mkdir(parents=True)
        private = ["-o", f"Dir::State::Lists={work}/lists", "-o", f"Dir::Cache={work}"]
        host.run("apt-get", *private, "update")
        host.run("apt-get", *private, "download", *_package_names(private, newer), cwd=work)
    return sorted(work.glob("*.deb"))


def _package_names(apt_options: list[str], newer: bool) -> list[str]:
    """Names the packages that hold the current kernel and all of its modules."""
    names: set[str] = set()
    wanted = set(_METAPACKAGES)
    if newer:
        known = host.run("apt-cache", *apt_options, "pkgnames", "linux-image-").decode().split()
        wanted = set(_NEWER_METAPACKAGES).intersection(known) or wanted
    while wanted:
        text = host.run("apt-cache", *apt_options, "depends", *wanted).decode()
        # An unsigned image is only an alternative to the signed one.
        wanted = {name for name in _KERNEL_PART.findall(text) if "unsigned" not in name} - names
        names |= wanted
    if not names:
        raise GuestError(f"apt knows no kernel package: tried {' and '.join(_METAPACKAGES)}")
    return sorted(names)


def _pvh_image(bzimage: bytes) -> bytes | None:
    """Returns the ELF file inside a bzImage, if QEMU can start it directly."""
    # The offsets are those of the kernel's x86 boot protocol. The payload ends with its own size.
    offset, length = struct.unpack_from("<II", bzimage, 0x248)
    start = (bzimage[0x1F1] + 1) * 512 + offset
    payload = bzimage[start : start + length]
    elf = decompress(payload if payload.startswith(b"\x1f\x8b") else payload[:-4])
    pvh_entry_note = struct.pack("<I", 18) + b"Xen\0"
    return elf if elf.startswith(b"\x7fELF") and pvh_entry_note in elf else None
