"""`ringway top`: what the disks and the reactors are doing now."""

import itertools
import json
import math
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import click

from ringway.commands._arguments import impatient
from ringway.commands._labels import selector_option
from ringway.commands._output import Column, console, print_table, printable, table
from ringway.errors import TransportError
from ringway.labels import Selector
from ringway.monitoring.rates import Sample, rates
from ringway.units import format_count, format_seconds, format_size

Frame = dict[str, Any]
#: Waits for some seconds, and tells whether to go on.
Pause = Callable[[float], bool]

CALL_TIMEOUT = 10.0
JOBS_SHOWN = 4
GROUPS_SHOWN = 8
TROUBLES_SHOWN = 3
ORDERS = {
    "iops": "iops",
    "bandwidth": "bandwidth",
    "latency": "p99_latency",
    "throttled": "throttled",
    "name": None,
}


def _percent(share: float) -> str:
    return f"{share:.0%}"


def _short_size(size: float) -> str:
    return format_size(size).replace(" ", "").removesuffix("iB")


def _short_time(seconds: float) -> str:
    return format_seconds(seconds).replace(" ", "")


# With short names, they fit in 80 columns.
COLUMNS = [
    Column("DISK", "disks"),
    Column("BDEV", "bdev"),
    Column("R/S", "read_iops", format_count),
    Column("W/S", "write_iops", format_count),
    Column("READ", "read_bandwidth", _short_size),
    Column("WRITE", "write_bandwidth", _short_size),
    Column("R-LAT", "read_latency", _short_time),
    Column("W-LAT", "write_latency", _short_time),
    Column("P99", "p99_latency", _short_time),
    Column("HELD", "throttled", _percent),
    Column("ERR", "errors", format_count),
    Column("AGE", "oldest_request", _short_time),
    Column("STATUS", "status"),
]
GROUP_COLUMNS = [
    Column("GROUP", "group"),
    Column("BDEVS", "members", lambda members: str(len(members))),
    *COLUMNS[2:6],
    Column("USED", "used", _percent),
    Column("HELD", "throttled", _percent),
]


def _frames(
    take: Callable[[Sample | None], Sample], interval: float, order: str, pause: Pause
) -> Iterator[Frame]:
    """Once the daemon has answered, its absence is a frame with an `error`."""
    last: Sample | None = take(None)
    while pause(interval):
        try:
            old, last = last, take(last)
        except TransportError as error:
            last = None
            yield {"error": str(error)}
            continue
        if old and last.follows(old):
            frame = rates(last, old)
            frame["bdevs"].sort(key=lambda row: (-(row.get(ORDERS[order]) or 0), row["bdev"]))
            if order != "name":
                # A disk that hangs has no traffic, and would be the first to leave the screen.
                frame["bdevs"].sort(key=lambda row: row["status"] in ("ok", None))
            frame["groups"].sort(key=lambda row: (-(row["used"] or 0), row["group"]))
            yield frame


def _job_line(job: dict[str, Any]) -> str:
    share = f"{_percent(job['done_bytes'] / job['total_bytes'])}, " if job["total_bytes"] else ""
    what = f"{job['kind']} of {', '.join(job['objects'])}"
    return printable(f"Job {job['id']}: {what}: {share}{format_size(job['speed'])}/s")


def _store_lines(store: dict[str, Any]) -> Iterator[str]:
    troubles = {
        "writes that wait for space": store["held_writes"],
        "damaged volumes": store["damaged_volumes"],
        "leaked": store["leaked"] and format_size(store["leaked"]),
    }
    if found := [f"{what}: {count}" for what, count in troubles.items() if count]:
        yield printable(f"Store {store['name']}: {'; '.join(found)}")


