"""Runs the mirror's crash simulator, which tests/raid/simulator/main.c describes."""

import os
import re
import subprocess

import pytest

from support.daemon import BUILD, ROOT, SANITIZER_ENV, built

BARRIERS = re.findall(r"MIRROR_BARRIER_(\w+),", (ROOT / "bdev/layers/raid/mirror.h").read_text())


def simulate(*args):
    command = [built(BUILD / "asan/raid-simulator"), *map(str, args)]
    environment = os.environ | SANITIZER_ENV
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )


def test_no_crash_or_failure_lets_a_stale_leg_be_read():
    run = simulate(150)
    assert run.returncode == 0, run.stdout + run.stderr
    counts = [int(count) for count in re.findall(r"\d+", run.stdout)]
    assert len(counts) == 6
    assert min(counts) >= 100


@pytest.mark.parametrize("barrier", BARRIERS)
def test_every_barrier_is_needed(barrier):
    # It stops at the first failure. The rarest shows in about one life of 1,300.
    run = simulate(6000, 1, BARRIERS.index(barrier))
    assert (run.returncode, run.stdout[:7]) == (1, "FAILED:"), run.stdout + run.stderr
