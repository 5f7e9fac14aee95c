"""The NVMe/TCP initiator against SPDK's, the kernel's and local storage."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ringway.bench import nvme_tcp
from ringway.bench.cases.targets import Bound
from ringway.bench.errors import CannotRunError
from ringway.bench.nvme_tcp import SpdkTarget
from ringway.bench.results import Point, Verdict
from ringway.bench.session import BASELINE, OURS, Session
from ringway.bench.stats import Sample
from ringway.bench.turns import Contender, Runner
from ringway.bench.work import KIB, NULL, Layout, Storage, Workload

LATENCY_KIB = (4, 64, 1024)
# Where the target is the limit, both get the same IOPS, and only their CPU time tells them apart.
_BOUNDS = (Bound("busy_us", at_most=1), Bound("iops"))


def _has_remote(session: Session) -> bool:
    return session.remote is not None and session.remote.kind == "tcp"


@contextmanager
def _target(session: Session, backing: Storage) -> Iterator[tuple[Storage, SpdkTarget | None]]:
    """The user's subsystem, or else one of our own on `backing`."""
    if session.remote and _has_remote(session):
        yield session.remote, None
        return
    try:
        program = SpdkTarget.locate()
    except CannotRunError as error:
        raise CannotRunError(f"it needs --remote tcp://IP_ADDRESS:PORT/NQN, or: {error}") from None
    settings = session.settings
    cpu = [*settings.load_cpus[1:], *settings.target_cpus[1:], session.cpus(1)[1][0]][0]
    with SpdkTarget(program, [cpu]) as target:
        yield target.export(backing), target


def _where(remote: Storage, own: SpdkTarget | None, backing: str) -> str:
    return f"{backing} of SPDK's target, on loopback" if own else remote.name


def _iops(session: Session, row: str) -> None:
    with _target(session, NULL) as (remote, own):
        peers = [name for name in ("spdk", BASELINE) if name in session.programs]
        field = [session.contender(name, Layout((remote,))) for name in (OURS, *peers)]
        work = f"2 VMs that take interrupts, depth 32, {_where(remote, own, 'a null disk')}"
        points = [Point(Workload(percent, 32, interrupts=True)) for percent in (100, 0)]
        session.compare(session.chart(work, "iops", "busy_us"), field, points)
    if "spdk" not in peers:
        raise CannotRunError("its ratio is to spdk, which did not run")
    session.case.verdicts += [
        Verdict(
            row,
            f"{point.workload.name}, {work}",
            bound.metric,
            "spdk",
            found,
            bound.at_least,
            bound.at_most,
            bound.holds(found.median),
        )
        for point in points
        for ratio in point.ratios
        for bound in _BOUNDS
        if ratio.to == "spdk" and (found := ratio.spread.get(bound.metric))
    ]


def _without(target: SpdkTarget, contender: Contender) -> Contender:
    """The target polls, perhaps on the load's CPU, so it is stopped for turns that need none."""

    @contextmanager
    def start() -> Iterator[Runner]:
        def run(workload: Workload) -> Sample:
            target.pause()
            try:
                return runner(workload)
            finally:
                target.resume()

        with contender.open() as runner:
            yield run

    return replace(contender, open=start)


def _latency(session: Session, row: str) -> None:
    def contender(name: str, storage: Storage) -> Contender:
        return session.contender(OURS, Layout((storage,), vms=1), name)

    near = session.drive if _has_remote(session) else session.scratch
    with _target(session, near) as (remote, own), ExitStack() as stack:
        local = contender("local", near)
        field = [contender("user-space fabric", remote), _without(own, local) if own else local]
        with session.part("kernel fabric"):
            device = stack.enter_context(nvme_tcp.through_kernel(remote, session.engine))
            field.append(contender("kernel fabric", device))
        where = f"{_where(remote, own, 'a scratch file')}, against {session.label(near)}"
        title = f"One VM that takes interrupts reads at depth 1: {where}"
        chart = session.chart(title, "p50_us", "p99_us", "cpu_us", x_label="KiB")
        reads = [Workload(depth=1, block_bytes=kib * KIB, interrupts=True) for kib in LATENCY_KIB]
        session.compare(chart, field, [Point(each, each.block_bytes // KIB) for each in reads])


ROWS = {"tcp": _iops, "tcp-latency": _latency}


def fabric(session: Session) -> None:
    """NVMe over TCP.

    One reactor core connects to the target. Busy CPU an I/O is the inverse of IOPS a core. It
    leaves out the polls that found nothing, and any time that the kernel spends elsewhere.
    """
    for name in session.rows(ROWS):
        with session.part(name):
            ROWS[name](session, name)
