#!/usr/bin/env python3
"""Measure logical volumes: opening after kill -9, memory, I/O against a split, and first writes.

The stores are sparse files in FOLDER, whose file system must allow one of 8 TiB. About 5 GiB of
space is used for a while.
"""

import argparse
import functools
import os
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from checkout import ROOT

from ringway import Client, RingwayError
from ringway.bench.daemons import Ringway
from ringway.bench.perf import Perf
from ringway.bench.processes import interruptible
from ringway.bench.stats import neighbour_ratios, spread
from ringway.bench.target import Target

MIB, GIB, TIB = 1 << 20, 1 << 30, 1 << 40
# The default geometry, in clusters of 1 MiB. See docs/volume-format.md.
HEADER, TABLE_SECTORS, SECTOR_OWNERS = 3, 2048, 62
GROUP = 1 + TABLE_SECTORS * SECTOR_OWNERS
RUN_CLUSTERS = 4


@contextmanager
def daemon(args: argparse.Namespace) -> Iterator[tuple[Target, Client]]:
    with Ringway(args.build / "ringwayd", args.cpus[:1]) as target:
        target.start()
        yield target, target.client


def sparse_file(path: Path, size: int) -> Path:
    with path.open("wb") as file:
        file.truncate(size)
    return path


@functools.cache
def crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [entry >> 1 ^ 0x82F63B78 * (entry & 1) for entry in table]
    return table


def with_crc(data: bytes) -> bytes:
    table, state = crc_table(), 0xFFFFFFFF
    for byte in data:
        state = table[state & 0xFF ^ byte] ^ state >> 8
    return data + struct.pack("<I", state ^ 0xFFFFFFFF)


