"""The installed QEMU, and what its version can do."""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass

from ringway.errors import RingwayError

SCSI_RECONNECT_SINCE = (8, 2)
RECONNECT_MS_SINCE = (9, 2)

_TIMEOUT_S = 30
_ARCHITECTURES = {"ppc64le": "ppc64", "i686": "i386"}


class QemuError(RingwayError):
    """QEMU was not found, or does not say which version it is."""


@dataclass(frozen=True)
class Qemu:
    """A release of QEMU. `program` is None for one that is known only by its version."""

    version: tuple[int, ...]
    program: str | None = None

    def __str__(self) -> str:
        return "QEMU " + ".".join(map(str, self.version))

    @property
    def reconnects_scsi(self) -> bool:
        """An older one loses a SCSI controller with the daemon, and does not start if asked to."""
        return self.version >= SCSI_RECONNECT_SINCE

    @property
    def reconnect_option(self) -> str:
        """The option of a socket chardev that makes it try again every second."""
        return "reconnect-ms=1000" if self.version >= RECONNECT_MS_SINCE else "reconnect=1"


def parse_version(text: str) -> tuple[int, ...]:
    """Turn "8.2" or "10.0.2" into numbers."""
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,3}){1,2}", text.strip()):
        raise QemuError(f"{text!r} is not a version of QEMU; write it like 8.2 or 10.0.2")
    return tuple(map(int, text.strip().split(".")))


def find_qemu(program: str | None = None) -> Qemu:
    """Ask `program` for its version, or else the QEMU for this host's own architecture."""
    machine = platform.machine()
    usual = f"qemu-system-{_ARCHITECTURES.get(machine, machine)}"
    # The last is where Red Hat's distributions keep theirs.
    names = [program] if program else [usual, "qemu-kvm", "/usr/libexec/qemu-kvm"]
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        raise QemuError(f"{program or usual} was not found, or is not a program")
    try:
        done = subprocess.run(
            [path, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise QemuError(f"`{path} --version` did not finish in {_TIMEOUT_S} s") from None
    except OSError as error:
        raise QemuError(f"cannot run {path}: {error.strerror}") from error
    found = re.search(r"^QEMU emulator version (\d+\.\d+(?:\.\d+)?)", done.stdout, re.MULTILINE)
    if found is None:
        said = (done.stderr or done.stdout).strip().partition("\n")[0][:200] or "nothing"
        raise QemuError(f"`{path} --version` names no version of QEMU; it says {said}")
    return Qemu(parse_version(found[1]), os.path.abspath(path))
