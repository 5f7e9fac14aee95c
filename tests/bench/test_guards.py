"""The user's drives, bad options, a busy machine, and where the programs are found."""

import fcntl
import itertools
import os
import sys

import pytest
from click.testing import CliRunner

from bench.command import brief, contenders, grid, measure, needs_two_cpus, reasons
from ringway.bench import guests, host, storage
from ringway.bench.errors import BenchmarkError, CannotRunError
from ringway.bench.work import MIB
from ringway.cli import main
from ringway.commands import bench as verb
from support.daemon import BUILD

pytestmark = needs_two_cpus
MARK = b"\xa5" * (16 * MIB)


@pytest.fixture
def drives(folder):
    for name in ("a", "b,:"):
        (folder / name).write_bytes(MARK)
    return folder / "a", folder / "b,:"


def refusal(folder, *words):
    result = CliRunner().invoke(main, ["bench", "-o", str(folder / "out"), *brief(folder, *words)])
    assert isinstance(result.exception, SystemExit), result.exception
    assert not (folder / "out").exists()
    return result.output


def test_drives_are_only_read_unless_named(folder, drives):
    stamps = [drive.stat().st_mtime_ns for drive in drives]
    cases = measure(folder, "scaling", "sequential", "bdev", *(f"--drive={d}" for d in drives))
    assert [drive.stat().st_mtime_ns for drive in drives] == stamps
    assert all(drive.read_bytes() == MARK for drive in drives)
    for case in cases.values():
        assert f"needs --destroy {drives[0]}" in reasons(case)
    assert contenders(cases["scaling"]["charts"][0]) == [
        "ringway, SCSI on splits",
        "ringway, blk on splits",
        "qsd, blk on splits",
    ]
    assert grid(cases["bdev"]["charts"][-1]) == [("random read", 1), ("random read", 2)]


def test_only_the_named_one_is_written(folder, drives):
    local, remote = drives
    (link := folder / "link").symlink_to(remote)
    flags = [f"--drive={local}", f"--remote={remote}", f"--precondition={link}"]
    small, _ = measure(folder, "placement", *flags)["placement"]["charts"]
    assert local.read_bytes() == MARK
    assert MARK[:512] not in remote.read_bytes()
    reads, writes = small["points"][:2]
    assert (list(reads["series"]), list(writes["series"])) == (["remote", "local"], ["remote"])
    assert [(ratio["of"], ratio["to"]) for ratio in reads["ratios"]] == [("remote", "local")]


def test_volumes_and_splits_take_turns_on_a_drive(folder, drives):
    os.truncate(drives[0], 64 * MIB)
    flags = [f"--drive={drives[0]}", f"--destroy={drives[0]}", "--peers=none"]
    stacks, _ = measure(folder, "scaling", *flags, f"--target-cpus={host.cores()[0]}")["scaling"][
        "charts"
    ]
    assert (len(contenders(stacks)), len(stacks["points"])) == (4, 3)


def test_nothing_is_written_if_one_drive_is_in_use(folder, drives):
    flags = [f"--{flag}={drive}" for flag in ("drive", "precondition") for drive in drives]
    with drives[1].open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert f"cannot use {drives[1]}" in refusal(folder, "drive", *flags)
    assert all(drive.read_bytes() == MARK for drive in drives)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("speed", "'speed' is none of targets, thin"),
        ("--peers qsd,nbd", "'nbd' is none of spdk"),
        ("bdev --rows split", "--rows goes with the case targets"),
        ("drive --read-percent 0", "go with the case custom"),
        ("custom --perf-flag {f}/a", "write a flag with its value"),
        ("--guests --interrupts", "not --guests"),
        ("--seconds nan", "a number of seconds"),
        ("--target-cpus 3-1", "a list such as"),
        ("--load-cpus 9999", "CPU 9999 is not available"),
        ("--load-cpus {cpu} --target-cpus {cpu}", "cannot serve both"),
        ("--programs {f}", "ringwayd is missing"),
        ("--output {f}/a/sub", "cannot write in"),
        ("--drive {f}/absent", "No such file"),
        ("--drive {f}", "neither a file nor a block device"),
        ("--drive {f}/a --remote {f}/./a", "named twice"),
        ("--destroy {f}/a", "is no --drive or --remote"),
        ("--drive {f}/a --precondition {f}/b,:", "is no --drive or --remote"),
        ("--drive rbd:pool/image", "give it as --remote"),
        ("--remote rbd:image", "rbd:POOL/IMAGE"),
        ("--remote rbd:pool/image --rbd-config key=AQ==", "give keyring=FILE"),
        ("--rbd-user admin", "go with --remote"),
        ("--remote rbd:pool/image --rbd-config keyring", "NAME=VALUE"),
    ],
)
def test_bad_options(folder, drives, line, message):
    words = [word.format(f=folder, cpu=host.cores()[0]) for word in line.split()]
    assert message in refusal(folder, *words)
    assert all(drive.read_bytes() == MARK for drive in drives)


def test_earlier_results_are_kept(folder):
    (folder / "results.json").write_text("earlier")
    assert "results.json exists" in refusal(folder, f"--output={folder}")


def test_parameters_of_a_ceph_image(folder):
    flags = ["--remote=rbd:pool/image", "--rbd-user=bench", "--rbd-config=keyring=/k=1"]
    options = verb.bench.make_context("bench", brief(folder, *flags)).params
    del options["output"]
    (image,) = storage.named(verb._settings(options), "uring")
    assert not image.writable
    assert image.rbd == {
        "pool_name": "pool",
        "rbd_name": "image",
        "block_size": 512,
        "read_only": True,
        "user_id": "bench",
        "config": {"keyring": "/k=1"},
    }


def test_one_cpu_is_too_few(folder, monkeypatch):
    monkeypatch.setattr(host, "cores", lambda: [min(os.sched_getaffinity(0))])
    case = measure(folder, "custom")["custom"]
    assert not case["charts"]
    assert "1 for reactors and 0 for load" in reasons(case)


def test_a_busy_machine(monkeypatch):
    times = itertools.cycle([{0: (0, 0), 1: (0, 0)}, {0: (90, 100), 1: (60, 100)}])
    monkeypatch.setattr(host, "_cpu_times", lambda: next(times))
    assert host.check_idle([0], force=False) is None
    assert "CPU 1 is 40% busy" in host.check_idle([0, 1], force=True)
    with pytest.raises(BenchmarkError, match="--force"):
        host.check_idle([0, 1], force=False)


def test_programs_of_a_checkout_and_of_an_installation(tmp_path, monkeypatch):
    (installed := tmp_path / "ringwayd").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert host.ringway_program("ringwayd") == BUILD / "ringwayd"
    monkeypatch.setattr(host, "CHECKOUT", None)
    assert host.ringway_program("ringwayd") == installed
    with pytest.raises(BenchmarkError, match="not on PATH"):
        host.ringway_program("ringway-absent")


def test_what_is_not_installed_is_named(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(host, "which", lambda name: None)
        with pytest.raises(CannotRunError, match="qemu-system-x86_64 is not installed"):
            guests.accelerator()
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert "the report needs jinja2" in refusal(folder)
