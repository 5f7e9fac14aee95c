"""The cases that have one layout."""

from ringway.bench.errors import CannotRunError
from ringway.bench.results import Point
from ringway.bench.session import OURS, Session
from ringway.bench.work import KIB, Layout, Workload, mixes

DRIVE_DEPTHS = (1, 8, 32, 64, 128, 192)
# The last is beyond most drives, and so shows saturation.
LOAD_RATES = (10, 100, 1000, 3000, 10_000, 30_000, 100_000, 1_000_000)


def drive(session: Session) -> None:
    """One drive shared by 2 VMs.

    Each VM has half of it, and one reactor core serves both. Requests are 4 KiB.
    """
    title = f"2 VMs on {session.label(session.drive)}"
    chart = session.chart(title, "iops", "mean_us", "busy_us", x_label="depth")
    points = [Point(workload, depth) for depth in DRIVE_DEPTHS for workload in mixes(depth)]
    session.compare_targets(chart, Layout((session.drive,)), points)


def load(session: Session) -> None:
    """CPU and latency against load.

    One VM that takes interrupts starts 4 KiB reads at an even rate, with at most 32 in flight. CPU
    time is that of all the target's threads.
    """
    title = f"One VM on {session.label(session.drive)}"
    chart = session.chart(f"{title}: CPU", "cpu_percent", "iops", x_label="IOPS offered")
    points = [Point(Workload(depth=32, interrupts=True, rate=rate), rate) for rate in LOAD_RATES]
    session.compare_targets(chart, Layout((session.drive,), vms=1), points)
    latency = session.chart(f"{title}: latency", "p50_us", "p99_us", x_label=chart.x_label)
    latency.points = chart.points


def sequential(session: Session) -> None:
    """Sequential throughput.

    One VM reads or writes ascending offsets, through one reactor core.
    """
    full = session.settings.full
    title = f"One VM on {session.label(session.drive)}"
    chart = session.chart(title, "mib_per_second", x_label="KiB")
    points = [
        Point(workload, kib, f"{workload.name}, depth {depth}")
        for percent in (100, 0)
        for depth in ((1, 8, 32, 128) if full else (1, 32))
        for kib in ((4, 16, 64, 128, 512, 1024) if full else (4, 32, 128))
        for workload in [Workload(percent, depth, kib * KIB, sequential=True)]
    ]
    session.compare_targets(chart, Layout((session.drive,), vms=1), points)


def placement(session: Session) -> None:
    """Local and remote placement.

    Ringway serves one VM from local storage, and in alternating turns from remote storage.
    """
    if not session.remote:
        raise CannotRunError(
            "it needs --remote, with a Ceph image, an NVMe/TCP subsystem or a device"
        )
    places = {"remote": session.remote, "local": session.drive}
    field = [session.contender(OURS, Layout((at,), vms=1), name) for name, at in places.items()]
    where = " against ".join(map(session.label, places.values()))
    depths = (1, 8, 32, 128) if session.settings.full else (1, 32)
    chart = session.chart(f"4 KiB requests: {where}", "iops", "mean_us", "p99_us", x_label="depth")
    points = [Point(workload, depth) for depth in depths for workload in mixes(depth)]
    session.compare(chart, field, points)
    chart = session.chart(f"128 KiB requests at depth 8: {where}", "mib_per_second")
    points = [Point(Workload(percent, 8, 128 * KIB, sequential=True)) for percent in (100, 0)]
    session.compare(chart, field, points)


def custom(session: Session) -> None:
    """Custom work.

    One reactor core and null disks, with the VMs and the load that the options gave.
    """
    settings = session.settings
    layout, workload = settings.custom_layout, settings.custom_workload
    kind = f"{'SCSI' if layout.scsi else 'blk'}, {'packed' if layout.packed else 'split'} ring"
    vms = "one VM" if layout.vms == 1 else f"{layout.vms} VMs"
    title = f"{kind}, {vms}, depth {workload.depth} {' '.join(settings.perf_flags)}"
    chart = session.chart(title.strip(), "iops", "p50_us", "p99_us", "busy_us")
    session.compare_targets(chart, layout, [Point(workload)], settings.perf_flags)
