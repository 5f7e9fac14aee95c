"""What `make demo` runs."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.daemon import RELEASE, ROOT, built


@pytest.fixture
def scratch():
    """The demo's TMPDIR, short enough for socket paths."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def run_demo(scratch, *args):
    env = os.environ | {"PYTHONPATH": "python", "TMPDIR": str(scratch)}
    command = ["timeout", "280", sys.executable, "-m", "ringway_vm.demo", *args]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)


def test_the_demo_verifies_and_leaves_nothing(scratch):
    built(RELEASE)
    demo = run_demo(scratch)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "64 MiB, with no errors" in demo.stdout
    assert "share=on" in demo.stdout
    assert "-device vhost-user-blk-pci" in demo.stdout
    assert not list(scratch.iterdir())
    assert str(scratch) not in subprocess.check_output(["ps", "-eww", "-o", "args"], text=True)


def test_the_demo_reports_a_daemon_that_does_not_start(scratch):
    demo = run_demo(scratch, "--daemon", "/bin/false")
    assert demo.returncode == 1
    assert "ringwayd did not start" in demo.stderr
    assert not list(scratch.iterdir())
