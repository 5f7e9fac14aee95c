"""Runs the chosen cases."""

import inspect
import time
from dataclasses import asdict
from datetime import datetime

from ringway.bench import host
from ringway.bench.cases import CASES
from ringway.bench.processes import interruptible, scratch_folder
from ringway.bench.progress import Progress
from ringway.bench.results import Case, Results
from ringway.bench.session import Session
from ringway.bench.settings import Settings
from ringway.bench.turns import note
from ringway.errors import RingwayError

# Ceph's settings may hold a key. The custom case shows its own.
_NOT_RECORDED = ("rbd_config", "custom_layout", "custom_workload")


def _run_case(session: Session, name: str, position: str) -> None:
    title, _, about = (inspect.getdoc(CASES[name]) or name).partition("\n\n")
    session.case = case = Case(name, title.rstrip("."), " ".join(about.split()))
    session.results.cases.append(case)
    session.progress.say(f"[{position}] {name}: {case.title}")
    start = time.monotonic()
    try:
        CASES[name](session)
    except (RingwayError, OSError) as error:
        note(case, "the case", error)
    finally:
        case.seconds = round(time.monotonic() - start, 1)
        case.charts = [chart for chart in case.charts if chart.points]


def run(settings: Settings) -> Results:
    """After an interrupt, the results hold what was measured and are not `complete`."""
    results = Results(
        started=datetime.now().astimezone().isoformat(timespec="seconds"),
        settings={
            key: value for key, value in asdict(settings).items() if key not in _NOT_RECORDED
        },
        machine=host.describe(),
    )
    start, progress = time.monotonic(), Progress(settings.turns)
    try:
        with interruptible(), scratch_folder(settings.folder) as folder:
            session = Session(settings, results, folder, progress)
            session.precondition()
            for index, name in enumerate(settings.cases, 1):
                _run_case(session, name, f"{index}/{len(settings.cases)}")
            cpus = [*settings.target_cpus, *settings.load_cpus]
            if busy := host.check_idle(cpus, force=True):
                results.warnings.append(f"At the end, {busy}.")
            results.complete = True
    except KeyboardInterrupt:
        results.warnings.append("The run was interrupted.")
    progress.clear()
    results.seconds = round(time.monotonic() - start, 1)
    return results
