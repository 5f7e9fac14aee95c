"""The kernel's vhost-scsi, set up through configfs."""

import os
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ringway.bench import host
from ringway.bench.errors import CannotRunError
from ringway.bench.processes import uninterrupted
from ringway.bench.target import NULL_DISK_BYTES, Target
from ringway.bench.work import Layout

DEVICE = Path("/dev/vhost-scsi")
CONFIG = Path("/sys/kernel/config/target")
PAGE_BYTES = 4096


class VhostScsi(Target):
    """It serves SCSI whatever the layout says, since it has nothing else."""

    name = "vhost-scsi"
    needs_guests = True

    @classmethod
    def locate(cls) -> Path:
        if not (DEVICE.exists() and CONFIG.exists()):
            raise CannotRunError(
                f"there is no {DEVICE} or no {CONFIG}: mount configfs, and `modprobe vhost_scsi`"
            )
        if not os.access(CONFIG, os.W_OK):
            raise CannotRunError(f"it needs root, to write to {CONFIG}")
        return host.need("qemu-system-x86_64")

    def serve(self, layout: Layout) -> None:
        lacks = {"volumes": layout.volumes, "packed rings": layout.packed}
        for what, wanted in (lacks | {"rate limits": bool(layout.iops_limit)}).items():
            if wanted:
                raise CannotRunError(f"it has no {what}")
        if any(each.kind in ("nvme", "rbd") or not each.writable for each in layout.storage):
            raise CannotRunError("it takes only files and block devices that may be written")
        if layout.storage[0].kind == "ram":
            host.need_memory(layout.vms * (layout.disk_mib or 0))
        self.notes.add("always over SCSI; files through fileio with asynchronous direct I/O")
        if not (CONFIG / "vhost").exists():
            self._make(CONFIG / "vhost")
        self._names = [f"naa.5001405{secrets.token_hex(5)[:9]}" for _ in range(layout.vms)]
        for vm, name in enumerate(self._names):
            backstore = self._create_backstore(layout, vm)
            group = self._make(self._make(CONFIG / "vhost" / name) / "tpgt_1")
            (group / "nexus").write_text(name)
            link = self._make(group / "lun" / "lun_0") / "disk"
            self._undoably(partial(link.symlink_to, backstore), link.unlink)

    def guest_arguments(self, layout: Layout, vm: int) -> list[str]:
        queues = "num_queues=1,virtqueue_size=512,cmd_per_lun=512"
        return ["-device", f"vhost-scsi-pci,wwpn={self._names[vm]},{queues}"]

    def guest_extent(self, layout: Layout, vm: int) -> tuple[int, int] | None:
        """It cannot split a file, so each VM sees all of it."""
        return layout.extent(vm) if layout.storage_of(vm).kind == "file" else None

    def _create_backstore(self, layout: Layout, vm: int) -> Path:
        storage = layout.storage_of(vm)
        if storage.kind == "file":
            # With fd_async_io, I/O is direct. Without fd_buffered_io, each write would be synced.
            kind, control = "fileio", "fd_async_io=1,fd_buffered_io=1"
            control += f",fd_dev_name={storage.name},fd_dev_size={storage.size_bytes}"
        elif storage.kind == "ram":
            kind, control = "rd_mcp", f"rd_pages={layout.extent(vm)[1] // PAGE_BYTES}"
        else:
            kind, control = "rd_mcp", f"rd_pages={NULL_DISK_BYTES // PAGE_BYTES},rd_nullio=1"
        adapter = self._make(CONFIG / "core" / f"{kind}_{secrets.randbelow(1 << 31)}")
        backstore = self._make(adapter / "ringway-bench")
        (backstore / "control").write_text(control)
        (backstore / "enable").write_text("1")
        return backstore

    def _make(self, folder: Path) -> Path:
        self._undoably(folder.mkdir, folder.rmdir)
        return folder

    def _undoably(self, do: Callable[[], None], undo: Callable[[], None]) -> None:
        with uninterrupted():
            do()
            self._resources.callback(undo)
