"""Runs `ringway bench` as briefly as it can run. No test judges a speed."""

import json
import os
import subprocess
import sys
from dataclasses import asdict

import pytest

from ringway.bench.run import run
from ringway.commands import bench as verb
from support.daemon import RELEASE, ROOT, built

needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")


def brief(folder, *words):
    built(RELEASE)
    flags = ["--force", "--turns=1", "--seconds=0.01", "--size-mib=8", f"--folder={folder}"]
    return [*flags, *map(str, words)]


def measure(folder, *words):
    """In this process and with no report, which is the costly part. Returns the cases by name."""
    options = verb.bench.make_context("bench", brief(folder, *words)).params
    del options["output"]
    before = set(folder.iterdir())
    results = json.loads(json.dumps(asdict(run(verb._settings(options))), default=str))
    assert set(folder.iterdir()) == before
    assert results["complete"]
    assert [case["failed"] for case in results["cases"] if case["failed"]] == []
    return {case["name"]: case for case in results["cases"]}


def start(folder, *words, **options):
    command = [sys.executable, "-m", "ringway", "bench", *brief(folder, *words)]
    env = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=env, text=True, cwd=folder, **pipes, **options)


def reasons(case):
    return "\n".join(f"{each['what']}: {each['reason']}" for each in case["not_run"])


def grid(chart):
    return [(point["group"], point["x"]) for point in chart["points"]]


def contenders(chart):
    """Those that have a figure at every point."""
    (names,) = {tuple(point["series"]) for point in chart["points"]}
    return list(names)
