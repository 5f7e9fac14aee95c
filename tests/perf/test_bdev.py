"""`ringway-perf bdev`, and with it the workload, the verification and the report."""

import os
import re
import signal
import struct

import pytest

from perf import tool

CPUS = sorted(os.sched_getaffinity(0))[:2]
FILL = ("--verify", "--read-percent=0", "--sequential", "--count=16", "--depth=1")
CHECK = ("--verify", "--sequential", "--count=16", "--depth=1")


@pytest.mark.parametrize("kind", ["malloc", "uring", "aio"])
@pytest.mark.parametrize(
    ("flags", "disks"),
    [([], 1), (["--split=3", f"--cpumask={str(CPUS).replace(' ', '')}", "--misalign=1"], 3)],
    ids=["plain", "split"],
)
def test_verified_io(tmp_path, kind, flags, disks):
    spec = "malloc:8M" if kind == "malloc" else f"{kind}:{tool.blank_file(tmp_path / 'disk')}"
    result = tool.result("bdev", spec, *tool.VERIFIED_MIX, "--count=1001", *flags)
    assert [disk["ios"] for disk in result["disks"]] == [1001] * disks
    total = result["total"]
    assert total["ios"] == total["reads"] + total["writes"] + total["flushes"] == 1001 * disks
    assert min(total["reads"], total["flushes"], total["blocks_read_back"]) > 0


def test_several_stacks(tmp_path):
    specs = ["malloc:8M", "malloc:8M", f"aio:{tool.blank_file(tmp_path / 'disk')}"]
    result = tool.result("bdev", *specs, *tool.VERIFIED_MIX, "--count=101", "--split=2")
    names = [f"{base}p{part}" for base in ("malloc", "malloc-2", "aio-3") for part in (0, 1)]
    assert [(disk["name"], disk["ios"]) for disk in result["disks"]] == [(n, 101) for n in names]
    assert (
        tool.result("bdev", "null:1G", "null:1G", "--volume=2", "--count=9")["total"]["ios"] == 18
    )


def test_verified_io_on_a_volume(tmp_path):
    flags = [*tool.VERIFIED_MIX, "--count=1001", f"--cpumask={str(CPUS).replace(' ', '')}"]
    total = tool.result("bdev", "malloc:24M", "--volume=3", *flags)["total"]
    assert total["ios"] == 1001
    assert total["blocks_read_back"] > 0
    disk = tool.blank_file(tmp_path / "disk")
    assert "would destroy" in tool.failure("bdev", f"uring:{disk}", "--volume=1")


def test_the_mix_follows_the_shares_and_the_seed():
    def mix(seed):
        flags = ["--count=100000", "--read-percent=70", "--flush-percent=10", f"--seed={seed}"]
        total = tool.result("bdev", "null", *flags)["total"]
        return [total["reads"], total["writes"], total["flushes"]]

    assert mix(1) == pytest.approx([63000, 27000, 10000], rel=0.05)
    assert mix(1) == mix(1) != mix(2)


def test_the_default_leaves_the_data_alone(tmp_path):
    path, data = tmp_path / "disk", os.urandom(1 << 16)
    path.write_bytes(data)
    summary = tool.text("bdev", f"uring:{path}", "--count=500")
    assert "500 reads, 0 writes, 0 flushes" in summary
    assert re.search(r"mean [\d.]+, p50 .* p99\.99 [\d.]+, max [\d.]+", summary)
    assert path.read_bytes() == data


def test_writes_stay_within_size(tmp_path):
    path = tool.blank_file(tmp_path / "disk", 1 << 17)
    tool.result("bdev", f"aio:{path}", "--read-percent=0", "--size=64k", "--count=500")
    data = path.read_bytes()
    touched = [any(data[start : start + 4096]) for start in range(0, len(data), 4096)]
    assert touched == [True] * 16 + [False] * 16


def test_the_figures_agree_with_each_other():
    result = tool.result("bdev", "null", "--time=0.2", "--warmup=0.05", "--block-size=1M", "-q4")
    total = result["total"]
    assert result["seconds"] >= 0.15
    assert total["iops"] == pytest.approx(total["ios"] / result["seconds"], rel=0.001)
    assert total["mib_per_second"] == pytest.approx(total["iops"], rel=0.001)
    assert sum(count for _, count in result["latency_histogram_us"]) == total["ios"]
    ladder = [total["latency_us"][key] for key in ("p50", "p90", "p99", "p99.9", "p99.99", "max")]
    assert ladder == sorted(ladder)
    assert 0 < total["latency_us"]["mean"] <= ladder[-1]


def test_progress_is_live_and_a_signal_ends_the_run_in_order():
    with tool.started("bdev", "null", "--time=60", "--json") as perf:
        assert re.match(r"measuring: \d+ s, \d+ IOPS", perf.process.stderr.readline())
        perf.process.send_signal(signal.SIGINT)
        result = perf.result()
    assert result["interrupted"]
    assert result["total"]["reads"] > 0


@pytest.mark.parametrize("read_percent", [0, 50, 100])
def test_verification_catches_a_null_disk(read_percent):
    error = tool.failure("bdev", "null:1M", "--verify", "-n100", f"--read-percent={read_percent}")
    assert "the read left the buffer untouched" in error


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[8704:9215] + bytes([data[9215] ^ 1]), "damaged from its byte 511"),
        (lambda data: data[:512], "holds the data of offset 0"),
        (lambda data: bytes(512), "starts with zeros"),
    ],
    ids=["bit", "misplaced", "zeros"],
)
def test_verification_catches_a_changed_file(tmp_path, damage, message):
    path = tool.blank_file(tmp_path / "disk", 1 << 16)
    assert tool.result("bdev", f"uring:{path}", *FILL)["total"]["blocks_read_back"] == 16
    assert tool.result("bdev", f"uring:{path}", *CHECK)["total"]["reads"] == 16
    data = path.read_bytes()
    assert struct.unpack_from("<QI", data, 8704) == (8704, 1)

    path.write_bytes(data[:8704] + damage(data) + data[9216:])
    error = tool.failure("bdev", f"uring:{path}", *CHECK)
    assert "data mismatch at offset 8704" in error
    assert message in error
