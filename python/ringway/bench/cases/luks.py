"""What encryption costs, beside the bare cipher and QEMU's LUKS driver."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from ringway.bench import contenders, host
from ringway.bench.cases.targets import Bound
from ringway.bench.daemons import Ringway
from ringway.bench.errors import BenchmarkError, CannotRunError
from ringway.bench.processes import DEADLINE_SECONDS, output
from ringway.bench.qemu_peers import StorageDaemon
from ringway.bench.results import Point, Verdict
from ringway.bench.session import OURS, Session
from ringway.bench.stats import Sample
from ringway.bench.target import Target
from ringway.bench.turns import Contender, Runner
from ringway.bench.work import KIB, MIB, RAM, Layout, Workload

OPENSSL = "openssl"
DISK_MIB, HEADER_MIB = 32, 2
LAYOUT = Layout((RAM,), vms=1, disk_mib=DISK_MIB)
#: By the name of the contender.
SECTORS = {"LUKS2": 4 * KIB, "LUKS1": 512}
DEPTHS = {4 * KIB: 32, 128 * KIB: 8}


def _new_key(folder: Path) -> str:
    (key := folder / "key").touch(0o600)
    key.write_text(secrets.token_hex(32))
    return str(key)


class _Ours(Ringway):
    sector = 512

    def serve(self, layout: Layout) -> None:
        self.start(layout)
        key, blocks = _new_key(self.folder), (HEADER_MIB + DISK_MIB) * MIB // 512
        self.client.call("bdev_malloc_create", name="ram", num_blocks=blocks, block_size=512)
        self.client.bdev_luks_format("ram", key, sector_size=self.sector)
        self.client.vhost_create_blk_controller(
            "vm0", self.client.bdev_luks_create("c", "ram", key)
        )


class _Qemu(StorageDaemon):
    """It has no RAM disk, so its image is a file in memory. Both pay for the same header."""

    formatter: Ringway
    engine: str

    def serve(self, layout: Layout) -> None:
        key, image = _new_key(self.folder), self.folder / "image"
        image.write_bytes(bytes((HEADER_MIB + DISK_MIB) * MIB))
        with self.formatter as daemon:
            daemon.start()
            daemon.client.call("bdev_aio_create", name="image", filename=str(image), block_size=512)
            daemon.client.bdev_luks_format("image", key)
        memory = self._resources.enter_context(open(os.memfd_create("image"), "wb"))  # noqa: SIM115
        memory.write(image.read_bytes())
        memory.flush()
        self.serve_luks(f"/proc/{os.getpid()}/fd/{memory.fileno()}", key, self.engine)


@contextmanager
def _serving(session: Session, target: Target) -> Iterator[Runner]:
    with contenders.serving(target, LAYOUT, session.perf, session.settings) as run:
        target.resume()
        session.perf.fill("vhost", session.cpus(1)[1][0], DISK_MIB * MIB, *target.sockets(1))
        target.pause()
        yield run


def _openssl(session: Session, workload: Workload) -> Sample:
    command = ["taskset", "-c", str(session.cpus(1)[0][0]), str(host.need(OPENSSL)), "speed", "-mr"]
    command += ["-elapsed", "-seconds", "1", "-bytes", str(workload.block_bytes)]
    command += [*["-decrypt"] * (not workload.writes), "-evp", "aes-256-xts"]
    found = re.search(r"^\+F:.*:([0-9.]+)$", output(command, DEADLINE_SECONDS), re.MULTILINE)
    if not found:
        raise BenchmarkError("`openssl speed` has printed no result")
    rate = float(found[1])
    return Sample({"mib_per_second": rate / MIB, "iops": rate / workload.block_bytes}, {})


def _field(session: Session) -> list[Contender]:
    cpus, field = session.cpus(1)[0], []
    for name, sector in SECTORS.items():
        ours = _Ours(session.programs[OURS], cpus)
        ours.sector = sector
        field.append(Contender(name, partial(_serving, session, ours)))
    field.insert(1, Contender(OPENSSL, lambda: nullcontext(partial(_openssl, session))))
    if program := session.programs.get(StorageDaemon.name):
        peer = _Qemu(program, cpus)
        peer.formatter, peer.engine = Ringway(session.programs[OURS], cpus), session.engine
        field.append(Contender(peer.name, partial(_serving, session, peer)))
    return field


def luks(session: Session) -> None:
    """Encryption.

    One VM reads or writes a LUKS device on a RAM disk, through one reactor core. LUKS1 has
    sectors of 512 bytes, and LUKS2 of 4 KiB. openssl is
    `openssl speed -evp aes-256-xts` on that core, with blocks of the requests' size, which stay in
    the cache. qemu-storage-daemon serves a LUKS1 image from a file in memory.
    """
    if session.settings.guests:
        raise CannotRunError("a guest would be the limit")
    chart = session.chart(
        "Random requests to a LUKS device", "mib_per_second", "iops", x_label="KiB"
    )
    points = [
        Point(Workload(percent, depth, size), size // KIB)
        for size, depth in DEPTHS.items()
        for percent in (100, 0)
    ]
    pairs = [(name, peer) for name in SECTORS for peer in (OPENSSL, StorageDaemon.name)]
    session.compare(chart, _field(session), points, pairs)
    for point in points:
        for ratio in point.ratios:
            least = 0.75 if ratio.to == OPENSSL else 2 if point.x == 4 else None
            bound, found = Bound("mib_per_second", least), ratio.spread["mib_per_second"]
            work = f"{ratio.of}: {point.workload.name}, {point.x} KiB"
            row = f"{ratio.of} {'write' if point.workload.writes else 'read'} {point.x}K"
            holds = bound.holds(found.median)
            verdict = Verdict(row, work, bound.metric, ratio.to, found, least, None, holds)
            session.case.verdicts.append(verdict)
