"""The library, linked with sanitizers. slow/ has the shared objects."""

import os
import subprocess

import pytest

from library.configs import blank_file, saved_store
from support.daemon import BUILD, SANITIZER_ENV, built
from support.memory import MIB
from support.waiting import DEADLINE


def run(program, *words, folder=None):
    env = os.environ | SANITIZER_ENV
    command = [built(BUILD / program), *words]
    return subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=DEADLINE, check=False
    )


@pytest.mark.parametrize("build", ["asan", "tsan"])
def test_the_interface_and_that_a_daemon_reads_what_it_wrote(start_daemon, tmp_path, build):
    config = saved_store(start_daemon, tmp_path)
    done = run(f"{build}/library-test", folder=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    client = start_daemon("-c", config).client
    client.vhost_delete_controller("disk")
    for cluster, letter in enumerate(b"abcd"):
        expected = bytes([letter]) * 4096 + bytes(4096)
        assert client.bdev_lvol_read("pool/volume", cluster * MIB, 8192) == expected


@pytest.mark.parametrize(("source", "target"), [("uring", "aio"), ("aio", "uring")])
def test_the_example_copies_a_file(tmp_path, source, target):
    data = os.urandom(5 * MIB + 512)
    (tmp_path / "from").write_bytes(data)
    copy = blank_file(tmp_path / "to", 6)
    done = run("asan/ringway-copy", f"{source}:from", f"{target}:to", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    assert copy.read_bytes() == data.ljust(6 * MIB, b"\0")


def test_a_daemon_s_file_is_refused(daemon, tmp_path):
    path = blank_file(tmp_path / "held", 1)
    daemon.client.bdev_aio_create("held", path)
    done = run("asan/ringway-copy", f"aio:{blank_file(tmp_path / 'from', 1)}", f"aio:{path}")
    assert done.returncode == 1
    assert f"{path}" in done.stderr
    assert "Device or resource busy" in done.stderr
