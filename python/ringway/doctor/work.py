"""Checks of the daemon's arrays and jobs."""

import shlex
from collections.abc import Iterator

from ringway.doctor.patient import Finding, Patient
from ringway.results import Job, has_ended

STALLED_MS = 60_000


def legs(patient: Patient) -> Iterator[Finding]:
    """What the health of a mirror does not tell: which leg is out, and why."""
    for name, array in (patient.host.raids if patient.host else {}).items():
        mirror = shlex.quote(name)
        for leg in array["base_bdevs_list"] if array["state"] == "online" else []:
            if leg["state"] in ("failed", "left_out", "missing"):
                yield Finding(
                    "warning",
                    f"mirror '{name}' does without '{leg['name']}': {leg['cause'] or leg['state']}",
                    f"`ringway raid add {mirror} BDEV` rebuilds onto a new drive, or onto that one",
                )
        if array["paused"]:
            text = f"the legs of mirror '{name}' differ, and the job that fixes that has stopped"
            yield Finding("warning", text, f"run `ringway raid start {mirror}`")


def _title(job: Job) -> str:
    return f"job {job['id']} ({job['kind']} of '{', '.join(job['objects'])}')"


def jobs(patient: Patient) -> Iterator[Finding]:
    """A failure counts until another job has been started on the same object."""
    latest = {tuple(job["objects"][:1]): job for job in patient.jobs}
    for job in patient.jobs:
        if job["state"] == "failed" and job in latest.values():
            text = f"{_title(job)} has failed: {job['error']['message']}"
            yield Finding("warning", text, "fix the cause, and start it again")
        # One that receives a volume is idle whenever the guest is.
        elif not has_ended(job) and job["idle_ms"] >= STALLED_MS and job["kind"] != "receive":
            text = f"{_title(job)} has made no progress for {job['idle_ms'] // 1000} s"
            advice = f"look at its storage or its client, or run `ringway job cancel {job['id']}`"
            yield Finding("warning", text, advice)
