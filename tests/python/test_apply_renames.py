"""`renamed_from`: an object gets another name, and keeps its data."""

import pytest

from support.waiting import wait_until

HOST = """
bdevs: [{name: drive, type: uring, path: {dir}/drive.img, size: 64M}]
stores: [{name: pool, bdev: drive}]
volumes: [{name: pool/web, size: 8M}]
groups: [{name: gold, iops: 90k}]
limits: [{bdev: pool/web, iops: 50k, group: gold}]
disks: [{name: vm0, bdev: pool/web}]
"""
VOLUME = HOST.replace("pool/web", "pool/www").replace("8M", "8M, renamed_from: pool/web")
BOTH = VOLUME.replace("pool/www", "tank/www").replace(
    "name: pool,", "name: tank, renamed_from: pool,"
)
DATA = b"precious" * 512
BLANKET = "--prune --destroy-data"


def test_a_store_and_its_volume_are_renamed_under_a_connected_vm(op):
    op.apply(HOST)
    guest = op.rig.connect()
    guest.write(0, DATA)
    uuid, grown = op.rig.describe("pool/web")["uuid"], BOTH.replace("8M", "16M")
    dry = op.json(f"apply - --dry-run {BLANKET}", op.document(grown))
    assert ("pool/web" in dry["diff"]["before"], "pool" in dry["diff"]["after"]) == (True, False)
    changes = ["rename store tank", "rename volume tank/www", "grow volume tank/www"]
    assert op.apply(grown, BLANKET) == changes
    assert op.ok("dump") == dry["diff"]["after"]
    assert (op.rig.describe("tank/www")["uuid"], guest.read(0, len(DATA))) == (uuid, DATA)


def test_a_new_host_gets_the_new_names_and_a_drive_with_the_old_ones_is_renamed(op):
    assert "create volume tank/www" in op.apply(BOTH)
    op.apply("{}", BLANKET)
    (op.folder / "drive.img").unlink()
    op.apply(HOST)
    uuid = op.rig.describe("pool/web")["uuid"]
    op.apply("{}", BLANKET)
    assert "rename volume tank/www" in op.apply(BOTH, BLANKET)
    assert op.rig.describe("tank/www")["uuid"] == uuid


def test_the_old_name_can_be_used_again_but_a_disk_does_not_follow_it_unasked(op):
    op.apply(HOST)
    reused = HOST.replace("8M}", "8M}, {name: pool/old, renamed_from: pool/web}")
    op.apply_refused(reused, BLANKET, "'pool/old' would be exchanged for 'pool/web'")
    uuid = op.rig.describe("pool/web")["uuid"]
    assert "create volume pool/web" in op.apply(reused, "--repoint vm0")
    assert op.rig.describe("pool/old")["uuid"] == uuid


def test_neither_of_two_volumes_is_deleted_for_a_rename(op):
    op.apply(HOST)
    op.ok("volume create pool/www 8M")
    op.apply_refused(VOLUME, BLANKET, "line 3", "it exists, and so does volume 'pool/web'")


def test_a_rename_waits_for_a_missing_drive(op):
    op.apply(HOST)
    op.daemon.stop()
    (op.folder / "drive.img").rename(op.folder / "away")
    op.daemon.start()
    assert op.changes(VOLUME, BLANKET) == []
    assert op.changes(VOLUME.replace("vm0", "vm1, renamed_from: vm0"), BLANKET) == []
    op.apply_refused(BOTH, BLANKET, "store 'pool' is missing")
    (op.folder / "away").rename(op.folder / "drive.img")
    wait_until(lambda: not op.rpc("state_get_missing"), "the drive to be back")
    assert op.apply(VOLUME) == ["rename volume pool/www"]


@pytest.mark.parametrize(
    "serving", ["bdev: pool/web", "type: scsi, luns: [{target: 0, bdev: pool/web}]"]
)
def test_a_disk_is_made_anew_with_its_access(op, serving):
    text = HOST.replace("vm0, bdev: pool/web", f"vm0, {serving}")
    op.apply(text.replace("vm0", 'vm0, mode: "0600"'))
    op.apply(text.replace("vm0", "vm1, renamed_from: vm0"))
    assert [(row["name"], row["mode"]) for row in op.json("disk list")] == [("vm1", "0600")]


def test_a_connected_vm_keeps_its_socket_but_its_group_can_be_renamed(op):
    op.apply(HOST)
    op.rig.connect()
    op.apply_refused(HOST.replace("vm0", "vm1, renamed_from: vm0"), BLANKET, "a VM is connected")
    text = HOST.replace("name: gold", "name: fast, renamed_from: gold")
    op.apply_refused(text, "", "limits of 'pool/web' has the old name")
    changes = op.apply(text.replace("group: gold", "group: fast"))
    assert changes == ["create group fast", "change limit pool/web", "remove group gold"]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ("{name: p/a, renamed_from: q/a}", "a rename stays in its store"),
        ("{name: p/a, renamed_from: p/a}", "its own name"),
        ("{name: p/a, renamed_from: p/b}, {name: p/b, renamed_from: p/a}", "is renamed too"),
        ("{name: p/a, renamed_from: p/c}, {name: p/b, renamed_from: p/c}", "from volume 'p/c' too"),
    ],
)
def test_an_ambiguous_rename_is_refused(op, entries, cause):
    op.apply_refused(f"volumes: [{entries}]", "", "line 1", cause)
