"""The `ringway` command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from ringway.cli import main

DISK = '{"name": "disk", "num_blocks": 8, "block_size": 512}'


@pytest.fixture
def ringway(rig):
    runner = CliRunner(env={"RINGWAY_SOCKET": str(rig.daemon.rpc_socket)})
    return lambda *args, stdin=None: runner.invoke(main, args, stdin, catch_exceptions=False)


def test_installed_command_prints_json(rig):
    command = [Path(sys.executable).with_name("ringway"), "-s", rig.daemon.rpc_socket, "rpc"]
    assert subprocess.check_output([*command, "bdev_null_create", DISK]) == b'"disk"\n'
    listing = subprocess.check_output([*command, "bdev_get_bdevs"])
    assert json.loads(listing) == [rig.describe("disk")]


def test_parameters_from_standard_input(rig, ringway):
    assert ringway("rpc", "bdev_null_create", "-", stdin=DISK.encode("utf-8-sig")).exit_code == 0
    assert rig.bdev_names() == ["disk"]


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        (["rpc", "bdev_null_delete", '{"name": "ghost"}'], 1, "No such device"),
        (["rpc", "bdev_get_bdev"], 1, "Did you mean bdev_get_bdevs?"),
        (["rpc", "zzz"], 1, "ringway rpc rpc_get_methods"),
        (["rpc", "bdev_get_bdevs", "{name: disk}"], 2, "line 1 column 2"),
        (["rpc", "bdev_get_bdevs", "[]"], 2, "not an object"),
        (["rpc", "bdev_get_bdevs", '{"name": "a", "name": "b"}'], 2, "twice"),
        (["rpc", "bdev_get_bdevs", '{"timeout": 1e999}'], 2, "finite"),
        (["rpc", "bdev_get_bdevs", "[" * 100_000], 2, "JSON"),
        (["-t", "nan", "rpc", "bdev_get_bdevs"], 2, "--timeout"),
    ],
)
def test_error_names_its_cause(ringway, args, status, cause):
    result = ringway(*args)
    assert (result.exit_code, result.stdout) == (status, "")
    assert cause in result.stderr


def test_flag_overrides_the_environment(rig, ringway):
    absent = rig.daemon.dir / "absent"
    result = ringway("-s", str(absent), "rpc", "bdev_get_bdevs")
    assert result.exit_code == 1
    assert f"cannot connect to {absent}" in result.stderr
    assert "start ringwayd" in result.stderr
