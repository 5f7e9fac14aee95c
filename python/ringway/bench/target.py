"""What every target has in common."""

import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from ringway.bench.errors import BenchmarkError
from ringway.bench.host import cpu_seconds
from ringway.bench.processes import DEADLINE_SECONDS, Command, child, scratch_folder
from ringway.bench.work import Layout

NULL_DISK_BYTES = 8 << 30
_Self = TypeVar("_Self", bound="Target")

# The package has its sockets on tmpfs too, and a store's speed depends on that.
SOCKETS = "/dev/shm"


class Target:
    """Serves disks to VMs, from `serve` until its `with` block ends."""

    name: ClassVar[str]
    needs_guests: ClassVar[bool] = False
    """It has no vhost-user sockets, and no process of its own."""
    grace_seconds: ClassVar[float] = DEADLINE_SECONDS
    process: subprocess.Popen[bytes]
    folder: Path
    inherited: Path | None = None
    """The folder of the target that it follows, if any."""

    def __init__(self, program: Path, cpus: Sequence[int]) -> None:
        self.program, self.cpus = program, list(cpus)
        self.notes: set[str] = set()
        """How it was set up, for the report."""
        self._resources = ExitStack()

    def __enter__(self: _Self) -> _Self:
        self.folder = self.inherited or self._resources.enter_context(scratch_folder(SOCKETS))
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    @classmethod
    def locate(cls) -> Path:
        """The peer's program, or CannotRunError."""
        raise NotImplementedError

    def serve(self, layout: Layout) -> None:
        """Raises CannotRunError for a layout that this target cannot have."""
        raise NotImplementedError

    def guest_arguments(self, layout: Layout, vm: int) -> list[str]:
        """With `needs_guests`: QEMU's arguments for a VM's disk."""
        raise NotImplementedError

    def guest_extent(self, layout: Layout, vm: int) -> tuple[int, int] | None:
        """The part of its disk that a VM must keep to, if not all of it."""
        return None

    def busy_seconds(self) -> float:
        """CPU time so far, less that of polls that found nothing, if it can tell."""
        return cpu_seconds(self.process.pid)

    def sockets(self, vms: int) -> list[Path]:
        return [self.folder / f"vm{index}" for index in range(vms)]

    def pause(self) -> None:
        if not self.needs_guests:
            self.process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        if not self.needs_guests:
            self.process.send_signal(signal.SIGCONT)

    def failure(self, what: str) -> BenchmarkError:
        log = self.folder / "log"
        lines = log.read_text(errors="replace").splitlines()[-8:] if log.exists() else []
        ending = [f"The log of {self.name} ends:", *lines] if lines else []
        return BenchmarkError("\n".join([what, *ending]))

    def _launch(self, command: Command, ready: Callable[[], bool], **options: Any) -> None:
        # A core dump goes with the folder.
        options |= {"grace": self.grace_seconds, "cwd": self.folder}
        with (self.folder / "log").open("wb") as log:
            self.process = self._resources.enter_context(
                child(command, stdout=log, stderr=log, **options)
            )
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure(f"{self.name} did not start")
            time.sleep(0.02)
