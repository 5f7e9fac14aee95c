"""Contenders with a store, or a qcow2 image, in a file of their own."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ringway import RpcError
from ringway.bench import full_store, host, storage
from ringway.bench.contenders import timing_flags
from ringway.bench.daemons import STORE_SPARE_MIB, Ringway
from ringway.bench.errors import CannotRunError
from ringway.bench.perf import sample_of, workload_flags
from ringway.bench.processes import output, scratch_folder
from ringway.bench.qemu_peers import StorageDaemon
from ringway.bench.session import Session
from ringway.bench.stats import Sample
from ringway.bench.target import SOCKETS, Target
from ringway.bench.turns import Runner
from ringway.bench.work import MIB, Workload

GIB, TIB = 1 << 30, 1 << 40
QCOW2_OPTIONS = "cluster_size=128k,extended_l2=on"
# A store writes its tables within two seconds of its last first write.
QUIET_SECONDS = 2.2
SPARSE_SPARE_BYTES = 16 * GIB
LARGE_STORE_BYTES, LARGE_STORE_VOLUMES, PERCENT_FULL = 8 * TIB, 1000, 95
# What is written just before the kill.
REPLAY_MIB = 60
SNAPSHOTS, SCATTERED_WRITES = 1000, 512


@contextmanager
def _sparse_file(session: Session, size: int) -> Iterator[Path]:
    with scratch_folder(session.folder) as folder:
        storage.check_folder(folder, 2 * session.settings.size_mib)
        (path := folder / "store").touch()
        try:
            os.truncate(path, size)
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            raise CannotRunError(f"--folder allows no file of {size // GIB:,} GiB") from None
        yield path


@contextmanager
def _written_file(session: Session, mib: int) -> Iterator[Path]:
    with scratch_folder(session.folder) as folder:
        yield Path(storage.scratch_file(folder, mib, session.engine).name)


@dataclass
class _Disk:
    """The disk vm0 of a target."""

    session: Session
    target: Target

    def load(self, workload: Workload, *flags: str) -> Sample:
        words: list[str | Path] = [*workload_flags(workload), *flags, *self.target.sockets(1)]
        words += ["--interrupts"] * self.session.settings.interrupts
        return sample_of(self.session.perf.run("vhost", self.session.cpus(1)[1], *words))

    def fill(self, mib: int) -> None:
        cpu = self.session.cpus(1)[1][0]
        self.session.perf.fill("vhost", cpu, mib * MIB, *self.target.sockets(1))

    def wait_idle(self) -> int:
        """Wait until the target writes no more. Returns all the bytes that it has written."""
        before = -1
        while (written := host.written_bytes(self.target.process.pid)) != before:
            before = written
            time.sleep(QUIET_SECONDS / 8)
        return written

    def write(self, workload: Workload, count: int, seed: int) -> Sample:
        """The bytes count up to the end of a flush, and of what the target does afterwards."""
        before = host.written_bytes(self.target.process.pid)
        sample = self.load(workload, f"--count={count}", f"--seed={seed}")
        self.load(Workload(depth=1), "--flush-percent=100", "--count=1")
        time.sleep(QUIET_SECONDS)
        written = self.wait_idle() - before
        sample.figures["written_per_byte"] = written / (count * workload.block_bytes)
        return sample


class _Pool(_Disk):
    """A daemon that has, or is about to have, the store `pool`."""

    target: Ringway

    def open(self, path: Path) -> None:
        self.target.client.call(
            f"bdev_{self.session.engine}_create", name="base", filename=str(path)
        )

    def create(self, path: Path | None, clear_method: str | None = None) -> None:
        """Without a path, on the bdev `base`."""
        if path:
            self.open(path)
        self.target.client.bdev_lvol_create_lvstore(
            "base", "pool", clear_method=clear_method, force=True
        )

    def add(self, name: str, mib: int) -> str:
        return self.target.client.bdev_lvol_create("pool", name, mib, thin_provision=True)

    def serve(self, bdev: str) -> None:
        self.target.client.vhost_create_blk_controller("vm0", bdev)

    def drop(self, volume: str, path: Path) -> None:
        """Also wait for its clusters to be discarded in `path`, which would slow the next turn."""
        client = self.target.client
        try:
            client.vhost_delete_controller("vm0")
        except RpcError:
            # It still expects the VM back. A baseline that never does may not know `force`.
            client.vhost_delete_controller("vm0", force=True)
        client.bdev_lvol_delete(volume)
        before = -1
        while (blocks := path.stat().st_blocks) != before:
            before = blocks
            time.sleep(QUIET_SECONDS / 4)
        self.wait_idle()

    @contextmanager
    def awake(self) -> Iterator[None]:
        self.target.resume()
        try:
            yield
        finally:
            self.target.pause()

    def resident_mib(self) -> float:
        return host.resident_bytes(self.target.process.pid) / MIB


@contextmanager
def _daemon(session: Session, program: str, folder: Path | None = None) -> Iterator[_Pool]:
    target = Ringway(session.programs[program], session.cpus(1)[0])
    target.inherited = folder
    with target:
        target.start()
        yield _Pool(session, target)


def _first_writes(session: Session, workload: Workload) -> int:
    """So few of the image's blocks that at most 3% of the writes find theirs written."""
    blocks = session.scratch.size_bytes // workload.block_bytes
    return blocks // (32 if workload.depth == 1 else 16)


