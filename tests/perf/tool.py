"""Runs ringway-perf, built with sanitizers."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager

from support.daemon import BUILD, SANITIZER, SANITIZER_ENV, SANITIZER_REPORT, built
from support.waiting import DEADLINE

MIB = 1 << 20
VERIFIED_MIX = ("--verify", "--read-percent=50", "--flush-percent=1")


class Perf:
    def __init__(self, process):
        self.process = process

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def finish(self, status):
        """Wait for this exit status, and return the standard output and error."""
        out, err = self.process.communicate(timeout=2 * DEADLINE)
        assert not SANITIZER_REPORT.search(err), err
        assert self.process.returncode == status, err
        return out, err

    def result(self):
        return json.loads(self.finish(0)[0])

    def failure(self, status=1):
        out, err = self.finish(status)
        assert not out, "a failed run printed a result"
        return err


@contextmanager
def started(*args):
    command = [str(word) for word in (built(BUILD / SANITIZER / "ringway-perf"), *args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=os.environ | SANITIZER_ENV, **pipes) as process:
        try:
            yield Perf(process)
        finally:
            process.kill()


def result(*args):
    """The JSON of a run that must succeed."""
    with started(*args, "--json") as perf:
        return perf.result()


def text(*args):
    """The standard output of a run that must succeed."""
    with started(*args) as perf:
        return perf.finish(0)[0]


def failure(*args, status=1):
    """The message of a run that must fail."""
    with started(*args) as perf:
        return perf.failure(status)


def blank_file(path, size=8 * MIB):
    with open(path, "wb") as file:
        file.truncate(size)
    return path
