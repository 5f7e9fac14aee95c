"""The command as a process: its report, and what it leaves behind."""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench.command import needs_two_cpus, start
from ringway.bench import report
from ringway.bench.results import Absence, Case, Chart, Point, Results, Series, Verdict
from ringway.bench.stats import Sample, Spread
from ringway.bench.work import Workload
from support.daemon import ROOT
from support.waiting import DEADLINE, wait_until

pytestmark = needs_two_cpus


def children(process):
    """The state and the command line of each child, by its id."""
    found = {}
    for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
        with suppress(OSError):
            found[pid] = (state(pid), Path(f"/proc/{pid}/cmdline").read_text().split("\0"))
    return found


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return None


def in_a_turn(process):
    """Its children, once Ringway is under load and the peer is stopped."""
    assert process.poll() is None, process.communicate()
    found = children(process)
    states = {Path(words[0]).name: each for each, words in found.values()}
    ready = states.get("qemu-storage-daemon") == "T" and "ringway-perf" in states
    return ready and states["ringwayd"] != "T" and found


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_it(folder, number):
    flags = ["--output=out", "--seconds=600", "--interrupts"]
    with start(folder, "drive", *flags, start_new_session=True) as process:
        try:
            found = wait_until(lambda: in_a_turn(process), "a turn", 2 * DEADLINE)
            # As a terminal does it.
            os.killpg(process.pid, number)
            out, err = process.communicate(timeout=2 * DEADLINE)
        finally:
            process.kill()
    text = " ".join(word for _, words in found.values() for word in words)
    folders = set(re.findall(r"(?:(?<!/var)/tmp|/dev/shm)/ringway-bench-\w+", text))
    assert len(folders) == 2
    wait_until(lambda: all(state(pid) in (None, "Z") for pid in found), "its children's end")
    if number == signal.SIGKILL:
        for each in folders:
            shutil.rmtree(each)
        return
    assert process.returncode == 130, err
    assert "interrupted" in out
    assert not any(map(os.path.exists, folders))
    assert [each.name for each in folder.iterdir()] == ["out"]
    assert json.loads((folder / "out/results.json").read_text())["complete"] is False


def test_a_peer_that_fails_is_reported(folder, tmp_path, monkeypatch):
    (peer := tmp_path / "vhost").write_text("#!/bin/sh\necho 'no <memory>'; exit 1\n")
    peer.chmod(0o755)
    monkeypatch.setenv("SPDK_VHOST", str(peer))
    with start(folder, "custom", "--turns=2") as process:
        out, err = process.communicate(timeout=4 * DEADLINE)
    assert process.returncode == 1
    assert "FAILED: custom: spdk: spdk did not start" in out
    assert "ringway / qsd, IOPS: " in out
    assert "random read: ringway " in err
    (output,) = folder.iterdir()
    results = json.loads((output / "results.json").read_text())
    assert (results["format"], results["complete"]) == (1, True)
    assert [each["what"] for each in results["not_run"]] == ["virtio-blk", "vhost-scsi"]
    page = (output / "report.html").read_text()
    for text in ("no &lt;memory&gt;", os.uname().release, "qemu-storage-daemon version"):
        assert text in page


def test_report():
    def point(x):
        made = Point(Workload(), x)
        for name, rates in (("ringway", (3e6, 4e6)), ("spdk", (1e6, 2e6))):
            samples = [Sample({"iops": rate}, {0: 1, 2.5: 9}) for rate in rates]
            made.series[name] = Series.of(samples, histogram=True)
        made.add_ratio("ringway", "spdk")
        return made

    charts = [
        Chart("Bars", ["iops", "cpu_us"], points=[point(None)]),
        Chart("Lines", ["iops"], "depth", points=[point(1), point(512)]),
        Chart("Histograms", ["iops"], histograms=True, points=[point(None)]),
    ]
    verdict = Verdict("split", "Work", "iops", "spdk", Spread(3, 2, 4), 3.5, None, False)
    case = Case("c", "Title", "About", 1, charts, [verdict], {"spdk": 7}, [Absence("x", "Reason")])
    settings = dict.fromkeys(["guests", "interrupts", "turns", "seconds"], 0)
    settings |= {"target_cpus": [0], "load_cpus": [1]}
    page = report.render(Results(started="", settings=settings, machine={}, cases=[case]))
    text = " ".join(re.sub(r"<[^>]*>", " ", page).split()).replace("\N{EN DASH}", "-")
    times = "\N{MULTIPLICATION SIGN}"
    for expected in ("3.5M 3M-4M", f"3.00{times} 2.00-4.00 at least 3.5 missed", "x: Reason"):
        assert expected in text
    links = re.findall(r'(?:src|href)="([^"#][^"]*)"', page)
    assert len(links) == 3
    for link in links:
        image = base64.b64decode(link.removeprefix("data:image/svg+xml;base64,"))
        assert {"ringway", "spdk"} <= set(ElementTree.fromstring(image).itertext())


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("density.py idle --seconds=0.05 --force", "100 idle disks take"),
        ("restart.py --disks=2 --turns=1 --force", "have served a read: median"),
    ],
)
def test_the_scripts_that_share_its_code(line, printed):
    script, *words = line.split()
    command = [sys.executable, ROOT / "perf" / script, *words]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=4 * DEADLINE, check=False
    )
    assert done.returncode == 0, done.stderr
    assert printed in done.stdout