@contextmanager
def clone(session: Session, program: str) -> Iterator[Runner]:
    """Each turn writes to a new clone of an image that is written in full."""
    mib, seeds = session.scratch.size_bytes // MIB, iter(range(1 << 30))
    size = 3 * mib * MIB + SPARSE_SPARE_BYTES
    with _sparse_file(session, size) as path, _daemon(session, program) as pool:
        pool.create(path)
        pool.serve(source := pool.add("source", mib))
        pool.fill(mib)
        image = pool.target.client.bdev_lvol_snapshot(source, "image")
        pool.drop(source, path)

        def run(workload: Workload) -> Sample:
            with pool.awake():
                pool.serve(volume := pool.target.client.bdev_lvol_clone(image, "clone"))
                sample = pool.write(workload, _first_writes(session, workload), next(seeds))
                pool.drop(volume, path)
            return sample

        pool.target.pause()
        yield run


@contextmanager
def overlay(session: Session) -> Iterator[Runner]:
    """The same on a new qcow2 image, whose backing file is the scratch file."""
    qemu_img, seeds = host.need("qemu-img"), iter(range(1 << 30))

    def run(workload: Workload) -> Sample:
        daemon = StorageDaemon(session.programs[StorageDaemon.name], session.cpus(1)[0])
        with scratch_folder(session.folder) as folder, daemon:
            backing = ["-F", "raw", "-b", session.scratch.name]
            image = folder / "overlay"
            output([qemu_img, "create", "-f", "qcow2", "-o", QCOW2_OPTIONS, *backing, image])
            daemon.serve_overlay(image, session.scratch)
            count = _first_writes(session, workload)
            return _Disk(session, daemon).write(workload, count, next(seeds))

    yield run


