"""`ringway bench`: measures Ringway and its peers. It starts daemons of its own."""

import importlib.util
import json
import math
import os
import re
import time
from collections.abc import Callable, Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ringway.bench import host
from ringway.bench.cases import CASES, DEFAULT_CASES, ROWS
from ringway.bench.errors import BenchmarkError
from ringway.bench.progress import summary
from ringway.bench.results import Results
from ringway.bench.run import run
from ringway.bench.session import PEERS
from ringway.bench.settings import Settings
from ringway.bench.work import MAX_VMS, NULL, Layout, Workload

QUICK = {"turns": 3, "seconds": 0.1, "size_mib": 256}
FULL = {"turns": 7, "seconds": 1.0, "size_mib": 1024}
GUEST_SECONDS = 5.0
EXIT_INTERRUPTED = 130
RESULTS, REPORT = "results.json", "report.html"
_CUSTOM = ("vms", "depth", "read_percent", "scsi", "packed", "perf_flags")
_Callback = Callable[[click.Context, click.Parameter, Any], Any]


def _names(known: Collection[str]) -> _Callback:
    """Takes names one by one, or with commas between them."""

    def parse(_ctx: click.Context, _param: click.Parameter, given: tuple[str, ...]) -> list[str]:
        names = [name.strip() for each in given for name in each.split(",")]
        for name in names:
            if name not in known:
                raise click.BadParameter(f"'{name}' is none of {', '.join(known)}")
        return list(dict.fromkeys(names))

    return parse


def _cpus(_ctx: click.Context, _param: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    cpus: list[int] = []
    for part in text.strip("[]").split(","):
        found = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part.strip())
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise click.BadParameter(f"give a list such as 2 or 2,4-7, not '{text}'")
        cpus += range(int(found[1]), int(found[2] or found[1]) + 1)
    if absent := set(cpus) - os.sched_getaffinity(0):
        raise click.BadParameter(f"CPU {min(absent)} is not available")
    return list(dict.fromkeys(cpus))


def _pairs(_ctx: click.Context, _param: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in each[1:] for each in given):
        raise click.BadParameter("give NAME=VALUE, such as keyring=/etc/ceph/bench.keyring")
    pairs = dict(each.split("=", 1) for each in given)
    if "key" in pairs:
        raise click.BadParameter("every user can read a command line: give keyring=FILE, not a key")
    return pairs


def _share_cpus(targets: list[int] | None, loads: list[int] | None) -> tuple[list[int], list[int]]:
    """By default they get every other core, so that a pair is likely on one NUMA node."""
    free = [cpu for cpu in host.cores() if cpu not in (targets or []) + (loads or [])]
    if not targets and not loads:
        return free[::2], free[1::2]
    targets, loads = targets or free, loads or free
    if not targets:
        raise click.UsageError("--load-cpus leaves no CPU for the targets")
    if both := set(targets) & set(loads):
        raise click.UsageError(f"CPU {min(both)} cannot serve both a target and its load")
    return targets, loads


def _settings(options: dict[str, Any]) -> Settings:
    cases = options["cases"] or list(dict.fromkeys(map(ROWS.get, options["rows"])) or DEFAULT_CASES)
    custom = {name: options.pop(name) for name in _CUSTOM}
    if "custom" not in cases and (any(custom.values()) or custom["read_percent"] == 0):
        flags = "--vms, --depth, --read-percent, --scsi, --packed and --perf-flag"
        raise click.UsageError(f"{flags} go with the case custom")
    for row in options["rows"]:
        if ROWS[row] not in cases:
            raise click.UsageError(f"--rows goes with the case {ROWS[row]}, which has '{row}'")
    if options["guests"] and (options["interrupts"] or custom["perf_flags"]):
        raise click.UsageError("--interrupts and --perf-flag are for ringway-perf, not --guests")
    if not all(flag.startswith("-") for flag in custom["perf_flags"]):
        raise click.UsageError("write a flag with its value, as in --perf-flag=--queues=2")
    for_ceph = any(options[name] for name in ("rbd_user", "rbd_config", "rbd_config_file"))
    if for_ceph and not str(options["remote"]).startswith("rbd:"):
        raise click.UsageError("the --rbd options go with --remote rbd:POOL/IMAGE")
    if math.isnan(options["seconds"] or 0):
        raise click.BadParameter("give a number of seconds", param_hint="--seconds")

    defaults = (FULL if options["full"] else QUICK) | (
        {"seconds": GUEST_SECONDS} if options["guests"] else {}
    )
    options |= {name: options[name] or value for name, value in defaults.items()}
    cpus = _share_cpus(options["target_cpus"], options["load_cpus"])
    options |= {"cases": cases, "target_cpus": cpus[0], "load_cpus": cpus[1]}
    options["peers"] = [name for name in options["peers"] or PEERS if name != "none"]
    percent = 100 if custom["read_percent"] is None else custom["read_percent"]
    return Settings(
        **options,
        custom_layout=Layout(
            (NULL,), custom["vms"] or 2, scsi=custom["scsi"], packed=custom["packed"]
        ),
        custom_workload=Workload(percent, custom["depth"] or 64),
        perf_flags=custom["perf_flags"],
    )


def _check_output(folder: Path) -> None:
    for name in (RESULTS, REPORT):
        if (folder / name).exists():
            raise BenchmarkError(f"{folder / name} exists: remove it, or give another --output")
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise BenchmarkError(f"cannot write in {nearest}: give another --output")


