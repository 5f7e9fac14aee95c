#!/usr/bin/env python3
"""Compare ringwayd with SPDK's vhost: one reactor core, null disks, 4 KiB random reads.

The targets take short turns on the same core, the idle one stopped, so that drift in the machine
hits both alike. SPDK_VHOST names SPDK's vhost program; without it, ringwayd runs alone.
"""

import argparse
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "python"))

from ringway import Client, RingwayError, TransportError  # noqa: E402

DEADLINE_SECONDS = 60
WARMUP_SECONDS = 0.2
BUSY_SAMPLE_SECONDS = 0.5
BUSY_LIMIT = 0.15
DISK_BLOCKS = 1 << 24
SPDK_FLAGS = ("--no-huge", "-s", "1024", "-u", "--disable-cpumask-locks", "--wait-for-rpc")
# SPDK's default buffer caches run out at about this many disks, and the rest hang.
SPDK_DISKS_WITH_DEFAULT_CACHES = 24


class BenchmarkError(Exception):
    """The comparison cannot go on."""


@dataclass
class Target:
    name: str
    process: subprocess.Popen[bytes]
    folder: Path

    def sockets(self, vms: int) -> list[Path]:
        return [self.folder / f"vm{index}" for index in range(vms)]

    def failure(self, what: str) -> BenchmarkError:
        log = (self.folder / "log").read_text(errors="replace").splitlines()
        return BenchmarkError("\n".join([f"{self.name}: {what}", "Its log ends:", *log[-10:]]))


def cpu_times(cpu: int) -> tuple[int, int]:
    """The idle and total time of a CPU, in the kernel's units."""
    for line in Path("/proc/stat").read_text().splitlines():
        name, *fields = line.split()
        if name == f"cpu{cpu}":
            times = [int(field) for field in fields[:8]]
            return times[3] + times[4], sum(times)
    raise BenchmarkError(f"CPU {cpu} is not online")


def check_idle(cpus: Sequence[int], force: bool) -> None:
    before = [cpu_times(cpu) for cpu in cpus]
    time.sleep(BUSY_SAMPLE_SECONDS)
    for cpu, (idle_before, total_before) in zip(cpus, before, strict=True):
        idle, total = cpu_times(cpu)
        busy = 1 - (idle - idle_before) / max(total - total_before, 1)
        if busy <= BUSY_LIMIT:
            continue
        problem = f"CPU {cpu} is {busy:.0%} busy with other work, which spoils the figures"
        if not force:
            raise BenchmarkError(f"{problem}; --force runs all the same")
        print(f"warning: {problem}", file=sys.stderr)


