"""Runs each cmocka program of tests/unit/."""

import os
import subprocess

import pytest

from support.daemon import BUILD, ROOT, SANITIZER, SANITIZER_ENV, built

NAMES = sorted(source.stem for source in (ROOT / "tests" / "unit").glob("test_*.c"))


@pytest.mark.parametrize("name", NAMES)
def test_unit(name, tmp_path):
    if (name, SANITIZER) == ("test_recovery", "tsan"):
        pytest.skip("it has one thread, and would single-step through all of the sanitizer")
    run = subprocess.run(
        [built(BUILD / SANITIZER / "unit" / name)],
        cwd=tmp_path,
        env=os.environ | SANITIZER_ENV,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    assert run.returncode == 0, run.stdout
    assert "[       OK ]" in run.stdout, f"no test ran:\n{run.stdout}"
