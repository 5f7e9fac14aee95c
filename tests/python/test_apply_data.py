"""`ringway apply` leaves each disk with its data: nothing lost is made anew, or is exchanged."""

import json
import subprocess

import pytest

from ringway import Client, mounts
from support.host import loop_device
from support.memory import MIB
from support.waiting import wait_until

POOL = """
bdevs: [{name: drive, type: uring, path: {dir}/drive.img, size: 64M}]
stores: [{name: pool, bdev: drive}]
volumes: [{name: pool/web, size: 8M}]
limits: [{bdev: pool/web, iops: 50k}]
disks: [{name: vm0, bdev: pool/web}]
"""
RAW = """
bdevs: [{name: raw, type: uring, path: {dir}/raw.img, size: 8M}]
disks: [{name: vm0, bdev: raw}]
"""
AS_LUN = ("vm0, bdev: pool/web", "vm0, type: scsi, luns: [{target: 0, bdev: pool/web}]")
DATA = b"precious" * 512
# All but an order that names the disk or the store.
BLANKET = "--prune --destroy-data --unplug"
ANEW = "--overwrite pool --destroy-data --repoint vm0"


def test_a_damaged_store_is_formatted_only_on_an_order_to_destroy_it(op):
    op.apply(POOL)
    op.visit(DATA)
    op.daemon.stop()
    image = op.folder / "drive.img"
    with image.open("r+b") as file:
        file.write(bytes(8192))
    damaged = image.read_bytes()
    op.daemon.start()
    for flags in ("", f"{BLANKET} --repoint vm0", "--overwrite pool --repoint vm0"):
        outcome = op.json(f"apply - {flags}", op.document(POOL))
        assert not outcome["changed"]
        assert "disk 'vm0' waits: store 'pool' is missing" in "".join(outcome["waiting"])
    op.apply_refused(POOL.replace("uring", "aio"), BLANKET, "--overwrite pool with --destroy-data")
    op.apply_refused(POOL, "--overwrite pool --destroy-data", "other data", "--repoint vm0")
    op.refused("store create pool drive", "--overwrite")
    assert "ringway store check drive" in op.run("doctor").stdout
    assert op.json("store list") == []
    assert image.read_bytes() == damaged

    assert "create store pool" in op.apply(POOL, ANEW)
    assert op.visit() == bytes(len(DATA))
    assert op.rpc("state_get_missing") == []


@pytest.mark.parametrize("served", [POOL, POOL.replace(*AS_LUN)], ids=["blk", "scsi"])
def test_a_missing_store_is_not_made_in_another_place(op, served):
    op.apply(served)
    op.daemon.stop()
    (op.folder / "drive.img").unlink()
    op.daemon.start()
    op.rig.file("blank", 64 * MIB)
    for name in ("blank", "new"):
        exchanged = served.replace("drive.img", f"{name}.img")
        op.apply_refused(exchanged, f"{BLANKET} --repoint vm0", "store 'pool': it is missing")
        op.apply_refused(exchanged, "--overwrite pool --destroy-data", "--repoint vm0")
    assert not (op.folder / "new.img").exists()
    assert "create store pool" in op.apply(exchanged, ANEW)
    wait_until(lambda: not op.rpc("state_get_missing"), "nothing to be missing")


@pytest.mark.parametrize(
    "edit", [("uring", "aio"), (": raw", ": other"), ("8M", "8M, block_size: 4K")], ids=str
)
def test_a_recorded_file_is_not_made_anew(op, edit):
    op.apply(RAW)
    op.daemon.stop()
    (op.folder / "raw.img").unlink()
    op.daemon.start()
    assert op.changes(RAW, BLANKET) == []
    op.apply_refused(RAW.replace(*edit), f"{BLANKET} --repoint vm0", "is not made anew")
    op.refused("bdev create aio twin --path {dir}/raw.img --size 8M", "ringway bdev delete raw")
    assert not (op.folder / "raw.img").exists()
    op.ok("bdev delete raw")
    assert "create bdev raw" in op.apply(RAW)


