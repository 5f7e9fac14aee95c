"""Chooses between KVM and emulation."""

import contextlib
import functools
import os
from pathlib import Path

from . import host
from .errors import GuestError
from .kernel import guest_kernel

_CPUINFO = Path("/proc/cpuinfo")
_PROBE_TIMEOUT_S = 5
_ARGUMENTS = {
    "kvm": ["-accel", "kvm", "-cpu", "host"],
    # These two features invite `rep movsb`, which is emulated a byte at a time.
    "tcg": ["-accel", "tcg", "-cpu", "max,erms=off,fsrm=off"],
}


def accelerator_arguments() -> list[str]:
    return _ARGUMENTS[accelerator()]


@functools.cache
def accelerator() -> str:
    """Returns "kvm" or "tcg". A probe's answer is kept until the host reboots."""
    if forced := os.environ.get("RINGWAY_VM_ACCEL"):
        if forced not in _ARGUMENTS:
            raise GuestError(f"RINGWAY_VM_ACCEL is '{forced}'; it must be kvm or tcg")
        return forced
    if not (os.access("/dev/kvm", os.R_OK | os.W_OK) and _has_virtualization()):
        return "tcg"
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    memo = host.cache_folder() / "accelerator"
    for answer in _ARGUMENTS:
        with contextlib.suppress(OSError):
            if memo.read_text() == f"{boot_id} {answer}\n":
                return answer
    answer = "kvm" if _kvm_boots() else "tcg"
    with contextlib.suppress(OSError):
        memo.write_text(f"{boot_id} {answer}\n")
    return answer


def _has_virtualization() -> bool:
    """Without it, /dev/kvm is one in software, such as PVM, which is for kernels built for it."""
    return not {"vmx", "svm"}.isdisjoint(_CPUINFO.read_text().split())


def _kvm_boots() -> bool:
    """Inside a VM, /dev/kvm can open and still never get a kernel as far as its root disk."""
    kernel = guest_kernel().quickest
    try:
        console = host.run(
            host.QEMU,
            *_ARGUMENTS["kvm"],
            *("-machine", "q35", "-m", "256", "-smp", "2", "-nodefaults", "-display", "none"),
            *("-serial", "stdio", "-no-reboot", "-kernel", kernel),
            *("-append", "console=ttyS0 quiet panic=-1"),
            timeout=_PROBE_TIMEOUT_S,
        )
    except GuestError:
        return False
    return b"Unable to mount root fs" in console
