"""Where an SPDK store is read from. Nothing here can write to it."""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from ringway import locks
from ringway.client import Client
from ringway.errors import RefusedError
from ringway.images.transfer import Transfer, transferring
from ringway.units import round_up


class Source(Protocol):
    name: str
    size: int

    def read(self, view: memoryview, offset: int) -> None:
        """Fill `view`, which is not empty. Any thread."""

    def check_still(self) -> None:
        """Raise RefusedError if another program may have written to it since it was opened."""


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return (status.st_rdev,) if stat.S_ISBLK(status.st_mode) else (status.st_dev, status.st_ino)


def _writers(fd: int) -> Iterator[str]:
    """SPDK takes no lock, so its descriptor is the only sign. Root sees those of all users."""
    wanted = _identity(os.fstat(fd))
    ending = "/" + Path(f"/proc/self/fd/{fd}").readlink().name
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError), os.scandir(process / "fd") as links:
            for link in links:
                with suppress(OSError):
                    # The name comes first, since stat() on another's file could hang. In a
                    # container, a device may have any name.
                    path = os.readlink(link)
                    if (
                        (path.endswith(ending) or path.startswith("/dev/"))
                        and link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR
                        and _identity(link.stat()) == wanted
                    ):
                        yield f"{(process / 'comm').read_text().strip()!r} (pid {process.name})"


class _File:
    def __init__(self, path: Path, fd: int) -> None:
        self.name, self._fd = str(path), fd
        self.size = os.lseek(fd, 0, os.SEEK_END)
        self._modified = os.fstat(fd).st_mtime_ns
        # SPDK's writes have gone round the page cache, which may hold older ones.
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def read(self, view: memoryview, offset: int) -> None:
        try:
            count = os.preadv(self._fd, [view], offset)
        except OSError as error:
            raise RefusedError(f"{self.name}: byte {offset}: {error.strerror}") from error
        if count < len(view):
            raise RefusedError(f"{self.name} ends before byte {offset + len(view)}")

    def check_still(self) -> None:
        if writer := next(_writers(self._fd), None):
            raise RefusedError(f"{writer} has {self.name} open for writing; stop SPDK first")
        status = os.fstat(self._fd)
        if stat.S_ISREG(status.st_mode) and status.st_mtime_ns != self._modified:
            raise RefusedError(f"{self.name} was written to during the import; run it again")


@contextmanager
def from_path(path: Path) -> Iterator[Source]:
    """A file or a block device."""
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode) and not stat.S_ISBLK(mode):
            raise RefusedError(f"{path} is neither a regular file nor a block device")
        with locks.reading(path) as fd:
            source = _File(path, fd)
            source.check_still()
            yield source
    except OSError as error:
        raise RefusedError(f"{path}: {error.strerror or error}") from error


class _Bdev:
    def __init__(self, name: str, transfer: Transfer) -> None:
        self.name, self.size = f"bdev '{name}'", transfer.size
        self._transfer, self._lock = transfer, threading.Lock()

    def read(self, view: memoryview, offset: int) -> None:
        block = self._transfer.block_size
        skew = offset % block
        is_aligned = not skew and len(view) % block == 0
        whole = view if is_aligned else memoryview(bytearray(round_up(skew + len(view), block)))
        with self._lock:
            self._transfer.handle.read(whole, offset - skew)
        if not is_aligned:
            view[:] = whole[skew : skew + len(view)]

    def check_still(self) -> None:
        """The daemon keeps writers off for as long as the job lasts."""
        self._transfer.check()


@contextmanager
def from_bdev(client: Client, name: str) -> Iterator[Source]:
    """A bdev of the daemon, such as a part of a split, a stripe or a drive on vfio-pci."""
    with transferring(client, client.bdev_export(name), None) as transfer:
        yield _Bdev(name, transfer)
