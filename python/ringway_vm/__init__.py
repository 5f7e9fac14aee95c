"""Boots Linux guests in QEMU on vhost-user disks, and runs commands in them.

disk = Disk(Path("/run/ringway/vm0"), queues=2)
with Guest(Machine(disks=[disk])) as guest:
    print(guest.run(f"blockdev --getsize64 {guest.device(disk)}").stdout)
"""

from .agent import Job, Result
from .errors import CommandError, DeadlineError, GuestError
from .guest import Guest
from .machine import MIGRATABLE_MEMORY, Disk, Machine, Memory, ScsiController

__all__ = [
    "MIGRATABLE_MEMORY",
    "CommandError",
    "DeadlineError",
    "Disk",
    "Guest",
    "GuestError",
    "Job",
    "Machine",
    "Memory",
    "Result",
    "ScsiController",
]
