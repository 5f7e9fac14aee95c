"""Runs the `ringway` command against a daemon that keeps its state."""

import json
import os
import shlex
import subprocess
import sys
import textwrap
from contextlib import ExitStack

import pytest
from click.testing import CliRunner

from ringway.cli import main
from ringway.vm import census
from support.daemon import ROOT
from support.rig import ONE_CORE


class Operator:
    """`{dir}` in a command line or a document is the test's folder."""

    def __init__(self, rig):
        self.rig, self.daemon, self.rpc, self.folder = rig, rig.daemon, rig.rpc, rig.folder
        self.processes = ExitStack()

    def run(self, line, stdin=None):
        words = shlex.split(line.replace("{dir}", str(self.folder)))
        runner = CliRunner(env={"RINGWAY_SOCKET": str(self.daemon.rpc_socket)})
        return runner.invoke(main, words, stdin, catch_exceptions=False)

    def ok(self, line, stdin=None):
        result = self.run(line, stdin)
        assert result.exit_code == 0, result.output
        return result.stdout

    def spawn(self, *words, **options):
        """The command as a process of its own."""
        command = [sys.executable, "-m", "ringway", "-s", self.daemon.rpc_socket, *words]
        env = os.environ | {"PYTHONPATH": str(ROOT / "python"), "TERM": "xterm"}
        process = subprocess.Popen(command, env=env, text=True, **options)
        self.processes.enter_context(process)
        self.processes.callback(process.kill)
        return process

    def json(self, line, stdin=None):
        return json.loads(self.ok(f"{line} --json", stdin))

    def state(self):
        methods = ("bdev_lvol_get_lvstores", "bdev_get_qos_groups", "state_get_missing")
        return self.rig.state(), [self.rpc(method) for method in methods]

    def refused(self, line, *words, stdin=None):
        """Expect a failure that changes nothing, and whose message has all these words."""
        before = self.state()
        result = self.run(line, stdin)
        assert result.exit_code in (1, 2), result.output
        for word in words:
            assert word in result.stderr
        assert self.state() == before
        return result.stderr

    def visit(self, data=None):
        """What a guest reads from the first 4 KiB of vm0, after it has written `data` there."""
        guest = self.rig.connect()
        if data:
            guest.write(0, data)
        found = guest.read(0, 4096)
        self.rig.disconnect()
        self.rig.wait_sessions(0)
        return found

    def document(self, text):
        return textwrap.dedent(text).lstrip("\n").replace("{dir}", str(self.folder))

    def apply(self, text, flags=""):
        """Apply twice, and return the first time's changes. The second must have none."""
        first = self.json(f"apply - {flags}", self.document(text))
        assert self.changes(text, flags) == []
        return [f"{c['action']} {c['kind']} {c['name']}" for c in first["changes"]]

    def changes(self, text, flags=""):
        return self.json(f"apply - {flags}", self.document(text))["changes"]

    def apply_refused(self, text, flags, *words):
        for mode in ("--dry-run", ""):
            self.refused(f"apply - {flags} {mode}", *words, stdin=self.document(text))


@pytest.fixture
def without_libvirt(monkeypatch, tmp_path):
    """The host's own domains are none of the tests' business."""
    monkeypatch.delenv(census.URI_VARIABLE, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr(census, "SYSTEM_SOCKETS", tmp_path / "libvirt-sockets")
    monkeypatch.setattr(census, "SYSTEM_DEFINITIONS", tmp_path / "libvirt-domains")


@pytest.fixture
def op(start_rig, tmp_path, without_libvirt):
    operator = Operator(start_rig(*ONE_CORE, "--state-dir", tmp_path / "state"))
    with operator.processes:
        yield operator


@pytest.fixture
def pool(op):
    """An Operator with the store `pool`, of 64 MiB on the bdev `drive`."""
    op.ok("bdev create uring drive --path {dir}/drive.img --size 64M")
    op.ok("store create pool drive")
    return op
