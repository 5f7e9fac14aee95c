"""The ratios to SPDK that Ringway sets out to reach."""

from dataclasses import dataclass, replace

from ringway.bench.errors import CannotRunError
from ringway.bench.results import Point, Verdict
from ringway.bench.session import OURS, Session
from ringway.bench.work import NULL, RAM, Layout, Workload

PEER = "spdk"
READS = Workload()


@dataclass(frozen=True)
class Bound:
    metric: str
    at_least: float | None = None
    at_most: float | None = None

    def holds(self, ratio: float) -> bool | None:
        if self.at_least is not None:
            return ratio >= self.at_least
        return None if self.at_most is None else ratio <= self.at_most


@dataclass(frozen=True)
class Row:
    work: str
    layout: Layout
    """Without storage, it gets the first drive or the scratch file."""
    workload: Workload
    bounds: tuple[Bound, ...]


ROWS = {
    "split": Row(
        "blk, split ring, 2 VMs, depth 64, null disks",
        Layout((NULL,)),
        READS,
        (Bound("iops", 3.5),),
    ),
    "packed": Row(
        "blk, packed ring, 2 VMs, depth 64, null disks",
        Layout((NULL,), packed=True),
        READS,
        (Bound("iops", 3),),
    ),
    "scsi": Row(
        "SCSI, 2 VMs, depth 64, null disks",
        Layout((NULL,), scsi=True),
        READS,
        (Bound("iops", 2.5),),
    ),
    "volumes": Row(
        "blk on volumes on a RAM disk, 2 VMs, depth 64, 70/30",
        Layout((RAM,), volumes=True),
        Workload(read_percent=70),
        (Bound("iops", 1.8),),
    ),
    "many-vms": Row(
        "106 VMs at depth 1, no limits, null disks",
        Layout((NULL,), vms=106),
        Workload(depth=1),
        (Bound("iops", 2.5),),
    ),
    "latency": Row(
        "One VM at depth 1, null disk",
        Layout((NULL,), vms=1),
        Workload(depth=1),
        (Bound("p50_us", at_most=1.1),),
    ),
    "files": Row(
        "Direct I/O on a file, 2 VMs, depth 64",
        Layout(()),
        READS,
        (Bound("iops", 0.9), Bound("busy_us", at_most=1), Bound("cpu_us")),
    ),
}


def _measure(session: Session, name: str, row: Row) -> None:
    layout = replace(row.layout, storage=row.layout.storage or (session.drive,))
    if layout.volumes:
        layout = replace(layout, disk_mib=session.settings.size_mib)
    chart, point = session.chart(row.work, *(b.metric for b in row.bounds)), Point(row.workload)
    field = [session.contender(each, layout) for each in (OURS, PEER) if each in session.programs]
    session.compare(chart, field, [point])
    for ratio in point.ratios:
        for bound in row.bounds:
            if not (found := ratio.spread.get(bound.metric)):
                raise CannotRunError("a target's CPU time is measured only under ringway-perf")
            limits = (bound.at_least, bound.at_most, bound.holds(found.median))
            session.case.verdicts.append(
                Verdict(name, row.work, bound.metric, PEER, found, *limits)
            )


def targets(session: Session) -> None:
    """Targets against SPDK.

    Each has one reactor core. A ratio is the median of those between neighbouring turns, with
    their range. Busy CPU leaves out the polls that found nothing to do.
    """
    with session.part("the ratios"):
        if PEER not in session.programs:
            raise CannotRunError("they are against SPDK, which did not run")
    for name in session.settings.rows or ROWS:
        with session.part(name):
            _measure(session, name, ROWS[name])
