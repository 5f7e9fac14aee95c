"""Verified I/O in a guest, with fio."""

import json
import shlex
import signal
from dataclasses import dataclass

from .agent import DEFAULT_TIMEOUT_S, Result
from .errors import GuestError
from .guest import Guest

_OPTIONS: dict[str, object] = {
    "ioengine": "libaio",
    "direct": 1,
    "rw": "randwrite",
    "iodepth": 32,
    "verify": "xxhash",
    "verify_fatal": 1,
    "verify_state_save": 0,
    # Data left by an earlier run must not pass for this run's.
    "randrepeat": 0,
    # The rest shortens the start of fio on an emulated CPU.
    "thread": 1,
    "clocksource": "clock_gettime",
    "gtod_reduce": 1,
    "disk_util": 0,
}


@dataclass(frozen=True)
class Totals:
    writes: int
    written_bytes: int
    reads: int
    verified_bytes: int


class Fio:
    """Starts to write checksummed blocks at random, read them back and check them.

    Each CPU has a job on each device, so that each queue is used. The jobs share `size_mib` from
    `offset_mib` on, and write no block twice. `options` are fio's own, and replace the defaults.
    """

    def __init__(
        self, guest: Guest, *devices: str, size_mib: int, offset_mib: int = 0, **options: object
    ) -> None:
        share = (size_mib << 20) // guest.machine.cpus // 4096 * 4096
        words = ["fio", "--output-format=json", "--eta=never", f"--size={share}"]
        words += [f"--{name}={value}" for name, value in (_OPTIONS | options).items()]
        for device in devices:
            for cpu in range(guest.machine.cpus):
                words += [f"--name=cpu{cpu}", f"--filename={device}", f"--cpus_allowed={cpu}"]
                words += ["--allow_file_create=0", f"--offset={(offset_mib << 20) + cpu * share}"]
        self.job = guest.start(shlex.join(words))

    def wait(self, timeout: float = DEFAULT_TIMEOUT_S) -> Totals:
        """Returns once all that was written has been verified."""
        totals = _totals(self.job.wait(timeout))
        if totals.verified_bytes != totals.written_bytes:
            raise GuestError(f"fio did not verify all that it wrote: {totals}")
        return totals

    def stop(self, timeout: float = DEFAULT_TIMEOUT_S) -> Totals:
        """Ends the run early. Only one with `verify_backlog` has verified anything by then."""
        self.job.send_signal(signal.SIGINT)
        return _totals(self.job.wait(timeout, check=False))


def _totals(result: Result) -> Totals:
    try:
        jobs = json.loads(result.stdout[result.stdout.index("{") :])["jobs"]
    except ValueError:
        raise GuestError(f"fio gave no report:\n{result.stdout}{result.stderr}") from None
    for job in jobs:
        if job["error"] or not job["read"]["io_bytes"]:
            cause = f"failed with error {job['error']}" if job["error"] else "verified nothing"
            raise GuestError(f"fio {cause} on {job['job options']['filename']}\n{result.stderr}")
    return Totals(
        writes=sum(job["write"]["total_ios"] for job in jobs),
        written_bytes=sum(job["write"]["io_bytes"] for job in jobs),
        reads=sum(job["read"]["total_ios"] for job in jobs),
        verified_bytes=sum(job["read"]["io_bytes"] for job in jobs),
    )
