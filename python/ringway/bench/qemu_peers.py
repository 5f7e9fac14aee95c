"""The two peers that use QEMU's block layer."""

import json
import stat
from pathlib import Path

from ringway.bench import host
from ringway.bench.errors import CannotRunError
from ringway.bench.target import NULL_DISK_BYTES, Target
from ringway.bench.work import Layout, Storage


def _check(layout: Layout) -> None:
    lacks = {
        "SCSI": layout.scsi,
        "volumes": layout.volumes,
        "RAM disks": layout.storage[0].kind == "ram",
    }
    for what, wanted in lacks.items():
        if wanted:
            raise CannotRunError(f"it has no {what}")
    if any(storage.kind in ("nvme", "rbd") for storage in layout.storage):
        raise CannotRunError("it is given only files and block devices")


def _file_node(name: str, engine: str) -> dict[str, object]:
    return {
        "driver": "host_device" if stat.S_ISBLK(Path(name).stat().st_mode) else "file",
        "filename": name,
        "aio": "io_uring" if engine == "uring" else "native",
        "cache": {"direct": True},
        "locking": "off",
    }


def _export(vm: int, socket: Path) -> str:
    return f"vhost-user-blk,id=vm{vm},node-name=vm{vm},addr.type=unix,addr.path={socket}"


def _disk_arguments(layout: Layout, vm: int) -> list[str]:
    """A node with the name vmN."""
    storage, arguments = layout.storage_of(vm), []
    node: dict[str, object] = {"driver": "null-co", "size": NULL_DISK_BYTES, "read-zeroes": False}
    if storage.kind == "file":
        file = _file_node(storage.name, storage.engine)
        offset, size = layout.extent(vm)
        node = {"driver": "raw", "offset": offset, "size": size, "file": file}
    if layout.iops_limit:
        arguments += ["--object", f"throttle-group,id=limit{vm},x-iops-total={layout.iops_limit}"]
        node = {"driver": "throttle", "throttle-group": f"limit{vm}", "file": node}
    node |= {"node-name": f"vm{vm}", "read-only": not storage.writable}
    return [*arguments, "--blockdev", json.dumps(node)]


class StorageDaemon(Target):
    name = "qsd"
    # It can sleep through a SIGTERM that comes just after SIGCONT, and has nothing to save.
    grace_seconds = 1

    @classmethod
    def locate(cls) -> Path:
        return host.need("qemu-storage-daemon")

    def serve(self, layout: Layout) -> None:
        _check(layout)
        if layout.packed:
            raise CannotRunError("it has no packed rings")
        command = []
        threads = len(self.cpus) if len(self.cpus) > 1 else 0
        for thread in range(threads):
            command += ["--object", f"iothread,id=thread{thread}"]
        for vm, socket in enumerate(self.sockets(layout.vms)):
            export = _export(vm, socket)
            export += ",writable=on" if layout.storage_of(vm).writable else ""
            export += f",iothread=thread{vm % threads}" if threads else ""
            command += [*_disk_arguments(layout, vm), "--export", export]
        self._start(command)

    def serve_overlay(self, image: Path, backing: Storage) -> None:
        """Serve a qcow2 image, on a raw backing file, as the only disk."""
        below = {"driver": "raw", "file": _file_node(backing.name, backing.engine)}
        node = {"driver": "qcow2", "node-name": "vm0", "backing": below}
        node["file"] = _file_node(str(image), backing.engine)
        export = _export(0, *self.sockets(1)) + ",writable=on"
        self._start(["--blockdev", json.dumps(node), "--export", export])

    def serve_luks(self, image: str, key_file: str, engine: str) -> None:
        """Serve a LUKS image in the page cache as the only disk."""
        file = _file_node(image, engine) | {"cache": {"direct": False}}
        file["aio"] = "io_uring" if engine == "uring" else "threads"
        node = {"driver": "luks", "node-name": "vm0", "key-secret": "key", "file": file}
        secret = f"secret,id=key,file={key_file.replace(',', ',,')}"
        export = _export(0, *self.sockets(1)) + ",writable=on"
        self._start(["--object", secret, "--blockdev", json.dumps(node), "--export", export])

    def _start(self, arguments: list[str]) -> None:
        # It writes this file once it listens.
        pidfile = self.folder / "pid"
        command = [str(self.program), "--pidfile", str(pidfile), *arguments]
        self._launch(command, pidfile.exists, cpus=self.cpus)


class VirtioBlk(Target):
    name = "virtio-blk"
    needs_guests = True

    @classmethod
    def locate(cls) -> Path:
        return host.need("qemu-system-x86_64")

    def serve(self, layout: Layout) -> None:
        _check(layout)
        self.notes.add("an I/O thread for each VM, on the target's CPUs")

    def guest_arguments(self, layout: Layout, vm: int) -> list[str]:
        device = f"virtio-blk-pci,drive=vm{vm},iothread=disk,num-queues=1,queue-size=512"
        device += ",packed=on" if layout.packed else ""
        return ["-object", "iothread,id=disk", *_disk_arguments(layout, vm), "-device", device]
