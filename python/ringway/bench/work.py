"""What is measured: storage, how it is laid out for VMs, and the load on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

KIB, MIB = 1 << 10, 1 << 20
MAX_VMS = 500


@dataclass(frozen=True)
class Storage:
    kind: Literal["null", "ram", "file", "nvme", "tcp", "rbd"]
    """A `file` may be a block device. `nvme` is a drive on vfio-pci, and `tcp` on NVMe/TCP."""
    name: str
    writable: bool = True
    real: bool = False
    """The user named it, and only one target may have it open."""
    size_bytes: int = 0
    engine: str = "uring"
    rbd: Mapping[str, Any] = field(default_factory=dict, compare=False)
    trid: Mapping[str, str] = field(default_factory=dict, compare=False)
    nsid: int = 1
    """Of the namespace that is used on NVMe/TCP: the first that can be served."""


NULL = Storage("null", "null disks")
NULL_DRIVE = Storage("null", "a null disk")
"""One that the VMs share, where NULL gives each its own."""
RAM = Storage("ram", "a RAM disk")


@dataclass(frozen=True)
class Layout:
    """The VMs are dealt out in turn to the storage, and to the reactor cores."""

    storage: tuple[Storage, ...]
    vms: int = 2
    cores: int = 1
    scsi: bool = False
    packed: bool = False
    volumes: bool = False
    disk_mib: int | None = None
    """Without it, the VMs on a file or drive share all of it."""
    iops_limit: int | None = None
    neighbour: "Workload | None" = None
    """The last VM does this instead, and is left out of the figures."""

    def storage_of(self, vm: int) -> Storage:
        return self.storage[vm % len(self.storage)]

    def vms_on(self, index: int) -> range:
        return range(index, self.vms, len(self.storage))

    def extent(self, vm: int) -> tuple[int, int]:
        """The offset and size in bytes of a VM's part of its storage."""
        position, index = divmod(vm, len(self.storage))
        mib = self.disk_mib or self.storage[index].size_bytes // MIB // len(self.vms_on(index))
        return position * mib * MIB, mib * MIB


@dataclass(frozen=True)
class Workload:
    read_percent: int = 100
    depth: int = 64
    block_bytes: int = 4 * KIB
    sequential: bool = False
    interrupts: bool = False
    rate: int | None = None
    """The requests that each VM starts in a second. Without it, as many as it can."""

    @property
    def writes(self) -> bool:
        return self.read_percent < 100

    @property
    def name(self) -> str:
        mix = f"{self.read_percent}/{100 - self.read_percent}"
        kind = {100: "read", 0: "write"}.get(self.read_percent, mix)
        return f"{'sequential' if self.sequential else 'random'} {kind}"


def mixes(depth: int) -> list[Workload]:
    return [Workload(percent, depth) for percent in (100, 0, 70)]
