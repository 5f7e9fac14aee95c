"""`ringway dump` declares what a host has, and `apply` refuses what it cannot make from that."""

import pytest

from support.memory import MIB

EVERYTHING = "--prune --destroy-data --unplug --overwrite pool"
VOLUMES = """\
volumes:
  - {name: pool/a, size: 12M, block_size: 512, clone_of: pool/golden}
  - {name: pool/golden, size: 8M, block_size: 512, readonly: true}
  - {name: pool/monday, size: 12M, block_size: 512, readonly: true, snapshot_of: pool/a}
  - {name: pool/plain, size: 4M, thin: false, block_size: 512}
  - {name: pool/test, size: 12M, block_size: 512, clone_of: pool/monday}
"""


@pytest.fixture
def family(pool):
    pool.ok("volume create pool/golden 8M")
    pool.ok("volume freeze pool/golden")
    pool.ok("volume create pool/a 12M --clone-of pool/golden --disk vm0")
    pool.rpc("bdev_lvol_snapshot", lvol_name="pool/a", snapshot_name="monday")
    pool.ok("volume create pool/test --clone-of pool/monday")
    pool.ok("volume create pool/plain 4M --thick")
    return pool


def empty(op):
    op.apply("{}", "--prune --destroy-data")
    for image in op.folder.glob("*.img"):
        image.rename(image.with_suffix(".old"))


def test_it_describes_clones_and_snapshots_and_applies_with_no_change(family):
    dump = family.ok("dump")
    assert VOLUMES in dump
    assert dump == family.json("apply -", "{}")["diff"]["before"]
    for text in (dump, family.ok("dump --uuids")):
        outcome = family.json(f"apply - {EVERYTHING}", text)
        assert (outcome["changes"], outcome["notes"], outcome["snapshots_left"]) == ([], [], [])


def test_an_empty_host_refuses_it_and_a_host_with_the_drive_takes_it(family):
    dump = family.ok("dump")
    empty(family)
    causes = ["line 7: volume 'pool/golden'", "line 8: volume 'pool/monday'", "cannot bring back"]
    family.apply_refused(dump, EVERYTHING, *causes)
    assert not (family.folder / "drive.img").exists()

    # What a drive holds shows only once it is opened.
    blank = family.rig.file("drive", 64 * MIB)
    assert "find volume 'pool/golden'" in family.ok("apply - --dry-run", dump)
    result = family.run(f"apply - {EVERYTHING}", dump)
    assert (result.exit_code, causes[0] in result.stderr) == (1, True)
    assert not any(blank.read_bytes()), "not even the store was made"

    family.apply("{}", "--prune")
    (family.folder / "drive.old").rename(blank)
    assert family.apply(dump) == ["create bdev drive", "create disk vm0"]
    assert family.ok("dump") == dump


def test_with_an_image_for_its_golden_volume_it_makes_another_host(family):
    image = family.folder / "golden.raw"
    image.write_bytes(b"golden!\n" * MIB)
    lines = [line for line in family.ok("dump").splitlines() if "pool/monday" not in line]
    empty(family)
    family.apply("\n".join(lines).replace("readonly: true", f"image: {image}, freeze: true"))
    assert family.rig.connect().read(0, 512) == b"golden!\n" * 64


def test_a_snapshot_that_has_been_deleted_is_only_a_warning(family):
    dump = family.ok("dump")
    family.ok("volume delete --destroy-data pool/monday")
    outcome = family.json("apply -", dump)
    assert outcome["changes"] == []
    assert "line 8: volume 'pool/monday': volume 'pool/a' no longer has" in outcome["notes"][0]
    served = dump.replace("disks:", "disks:\n  - {name: x, bdev: pool/monday}")
    family.apply_refused(served, "", "there is no bdev 'pool/monday'")


def test_a_writable_volume_is_not_taken_for_a_snapshot(family):
    family.apply_refused("volumes: [{name: pool/a, readonly: yes}]", EVERYTHING, "it is writable")


def test_the_source_of_a_lazy_volume_is_not_made_blank(pool):
    pool.ok("bdev create uring source --path {dir}/source.img --size 4M")
    pool.ok("volume create pool/lazy --from-bdev source")
    dump = pool.ok("dump")
    assert "{name: pool/lazy, size: 4M, block_size: 512, from_bdev: source}" in dump
    assert pool.changes(dump, EVERYTHING) == []
    empty(pool)
    pool.apply_refused(dump, "", "source.img: No such file")


def test_what_no_file_can_declare_is_a_comment(pool):
    pool.rpc("bdev_lvol_start_import", lvs_name="pool", lvol_name="half", size=MIB)
    pool.ok("volume create pool/a 4M --disk vm0")
    pool.ok("volume delete --destroy-data --force pool/a")
    dump = pool.ok("dump")
    assert "# pool/half is left out: its import has not ended" in dump
    assert "# vm0 is left out: it has lost its bdev" in dump
    assert pool.changes(dump) == []


def test_prune_names_the_snapshots_that_it_leaves(family):
    text = "volumes: [{name: pool/plain}]"
    assert family.json("apply -", text)["snapshots_left"] == []
    for flags in ("--dry-run", "", ""):
        output = family.ok(f"apply - --prune --destroy-data {flags}", text)
        assert "removes one:\n  pool/golden\n  pool/monday\n" in output
    names = [row["name"] for row in family.json("volume list")]
    assert names == ["pool/golden", "pool/monday", "pool/plain"]
    assert family.json("apply - --prune --destroy-data", "{}")["snapshots_left"] == []
