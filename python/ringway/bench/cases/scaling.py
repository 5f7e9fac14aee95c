"""How the targets scale with reactor cores."""

from dataclasses import replace

from ringway.bench.results import Chart, Point
from ringway.bench.session import OURS, Session
from ringway.bench.work import NULL, RAM, Layout, mixes

DEPTH = 64
QUICK_CORES = 4
RAM_DISK_MIB = 32


def core_counts(most: int, full: bool) -> list[int]:
    if not full:
        return sorted({1, min(most, QUICK_CORES)})
    return sorted({most, *(1 << power for power in range(most.bit_length()))})


def _compare(
    session: Session, chart: Chart, layouts: dict[str, Layout], costs: list[tuple[str, str]]
) -> None:
    """The ratios are Ringway's to each peer, and each target's between the layouts of `costs`."""
    field = [
        session.contender(target, layout, f"{target}, {name}")
        for name, layout in layouts.items()
        for target in session.programs
        # It would serve these as SCSI too.
        if layout.scsi or target != "vhost-scsi"
    ]
    peers = [target for target in session.programs if target != OURS]
    pairs = [(f"{OURS}, {name}", f"{peer}, {name}") for name in layouts for peer in peers]
    pairs += [(f"{each}, {a}", f"{each}, {b}") for each in session.programs for a, b in costs]
    cores = next(iter(layouts.values())).cores
    session.compare(chart, field, [Point(workload, cores) for workload in mixes(DEPTH)], pairs)


def scaling(session: Session) -> None:
    """Core scaling.

    Two VMs for each reactor core, at depth 64 with 4 KiB requests. It also gives the cost of
    volumes against splits, and of packed rings against split ones.
    """
    settings, drives = session.settings, session.drives
    where = ", ".join(each.name for each in drives or (RAM,))
    stacks = session.chart(f"Splits and volumes on {where}", "iops", x_label="cores")
    rings = session.chart("Packed and split rings, on null disks", "iops", x_label="cores")
    most = max(min(len(settings.target_cpus), len(settings.load_cpus)), 1)
    for cores in core_counts(most, settings.full):
        mib = settings.size_mib if drives else min(settings.size_mib, RAM_DISK_MIB)
        base = Layout(drives or (RAM,), vms=2 * cores, cores=cores, disk_mib=mib)
        layouts = {
            f"{device} on {stack}": replace(base, scsi=device == "SCSI", volumes=stack == "volumes")
            for device in ("SCSI", "blk")
            for stack in ("splits", "volumes")
        }
        costs = [(f"{device} on volumes", f"{device} on splits") for device in ("SCSI", "blk")]
        _compare(session, stacks, layouts, costs)
        split = Layout((NULL,), vms=2 * cores, cores=cores)
        layouts = {"split ring": split, "packed ring": replace(split, packed=True)}
        _compare(session, rings, layouts, [("packed ring", "split ring")])
    with session.part("more than one core"):
        session.cpus(2)
