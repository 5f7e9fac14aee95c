"""The guest's initramfs: busybox, init.sh, and the modules and programs that a machine asks for.

It takes milliseconds to make, so each guest gets a fresh one.
"""

import re
import shlex
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from . import host
from .kernel import Kernel, decompress
from .machine import Machine, ScsiController

_AGENT_MODULES = ("virtio_pci", "virtio_console")
_SCSI_MODULES = ("virtio_scsi", "sd_mod", "sg")
_SHARING_MODULES = ("9pnet_virtio", "9p", "overlay")


def build_initramfs(kernel: Kernel, machine: Machine) -> bytes:
    files = {"init": b"#!/bin/busybox sh\n" + Path(__file__).with_name("init.sh").read_bytes()}
    for program in ("busybox", *machine.programs):
        files |= _program_files(program)

    modules = [*_AGENT_MODULES, *(_SHARING_MODULES if machine.host_root else ()), "virtio_blk"]
    if any(isinstance(disk, ScsiController) for disk in machine.disks):
        modules += _SCSI_MODULES
    commands = []
    for path, options in _load_order(kernel, [*modules, *machine.modules]).items():
        name = f"modules/{path.name.partition('.')[0]}.ko"
        files[name] = decompress(path.read_bytes())
        commands.append(f"insmod /{name} {options}\n")
    files["etc/load-modules"] = "".join(commands).encode()
    host_modules = shlex.quote(str(kernel.modules)) if machine.host_root else ""
    files["etc/settings"] = f"host_modules={host_modules}\n".encode()
    return b"".join(_archive(files))


def _program_files(program: str | Path) -> dict[str, bytes]:
    """Returns a program as bin/NAME, and the libraries that it links at their own paths."""
    path = host.find_program(program)
    content = path.read_bytes()
    files = {f"bin/{path.name}": content}
    if b"/ld-linux" in content[:4096]:
        for library in re.findall(r"(/\S+) \(0x", host.run("ldd", path).decode()):
            files[library.lstrip("/")] = Path(library).read_bytes()
    return files


def _load_order(kernel: Kernel, modules: Sequence[str]) -> dict[Path, str]:
    """Maps module files to their options, each after those that it depends on."""
    order: dict[Path, str] = {}
    for module in modules:
        listing = host.run(
            "modprobe",
            "--config=/dev/null",
            f"--dirname={kernel.root}",
            f"--set-version={kernel.modules.name}",
            "--show-depends",
            module.split()[0],
        ).decode()
        paths = [Path(p) for p in re.findall(r"^insmod (.+\.ko(?:\.\w+)?)", listing, re.MULTILINE)]
        for path in paths:
            order.setdefault(path, "")
        name, *options = module.split()
        for path in paths:
            if options and path.name.partition(".")[0].replace("-", "_") == name.replace("-", "_"):
                order[path] = " ".join(options)
    return order


def _archive(files: dict[str, bytes]) -> Iterator[bytes]:
    """Yields a cpio archive in the "newc" format."""
    folders = {str(folder) for name in files for folder in PurePosixPath(name).parents} - {"."}
    entries = [(folder, stat.S_IFDIR, b"") for folder in sorted(folders)]
    entries += [(name, stat.S_IFREG, content) for name, content in files.items()]
    for inode, (name, kind, content) in enumerate([*entries, ("TRAILER!!!", 0, b"")], 1):
        path = name.encode() + b"\0"
        fields = (inode, kind | 0o755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(path), 0)
        for part in (b"070701" + b"".join(b"%08X" % field for field in fields) + path, content):
            yield part
            yield bytes(-len(part) % 4)
