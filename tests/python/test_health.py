"""Sick storage in `doctor`, `top` and the exporter."""

import json
import os
import signal

from python.findings import expect, findings
from python.metrics import Metrics
from ringway import doctor
from support.blk import IOERR, Op
from support.host import mounted, stallable_device
from support.memory import MIB
from support.waiting import wait_until


def failures(op):
    report = json.loads(op.run("doctor --json").stdout)
    return [row for row in report if (row["check"], row["level"]) == ("storage", "failure")]


def top(op):
    return json.loads(op.ok("top -n 1 -i 0.1 --json"))


def test_a_file_that_is_deleted_replaced_or_truncated_is_a_failure(pool):
    pool.ok("volume create pool/a 1M --disk above")
    for name in ("replaced", "truncated", "well"):
        pool.rig.serve(name, "uring")
    (pool.folder / "drive.img").unlink()
    pool.rig.file("new", 4 * MIB).rename(pool.rig.file("replaced-disk"))
    pool.rig.file("truncated-disk", MIB)
    wait_until(lambda: len(failures(pool)) == 3, "all three to be seen")
    found = {row["text"].split("'")[1]: row for row in failures(pool)}
    for bdev, disk in [("drive", "above"), *((f"{n}-disk", n) for n in ("replaced", "truncated"))]:
        assert f"(disks: {disk})" in found[bdev]["text"]
    assert f"/proc/{pool.daemon.pid}/fd" in found["drive"]["advice"]
    value = Metrics(pool.ok("exporter --once"))
    assert value("bdev_status", bdev="pool/a", status="missing", reason="deleted", origin="drive")
    assert value("bdev_status", bdev="well-disk", status="ok")

    complaint = pool.refused("restart --dry-run", "bdev drive would lose", "bdev replaced-disk")
    assert "truncated-disk" not in complaint
    pool.daemon.restart()
    assert "above" in top(pool)["missing_disks"]
    assert "without storage, such as above" in pool.ok("top -n 1 -i 0.1")


def test_a_full_file_system_is_a_failure(op):
    with mounted("tmpfs", op.folder / "small", "-t", "tmpfs", "-o", "size=64k") as folder:
        op.ok(f"bdev create uring file --path {folder}/file --size 8M")
        op.ok("disk create vm0 file")
        guest = op.rig.connect()
        guest.write(0, b"x" * 65536)
        assert guest.run(Op.WRITE, 1024, b"x" * 4096).status == IOERR
        (found,) = wait_until(lambda: failures(op), "it to be seen")
        assert found["text"].startswith("bdev 'file' is full")
        assert "free some space" in found["advice"]
        (row,) = top(op)["bdevs"]
        assert (row["status"], row["reason"], row["errors_total"]) == ("full", "no_space", 1)


def test_a_frozen_file_system_is_reported_and_holds_up_nothing(op, monkeypatch):
    with stallable_device(op.folder, MIB) as (_, frozen):
        op.ok("bdev create uring cold --path {dir}/outer/cold.img --size 1M")
        op.ok("disk create vm0 cold")
        op.rig.serve("a-well-one")
        op.ok("bdev create uring spare --path {dir}/outer/spare.img --size 6M")
        op.daemon.restart(*op.daemon.args, "--call-timeout", "2")
        guest = op.rig.connect()
        with frozen():
            write = guest.submit(Op.WRITE, 0, b"x" * 4096)
            wait_until(lambda: top(op)["bdevs"][0]["status"] == "slow", "it to be slow")
            assert "is slow" in findings(op, "storage")[1]
            stalled = op.run("apply -", "stores: [{name: pool, bdev: spare}]")
            assert stalled.exit_code == 1
            assert "may have taken effect" in stalled.stderr
            wait_until(lambda: top(op)["bdevs"][0]["status"] == "hung", "it to hang")
            assert failures(op)[0]["text"].startswith("bdev 'cold' is hung")
            assert failures(op)[0]["text"].endswith("(disks: vm0)")
            monkeypatch.setattr(doctor.daemon, "STUCK_MS", 2000)
            expect(findings(op, "daemon"), "ok warning", "bdev_lvol_create_lvstore on bdev 'spare'")
            sick, well = top(op)["bdevs"]
            assert sick["oldest_request"] >= 10
            assert (well["status"], well["oldest_request"]) == ("ok", None)
            assert op.ok("top -n 1 -i 0.1").splitlines()[3].endswith("hung")
            value = Metrics(op.ok("exporter --once"))
            assert value("bdev_oldest_request_seconds", bdev="cold") >= 10
            assert value("bdev_requests_in_flight", bdev="cold") == 1
        guest.finish([write])
        wait_until(lambda: findings(op, "storage")[0] == ["ok"], "it to be well")
        wait_until(lambda: op.json("store list"), "the store to be made after all")


def test_doctor_outlasts_a_file_that_never_answers(op, monkeypatch):
    monkeypatch.setattr(doctor, "TIMEOUT_SECONDS", 1.5)
    stuck = op.folder / "root/sys/fs/selinux/enforce"
    stuck.parent.mkdir(parents=True)
    os.mkfifo(stuck)
    try:
        expect(findings(op, "selinux", {}), "warning", "did not end in 1.5 s")
    finally:
        os.close(os.open(stuck, os.O_RDWR))


def test_doctor_and_top_report_a_silent_daemon_by_themselves(op, monkeypatch):
    for verb in ("doctor", "top"):
        monkeypatch.setattr(f"ringway.commands.{verb}.CALL_TIMEOUT", 0.2)
    op.daemon.process.send_signal(signal.SIGSTOP)
    try:
        expect(findings(op, "daemon"), "failure", "no answer", "in 0.2 s")
        assert "no answer" in op.run("top -n 1").stderr
    finally:
        op.daemon.process.send_signal(signal.SIGCONT)
