"""perf/compare.py runs and does its sums right. Its figures are not judged here."""

import os
import re
import runpy
import subprocess
import sys

import pytest

from support.daemon import ROOT
from support.waiting import DEADLINE

SCRIPT = ROOT / "perf" / "compare.py"


def test_each_turn_is_set_against_its_neighbours():
    ratios = runpy.run_path(str(SCRIPT))["neighbour_ratios"]
    assert sorted(ratios([10, 40, 90], [5, 10, 30])) == [2, 3, 4, 8, 9]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the benchmark needs two CPUs")
@pytest.mark.parametrize("kind", ["--packed", "--scsi"])
def test_ringway_alone(kind):
    command = [sys.executable, SCRIPT, "--force", "--turns=2", "--seconds=0.1", kind]
    result = subprocess.run(
        [*command, "--", "--read-percent=70"],
        env=os.environ | {"SPDK_VHOST": ""},
        capture_output=True,
        text=True,
        timeout=2 * DEADLINE,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"turn \d +ringway +[1-9][\d,]* IOPS", result.stdout)) == 2
    assert "ringway  IOPS: median" in result.stdout
