"""The drives and images that the user names, and the scratch file. Here writes are allowed."""

import os
import re
import shutil
import stat
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ringway.bench import host, nvme_tcp
from ringway.bench.daemons import Ringway
from ringway.bench.errors import BenchmarkError, CannotRunError
from ringway.bench.perf import Perf
from ringway.bench.settings import Settings
from ringway.bench.work import MIB, Layout, Storage
from ringway.errors import RpcError

PRECONDITION_PASSES = 2
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", re.IGNORECASE)


def _identity(name: str) -> object:
    """The same for all names of one drive."""
    if name.startswith(nvme_tcp.SCHEME):
        return nvme_tcp.parse(name)
    if name.startswith("rbd:") or _PCI_ADDRESS.fullmatch(name):
        return name if name.startswith("rbd:") else name.lower()
    try:
        found = os.stat(name)
    except OSError as error:
        raise BenchmarkError(
            f"{name}: {error.strerror}; give a file, a block device, a PCI address such as "
            "0000:01:00.0, or for --remote rbd:POOL/IMAGE or tcp://IP_ADDRESS:PORT/NQN"
        ) from None
    if not (stat.S_ISBLK(found.st_mode) or stat.S_ISREG(found.st_mode)):
        raise BenchmarkError(f"{name} is neither a file nor a block device")
    return found.st_rdev if stat.S_ISBLK(found.st_mode) else (found.st_dev, found.st_ino)


def _parse(name: str, settings: Settings, engine: str) -> Storage:
    writable = _identity(name) in map(_identity, [*settings.destroy, *settings.precondition])
    if name.startswith(nvme_tcp.SCHEME):
        return nvme_tcp.storage(name, writable)
    if _PCI_ADDRESS.fullmatch(name):
        return Storage("nvme", name.lower(), writable, real=True)
    if not name.startswith("rbd:"):
        return Storage("file", os.path.abspath(name), writable, real=True, engine=engine)
    if not (image := re.fullmatch(r"rbd:([^/]+)/([^/]+)", name)):
        raise BenchmarkError(f"{name}: write a Ceph image as rbd:POOL/IMAGE")
    rbd: dict[str, object] = {"pool_name": image[1], "rbd_name": image[2], "block_size": 512}
    # Opened for writing, an image is locked, and its earlier holder may be shut out.
    rbd["read_only"] = not writable
    given: dict[str, object] = {"user_id": settings.rbd_user, "config": dict(settings.rbd_config)}
    given["config_file"] = settings.rbd_config_file and str(settings.rbd_config_file.absolute())
    rbd |= {key: value for key, value in given.items() if value}
    return Storage("rbd", name, writable, real=True, rbd=rbd)


def named(settings: Settings, engine: str) -> list[Storage]:
    """The drives, and then the remote storage if there is any. Nothing is opened."""
    names = [*settings.drives, *filter(None, [settings.remote])]
    identities = [_identity(name) for name in names]
    for index, name in enumerate(names):
        if identities[index] in identities[:index]:
            raise BenchmarkError(f"{name} is named twice")
    for name in settings.drives:
        if name.startswith(("rbd:", nvme_tcp.SCHEME)):
            raise BenchmarkError(f"{name} is no local drive: give it as --remote")
    for flag in ("destroy", "precondition"):
        for name in getattr(settings, flag):
            if _identity(name) not in identities:
                raise BenchmarkError(f"--{flag} names {name}, which is no --drive or --remote")
    return [_parse(name, settings, engine) for name in names]


def probe(storage: Storage, daemon: Ringway) -> Storage:
    """Learn its size. ringwayd also refuses what is mounted or in use, which the peers do not."""
    with daemon:
        daemon.start(Layout((storage,)))
        if storage.kind == "rbd" and "bdev_rbd_create" not in daemon.methods:
            raise BenchmarkError(f"{storage.name}: this ringwayd was built without Ceph")
        try:
            (bdev,) = daemon.client.bdev_get_bdevs(daemon.open(storage, "probe"))
        except RpcError as error:
            raise BenchmarkError(f"cannot use {storage.name}: {error.message}") from None
    if storage.kind == "tcp":
        storage = replace(storage, nsid=bdev["driver_specific"]["nvme"][0]["ns_data"]["id"])
    return replace(storage, size_bytes=bdev["num_blocks"] * bdev["block_size"])


def wants_preconditioning(storage: Storage, settings: Settings) -> bool:
    return _identity(storage.name) in map(_identity, settings.precondition)


def precondition(
    storage: Storage, daemon: Ringway, perf: Perf, cpu: int, say: Callable[[str], None]
) -> None:
    with daemon:
        daemon.start(Layout((storage,)))
        daemon.client.vhost_create_blk_controller("vm0", daemon.open(storage, "drive"))
        for number in range(1, PRECONDITION_PASSES + 1):
            size = f"{storage.size_bytes // MIB:,} MiB"
            say(f"preconditioning {storage.name}, {size}: pass {number} of {PRECONDITION_PASSES}")
            perf.fill("vhost", cpu, storage.size_bytes, *daemon.sockets(1))


def check_folder(folder: Path, mib: int) -> None:
    """It must be on a drive, and have room to spare for a file of that size."""
    kind, _ = host.file_system(folder)
    if kind in ("tmpfs", "ramfs"):
        raise CannotRunError(f"{kind} is in memory: give a --folder that is on a drive")
    if (free := shutil.disk_usage(folder).free // MIB) < 2 * mib:
        raise CannotRunError(f"a file of {mib} MiB is too much for the {free} MiB free in --folder")


def scratch_file(folder: Path, mib: int, engine: str) -> Storage:
    """Written in full, since a read of a hole never reaches the drive."""
    check_folder(folder, mib)
    path, block = folder / "scratch", os.urandom(MIB)
    with path.open("wb") as file:
        for _ in range(mib):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        kind, _ = host.file_system(folder)
        raise CannotRunError(f"{kind} has no direct I/O: give another --folder") from None
    return Storage("file", str(path), size_bytes=mib * MIB, engine=engine)


def choose_engine(perf: Perf, folder: Path, cpu: int) -> str:
    """io_uring, unless this host forbids it."""
    (path := folder / "probe").write_bytes(bytes(MIB))
    try:
        perf.run("bdev", [cpu], "--count=1", f"uring:{path}")
    except BenchmarkError:
        return "aio"
    return "uring"
