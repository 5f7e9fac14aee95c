"""Checks that each VM has its disks."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from ringway.doctor.patient import Finding, Patient
from ringway.front_ends import FrontEnd
from ringway.inventory import Row
from ringway.restart import OVERLOOKED, OVERLOOKED_REMEDY, has_overlooked


def _of_session(
    disk: Row, session: dict[str, Any], daemon: int, find: Callable[[int], FrontEnd]
) -> Finding | None:
    name = f"disk '{disk['name']}'"
    if session.get("waiting"):
        others = ", ".join(str(each["pid"]) for each in disk["sessions"] if not each["waiting"])
        text = f"process {session['pid']} waits for {name}, which process {others} has"
        return Finding("warning", text, "unless a migration is ending, stop one of the two VMs")
    if not session.get("pid"):
        return Finding("note", f"the daemon cannot see which process is on {name}")
    try:
        front_end = find(session["pid"])
        overlooked = has_overlooked(front_end, session, daemon)
    except OSError:
        return Finding("note", f"cannot look into the process on {name}; that needs root")
    if overlooked:
        harm = "will hang at the next one" if session["started"] else "hangs"
        return Finding("failure", f"{front_end} {OVERLOOKED}: {name} {harm}", OVERLOOKED_REMEDY)
    if overlooked is None:
        text = f"{front_end} may have overlooked a restart of the daemon, on {name}"
        advice = f"if it hangs, or was paused or booting then, {OVERLOOKED_REMEDY}"
        return Finding("warning", text, advice)
    return None


def _of_disk(disk: Row, daemon: int, find: Callable[[int], FrontEnd]) -> Iterator[Finding]:
    # One that has overlooked the restart is connected, and yet has not come back.
    explained = set()
    for session in disk["sessions"]:
        if finding := _of_session(disk, session, daemon, find):
            yield finding
            if finding.level == "failure":
                explained.add(session["pid"])
    for pid in sorted({holder["pid"] for holder in disk["absent_holders"]} - explained):
        yield Finding(
            "failure",
            f"the VM of disk '{disk['name']}' (process {pid}) has not come back since the daemon "
            "restarted, and its I/O hangs",
            "if it does not within seconds, it has no reconnect option or cannot open the socket; "
            "fix the socket's access, or shut the VM down and start it",
        )


def vms(patient: Patient) -> Iterator[Finding]:
    if patient.host and patient.peer:
        find, daemon = cache(FrontEnd), patient.peer.pid
        findings = [each for disk in patient.disks for each in _of_disk(disk, daemon, find)]
        count = sum(len(disk["sessions"]) for disk in patient.disks)
        yield from findings or [Finding("ok", f"connections: {count}; no VM lacks its disk")]