@pytest.mark.parametrize("by_unit", [False, True], ids=["fstab", "unit"])
def test_no_file_is_made_where_a_file_system_is_not_mounted(op, monkeypatch, by_unit):
    """The daemon has no record of it, as when it runs without a state."""
    folder = op.folder / "my disks"
    (folder / "vms").mkdir(parents=True)
    line = f"/dev/sdz1 {op.folder}/my\\040disks xfs nofail 0 2\n"
    for name, path in [("FSTAB", "fstab"), ("UNITS", ""), ("MOUNTED", "mounted")]:
        monkeypatch.setattr(mounts, name, op.folder / path)
    if by_unit:
        (op.folder / "disks.mount").write_text(f"[Mount]\nWhat=/dev/sdz1\nWhere={folder}\n")
    mounts.FSTAB.write_text("/dev/sda1 / ext4 defaults 0 1\n" + "#" * by_unit + line)
    text = RAW.replace("raw.img", "my disks/vms/raw.img")
    op.apply_refused(text, BLANKET, f"{folder} is not mounted")
    assert list(folder.rglob("*.img")) == []
    mounts.MOUNTED.write_text(line)
    assert "create bdev raw" in op.apply(text)


@pytest.mark.parametrize(
    ("text", "edits", "cause"),
    [
        (POOL, [("pool/web", "pool/wbe")], "'pool/web' would be exchanged for 'pool/wbe'"),
        (POOL, [AS_LUN, ("pool/web", "pool/wbe")], "would be exchanged"),
        (POOL, [("drive.img", "driev.img")], "'pool/web' would be other data"),
        (RAW, [("raw.img", "war.img")], "'raw' would be other data"),
        (RAW, [("8M", "8M, block_size: 4K")], "4096 bytes, not 512"),
    ],
    ids=["volume", "type", "store", "file", "blocks"],
)
def test_a_stopped_vm_gets_other_data_only_by_its_disks_name(op, text, edits, cause):
    op.apply(text)
    op.visit(DATA)
    for edit in edits:
        text = text.replace(*edit)
    op.apply_refused(text, f"{BLANKET} --repoint vm1", "disk 'vm0'", cause, "--repoint vm0")
    assert op.visit() == DATA
    assert "create disk vm0" in op.apply(text, "--destroy-data --repoint vm0")


def test_a_missing_drives_name_is_not_taken_for_the_drive(op):
    with loop_device(op.rig.file("ours", 8 * MIB)) as name:
        text = RAW.replace("{dir}/raw.img, size: 8M", name)
        op.apply(text)
        op.daemon.stop()
    with loop_device(op.rig.file("other", 8 * MIB)) as reused:
        if reused != name:
            pytest.skip("another program has taken the loop device")
        op.daemon.start()
        assert op.changes(text) == []
        op.apply_refused(text.replace("uring", "aio"), BLANKET, "may be another device")
        assert "create disk vm0" in op.apply(text.replace("uring", "aio"), "--repoint vm0")
        op.daemon.stop()


def test_a_name_in_another_unicode_form_is_no_new_volume(op):
    composed, decomposed = "caf\xe9", "cafe\u0301"
    mixed = POOL.replace("web", composed, 1).replace("web", decomposed)
    op.apply_refused(mixed, "", "line 4", "another Unicode form")
    op.apply(POOL.replace("web", composed))
    cause = r"'pool/cafe\u0301' looks like 'pool/caf\xe9'"
    op.apply_refused(POOL.replace("web", decomposed), f"{BLANKET} --repoint vm0", cause)


def test_the_same_data_needs_no_flag(op):
    op.apply(POOL)
    op.visit(DATA)
    op.apply(POOL.replace(*AS_LUN))
    op.apply(POOL, "--prune")
    assert op.visit() == DATA