def fill_table(path: Path, volumes: int, clusters_each: int) -> None:
    """Give the volumes all their clusters, a few each in turn, without the terabytes of writes."""
    owners = (
        struct.pack("<II", layer, index)
        for start in range(0, clusters_each, RUN_CLUSTERS)
        for layer in range(1, volumes + 1)
        for index in range(start, min(start + RUN_CLUSTERS, clusters_each))
    )
    with path.open("r+b") as file:
        store = file.read(32)[16:24]
        for number in range(-(-volumes * clusters_each // SECTOR_OWNERS)):
            if number % TABLE_SECTORS == 0:
                file.seek((HEADER + number // TABLE_SECTORS * GROUP) * MIB)
            entries = b"".join(next(owners, bytes(8)) for _ in range(SECTOR_OWNERS))
            file.write(with_crc(entries + store + struct.pack("<I", number)))
        file.flush()
        os.fsync(file.fileno())


def resident_mib(target: Target) -> float:
    pages = int(Path(f"/proc/{target.process.pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / MIB


def measure_open(args: argparse.Namespace, folder: Path, size: int, volumes: int) -> None:
    path, mib = sparse_file(folder / "store", size), size // MIB * 95 // 100 // volumes
    with daemon(args) as (target, client):
        client.bdev_lvol_create_lvstore(client.bdev_uring_create("base", path), "pool")
        for number in range(volumes):
            client.bdev_lvol_create("pool", f"v{number}", mib, thin_provision=True)
        target.process.kill()
    fill_table(path, volumes, mib)

    seconds, memory = [], []
    for _ in range(args.turns):
        with daemon(args) as (target, client):
            before, start = resident_mib(target), time.monotonic()
            client.bdev_uring_create("base", path)
            seconds.append(time.monotonic() - start)
            memory.append(resident_mib(target) - before)
            if [v["num_written_clusters"] for v in client.bdev_lvol_get_lvols()] != [mib] * volumes:
                raise target.failure("the store did not open with all its clusters")
            client.bdev_lvol_rename("pool/v0", "changed")
            client.bdev_lvol_rename("pool/changed", "v0")
            target.process.kill()
    tib = (size + volumes * mib * MIB) / TIB
    print(f"{size // GIB} GiB, 95% full, {volumes} volumes")
    print(f"  seconds to open: {spread(seconds, 3)}")
    print(f"  memory: {max(memory):.1f} MiB, {max(memory) / tib:.1f} a TiB of store and volumes")


def load(args: argparse.Namespace, target: Target, ctrlr: str, *flags: str) -> float:
    """Run ringway-perf, and return its IOPS."""
    perf, socket = Perf(args.build / "ringway-perf"), target.folder / ctrlr
    return float(perf.run("vhost", args.cpus[-1:], "--depth=32", *flags, socket)["total"]["iops"])


def measure_io(args: argparse.Namespace, folder: Path, kind: str) -> None:
    mib, timed = args.mib, (f"--time={args.seconds}", "--warmup=0.2")
    fill = ("--read-percent=0", "--sequential", "--block-size=1M")
    with daemon(args) as (target, client):
        for name, size in (("raw", mib * MIB), ("base", (4 * mib + 128) * MIB)):
            if kind == "null":
                client.bdev_null_create(name, size // 512, 512)
            else:
                client.bdev_uring_create(name, sparse_file(folder / name, size))
        client.vhost_create_blk_controller("split", client.bdev_split_create("raw", 1)[0])
        load(args, target, "split", *fill, f"--count={mib}")
        client.bdev_lvol_create_lvstore("base", "pool")
        for depth in (1, 100):
            name = f"depth-{depth}"
            client.bdev_lvol_create("pool", name, mib, thin_provision=True)
            client.vhost_create_blk_controller(name, f"pool/{name}")
            load(args, target, name, *fill, f"--count={mib}")
            for layer in range(1, depth):
                client.bdev_lvol_snapshot(f"pool/{name}", f"s{layer}")
                count = f"--count={max(mib // depth, 1)}"
                load(args, target, name, "--read-percent=0", count, f"--seed={layer}")

        for what, percent in (("reads", 100), ("writes", 0)):
            rates: dict[str, list[float]] = {"split": [], "depth-1": [], "depth-100": []}
            if percent == 0:
                load(args, target, "depth-100", *fill, f"--count={mib}")
            for _ in range(args.turns):
                for name, values in rates.items():
                    values.append(load(args, target, name, f"--read-percent={percent}", *timed))
            split = rates.pop("split")
            print(f"4 KiB random {what} on {kind}; the split's IOPS: {spread(split, 0)}")
            for name, values in rates.items():
                print(f"  {name} / split: {spread(neighbour_ratios(values, split), 3)}")


def measure_first_writes(args: argparse.Namespace, folder: Path) -> None:
    path, count = sparse_file(folder / "first", TIB), args.mib
    with daemon(args) as (target, client):
        client.bdev_lvol_create_lvstore(client.bdev_uring_create("base", path), "pool")
        for depth in (1, 32):
            name = f"vm{depth}"
            client.bdev_lvol_create("pool", name, 256 * 1024, thin_provision=True)
            client.vhost_create_blk_controller(name, f"pool/{name}")
            # With the same seed, the second round writes to the clusters that the first one did.
            for turn, what in enumerate(("a hole", "a snapshot's cluster")):
                flags = ("--read-percent=0", f"--count={count}", f"--depth={depth}", "--seed=1")
                rate = load(args, target, name, *flags)
                print(f"first 4 KiB writes to {what}, {depth} in flight: {rate:,.0f} a second")
                client.bdev_lvol_snapshot(f"pool/{name}", f"{name}-{turn}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER")
    add("--only", choices=["open", "io", "first"], help="one part (all)")
    add("--turns", type=int, default=7, help="turns of each measurement (7)")
    add("--seconds", type=float, default=1, help="length of a turn of I/O (1)")
    add("--mib", type=int, default=1024, help="size of the volumes that take I/O (1024)")
    add("--build", type=Path, default=ROOT / "build", help="the folder with Ringway's programs")
    args = parser.parse_args()
    args.cpus = sorted(os.sched_getaffinity(0))
    parts: list[tuple[str, Callable[[Path], None]]] = [
        ("open", lambda folder: measure_open(args, folder, 256 * GIB, 100)),
        ("open", lambda folder: measure_open(args, folder, 8 * TIB, 1000)),
        ("io", lambda folder: measure_io(args, folder, "file")),
        ("io", lambda folder: measure_io(args, folder, "null")),
        ("first", lambda folder: measure_first_writes(args, folder)),
    ]
    try:
        for name, measure in parts:
            if args.only in (None, name):
                with interruptible(), tempfile.TemporaryDirectory(dir=args.folder) as folder:
                    measure(Path(folder).resolve())
    except (RingwayError, OSError) as error:
        sys.exit(f"volumes.py: {error}")


if __name__ == "__main__":
    main()
