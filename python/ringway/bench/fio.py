"""fio's jobs and results, on the host or in guests."""

import json
from typing import Any

from ringway.bench.errors import BenchmarkError
from ringway.bench.stats import PERCENTILES, Sample, merge, percentile
from ringway.bench.work import MIB, Workload

OUTPUT_FLAGS = ("--output-format=json+", "--eta=never")


def job_options(workload: Workload, engine: str, seconds: float, warmup: float) -> list[str]:
    """Each as NAME=VALUE. It reaps and submits in batches, as ringway-perf does."""
    pattern = {100: "read", 0: "write"}.get(workload.read_percent, "rw")
    options = {
        "ioengine": engine,
        "rw": pattern if workload.sequential else f"rand{pattern}",
        "rwmixread": workload.read_percent,
        "bs": workload.block_bytes,
        "iodepth": workload.depth,
        "iodepth_batch_submit": workload.depth,
        "iodepth_batch_complete_max": workload.depth,
        "runtime": f"{max(round(seconds * 1000), 1)}ms",
        "ramp_time": f"{round(warmup * 1000)}ms",
        "time_based": 1,
        "direct": 1,
        "thread": 1,
        "norandommap": 1,
        "allow_file_create": 0,
        "lat_percentiles": 1,
        "disk_util": 0,
    }
    return [f"{name}={value}" for name, value in options.items()]


def _sample(job: Any) -> Sample:
    if job["error"]:
        raise BenchmarkError(f"fio's job {job['jobname']} failed with error {job['error']}")
    sides = [job["read"], job["write"]]
    if not (ios := sum(side["total_ios"] for side in sides)):
        raise BenchmarkError(f"fio's job {job['jobname']} completed no request; raise --seconds")
    bins = (side["lat_ns"].get("bins", {}) for side in sides)
    histogram = merge([{int(ns) / 1000: count for ns, count in each.items()} for each in bins])
    iops = sum(side["iops"] for side in sides)
    figures = {
        "ios": ios,
        "iops": iops,
        "least_vm_iops": iops,
        "mib_per_second": sum(side["bw_bytes"] for side in sides) / MIB,
        "mean_us": sum(side["lat_ns"]["mean"] * side["total_ios"] for side in sides) / ios / 1000,
    }
    figures |= {f"p{percent}_us": percentile(histogram, percent) for percent in PERCENTILES}
    return Sample(figures, histogram)


def samples(text: str, expected: int) -> list[Sample]:
    """One for each job. Notices may come before the report."""
    try:
        report, _ = json.JSONDecoder().raw_decode(text[f"\n{text}".index("\n{") :])
        jobs = report.get("jobs") or report["client_stats"]
    except (ValueError, KeyError):
        raise BenchmarkError(f"fio gave no report: {text[:2000]}") from None
    jobs = [job for job in jobs if job["jobname"] != "All clients"]
    if len(jobs) != expected:
        raise BenchmarkError(f"fio reported on {len(jobs)} jobs, not on {expected}")
    return [_sample(job) for job in jobs]
