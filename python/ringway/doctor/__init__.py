"""Looks for what keeps a host from serving disks well. It changes nothing."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait

from ringway.doctor import access, daemon, keys, machine, storage, vms
from ringway.doctor.patient import Finding, Patient

__all__ = ["Finding", "Patient", "examine"]

TIMEOUT_SECONDS = 20.0

CHECKS = {
    "daemon": daemon.process,
    "storage": storage.storage,
    "keys": keys.keys,
    "vms": vms.vms,
    "hugepages": machine.hugepages,
    "iommu": machine.iommu,
    "limits": machine.limits,
    "sockets": access.sockets,
    "apparmor": access.apparmor,
    "selinux": access.selinux,
    "qemu": machine.qemu,
}


def _start(
    check: Callable[[Patient], Iterable[Finding]], patient: Patient
) -> Future[list[Finding]]:
    """An executor would wait at exit for a thread that hangs."""
    future: Future[list[Finding]] = Future()

    def run() -> None:
        try:
            future.set_result(list(check(patient)))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def examine(patient: Patient) -> list[tuple[str, Finding]]:
    """Each check's findings, with its name. A check that needs an absent daemon has none.

    Any file can be on storage that hangs, so no check is waited for past TIMEOUT_SECONDS.
    """
    futures = {name: _start(check, patient) for name, check in CHECKS.items()}
    wait(futures.values(), TIMEOUT_SECONDS)
    stuck = Finding(
        "warning",
        f"this check did not end in {TIMEOUT_SECONDS:g} s",
        "a file that it reads may be on storage that hangs",
    )
    return [
        (name, finding)
        for name, future in futures.items()
        for finding in (future.result() if future.done() else [stuck])
    ]
