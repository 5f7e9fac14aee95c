"""Checks of what stores have promised: quotas and overcommit."""

import shlex
from collections.abc import Callable, Iterable, Iterator

from ringway.doctor.patient import Finding
from ringway.inventory import Row
from ringway.units import format_size

NEARLY_FULL = 0.1
#: For a store with no cap of its own.
OVERCOMMIT_WARNING, OVERCOMMIT_FAILURE = 10, 100


def quota(row: Row, on_full: str, with_disks: Callable[[str], str]) -> Iterator[Finding]:
    name = f"the quota of {row['label']} in store '{row['store']}'"
    command = f"ringway quota set {shlex.quote(row['store'])} {row['label']} SIZE"
    advice = f"delete some of its volumes or snapshots, or raise it with `{command}`"
    if row["held_writes"] and not row["free"]:
        text = f"{name} is used up, and holds writes back ({row['held_writes']})"
        yield Finding("failure", with_disks(text), advice)
    elif not row["free"]:
        outcome = "will wait" if on_full == "wait" else "fail"
        text = f"{name} is used up, and writes that need new space {outcome}"
        yield Finding("failure", with_disks(text), advice)
    elif row["free"] < row["size"] * NEARLY_FULL:
        text = f"{name} has only {format_size(row['free'])} left of {format_size(row['size'])}"
        yield Finding("warning", text, advice)


def overcommit(store: Row, volumes: Iterable[Row]) -> Iterator[Finding]:
    times, cap = store["overcommit"], store["max_overcommit"]
    text = (
        f"store '{store['name']}' has promised {format_size(store['provisioned'])}, "
        f"which is {times:.1f} times its {format_size(store['size'])}"
    )
    command = f"`ringway store set-max-overcommit {shlex.quote(store['name'])} TIMES`"
    advice = f"delete or move volumes, grow the store, or say what is meant with {command}"
    largest = max((row for row in volumes if row["type"] == "thin"), key=_size, default=None)
    if cap:
        if times > cap:
            yield Finding("failure", f"{text}, and over its cap of {cap:g}", advice)
    elif times > OVERCOMMIT_WARNING:
        text += f"; {largest['name']} alone has {format_size(largest['size'])}" if largest else ""
        yield Finding("failure" if times > OVERCOMMIT_FAILURE else "warning", text, advice)


def _size(row: Row) -> int:
    return int(row["size"])