def _save(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / RESULTS).write_text(json.dumps(asdict(results), default=str) + "\n")
    # Only now: Matplotlib starts threads, which would take signals and CPU time from the run.
    from ringway.bench.report import render  # noqa: PLC0415

    (folder / REPORT).write_text(render(results), encoding="utf-8", errors="replace")
    click.echo(f"Wrote {folder / REPORT} and {folder / RESULTS}.")


_folder = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command(epilog=f"CASE is one of {', '.join(CASES)}. The default is all but custom.")
@click.argument("cases", metavar="[CASE]...", nargs=-1, callback=_names(CASES))
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Where the results go.  [default: ringway-bench-DATE-TIME]",
)
@click.option("--full", is_flag=True, help="More points, and more and longer turns.")
@click.option(
    "--turns",
    type=click.IntRange(1, 1000),
    metavar="N",
    help="Turns at each point.  [default: 3; full: 7]",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0.01, 86400),
    metavar="S",
    help="Length of a turn.  [default: 0.1; full: 1; guests: 5]",
)
@click.option(
    "--rows",
    multiple=True,
    metavar="LIST",
    callback=_names(ROWS),
    help=f"Of the cases targets, thin and fabric: {', '.join(ROWS)}.",
)
@click.option(
    "--peers",
    multiple=True,
    metavar="LIST",
    callback=_names([*PEERS, "none"]),
    help=f"Of {', '.join(PEERS)}; or none.  [default: all]",
)
@click.option("--guests", is_flag=True, help="Load from fio in real guests, not ringway-perf.")
@click.option("--interrupts", is_flag=True, help="ringway-perf waits for interrupts.")
@click.option(
    "--drive",
    "drives",
    multiple=True,
    metavar="NAME",
    help="A file, block device or PCI address to measure on. Repeatable.",
)
@click.option(
    "--remote",
    metavar="NAME",
    help="rbd:POOL/IMAGE, tcp://IP_ADDRESS:PORT/NQN, or an NVMe-oF namespace's device.",
)
@click.option(
    "--destroy",
    multiple=True,
    metavar="NAME",
    help="Allow writes to this drive or image, which DESTROYS ITS DATA.",
)
@click.option(
    "--precondition",
    multiple=True,
    metavar="NAME",
    help="Like --destroy, and first write all of it twice.",
)
@click.option("--rbd-user", metavar="ID", help="The Ceph user, without 'client.'.")
@click.option(
    "--rbd-config",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_pairs,
    help="A Ceph setting. Repeatable.",
)
@click.option(
    "--rbd-config-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A ceph.conf.",
)
@click.option(
    "--folder",
    type=_folder,
    default="/var/tmp",
    show_default=True,
    help="Where the scratch file goes.",
)
@click.option(
    "--size-mib",
    type=click.IntRange(8, 1 << 30),
    metavar="N",
    help="Size of a VM's volume or part of the scratch file.  [default: 256; full: 1024]",
)
@click.option(
    "--target-cpus", metavar="LIST", callback=_cpus, help="CPUs for reactors, as in 2,4-7."
)
@click.option("--load-cpus", metavar="LIST", callback=_cpus, help="CPUs for the load.")
@click.option("--programs", type=_folder, help="The folder with ringwayd and ringway-perf.")
@click.option("--baseline", type=_folder, help="The folder with another ringwayd, to compare with.")
@click.option("--force", is_flag=True, help="Run on a busy machine, with a warning.")
@click.option(
    "--vms", type=click.IntRange(1, MAX_VMS), metavar="N", help="custom: VMs.  [default: 2]"
)
@click.option(
    "--depth", type=click.IntRange(1, 8192), metavar="N", help="custom: depth.  [default: 64]"
)
@click.option(
    "--read-percent",
    type=click.IntRange(0, 100),
    metavar="P",
    help="custom: reads.  [default: 100]",
)
@click.option("--scsi", is_flag=True, help="custom: SCSI controllers.")
@click.option("--packed", is_flag=True, help="custom: packed rings.")
@click.option(
    "--perf-flag",
    "perf_flags",
    multiple=True,
    metavar="FLAG",
    help="custom: a flag for ringway-perf vhost. Repeatable.",
)
def bench(output: Path | None, **options: Any) -> None:
    """Measure Ringway and its peers, and write a report.

    It starts its own daemons, and leaves a running one alone. SPDK's vhost takes part if SPDK_VHOST
    names its program.
    """
    settings = _settings(options)
    for library in ("jinja2", "matplotlib"):
        if not importlib.util.find_spec(library):
            raise BenchmarkError(
                f"the report needs {library}: install ringway with its extra, as in `pip install "
                "'./python[bench]'`, or the packages python3-jinja2 and python3-matplotlib"
            )
    output = output or Path(time.strftime("ringway-bench-%Y%m%d-%H%M%S"))
    try:
        _check_output(output)
        results = run(settings)
        for line in summary(results):
            click.echo(line)
        if results.cases:
            _save(results, output)
    except OSError as error:
        raise BenchmarkError(str(error)) from error
    if not results.complete:
        raise SystemExit(EXIT_INTERRUPTED)
    if any(case.failed for case in results.cases):
        raise BenchmarkError("some measurements failed; see above")
