"""Runs the crash simulator, which tests/lvol/simulator/main.c describes."""

import os
import re
import subprocess

import pytest

from support.daemon import BUILD, ROOT, SANITIZER_ENV, built

FLUSHES = re.findall(r"LVOL_FLUSH_(\w+),", (ROOT / "bdev" / "lvol" / "internal.h").read_text())


def simulate(folder, *args):
    command = [built(folder / "lvol-simulator"), *map(str, args)]
    environment = os.environ | SANITIZER_ENV
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("folder", "points", "seed"),
    [(BUILD, 10_000, 1), (BUILD / "asan", 1000, 101), (BUILD, 400, 2153), (BUILD, 400, 100356)],
    ids=["O2", "asan", "a childless hidden layer", "a thick volume that gets a younger parent"],
)
def test_no_crash_loses_anything(folder, points, seed):
    run = simulate(folder, points, seed)
    assert run.returncode == 0, run.stdout + run.stderr
    tried, _, _, while_opening, refused, upgrades, logs = map(int, re.findall(r"\d+", run.stdout))
    assert tried >= points
    assert while_opening > 0
    assert (refused > 0 and upgrades > 0) or folder != BUILD
    assert logs > 0 or points < 10_000


# The flush of an erased log matters only after a failed write, or for two writes with the same
# contents. The simulator's guests make neither.
@pytest.mark.parametrize("flush", [name for name in [*FLUSHES, "GUEST"] if name != "LOG"])
def test_a_missing_flush_is_noticed(flush):
    # Starting at these seeds only saves time.
    seed = {"REPAIR": 33, "FREEZE": 17, "IMPORT": 18}.get(flush, 1)
    run = simulate(BUILD, 50_000, seed, [*FLUSHES, "GUEST"].index(flush))
    assert (run.returncode, run.stdout[:7]) == (1, "FAILED:"), run.stdout + run.stderr
