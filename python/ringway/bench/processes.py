"""Child processes and scratch folders that do not outlive the benchmark."""

import ctypes
import math
import os
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ringway.bench.errors import BenchmarkError

DEADLINE_SECONDS = 60
Command = Sequence[str | Path]

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_UNWIND_SECONDS = 2
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


@contextmanager
def interruptible() -> Iterator[None]:
    """SIGINT, SIGTERM and SIGHUP raise KeyboardInterrupt, but not twice in quick succession."""
    last = -math.inf

    def interrupt(_number: int, _frame: object) -> None:
        nonlocal last
        if time.monotonic() - last > _UNWIND_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    before = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    for number, handler in before.items():
        # As under nohup.
        if (number, handler) != (signal.SIGHUP, signal.SIG_IGN):
            signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds those signals back. That takes a process with no other thread to receive them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def scratch_folder(parent: str | Path = "/tmp") -> Iterator[Path]:
    """Sockets need the default: their paths are short, and TMPDIR may not be."""
    folder = None
    try:
        with uninterrupted():
            folder = Path(tempfile.mkdtemp(prefix="ringway-bench-", dir=parent)).absolute()
        yield folder
    finally:
        if folder:
            with uninterrupted():
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def child(
    command: Command, cpus: Sequence[int] = (), *, grace: float = 0, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Ends with the block, after SIGTERM and `grace` seconds, or at once if we are killed."""

    def prepare() -> None:
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        if cpus:
            os.sched_setaffinity(0, cpus)

    process = None
    try:
        with uninterrupted():
            # In its own session, Ctrl-C reaches it only through us, and so in order.
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                preexec_fn=prepare,  # noqa: PLW1509 (the benchmark has one thread)
                **options,
            )
        yield process
    finally:
        if process:
            with uninterrupted(), process:
                if grace:
                    process.send_signal(signal.SIGCONT)
                    process.terminate()
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(grace)
                process.kill()


def _stops(process: subprocess.Popen[bytes]) -> bool:
    """Wait until it stops or ends."""
    if process.returncode is not None:
        return False
    found = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    return found is not None and found.si_code == os.CLD_STOPPED


def outputs(
    commands: Sequence[Command], timeout: float | None, at_stops: Sequence[Callable[[], None]] = ()
) -> list[str]:
    """Run commands side by side, and return what each printed.

    They stop themselves once for each of `at_stops`, and go on together when that has been called.
    """
    with ExitStack() as stack:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        running = [stack.enter_context(child(each, (), grace=0, **pipes)) for each in commands]
        for at_stop in at_stops:
            stopped = [process for process in running if _stops(process)]
            at_stop()
            for process in stopped:
                process.send_signal(signal.SIGCONT)
        texts = []
        for command, process in zip(commands, running, strict=True):
            name = Path(command[0]).name
            try:
                out, err = (
                    text.decode(errors="replace") for text in process.communicate(None, timeout)
                )
            except subprocess.TimeoutExpired:
                raise BenchmarkError(f"{name} did not finish in {timeout:g} s") from None
            if process.returncode != 0:
                complaint = (err or out).strip()[-2000:]
                raise BenchmarkError(complaint or f"{name} ended with {process.returncode}")
            texts.append(out)
        return texts


def output(command: Command, timeout: float | None = DEADLINE_SECONDS) -> str:
    return outputs([command], timeout)[0]
