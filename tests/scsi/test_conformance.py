"""libiscsi's SCSI tests, run in a Linux guest."""

import re

import pytest

from guest.rig import sparse_file
from ringway_vm import Guest, Machine, ScsiController
from scsi.rig import ScsiRig
from support.rig import ONE_CORE

PASSES_WANTED = 130
# The tool sends its commands one at a time, so a busy host slows it many times over.
DEADLINE_S = 900


def sort_tests(output):
    """The tool counts a skipped test as passed, so its own summary is of no use."""
    results = {"passed": [], "skipped": [], "failed": []}
    for suite in re.split(r"^Suite: ", output.partition("Run Summary")[0], flags=re.MULTILINE)[1:]:
        for test in suite.split("  Test: ")[1:]:
            verdict = re.search(r"(?:\.\.\.|^)(passed|FAILED)", test, re.MULTILINE)
            if not verdict or verdict[1] == "FAILED":
                kind = "failed"
            else:
                kind = "skipped" if "[SKIPPED]" in test[: verdict.start()] else "passed"
            results[kind].append(f"{suite.split()[0]}.{test.split()[0]}")
    return results


@pytest.mark.timeout(2 * DEADLINE_S)
def test_no_test_fails_and_most_are_not_skipped(start_rig, tmp_path):
    rig = start_rig(*ONE_CORE, "--state-dir", tmp_path / "state")
    scsi = ScsiRig(rig)
    scsi.create()
    scsi.add(rig.bdev("disk", "uring", filename=str(sparse_file(tmp_path / "disk", 96))))
    controller = ScsiController(rig.daemon.socket("vm0"))

    with Guest(Machine(disks=[controller], cpus=1)) as guest:
        guest.scsi_device(controller)
        run = guest.run("iscsi-test-cu --dataloss -t SCSI /dev/sg0 2>&1", DEADLINE_S, check=False)
    results = sort_tests(run.stdout)
    print(run.stdout, {kind: len(names) for kind, names in results.items()})
    assert not results["failed"]
    total, ran, _, failed = map(int, re.search(r" tests" + r" +(\d+)" * 4, run.stdout).groups())
    assert (ran, failed) == (total, 0)
    assert sum(map(len, results.values())) == total
    assert len(results["passed"]) >= PASSES_WANTED
