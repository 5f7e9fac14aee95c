"""Checks of the daemon itself."""

import os
from collections.abc import Iterator
from typing import Any

from ringway.doctor.patient import Finding, Level, Patient

STUCK_MS = 10_000


def _takes_writes(folder: str) -> bool | None:
    """None if this user cannot tell."""
    try:
        status = os.statvfs(folder)
    except OSError:
        return None
    has_inodes = status.f_favail or not status.f_files
    return bool(status.f_bavail and has_inodes and not status.f_flag & os.ST_RDONLY)


def _saving(state: dict[str, Any]) -> Iterator[Finding]:
    folder, error = state["folder"], state["error"]
    advice = f"free some space in {folder}, or make it writable"
    if not folder:
        text = "it saves no state, so a restart loses what was set up since its start"
        yield Finding("warning", text, "start it with --state-dir")
    elif error and not state["saved"]:
        yield Finding(
            "failure", f"a restart would lose changes that are not saved: {error}", advice
        )
    elif error:
        # The daemon finds out that the folder is fixed only at the next change.
        level: Level = "warning" if _takes_writes(folder) else "failure"
        yield Finding(level, f"all is saved, but the last change was refused: {error}", advice)
    elif _takes_writes(folder) is False:
        yield Finding("warning", f"the state folder {folder} is full or read-only", advice)


def process(patient: Patient) -> Iterator[Finding]:
    if not patient.host:
        yield Finding("failure", patient.failure)
        return
    cpus = ",".join(map(str, patient.host.cpus))
    yield Finding("ok", f"ringwayd {patient.version} at {patient.rpc_socket}, on CPU {cpus}")
    if patient.state:
        yield from _saving(patient.state)
    for call in patient.calls:
        if call["waited_ms"] >= STUCK_MS:
            yield Finding(
                "warning",
                f"{call['method']} on {call['object']['kind']} '{call['object']['name']}' has "
                f"waited {call['waited_ms'] // 1000} s for {call['waits_for']}",
                "fix that storage; until then, other changes to it are refused",
            )
