"""A ringwayd process under test."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from ringway import Client, TransportError
from support.waiting import DEADLINE, wait_until

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
# "tsan" under `make test-tsan`.
SANITIZER = os.environ.get("RINGWAY_SANITIZER", "asan")
SANITIZED = BUILD / SANITIZER / "ringwayd-test"
THREAD_SANITIZED = BUILD / "tsan" / "ringwayd-test"
RELEASE = BUILD / "ringwayd"
# The last release's, which `make test-upgrade` builds.
RELEASED = BUILD / "released" / "build" / "ringwayd"
# Of every daemon that a test starts. See pytest_collection_modifyitems in conftest.py.
TRANSPORT = os.environ.get("RINGWAY_TRANSPORT", "own")

SANITIZER_ENV = {
    "ASAN_OPTIONS": "detect_leaks=1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "TSAN_OPTIONS": f"suppressions={Path(__file__).with_name('tsan.supp')}",
}
SANITIZER_REPORT = re.compile(r"(ERROR|SUMMARY): \w+Sanitizer|: runtime error: ")


def built(program):
    assert program.exists(), f"{program} is missing: run `make test-build`"
    return program


class Daemon:
    """Runs the daemon in a directory of its own, short enough for socket paths.

    `args` follow -S and -r. `release` picks the optimised build, which has neither sanitizers nor
    the test_fault_* methods. `user` is a (uid, gid) to run as. `prefix` is a command that execs it.
    With `tmpfs` the sockets are there, as the package has them, and so stores have memory logs.
    """

    def __init__(
        self, *args, release=False, program=SANITIZED, env=None, user=None, prefix=(), tmpfs=True
    ):
        self.program = built(RELEASE if release else program)
        self.args = args
        self.dir = Path(tempfile.mkdtemp(prefix="rw-", dir="/tmp"))
        self.socket_dir = Path(
            tempfile.mkdtemp(prefix="rw-", dir="/dev/shm" if tmpfs else self.dir)
        )
        self.socket_dir.chmod(0o755)
        self.rpc_socket = self.dir / "rpc.sock"
        self.client = Client(self.rpc_socket, timeout=DEADLINE)
        self.process = None
        self._log = self.dir / "log"
        self._log.touch()
        self._env = os.environ | SANITIZER_ENV | (env or {})
        self._prefix = prefix
        self._identity = {}
        if user:
            self._run_as(*user)

    def _run_as(self, uid, gid):
        # The checkout may be closed to that user.
        self.program = shutil.copy(self.program, self.dir)
        for folder in (self.dir, self.socket_dir):
            os.chown(folder, uid, gid)
        self._env["HOME"] = str(self.dir)
        self._identity = {"user": uid, "group": gid, "extra_groups": []}

    @property
    def pid(self):
        return self.process.pid

    def spawn(self):
        """Start the process without waiting for it."""
        assert self.process is None, "the daemon is already running"
        command = [*self._prefix, self.program, "-S", self.socket_dir, "-r", self.rpc_socket]
        command += ["--transport", TRANSPORT] if TRANSPORT != "own" else []
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [str(word) for word in (*command, *self.args)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.dir,
                env=self._env,
                **self._identity,
            )

    def start(self):
        """Start the process and wait until it answers."""
        self.spawn()
        wait_until(self._answers, "the daemon to answer")
        return self

    def refusal(self):
        """Start a daemon that must refuse to run, and return what it printed."""
        self.spawn()
        status = self.wait()
        assert status > 0, f"the daemon exited with {status}:\n{self.log()}"
        return self.log()

    def _answers(self):
        if self.process.poll() is not None:
            raise AssertionError(f"the daemon exited with {self.wait()}:\n{self.log()}")
        try:
            return self.rpc("rpc_get_methods")
        except TransportError:
            return False

    def rpc(self, method, /, **params):
        return self.client.call(method, **params)

    def socket(self, ctrlr):
        """The path of a controller's vhost-user socket."""
        return self.socket_dir / ctrlr

    def log(self):
        """All that the daemon has printed, across restarts."""
        # A thread of its own writes the lines, and can be behind the reply to a call.
        wait_until(lambda: self.thread_states("log") <= {"S", "T", "Z"}, "the log to be written")
        return self._log.read_text(errors="replace")

    def thread_states(self, name=""):
        """The states of the threads whose names start with `name`. "?" for one that has gone."""
        states = set()
        with suppress(FileNotFoundError, ProcessLookupError):
            for thread in os.listdir(f"/proc/{self.pid}/task") if self.process else ():
                try:
                    stat = Path(f"/proc/{self.pid}/task/{thread}/stat").read_text()
                except (FileNotFoundError, ProcessLookupError):
                    states.add("?")
                    continue
                if stat.partition("(")[2].startswith(name):
                    states.add(stat.rpartition(") ")[2][0])
        return states

    def descriptors(self):
        """How many file descriptors the daemon holds."""
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def descriptors_for(self, path):
        """The numbers of those for this file. Others may be closed as we look."""
        wanted, numbers = Path(path).resolve(), []
        for link in Path(f"/proc/{self.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if link.readlink() == wanted:
                    numbers.append(int(link.name))
        return numbers

    def wait_idle(self):
        """Wait until every thread of the daemon sleeps."""
        wait_until(lambda: self.thread_states() == {"S"}, "the daemon to go idle")

    def wait(self):
        """Wait for the process to end, and return its exit status."""
        process, self.process = self.process, None
        self.client.close()
        try:
            return process.wait(DEADLINE)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the daemon did not exit:\n{self.log()}") from None
        finally:
            process.kill()
            process.wait()

    def stop(self):
        """Send SIGTERM, and fail unless the daemon exits cleanly."""
        self.process.terminate()
        status = self.wait()
        assert status == 0, f"the daemon exited with {status}:\n{self.log()}"

    def kill(self):
        """Send SIGKILL, and fail if the daemon had already ended."""
        self.process.kill()
        status = self.wait()
        assert status == -signal.SIGKILL, f"the daemon exited with {status}:\n{self.log()}"

    def restart(self, *args):
        """Stop the daemon if it runs, and start it on the same paths, with new `args` if given."""
        if self.process:
            self.stop()
        self.args = args or self.args
        self.start()

    def close(self):
        """Stop the daemon, fail on any sanitizer report, and remove its directory."""
        try:
            if self.process:
                self.stop()
            log = self.log()
            assert not SANITIZER_REPORT.search(log), f"a sanitizer reported an error:\n{log}"
        finally:
            shutil.rmtree(self.socket_dir)
            shutil.rmtree(self.dir)
