"""fio through Ringway's engine, against fio's own engines."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ringway.bench import fio, host
from ringway.bench.errors import CannotRunError
from ringway.bench.processes import DEADLINE_SECONDS, output
from ringway.bench.results import Point
from ringway.bench.session import OURS, Session
from ringway.bench.stats import Sample
from ringway.bench.turns import Contender
from ringway.bench.work import MIB, NULL_DRIVE, Storage, Workload, mixes

DEPTHS = (1, 128)
FIO_ENGINES = {"uring": "io_uring", "aio": "libaio"}
NULL_BYTES = 1024 * MIB


def _contender(
    session: Session, name: str, engine: str, options: Sequence[str], storage: Storage, cpu: int
) -> Contender:
    settings = session.settings

    def run(workload: Workload) -> Sample:
        # An engine's own options are known only once it has been named.
        job = ["name=job", *fio.job_options(workload, engine, settings.seconds, settings.warmup)]
        job += [*options, f"cpus_allowed={cpu}"]
        command = [str(host.need("fio")), *fio.OUTPUT_FLAGS]
        command += ["--readonly"] * (not workload.writes) + [f"--{option}" for option in job]
        (sample,) = fio.samples(output(command, 2 * (settings.seconds + DEADLINE_SECONDS)), 1)
        del sample.figures["least_vm_iops"]
        return sample

    return Contender(name, lambda: nullcontext(run), (storage,))


def on_file(session: Session, engine: str, storage: Storage, cpu: int) -> Contender:
    """One of fio's own engines."""
    # In a file name, fio takes a colon for a separator.
    options = ["filename=" + storage.name.replace(":", "\\:")]
    return _contender(session, f"fio {engine}", engine, options, storage, cpu)


def _on_bdev(
    session: Session, engine: Path, kind: str, params: dict[str, Any], storage: Storage, cpu: int
) -> Contender:
    call = {"method": f"bdev_{kind}_create", "params": {"name": "disk", **params}}
    config = session.folder / f"fio-{kind}.json"
    config.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": [call]}]}))
    options = [f"ringway_conf={config}", "filename=disk"]
    return _contender(session, f"{OURS} {kind}", f"external:{engine}", options, storage, cpu)


def _pairs(session: Session, engine: Path, cpu: int) -> list[tuple[Contender, Contender]]:
    drive = next((each for each in session.drives if each.kind == "file"), None) or session.scratch
    params = {"filename": drive.name, "readonly": not drive.writable}
    pairs = []
    for kind, own in FIO_ENGINES.items():
        with session.part(kind):
            if kind == "uring" and session.engine != "uring":
                raise CannotRunError("this host does not allow io_uring")
            ours = _on_bdev(session, engine, kind, params, drive, cpu)
            pairs.append((ours, on_file(session, own, drive, cpu)))
    geometry = {"num_blocks": NULL_BYTES // 512, "block_size": 512}
    ours = _on_bdev(session, engine, "null", geometry, NULL_DRIVE, cpu)
    bare = _contender(session, "fio null", "null", [f"size={NULL_BYTES}"], NULL_DRIVE, cpu)
    return [*pairs, (ours, bare)]


def engines(session: Session) -> None:
    """The block layer inside fio.

    fio runs one job on one CPU, with 4 KiB requests. It reaches the same file through Ringway's
    engine and through its own, so the ratio is the layer's overhead. The null pair has no storage.
    """
    engine = session.perf.program.with_name("ringway-fio.so")
    if not engine.exists():
        raise CannotRunError(f"{engine} is missing: run `make fio-engine`")
    pairs = _pairs(session, engine, session.settings.target_cpus[0])
    field = [contender for pair in pairs for contender in pair]
    chart = session.chart("fio's engines", "iops", "mean_us", "p99_us", x_label="depth")
    count = 3 if session.settings.full else 2
    points = [Point(workload, depth) for depth in DEPTHS for workload in mixes(depth)[:count]]
    session.compare(chart, field, points, [(ours.name, own.name) for ours, own in pairs])
