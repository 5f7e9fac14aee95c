"""How many VMs one core gives the rate that they were sold."""

import functools

from ringway.bench.errors import CannotRunError
from ringway.bench.results import Chart, Point
from ringway.bench.session import Session
from ringway.bench.stats import search_most
from ringway.bench.work import MAX_VMS, NULL, Layout, Workload, mixes

COUNTS = (24, 48, 72, 96, 106)
LIMIT_IOPS = 25_000
ENOUGH = 0.95
QUICK_TOLERANCE = 0.25
READS = Workload(depth=1)


def _layout(session: Session, vms: int) -> Layout:
    return Layout(session.drives or (NULL,), vms=vms, iops_limit=LIMIT_IOPS)


def all_served(point: Point, target: str) -> bool:
    return point.series[target].spread["least_vm_iops"].median >= ENOUGH * LIMIT_IOPS


def _try(session: Session, chart: Chart, target: str, vms: int) -> bool:
    point = Point(READS, vms)
    session.compare(chart, [session.contender(target, _layout(session, vms))], [point])
    if not point.series:
        raise CannotRunError(f"it could not be tried with {vms} VMs")
    return all_served(point, target)


def density(session: Session) -> None:
    """Density.

    VMs on one reactor core, at depth 1 with 4 KiB requests, each limited to 25,000 IOPS. The search
    finds the most VMs of which the slowest gets 95% of that in random reads.
    """
    where = ", ".join(each.name for each in session.drives or (NULL,))
    metrics = ("iops", "least_vm_iops", "mean_us")
    ladder = session.chart(f"Limited VMs on {where}", *metrics, x_label="VMs")
    for vms in COUNTS:
        points = [Point(workload, vms) for workload in mixes(depth=1)]
        session.compare_targets(ladder, _layout(session, vms), points)

    search = session.chart("The search for the most VMs", "least_vm_iops", x_label="VMs")
    tolerance = 0 if session.settings.full else QUICK_TOLERANCE
    for target in session.programs:
        known = {
            point.x or 0: all_served(point, target)
            for point in ladder.points
            if point.workload == READS and target in point.series
        }
        good = max((vms for vms, served in known.items() if served), default=0)
        bad = min((vms for vms in known if vms > good), default=MAX_VMS + 1)
        with session.part(f"the search for {target}"):
            passes = functools.partial(_try, session, search, target)
            session.case.most_vms[target] = search_most(passes, good, bad, tolerance)
