"""This host's connections to NVMe over Fabrics targets, which are the kernel's."""

import ipaddress
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ringway.errors import RefusedError

SYSFS = Path("/sys")
CONNECT_TIMEOUT_S = 10
# From the start of connecting, until the kernel has listed the namespace.
NAMESPACE_TIMEOUT_S = 13

_RECONNECT_DELAY_S = 2
# While either of these is on, a long outage ends in errors for the guest.
_TIME_LIMITS = ("ctrl_loss_tmo", "fast_io_fail_tmo")


def _read(file: Path) -> str:
    """Empty for a device that has just gone."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


@dataclass(frozen=True)
class Namespace:
    """`identity` is its WWID, by which the daemon knows it."""

    nqn: str
    nsid: int
    identity: str
    block_device: str
    generic_device: str | None


def namespaces() -> Iterator[Namespace]:
    for folder in sorted(SYSFS.glob("block/nvme*")):
        # This leaves out nvme0c1n1, which is one path to nvme0n1.
        name = re.fullmatch(r"nvme\d+(n\d+)", folder.name)
        if name and (nsid := _read(folder / "nsid")) and (identity := _read(folder / "wwid")):
            generic = next(
                (f"/dev/{each.name}" for each in folder.glob(f"device/ng*{name[1]}")), None
            )
            nqn = _read(folder / "device/subsysnqn")
            yield Namespace(nqn, int(nsid), identity, f"/dev/{folder.name}", generic)


def find_namespace(nqn: str, nsid: int) -> Namespace | None:
    return next((each for each in namespaces() if (each.nqn, each.nsid) == (nqn, nsid)), None)


def wait_for_namespace(nqn: str, nsid: int, deadline: float) -> Namespace:
    """The kernel lists a subsystem's namespaces a moment after it has connected."""
    while not (found := find_namespace(nqn, nsid)):
        if time.monotonic() > deadline:
            others = sorted(each.nsid for each in namespaces() if each.nqn == nqn)
            has = ", ".join(map(str, others[:20])) or "none"
            raise RefusedError(f"{nqn} offers this host no namespace {nsid}; it offers {has}")
        time.sleep(0.05)
    return found


def wait_for_udev() -> None:
    """It sets a new device's owner and mode, and holds a lock on it meanwhile."""
    if Path("/run/udev/control").exists() and (udevadm := shutil.which("udevadm")):
        subprocess.run([udevadm, "settle", "--timeout=5"], capture_output=True, check=False)


@dataclass(frozen=True)
class Target:
    """One path to a subsystem."""

    transport: str
    address: str
    port: int
    nqn: str
    host_nqn: str | None = None

    def __str__(self) -> str:
        return f"{self.nqn} at {self.address} port {self.port} over {self.transport}"

    def _is(self, controller: Path) -> bool:
        place = dict(re.findall(r"(\w+)=([^,]*)", _read(controller / "address")))
        try:
            address = str(ipaddress.ip_address(place.get("traddr", "")))
        except ValueError:
            return False
        return (
            (address, place.get("trsvcid", "4420")) == (self.address, str(self.port))
            and _read(controller / "transport") == self.transport
            and _read(controller / "subsysnqn") == self.nqn
            and self.host_nqn in (None, _read(controller / "hostnqn"))
            and _read(controller / "state") in ("new", "live", "resetting", "connecting")
        )

    def controllers(self) -> list[Path]:
        """Their folders in sysfs, also of those that are reconnecting."""
        return [folder for folder in SYSFS.glob("class/nvme/nvme*") if self._is(folder)]

    def time_limits(self) -> list[Path]:
        """The settings that would make a connection give up."""
        files = (folder / name for folder in self.controllers() for name in _TIME_LIMITS)
        return [file for file in files if _read(file) not in ("off", "")]

    def lift_time_limits(self) -> None:
        for file in self.time_limits():
            try:
                file.write_text("-1")
            except OSError as error:  # noqa: PERF203
                raise RefusedError(f"cannot write {file}: {error.strerror}") from error

    def connect(self) -> None:
        if os.geteuid() != 0:
            raise RefusedError(f"only root can connect to {self}")
        deadline = time.monotonic() + CONNECT_TIMEOUT_S
        if not (SYSFS / "module" / f"nvme_{self.transport}").exists():
            # If this fails, nvme says what is missing. The driver may also be built in.
            with suppress(RefusedError):
                self._run(["modprobe", f"nvme-{self.transport}"], "kmod", deadline)
        command = ["nvme", "connect", f"--transport={self.transport}", f"--traddr={self.address}"]
        command += [f"--trsvcid={self.port}", f"--nqn={self.nqn}", "--ctrl-loss-tmo=-1"]
        command += [f"--reconnect-delay={_RECONNECT_DELAY_S}"]
        command += [f"--hostnqn={self.host_nqn}"] if self.host_nqn else []
        self._run(command, "nvme-cli", deadline)

    def _run(self, command: list[str], package: str, deadline: float) -> None:
        path = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
        if not (program := shutil.which(command[0], path=path)):
            raise RefusedError(f"{command[0]} was not found; install {package}")
        process = subprocess.Popen(
            [program, *command[1:]],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        try:
            said = " ".join(process.communicate(timeout=deadline - time.monotonic())[0].split())
        except subprocess.TimeoutExpired:
            # It is not waited for: the kernel can hold it for a minute more.
            process.kill()
            said = f"no answer in {CONNECT_TIMEOUT_S} s"
        if process.returncode != 0:
            raise RefusedError(
                f"cannot connect to {self}: {said}. Check the address, the NQN, and that the "
                "target admits this host's NQN; `dmesg` may say more"
            )
