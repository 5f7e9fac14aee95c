"""A short run of each fuzz target, from its seeds."""

import ctypes
import json
import os
import select
import subprocess
from contextlib import contextmanager

import pytest

from fuzz.run import BUILD, TARGETS, executions, run
from fuzz.seeds import call
from support.daemon import built

RUNS = 300
IN_OPEN = 0x20


@contextmanager
def watching(path):
    libc = ctypes.CDLL(None)
    events = libc.inotify_init()
    try:
        assert libc.inotify_add_watch(events, bytes(path), IN_OPEN) >= 0
        yield lambda: bool(select.select([events], [], [], 0)[0])
    finally:
        os.close(events)


@pytest.mark.parametrize("name", TARGETS)
def test_fuzz(name, tmp_path):
    built(BUILD / f"fuzz_{name}")
    status, log = run(name, tmp_path, "-seed=1", f"-runs={RUNS}")
    assert status == 0, log[-8000:]
    assert executions(log) >= RUNS


def test_the_rpc_target_is_confined(tmp_path):
    outside = tmp_path / "disk.img"
    outside.write_bytes(bytes(4096))
    calls = [
        call("bdev_uring_create", name="a", filename=str(outside)),
        call("bdev_get_bdevs", name="never", timeout=2**32 - 1),
        call("spdk_kill_instance", sig_name="SIGKILL"),
    ]
    (tmp_path / "input").write_text(json.dumps(calls))
    with watching(outside) as was_opened:
        command = [built(BUILD / "fuzz_rpc"), tmp_path / "input"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        assert done.returncode == 0, done.stderr
        assert not was_opened()