def _heading(frame: Frame) -> str:
    loads = (
        f"cpu{reactor['cpu']} {_percent(reactor['busy'])} ({reactor['queues']} queues)"
        for reactor in frame["reactors"]
    )
    iops, bandwidth = (
        sum(row[key] for row in frame["bdevs"] if row["disks"]) for key in ("iops", "bandwidth")
    )
    totals = f"{format_count(iops)} IOPS, {format_size(bandwidth)}/s"
    if missing := frame["missing_disks"]:
        totals += f"; {len(missing)} without storage, such as {printable(missing[0])}"
    lines = [f"Disks: {totals}", f"Reactors: {', '.join(loads)}"]
    lines += (line for store in frame["stores"] for line in _store_lines(store))
    if troubles := [f"{t['kind']} {t['name']} is {t['state']}" for t in frame["troubles"]]:
        more = [f"{len(troubles) - TROUBLES_SHOWN} more"] * (len(troubles) > TROUBLES_SHOWN)
        lines.append(printable(f"Trouble: {'; '.join(troubles[:TROUBLES_SHOWN] + more)}"))
    jobs = frame["jobs"]
    lines += map(_job_line, jobs[:JOBS_SHOWN])
    lines += [f"and {len(jobs) - JOBS_SHOWN} more jobs"] * (len(jobs) > JOBS_SHOWN)
    return "\n".join(lines)


def _sleep(seconds: float) -> bool:
    time.sleep(seconds)
    return True


@contextmanager
def _until_q() -> Iterator[Pause]:
    if not sys.stdin.isatty():
        yield _sleep
        return
    fd = sys.stdin.fileno()

    def pause(seconds: float) -> bool:
        end = time.monotonic() + seconds
        while select.select([fd], [], [], max(0, end - time.monotonic()))[0]:
            if not (keys := os.read(fd, 64)) or b"q" in keys.lower():
                return False
        return True

    settings = termios.tcgetattr(fd)
    tty.setcbreak(fd)
    try:
        yield pause
    finally:
        termios.tcsetattr(fd, termios.TCSADRAIN, settings)


def _show_live(frames: Iterator[Frame]) -> None:
    from rich.console import Group  # noqa: PLC0415
    from rich.live import Live  # noqa: PLC0415
    from rich.text import Text  # noqa: PLC0415

    screen = console()
    with Live("Measuring. q quits.", console=screen, screen=True, auto_refresh=False) as live:
        for frame in frames:
            if "error" in frame:
                live.update(Text(printable(frame["error"])), refresh=True)
            else:
                rows = table(COLUMNS, frame["bdevs"][: screen.height], gap=1)
                groups = table(GROUP_COLUMNS, frame["groups"][:GROUPS_SHOWN], gap=1)
                above = (groups, Text()) if frame["groups"] else ()
                live.update(Group(Text(_heading(frame) + "\n"), *above, rows), refresh=True)


@click.command()
@click.option(
    "-i",
    "--interval",
    type=click.FloatRange(0.1, 3600),
    default=1.0,
    show_default=True,
    metavar="SECONDS",
    help="The time that a report covers.",
)
@click.option("-n", "--count", type=click.IntRange(1), help="Print this many reports, and exit.")
@click.option(
    "--sort",
    type=click.Choice(list(ORDERS)),
    default="iops",
    show_default=True,
    help="The order of the rows.",
)
@click.option("--all", "every_bdev", is_flag=True, help="Also bdevs that no disk serves.")
@selector_option
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each report.")
@click.pass_context
def top(
    ctx: click.Context,
    interval: float,
    count: int | None,
    sort: str,
    every_bdev: bool,
    selector: Selector,
    as_json: bool,
) -> None:
    """Show IOPS, bandwidth, latency, throttling, health, jobs and reactor load, live.

    READ and WRITE are bytes a second. HELD is the share of requests that waited for a limit. AGE
    is that of the oldest request in flight. USED is how much of its nearest limit a group takes.
    """
    if math.isnan(interval):
        raise click.BadParameter("give a number of seconds", param_hint="--interval")
    take = partial(Sample.take, impatient(ctx, CALL_TIMEOUT), every_bdev, selector=selector)
    with suppress(KeyboardInterrupt):
        if sys.stdout.isatty() and not as_json and not count:
            with _until_q() as pause:
                _show_live(_frames(take, interval, sort, pause))
            return
        for frame in itertools.islice(_frames(take, interval, sort, _sleep), count):
            if as_json:
                click.echo(json.dumps(frame))
            elif "error" in frame:
                click.echo(printable(frame["error"]), err=True)
            else:
                click.echo(_heading(frame))
                print_table(COLUMNS, frame["bdevs"])
                if frame["groups"]:
                    print_table(GROUP_COLUMNS, frame["groups"])
                click.echo()
