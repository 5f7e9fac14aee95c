#!/usr/bin/env python3
"""Measure how soon a daemon that was killed serves all of its disks again, from its saved state."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from checkout import ROOT

from ringway import Client, RingwayError
from ringway.bench.errors import BenchmarkError
from ringway.bench.host import check_idle
from ringway.bench.processes import DEADLINE_SECONDS
from ringway.bench.stats import spread


def start(folder: Path) -> subprocess.Popen[bytes]:
    command: list[str | Path] = [ROOT / "build/ringwayd", "-S", folder, "-r", folder / "rpc"]
    return subprocess.Popen([*command, "--state-dir", folder / "state"], stderr=subprocess.DEVNULL)


def wait_ready(folder: Path) -> None:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while time.monotonic() < deadline:
        try:
            with Client(folder / "rpc") as client:
                if not client.state_get_missing():
                    return
        except RingwayError:
            pass
        time.sleep(0.002)
    raise BenchmarkError("the daemon did not start")


def measure(folder: Path, disks: int, turns: int) -> None:
    names = [f"vm{index}" for index in range(disks)]
    # Each VM connects, and does one read.
    first_reads = [f"{ROOT}/build/ringway-perf", "vhost", "--quiet", "--depth=1", "--count=1"]
    first_reads += [str(folder / name) for name in names]
    ready, served = [], []
    daemon = start(folder)
    try:
        wait_ready(folder)
        with Client(folder / "rpc") as client:
            for name in names:
                (image := folder / f"{name}.img").touch()
                os.truncate(image, 1 << 30)
                client.call("bdev_uring_create", name=name, filename=str(image))
                client.bdev_set_qos_limit(name, rw_ios_per_sec=25_000)
                client.vhost_create_blk_controller(name, name)
        for _ in range(turns):
            daemon.kill()
            daemon.wait()
            begun = time.monotonic()
            daemon = start(folder)
            wait_ready(folder)
            ready.append(1000 * (time.monotonic() - begun))
            subprocess.run(first_reads, stdout=subprocess.DEVNULL, check=True)
            served.append(1000 * (time.monotonic() - begun))
    finally:
        daemon.kill()
        daemon.wait()
    print(f"ms until all sockets are open: {spread(ready, 0)}")
    print(f"ms until all {disks} disks have served a read: {spread(served, 0)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disks", type=int, default=100, help="each on a sparse file (100)")
    parser.add_argument("--turns", type=int, default=9, help="restarts (9)")
    parser.add_argument("--force", action="store_true", help="run on a busy machine")
    args = parser.parse_args()
    if min(args.disks, args.turns) <= 0:
        parser.error("--disks and --turns must be above 0")
    try:
        check_idle(sorted(os.sched_getaffinity(0)), args.force)
        with tempfile.TemporaryDirectory(prefix="ringway-restart-", dir="/var/tmp") as folder:
            measure(Path(folder), args.disks, args.turns)
    except (RingwayError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"restart.py: {error}")


if __name__ == "__main__":
    main()
