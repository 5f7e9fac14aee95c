"""Each case runs on real targets, and has the points that it should."""

import os
import sys

import pytest

from bench.command import contenders, grid, measure, needs_two_cpus, reasons
from ringway.bench import pools
from ringway.bench.cases import density, luks, simple, thin
from ringway.bench.contenders import serving
from ringway.bench.daemons import Ringway
from ringway.bench.perf import Perf
from ringway.bench.qemu_peers import StorageDaemon
from ringway.bench.settings import Settings
from ringway.bench.work import NULL, Layout, Workload
from support.daemon import BUILD, RELEASE

pytestmark = needs_two_cpus
MIXES = ["random read", "random write", "random 70/30"]


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """ringwayd in SPDK's place. It takes the same calls, and all flags but two."""
    program = tmp_path / "vhost"
    program.write_text(
        f"#!{sys.executable} -S\nimport os, sys\n"
        "flags = [a for a in sys.argv if a not in ('--num-trace-entries', '0', '--huge-unlink')]\n"
        f"os.execv({str(RELEASE)!r}, flags)\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("SPDK_VHOST", str(program))


@pytest.mark.usefixtures("stand_in")
def test_targets(folder):
    rows = "split,packed,scsi,volumes,many-vms,latency"
    case = measure(folder, "--rows", rows, "--turns=2")["targets"]
    assert [(v["row"], v["metric"], v["at_least"] or v["at_most"]) for v in case["verdicts"]] == [
        ("split", "iops", 4),
        ("packed", "iops", 4),
        ("scsi", "iops", 3.5),
        ("volumes", "iops", 1.8),
        ("many-vms", "iops", 3.5),
        ("latency", "p50_us", 1.1),
    ]
    for verdict, chart in zip(case["verdicts"], case["charts"], strict=True):
        series = chart["points"][0]["series"]
        (a, c), (b, d) = (
            [turn[verdict["metric"]] for turn in series[name]["turns"]]
            for name in ("ringway", "spdk")
        )
        low, median, high = sorted([a / b, c / b, c / d])
        assert verdict["ratio"] == {"median": median, "low": low, "high": high}


def test_cpu_time_on_files(folder):
    case = measure(folder, "--rows=files", "--seconds=0.1")["targets"]
    (turn,) = case["charts"][0]["points"][0]["series"]["ringway"]["turns"]
    assert min(turn["cpu_us"], turn["busy_us"]) > 0
    assert not case["verdicts"]
    assert "is to spdk, which did not run" in reasons(case)


def test_rows_with_other_peers(folder):
    case = measure(folder, "--rows=light,neighbour-file", "--seconds=0.05")["targets"]
    assert [(v["row"], v["metric"], v["peer"]) for v in case["verdicts"] if v["at_most"]] == [
        ("light", "cpu_percent", "qsd"),
        ("light", "p50_us", "qsd"),
        ("neighbour-file", "p99_us", "alone"),
    ]
    light, neighbour = (chart["points"][0]["series"]["ringway"] for chart in case["charts"])
    assert light["turns"][0]["iops"] < 2200
    (turn,) = neighbour["turns"]
    assert turn["mib_per_second"] == pytest.approx(turn["iops"] / 256, rel=0.02)


def test_volumes_are_held_against_splits(folder, monkeypatch):
    served, create = [], Ringway._create_controller

    def note_kind(daemon, layout, vm, disk):
        served.append(daemon.client.call("bdev_get_bdevs", name=disk)[0]["product_name"])
        create(daemon, layout, vm, disk)

    monkeypatch.setattr(Ringway, "_create_controller", note_kind)
    (verdict,) = measure(folder, "--rows=volume-writes")["targets"]["verdicts"]
    assert (verdict["peer"], verdict["at_least"]) == ("splits", 0.95)
    assert served == 2 * ["Logical Volume"] + 2 * ["Split Disk"]


def test_a_baseline_takes_the_peer_s_place(folder):
    case = measure(folder, "--rows=interrupts-8", f"--baseline={RELEASE.parent}")["targets"]
    assert {(v["peer"], v["holds"]) for v in case["verdicts"]} == {("baseline", None)}


def test_luks(folder, monkeypatch):
    monkeypatch.setattr(luks, "DEPTHS", {4096: 32})
    case = measure(folder, "luks")["luks"]
    assert not case["not_run"]
    assert {(v["row"], v["peer"]): v["at_least"] for v in case["verdicts"]} == {
        (f"{version} {way} 4K", peer): least
        for version in ("LUKS1", "LUKS2")
        for way in ("read", "write")
        for peer, least in (("openssl", 0.75), ("qsd", 2))
    }


def test_thin(folder, monkeypatch):
    small = {"LARGE_STORE_BYTES": 160 << 30, "LARGE_STORE_VOLUMES": 5, "REPLAY_MIB": 2}
    for name, value in (small | {"SNAPSHOTS": 5, "QUIET_SECONDS": 0.02}).items():
        monkeypatch.setattr(pools, name, value)
    monkeypatch.setattr(thin, "DEEP_LAYERS", 3)
    case = measure(folder, "thin")["thin"]
    assert not case["not_run"]
    verdicts = {(v["row"], v["metric"], v["peer"]): v for v in case["verdicts"]}
    assert {key: v["at_least"] or v["at_most"] for key, v in verdicts.items()}.items() >= {
        ("clone-1", "iops", "qcow2"): 1,
        ("clone-32", "written_per_byte", ""): 4,
        ("new", "mib_per_second", "overwrites"): 0.85,
        ("new-sparse", "written_per_byte", ""): 1.1,
        ("layers, reads, 3", "iops", "split"): None,
        ("layers-null, overwrites, 1", "iops", "split"): None,
        ("open", "open_seconds", ""): 0.5,
        ("snapshots", "memory_mib", ""): 50,
    }.items()
    # Each byte reaches the drive, and each cluster that is partly written has a slot.
    for series in case["charts"][0]["points"][0]["series"].values():
        assert series["spread"]["written_per_byte"]["low"] >= 1
    whole, partial = (verdicts[row, "mib_per_tib", ""]["ratio"] for row in ("open", "open-partial"))
    assert partial["median"] > whole["median"] + 20


def test_load(folder, monkeypatch):
    monkeypatch.setattr(simple, "LOAD_RATES", (100, 1000))
    cpu, latency = measure(folder, "load")["load"]["charts"]
    assert grid(cpu) == grid(latency) == [("random read", 100), ("random read", 1000)]
    assert contenders(cpu) == ["ringway", "qsd"]
    assert (cpu["metrics"][0], latency["metrics"][0]) == ("cpu_percent", "p50_us")


def test_scaling(folder):
    cpus = sorted(os.sched_getaffinity(0))
    case = measure(folder, "scaling", f"--target-cpus={cpus[0]}")["scaling"]
    stacks, rings = case["charts"]
    assert grid(stacks) == grid(rings) == [(mix, 1) for mix in MIXES]
    assert [(ratio["of"], ratio["to"]) for ratio in stacks["points"][0]["ratios"]] == [
        (f"ringway, {device} on volumes", f"ringway, {device} on splits")
        for device in ("SCSI", "blk")
    ]
    assert contenders(rings) == ["ringway, split ring", "qsd, split ring", "ringway, packed ring"]
    assert "qsd, packed ring: it has no packed rings" in reasons(case)
    assert "more than one core: each reactor needs a CPU" in reasons(case)


def test_two_cores(folder):
    """With only two CPUs to be had, the reactors share them with the load."""
    cpus = sorted(os.sched_getaffinity(0))[:2]
    sizes = {"turns": 1, "seconds": 0.05, "size_mib": 8, "folder": folder}
    settings = Settings(cases=[], target_cpus=cpus, load_cpus=cpus, **sizes)
    layout, perf = Layout((NULL,), vms=4, cores=2), Perf(BUILD / "ringway-perf")
    for target in (Ringway(RELEASE, cpus), StorageDaemon(StorageDaemon.locate(), cpus)):
        with serving(target, layout, perf, settings) as run:
            for _ in range(2):
                sample = run(Workload())
                assert sum(sample.histogram.values()) == sample.figures["ios"] > 0
            if target.name == "ringway":
                target.resume()
                masks = [int(each["cpumask"], 16) for each in target.client.vhost_get_controllers()]
                assert masks == [1 << cpu for cpu in cpus] * 2
                assert all(
                    each["num_read_ops"] for each in target.client.bdev_get_iostat()["bdevs"]
                )


def test_density(folder, monkeypatch):
    monkeypatch.setattr(density, "COUNTS", (2, 8))
    monkeypatch.setattr(density, "all_served", lambda point, target: point.x <= 5)
    case = measure(folder, "density", "--full")["density"]
    ladder, search = case["charts"]
    assert grid(ladder) == [(mix, vms) for vms in (2, 8) for mix in MIXES]
    assert contenders(ladder) == ["ringway", "qsd"]
    assert [x for _, x in grid(search)] == [4, 6, 5] * 2
    assert case["most_vms"] == {"ringway": 5, "qsd": 5}


def test_drive_and_sequential(folder):
    cases = measure(folder, "drive", "sequential", "placement", "--peers=qsd")
    (shared,), (sequential,) = cases["drive"]["charts"], cases["sequential"]["charts"]
    assert grid(shared) == [(mix, depth) for depth in (1, 8, 32, 64, 128, 192) for mix in MIXES]
    assert contenders(shared) == contenders(sequential) == ["ringway", "qsd"]
    assert len(set(grid(sequential))) == 12
    for point in sequential["points"]:
        (turn,) = point["series"]["ringway"]["turns"]
        assert turn["mib_per_second"] == pytest.approx(turn["iops"] * point["x"] / 1024, rel=0.02)
    assert "it needs --remote" in reasons(cases["placement"])


def test_bdev(folder):
    case = measure(folder, "bdev", "--seconds=0.02")["bdev"]
    overhead, depths, latency, cores = case["charts"]
    assert [(ratio["of"], ratio["to"]) for ratio in overhead["points"][0]["ratios"]] == [
        ("volume on malloc", "malloc"),
        ("aio", "fio libaio"),
        ("uring", "fio io_uring"),
    ]
    assert contenders(cores) == ["null", "malloc", "volume on malloc", "aio", "uring"]
    assert [x for _, x in grid(depths)] == [1, 8, 64, 512]
    for series in latency["points"][0]["series"].values():
        assert sum(count for _, count in series["histogram_us"]) == series["turns"][0]["ios"]
    for absent in ("uring_cmd:", "bare driver:", "scaling with drives:"):
        assert absent in reasons(case)


def test_custom(folder):
    flags = ["--vms=3", "--depth=2", "--scsi", "--packed", "--perf-flag=--block-size=8k"]
    case = measure(folder, "custom", "--interrupts", *flags)["custom"]
    (turn,) = case["charts"][0]["points"][0]["series"]["ringway"]["turns"]
    assert turn["mib_per_second"] == pytest.approx(turn["iops"] / 128, rel=0.02)
    assert reasons(case) == "qsd: it has no SCSI"


def test_fio_in_guests(folder):
    flags = ["--guests", "--peers=virtio-blk", "--vms=1", "--depth=4", "--seconds=0.5"]
    (chart,) = measure(folder, "custom", *flags)["custom"]["charts"]
    assert contenders(chart) == ["ringway", "virtio-blk"]
    for series in chart["points"][0]["series"].values():
        (turn,) = series["turns"]
        assert 0 < turn["p50_us"] <= turn["p99.99_us"]
        assert turn["mib_per_second"] == pytest.approx(turn["iops"] / 256, rel=0.02)