def test_what_is_left_to_the_daemon_outlasts_a_new_bdev(op):
    text = """
        bdevs: [{name: raw, type: %s, path: {dir}/raw.img, size: %s}]
        splits: [{bdev: raw, count: 2}]
        disks: [{name: vm0, bdev: rawp1}]
    """
    op.apply(text % ("uring", "8M, block_size: 4K"))
    op.visit(DATA)
    op.apply(text % ("uring", "16M"))
    assert "create split raw" in op.apply(text % ("aio", "16M"))
    part = op.rig.describe("rawp1")
    assert (part["block_size"], part["num_blocks"], op.visit()) == (4096, 1024, DATA)


def test_parts_do_not_move_with_the_block_size(op):
    text = RAW.replace("bdev: raw", "bdev: rawp1") + "splits: [{bdev: raw, count: 3}]"
    op.apply(text)
    larger = text.replace("8M", "8M, block_size: 4K")
    op.apply_refused(larger, f"{BLANKET} --repoint vm0", "its parts would move")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (("64M", "64M, block_size: 4096"), "needs a block_size of at most 512 on bdev 'drive'"),
        (("size: 64M", "readonly: true"), "a read-only one"),
        (("64M", "64M, shared: true"), "a shared one"),
        (("bdev: pool/web}", "bdev: pool/web, readonly: on, owner: no-one}"), "no user 'no-one'"),
    ],
)
def test_a_plan_that_would_fail_takes_nothing_down(op, edit, cause):
    op.apply(POOL)
    op.apply_refused(POOL.replace(*edit), f"{BLANKET} --repoint vm0", cause)


@pytest.mark.parametrize("text", [POOL, POOL.replace(*AS_LUN)], ids=["blk", "scsi"])
@pytest.mark.parametrize("failing", ["bdev_aio_create", "bdev_set_qos_limit"])
def test_a_failure_that_no_check_foresees_puts_back_what_was_taken_down(
    op, monkeypatch, text, failing
):
    op.apply(text)
    before, call, failures = op.json("apply -", "{}")["diff"]["before"], Client.call, [failing]

    def failing_once(client, method, /, **params):
        if method in failures and params.get("rw_ios_per_sec") != 0:
            failures.clear()
            params["name"] = "no/such/name"
        return call(client, method, **params)

    monkeypatch.setattr(Client, "call", failing_once)
    result = op.run("apply - --json", op.document(text.replace("uring", "aio")))
    outcome = json.loads(result.stdout)
    assert (result.exit_code, failures) == (1, [])
    assert outcome["error"].endswith("What had been taken down was put back.")
    assert outcome["diff"]["after"] == before
    assert op.daemon.socket("vm0").is_socket()
    assert op.changes(text) == []


def test_a_file_that_another_program_has_locked_leaves_the_disk_as_it_was(op):
    op.apply(RAW)
    op.visit(DATA)
    other = op.rig.file("other", 8 * MIB)
    holder = ["flock", "--no-fork", other, "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        result = op.run("apply - --repoint vm0", op.document(RAW.replace("raw.img", "other.img")))
    assert (result.exit_code, "was put back" in result.stderr) == (1, True)
    assert op.visit() == DATA


def test_apply_never_forces_the_daemon(op, monkeypatch):
    """A VM that connects after the check is then still safe."""
    op.apply(POOL)
    calls, call = [], Client.call

    def noting(client, method, /, **params):
        calls.append((method, params.get("force")))
        return call(client, method, **params)

    monkeypatch.setattr(Client, "call", noting)
    for kept in (3, 2, 0):
        op.apply("\n".join(POOL.splitlines()[:kept]) or "{}", BLANKET)
    deletions = ["bdev_lvol_delete", "bdev_lvol_delete_lvstore", "bdev_uring_delete"]
    assert [each for each in calls if each[0] in deletions] == [(name, None) for name in deletions]
