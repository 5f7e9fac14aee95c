"""Runs fuzz targets side by side, and prints a line for each. See docs/testing.md."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz.seeds import SEEDS

SOURCES = Path(__file__).resolve().parent
BUILD = SOURCES.parents[1] / "build" / "fuzz"
TARGETS = sorted(source.stem.removeprefix("fuzz_") for source in SOURCES.glob("fuzz_*.c"))
FLAGS = ("-max_len=4096", "-timeout=60", "-close_fd_mask=2", "-print_final_stats=1")


def run(name, folder, *flags):
    """Leaves corpus/, findings/ and log in `folder`. Returns the exit status and the log."""
    corpus, findings, log = folder / "corpus", folder / "findings", folder / "log"
    shutil.rmtree(findings, ignore_errors=True)
    findings.mkdir(parents=True)
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(SEEDS[name]()):
        (corpus / f"seed-{number}").write_bytes(seed)
    command = [BUILD / f"fuzz_{name}", *FLAGS, f"-artifact_prefix={findings}/", *flags, corpus]
    # A target that crashes does not remove its own files.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, log.open("w") as output:
        env = {"TMPDIR": scratch, "PATH": "/usr/bin:/bin", "UBSAN_OPTIONS": "print_stacktrace=1"}
        done = subprocess.run(command, env=env, stdout=output, stderr=output, check=False)
    return done.returncode, log.read_text(errors="replace")


def last_number(label, log):
    return int(["0", *re.findall(rf"{label}: +(\d+)", log)][-1])


def executions(log):
    return last_number("number_of_executed_units", log)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--jobs", type=int, default=len(TARGETS))
    parser.add_argument("names", nargs="*", metavar="TARGET")
    options = parser.parse_args()
    names = options.names or TARGETS
    if not set(names) <= set(TARGETS) or options.seconds < 1:
        parser.error(f"give at least one second, and targets among: {' '.join(TARGETS)}")

    def run_one(name):
        return run(name, BUILD / "runs" / name, f"-max_total_time={options.seconds}")

    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(run_one, names))
    lines = [f"{'target':14}{'executions':>12}{'edges':>8}  findings in {options.seconds} s"]
    for name, (status, log) in zip(names, results, strict=True):
        cause = re.search(r"SUMMARY: (.*)|$", log)[1] or f"exit status {status}"
        outcome = f"{cause}; see {BUILD / 'runs' / name}" if status else "none"
        lines.append(f"{name:14}{executions(log):12}{last_number('cov', log):8}  {outcome}")
    summary = "\n".join(lines) + "\n"
    (BUILD / "summary").write_text(summary)
    print(summary, end="")
    return any(status for status, _ in results)


if __name__ == "__main__":
    sys.exit(main())