@contextmanager
def streamed(session: Session, program: str, *, new: bool, sparse: bool) -> Iterator[Runner]:
    """Each turn writes all of a volume: a new one, or one that is written already."""
    mib = 2 * session.settings.size_mib
    if sparse:
        file = _sparse_file(session, mib * MIB + SPARSE_SPARE_BYTES)
    else:
        file = _written_file(session, mib + mib // 8 + STORE_SPARE_MIB)
    with file as path, _daemon(session, program) as pool:
        # A discard would make the file sparse.
        pool.create(path, None if sparse else "none")
        if not new:
            pool.serve(pool.add("volume", mib))
            pool.fill(mib)
            time.sleep(QUIET_SECONDS)
            pool.wait_idle()

        def run(workload: Workload) -> Sample:
            with pool.awake():
                if new:
                    pool.serve(pool.add("volume", mib))
                sample = pool.write(workload, mib * MIB // workload.block_bytes, 1)
                if new:
                    pool.drop("pool/volume", path)
            return sample

        pool.target.pause()
        yield run


@contextmanager
def layered(session: Session, program: str, layers: int, *, null: bool) -> Iterator[Runner]:
    """A full volume with scattered writes between its snapshots. With no layers, a split.

    Before the first turn that writes, it is written in full again. So reads must come first.
    """
    mib, overwritten = session.settings.size_mib, False
    size = 4 * mib * MIB + SPARSE_SPARE_BYTES
    with _sparse_file(session, size) as path, _daemon(session, program) as pool:
        client = pool.target.client
        if null:
            client.bdev_null_create("base", size // 512, 512)
        else:
            pool.open(path)
        if layers:
            pool.create(None)
            pool.serve(pool.add("volume", mib))
        else:
            pool.serve(client.bdev_split_create("base", 1, split_size_mb=mib)[0])
        pool.fill(mib)
        for layer in range(1, layers):
            client.bdev_lvol_snapshot("pool/volume", f"s{layer}")
            pool.load(Workload(0, 32), f"--count={max(mib // layers, 1)}", f"--seed={layer}")
        time.sleep(QUIET_SECONDS)

        def run(workload: Workload) -> Sample:
            nonlocal overwritten
            with pool.awake():
                if workload.writes and not overwritten:
                    pool.fill(mib)
                    time.sleep(QUIET_SECONDS)
                    overwritten = True
                return pool.load(workload, *timing_flags(session.settings))

        pool.target.pause()
        yield run


@contextmanager
def reopened(session: Session, program: str, *, partly: bool) -> Iterator[Runner]:
    """Each turn opens a large store, whose last daemon was killed just after first writes."""
    volumes, run_clusters = LARGE_STORE_VOLUMES, full_store.RUN_CLUSTERS
    mib = LARGE_STORE_BYTES // MIB * PERCENT_FULL // 100 // volumes // run_clusters * run_clusters

    def write_and_kill(pool: _Pool) -> None:
        pool.serve(pool.add("last", REPLAY_MIB))
        pool.fill(REPLAY_MIB)
        pool.target.process.kill()
        pool.target.process.wait()

    with _sparse_file(session, LARGE_STORE_BYTES) as path, scratch_folder(SOCKETS) as folder:
        with _daemon(session, program, folder) as pool:
            pool.create(path)
            for number in range(volumes):
                pool.add(f"v{number}", mib)
        full_store.fill(path, volumes, mib, partly=partly)
        with _daemon(session, program, folder) as pool:
            pool.open(path)
            write_and_kill(pool)

        def run(_workload: Workload) -> Sample:
            with _daemon(session, program, folder) as pool:
                before, start = pool.resident_mib(), time.monotonic()
                pool.open(path)
                seconds, memory = time.monotonic() - start, pool.resident_mib() - before
                found = [
                    v["num_written_clusters"] for v in pool.target.client.bdev_lvol_get_lvols()
                ]
                if found != [mib] * volumes + [REPLAY_MIB]:
                    raise pool.target.failure("the store did not open with all its clusters")
                pool.target.client.bdev_lvol_delete("pool/last")
                write_and_kill(pool)
            per_tib = memory * TIB / LARGE_STORE_BYTES
            return Sample({"open_seconds": seconds, "memory_mib": memory, "mib_per_tib": per_tib})

        yield run


@contextmanager
def snapshotted(session: Session, program: str) -> Iterator[Runner]:
    """Each turn gives the more of what the snapshots took, and of what opening them again takes."""

    def run(workload: Workload) -> Sample:
        with _sparse_file(session, SPARSE_SPARE_BYTES) as path:
            with _daemon(session, program) as pool:
                before = pool.resident_mib()
                pool.create(path)
                pool.serve(volume := pool.add("volume", TIB // MIB))
                pool.load(workload, f"--count={SCATTERED_WRITES}")
                for number in range(SNAPSHOTS):
                    pool.target.client.bdev_lvol_snapshot(volume, f"s{number}")
                taken = pool.resident_mib() - before
            with _daemon(session, program) as pool:
                before = pool.resident_mib()
                pool.open(path)
                opened = pool.resident_mib() - before
                if len(pool.target.client.bdev_lvol_get_lvols()) != SNAPSHOTS + 1:
                    raise pool.target.failure("the store did not open with all its snapshots")
        return Sample({"memory_mib": max(taken, opened)})

    yield run
