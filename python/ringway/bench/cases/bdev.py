"""The bdev layer with no vhost above it, against what lies below it."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from ringway.bench.cases.engines import FIO_ENGINES, on_file
from ringway.bench.cases.scaling import core_counts
from ringway.bench.contenders import timing_flags
from ringway.bench.errors import CannotRunError
from ringway.bench.perf import sample_of, workload_flags
from ringway.bench.results import Point
from ringway.bench.session import Session
from ringway.bench.stats import Sample
from ringway.bench.turns import Contender
from ringway.bench.work import Storage, Workload, mixes

DEPTH = 128
RAM_DISK_MIB = 64
LATENCIES = ("mean_us", "p90_us", "p99_us", "p99.99_us")


@dataclass(frozen=True)
class BackEnd:
    name: str
    operands: tuple[str, ...]
    """One for each drive."""
    storage: tuple[Storage, ...] = ()
    flags: tuple[str, ...] = ()
    verb: str = "bdev"

    def contender(self, session: Session, cpus: Sequence[int], drives: int = 1) -> Contender:
        def run(workload: Workload) -> Sample:
            flags = [*workload_flags(workload), *timing_flags(session.settings), *self.flags]
            sample = sample_of(session.perf.run(self.verb, cpus, *flags, *self.operands[:drives]))
            del sample.figures["least_vm_iops"]
            return sample

        return Contender(self.name, lambda: nullcontext(run), self.storage[:drives])


def _passthrough_device(storage: Storage) -> str | None:
    namespace = re.fullmatch(r"/dev/nvme(\d+n\d+)", str(Path(storage.name).resolve()))
    return (
        f"/dev/ng{namespace[1]}" if namespace and Path(f"/dev/ng{namespace[1]}").exists() else None
    )


def _back_ends(session: Session) -> list[BackEnd]:
    ram = f"malloc:{RAM_DISK_MIB}M"
    found = [
        BackEnd("null", ("null",)),
        BackEnd("malloc", (ram,)),
        # The volume takes half of its store.
        BackEnd("volume on malloc", (f"malloc:{2 * RAM_DISK_MIB}M",), flags=("--volume=1",)),
    ]
    files = tuple(each for each in session.drives if each.kind == "file")
    with session.part("uring and aio"):
        files = files or (session.scratch,)
        found.append(BackEnd("aio", tuple(f"aio:{each.name}" for each in files), files))
        with session.part("uring"):
            if session.engine != "uring":
                raise CannotRunError("this host does not allow io_uring")
            found.append(BackEnd("uring", tuple(f"uring:{each.name}" for each in files), files))
    with session.part("uring_cmd"):
        if not (capable := tuple(filter(_passthrough_device, files))):
            raise CannotRunError("it needs a --drive that is a whole NVMe namespace, /dev/nvmeXnY")
        specs = tuple(f"uring_cmd:{_passthrough_device(each)}" for each in capable)
        found.append(BackEnd("uring_cmd", specs, capable))
    with session.part("nvme, and the overhead over the bare driver"):
        if not (bound := tuple(each for each in session.drives if each.kind == "nvme")):
            raise CannotRunError("it needs a --drive that is the PCI address of one on vfio-pci")
        found.append(BackEnd("nvme", tuple(f"nvme:{each.name}" for each in bound), bound))
    return found


def _baseline(session: Session, back_end: BackEnd, cpus: Sequence[int]) -> Contender | None:
    """The same drive without the layer."""
    if back_end.name == "nvme":
        addresses = tuple(each.name for each in back_end.storage)
        bare = BackEnd("bare driver", addresses, back_end.storage, verb="nvme")
        return bare.contender(session, cpus)
    if not (engine := FIO_ENGINES.get(back_end.name)):
        return None
    return on_file(session, engine, back_end.storage[0], cpus[0])


def _one_core(session: Session, back_ends: Sequence[BackEnd], cpus: Sequence[int]) -> None:
    full = session.settings.full
    field, pairs = [], [("volume on malloc", "malloc")]
    for back_end in back_ends:
        field.append(back_end.contender(session, cpus))
        if baseline := _baseline(session, back_end, cpus):
            field.append(baseline)
            pairs.append((back_end.name, baseline.name))
    chart = session.chart(f"One core at depth {DEPTH}, and the layer's overhead", "iops")
    session.compare(chart, field, [Point(workload) for workload in mixes(DEPTH)], pairs)

    field = [back_end.contender(session, cpus) for back_end in back_ends]
    chart = session.chart("Depths", "iops", "mean_us", x_label="depth")
    depths = [1 << power for power in range(0, 10, 1 if full else 3)]
    points = [Point(each, depth) for depth in depths for each in mixes(depth)[: 3 if full else 1]]
    session.compare(chart, field, points, [])
    chart = session.chart("Latency at depth 1", *LATENCIES, histograms=True)
    session.compare(chart, field, [Point(workload) for workload in mixes(depth=1)], [])


def bdev(session: Session) -> None:
    """The bdev layer alone.

    ringway-perf drives each back end in its own process, with 4 KiB requests and no vhost. The
    overhead is the ratio to fio on the same kernel interface, or to the bare NVMe driver.
    """
    settings, back_ends = session.settings, _back_ends(session)
    cpus = list(dict.fromkeys([*settings.target_cpus, *settings.load_cpus]))
    _one_core(session, back_ends, cpus[:1])

    workloads = mixes(DEPTH)[: 3 if settings.full else 1]
    chart = session.chart(f"Cores, each at depth {DEPTH}", "iops", x_label="cores")
    for cores in core_counts(len(cpus), settings.full):
        field = [back_end.contender(session, cpus[:cores]) for back_end in back_ends]
        session.compare(chart, field, [Point(workload, cores) for workload in workloads], [])

    with session.part("scaling with drives"):
        if (most := max(len(back_end.storage) for back_end in back_ends)) < 2:
            raise CannotRunError("it needs --drive twice or more, with drives of one kind")
        chart = session.chart(
            f"Drives on one core, each at depth {DEPTH}", "iops", x_label="drives"
        )
        for drives in range(1, most + 1):
            able = [back_end for back_end in back_ends if len(back_end.storage) >= drives]
            field = [back_end.contender(session, cpus[:1], drives) for back_end in able]
            session.compare(chart, field, [Point(workload, drives) for workload in workloads], [])