@contextmanager
def running(name: str, command: Sequence[str], cpu: int) -> Iterator[Target]:
    # Socket paths are short, and TMPDIR may not be.
    with tempfile.TemporaryDirectory(prefix="ringway-compare-", dir="/tmp") as folder:
        with open(f"{folder}/log", "wb") as log:
            process = subprocess.Popen(
                [*command, "-S", folder, "-r", f"{folder}/rpc", "-m", f"[{cpu}]"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            yield Target(name, process, Path(folder))
        finally:
            process.send_signal(signal.SIGCONT)
            process.terminate()
            try:
                process.wait(DEADLINE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def await_rpc(target: Target, client: Client) -> None:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while target.process.poll() is None and time.monotonic() < deadline:
        with suppress(TransportError):
            client.call("rpc_get_methods")
            return
        time.sleep(0.05)
    raise target.failure("it did not start")


def provision(target: Target, vms: int, packed: bool, scsi: bool = False) -> None:
    with Client(target.folder / "rpc") as client:
        await_rpc(target, client)
        if target.name == "spdk":
            if vms > SPDK_DISKS_WITH_DEFAULT_CACHES:
                client.call("bdev_set_options", iobuf_small_cache_size=8, iobuf_large_cache_size=1)
                client.call("accel_set_options", small_cache_size=8, large_cache_size=1)
            client.call("framework_start_init")
        for socket in target.sockets(vms):
            name = socket.name
            client.call("bdev_null_create", name=name, num_blocks=DISK_BLOCKS, block_size=512)
            if scsi:
                client.vhost_create_scsi_controller(name, packed_ring=packed or None)
                client.vhost_scsi_controller_add_target(name, 0, name)
            else:
                client.vhost_create_blk_controller(name, name, packed_ring=packed)


def take_turn(target: Target, args: argparse.Namespace) -> float:
    """Let one target run under load, and return its IOPS."""
    command = [str(args.build / "ringway-perf"), "vhost", "--json", "--quiet"]
    command += [f"--cpumask=[{args.load_cpu}]", f"--depth={args.depth}"]
    command += [f"--time={args.seconds}", f"--warmup={WARMUP_SECONDS}"]
    command += ["--packed"] if args.packed else []
    command += ["--scsi"] if args.scsi else []
    command += [*args.flags, *map(str, target.sockets(args.vms))]
    target.process.send_signal(signal.SIGCONT)
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    target.process.send_signal(signal.SIGSTOP)
    if result.returncode != 0:
        raise target.failure(result.stderr.strip())
    return float(json.loads(result.stdout)["total"]["iops"])


def neighbour_ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Each of our turns against the peer's turn after it, and against the one before it."""
    pairs = itertools.chain(zip(ours, theirs, strict=True), zip(ours[1:], theirs, strict=False))
    return [our / their for our, their in pairs]


def spread(values: Sequence[float], digits: int) -> str:
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"median {middle:,.{digits}f}, from {low:,.{digits}f} to {high:,.{digits}f}"


def compare(args: argparse.Namespace) -> None:
    commands = {"ringway": [str(args.build / "ringwayd")]}
    if spdk := os.environ.get("SPDK_VHOST"):
        commands["spdk"] = [spdk, *SPDK_FLAGS]
    else:
        print("SPDK_VHOST is not set: measuring ringwayd alone", file=sys.stderr)
    check_idle([args.target_cpu, args.load_cpu], args.force)

    rates: dict[str, list[float]] = {name: [] for name in commands}
    with ExitStack() as stack:
        targets = []
        for name, command in commands.items():
            target = stack.enter_context(running(name, command, args.target_cpu))
            provision(target, args.vms, args.packed, args.scsi)
            target.process.send_signal(signal.SIGSTOP)
            targets.append(target)
        for turn, target in itertools.product(range(1, args.turns + 1), targets):
            rate = take_turn(target, args)
            rates[target.name].append(rate)
            print(f"turn {turn:<3} {target.name:<8} {rate:>12,.0f} IOPS", flush=True)

    print()
    for name, values in rates.items():
        print(f"{name:<8} IOPS: {spread(values, 0)}")
    if "spdk" in rates:
        print(f"ringway / spdk: {spread(neighbour_ratios(rates['ringway'], rates['spdk']), 2)}")


def parse_arguments() -> argparse.Namespace:
    cpus = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--turns", type=int, default=7, help="turns of each target (7)")
    add("--seconds", type=float, default=1, help="length of a turn (1)")
    add("--vms", type=int, default=2, help="VMs, each with its own disk (2)")
    add("--depth", type=int, default=64, help="requests in flight in each VM (64)")
    add("--packed", action="store_true", help="packed rings")
    add("--scsi", action="store_true", help="SCSI controllers, not blk ones")
    add("--target-cpu", type=int, default=cpus[0], help="the reactor's CPU (the first)")
    add("--load-cpu", type=int, default=cpus[-1], help="ringway-perf's CPU (the last)")
    add("--build", type=Path, default=ROOT / "build", help="the folder with Ringway's programs")
    add("--force", action="store_true", help="run on a busy machine, with a warning")
    add("flags", nargs="*", metavar="FLAG", help="after --, more flags for ringway-perf vhost")
    args = parser.parse_args()
    for name in ("turns", "seconds", "vms", "depth"):
        if getattr(args, name) <= 0:
            parser.error(f"--{name} must be above 0")
    if args.scsi and args.packed and os.environ.get("SPDK_VHOST"):
        parser.error("SPDK has no packed rings for SCSI")
    if len({args.target_cpu, args.load_cpu} & set(cpus)) < 2:
        parser.error(f"the target and the load need two different CPUs out of {cpus}")
    for program in ("ringwayd", "ringway-perf"):
        if not (args.build / program).exists():
            parser.error(f"{args.build / program} is missing: run `make`")
    return args


def main() -> None:
    args = parse_arguments()
    # Unwind, so that no stopped target is left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        compare(args)
    except (BenchmarkError, RingwayError, OSError) as error:
        sys.exit(f"compare.py: {error}")
    except KeyboardInterrupt:
        sys.exit("compare.py: interrupted")


if __name__ == "__main__":
    main()
