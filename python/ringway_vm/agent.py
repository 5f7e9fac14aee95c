"""Runs commands in a guest, through the loop at the end of init.sh.

To the guest:    run ID ESCAPED_COMMAND | signal ID NUMBER | reboot
From the guest:  ready | done ID STATUS BASE64_STDOUT BASE64_STDERR
"""

import base64
import signal
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from .channel import Channel
from .errors import CommandError, DeadlineError, GuestError

DEFAULT_TIMEOUT_S = 120
# The guest's kernel takes an argument of at most 128 KiB.
MAX_COMMAND_BYTES = 100_000


@dataclass(frozen=True)
class Result:
    status: int
    stdout: str
    stderr: str


class Agent:
    def __init__(self, channel: Channel, describe_guest: Callable[[], str]) -> None:
        self._channel = channel
        self._results: dict[str, Result] = {}
        self.describe_guest = describe_guest

    def wait_ready(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        # A reboot can cut the line before this one short.
        while (line := self._channel.receive(deadline)) is not None:
            if line.endswith("ready"):
                return
        raise DeadlineError(f"the guest did not boot in {timeout} s{self.describe_guest()}")

    def start(self, command: str) -> "Job":
        if len(command.encode()) > MAX_COMMAND_BYTES:
            raise GuestError(f"a command has at most {MAX_COMMAND_BYTES} bytes; use a shared file")
        job = Job(self, uuid.uuid4().hex[:12], command)
        escaped = command.replace("\\", "\\\\").replace("\n", "\\n")
        self.send(f"run {job.id} {escaped}")
        return job

    def send(self, request: str) -> None:
        self._channel.send(request)

    def result(self, job_id: str, timeout: float) -> Result | None:
        deadline = time.monotonic() + timeout
        while job_id not in self._results:
            line = self._channel.receive(deadline)
            if line is None:
                return None
            if line == "ready":
                raise GuestError(f"the guest rebooted by itself{self.describe_guest()}")
            _, done_id, status, *streams = line.split(" ")
            stdout, stderr = (base64.b64decode(text).decode(errors="replace") for text in streams)
            self._results[done_id] = Result(int(status), stdout, stderr)
        return self._results[job_id]


@dataclass
class Job:
    """A command that was started in a guest."""

    agent: Agent
    id: str
    command: str

    def running(self) -> bool:
        return self.agent.result(self.id, 0) is None

    def send_signal(self, number: int) -> None:
        """Signals the command and all that it started."""
        self.agent.send(f"signal {self.id} {int(number)}")

    def wait(self, timeout: float = DEFAULT_TIMEOUT_S, *, check: bool = True) -> Result:
        """Kills the command at the deadline. With `check`, a status other than 0 is an error."""
        result = self.agent.result(self.id, timeout)
        if result is None:
            self.send_signal(signal.SIGKILL)
            last_words = self.agent.result(self.id, 5)
            raise DeadlineError(self._explain(f"did not finish in {timeout} s", last_words))
        if check and result.status != 0:
            raise CommandError(self._explain(f"exited with status {result.status}", result))
        return result

    def _explain(self, what: str, result: Result | None) -> str:
        output = f"\n{result.stdout[-4000:]}{result.stderr[-4000:]}".rstrip() if result else ""
        return f"`{self.command}` {what}{output}{self.agent.describe_guest()}"
