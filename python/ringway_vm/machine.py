"""What a guest is made of, and how QEMU's command line spells it."""

import functools
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import host
from .errors import GuestError

# Disks have fixed PCI slots, which is how they are told apart in the guest.
_DISK_SLOTS = range(0x04, 0x1F)

_KERNEL_ARGUMENTS = (
    "console=ttyS0",
    "loglevel=5",
    # Timer checks misfire when the host is busy.
    "no_timer_check",
    "tsc=reliable",
    # Linux patches its own code as it boots. In QEMU 7.2 a second emulated CPU can keep the
    # breakpoint that is set meanwhile, and loop on it for ever. So init.sh starts the others.
    "maxcpus=1",
    # At fixed addresses, a program's code is translated once, and not on each run.
    "norandmaps",
    # The rest spares an emulated CPU work.
    "mitigations=off",
    "init_on_alloc=0",
    "cryptomgr.notests",
)


def quote(value: str | Path) -> str:
    """Escapes a value in one of QEMU's comma-separated option lists."""
    return str(value).replace(",", ",,")


def _switch(value: bool) -> str:
    return "on" if value else "off"


@functools.cache
def _reconnect_option() -> str:
    """QEMU 9.2 brought reconnect-ms, and later releases dropped reconnect."""
    command = [str(host.find_program(host.QEMU)), "-chardev", "socket,help"]
    # QEMU exits with status 1 after this help.
    options = subprocess.run(command, capture_output=True, timeout=60, check=False).stdout
    return "reconnect-ms=100" if b"reconnect-ms" in options else "reconnect=1"


@dataclass(frozen=True)
class Disk:
    """A vhost-user-blk disk. `options` are further properties of the device, as "name=value"."""

    socket: Path
    queues: int = 1
    queue_size: int = 128
    packed: bool = False
    event_idx: bool = True
    reconnect: bool = True
    listens: bool = False
    """QEMU makes the socket, for a controller with `connect_to`."""
    options: Sequence[str] = ()

    def _device(self) -> tuple[str, str]:
        """Returns QEMU's name for the device, and its way to size the queues."""
        return "vhost-user-blk-pci", f"num-queues={self.queues},queue-size={self.queue_size}"

    def arguments(self, name: str, *more_options: str) -> list[str]:
        chardev = [f"socket,id={name}-socket,path={quote(self.socket)}"]
        if self.listens:
            chardev.append("server=on,wait=off")
        elif self.reconnect:
            chardev.append(_reconnect_option())
        driver, queues = self._device()
        device = [
            f"{driver},id={name},chardev={name}-socket,{queues}",
            f"packed={_switch(self.packed)},event_idx={_switch(self.event_idx)}",
        ]
        device += [*more_options, *self.options]
        return ["-chardev", ",".join(chardev), "-device", ",".join(device)]


@dataclass(frozen=True)
class ScsiController(Disk):
    """A vhost-user-scsi controller, which goes among a machine's disks."""

    reconnect: bool = False
    """It needs QEMU 8.2. An older one does not even start with it."""

    def _device(self) -> tuple[str, str]:
        return "vhost-user-scsi-pci", f"num_queues={self.queues},virtqueue_size={self.queue_size}"


@dataclass(frozen=True)
class Memory:
    """Shared guest memory: a memfd, or a file on the hugetlbfs that is mounted at `hugetlbfs`."""

    size_mib: float = 512
    hugetlbfs: Path | None = None

    def arguments(self, name: str) -> list[str]:
        common = f"id={name},size={self.size_mib}M,share=on"
        if self.hugetlbfs is None:
            return ["-object", f"memory-backend-memfd,{common}"]
        return ["-object", f"memory-backend-file,{common},mem-path={quote(self.hugetlbfs)}"]


# Before 9.0, QEMU misses some writes of an emulated CPU while it migrates memory whose size is a
# multiple of 256 KiB, and a busy guest then crashes.
MIGRATABLE_MEMORY = Memory(size_mib=512.125)


@dataclass(frozen=True, kw_only=True)
class Machine:
    """A q35 machine and the Linux that it runs."""

    disks: Sequence[Disk] = ()
    cpus: int = 2
    memory: Sequence[Memory] = (Memory(),)
    """Each part is a NUMA node. The CPUs are dealt out to the nodes in turn."""
    modules: Sequence[str] = ()
    """Loaded at boot, each as "name" or "name option=value"."""
    newer_kernel: bool = False
    """The distribution's later kernel, where it has two. Not with `boot_disk`."""
    kernel_arguments: Sequence[str] = ()
    machine_options: Sequence[str] = ()
    qemu_arguments: Sequence[str] = ()
    """These come before all other devices, where an IOMMU has to be."""
    host_root: bool = True
    """Whether the guest sees the host's files and /shared. QEMU cannot migrate one that does."""
    programs: Sequence[str | Path] = ()
    """Host programs that a guest without the host's files gets beside busybox."""
    boot_disk: Disk | None = None
    """One of `disks`, for the firmware to boot from. See bootdisk.py."""
    uefi: bool = False

    def __post_init__(self) -> None:
        if len(self.disks) > len(_DISK_SLOTS):
            raise GuestError(f"a machine has at most {len(_DISK_SLOTS)} disks")
        if self.boot_disk is not None:
            self.slot(self.boot_disk)

    def slot(self, disk: Disk) -> int:
        if disk not in self.disks:
            raise GuestError(f"{disk.socket} is not a disk of this machine")
        return _DISK_SLOTS[self.disks.index(disk)]

    def kernel_command_line(self) -> str:
        return " ".join([*_KERNEL_ARGUMENTS, *self.kernel_arguments])

    def arguments(self) -> list[str]:
        """Returns QEMU's arguments for the board, the memory and the disks."""
        board = ",".join(["q35,sata=off,smbus=off,vmport=off", *self.machine_options])
        arguments = ["-nodefaults", "-display", "none", "-machine", board]
        # With room for only one emulated CPU, QEMU drops its memory barriers, and so loses kicks.
        sockets = max(self.cpus, 2)
        arguments += ["-smp", f"{self.cpus},sockets={sockets},maxcpus={sockets}"]
        arguments += ["-m", f"{sum(part.size_mib for part in self.memory)}M"]
        for node, part in enumerate(self.memory):
            cpus = "".join(f",cpus={cpu}" for cpu in range(node, sockets, len(self.memory)))
            arguments += [*part.arguments(f"ram{node}"), "-numa", f"node,memdev=ram{node}{cpus}"]
        arguments += self.qemu_arguments
        for index, disk in enumerate(self.disks):
            boot = ["bootindex=0"] if disk == self.boot_disk else []
            arguments += disk.arguments(f"disk{index}", f"addr={self.slot(disk):#x}", *boot)
        return arguments
