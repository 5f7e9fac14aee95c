"""The verbs for snapshots, full stores and damage, and what the monitors say of those."""

import json
import os
import time

import pytest

from lvol.pool import patch
from lvol.reader import OWNERS_COPY, Reader
from python.findings import expect, findings
from python.metrics import Metrics
from ringway.commands._tree import as_tree
from support.blk import IOERR, Op
from support.daemon import RELEASE, built
from support.memory import MIB
from support.waiting import wait_until

CLUSTER_SECTORS = MIB // 512


def volumes(op):
    return {row["name"].partition("/")[2]: row for row in op.json("volume list")}


def write(op, disk, *clusters, fill=b"a"):
    guest = op.rig.connect(disk)
    for cluster in clusters:
        guest.write(cluster * CLUSTER_SECTORS, fill * 4096)
    guest.disconnect()
    op.rig.wait_sessions(0, disk)


def test_rollback(pool):
    before = pool.json("volume create pool/a 8M --iops 25k --disk vm0")
    write(pool, "vm0", 0)
    pool.ok("volume snapshot pool/a monday")
    write(pool, "vm0", 0, 1, fill=b"b")
    pool.ok("volume create pool/b 1M")
    pool.ok("volume snapshot pool/a pool/b tuesday")
    pool.refused("volume rollback pool/a monday", "--destroy-data")
    pool.refused("volume rollback pool/a mondy --destroy-data", "did you mean 'pool/monday'")
    pool.refused("volume rollback pool/b monday --destroy-data", "neither a snapshot of")
    for name, first, second in (("monday", b"a", b"\0"), ("tuesday", b"b", b"b")):
        after = pool.json(f"volume rollback pool/a {name} --destroy-data")
        assert (after["uuid"], after["disks"]) == (before["uuid"], ["vm0"])
        guest = pool.rig.connect("vm0")
        assert (guest.read(0, 512), guest.read(CLUSTER_SECTORS, 512)) == (first * 512, second * 512)
        pool.refused("volume rollback pool/a monday --destroy-data", "a VM is connected")
        guest.disconnect()
        pool.rig.wait_sessions(0, "vm0")
    assert pool.json("limit list")[0]["iops"] == 25_000
    pool.ok("volume snapshot pool/a tuesday")
    pool.refused("volume rollback pool/a tuesday --destroy-data", "give the whole name")


def test_several_volumes_get_snapshots_or_none_does(pool):
    pool.ok("bdev create malloc ram --size 16M")
    pool.ok("store create fast ram")
    pool.ok("volume create pool/data 40M --thick --disk vm0")
    pool.ok("volume create fast/log 1M")
    write(pool, "vm0", *range(30))
    both = "volume snapshot fast/log pool/data"
    pool.refused(f"{both} monday", "stay thick", "--thin")
    pool.refused(both, "it stays in fast")
    pool.refused(f"{both} pool/data monday", "twice")
    pool.refused(f"{both} pool/monday", "no slash")
    pool.refused(f"{both} {'x' * 60}", "63 bytes")
    pool.refused("volume snapshot monday", "--domain")
    pool.refused(f"{both} monday --no-freeze", "goes with --domain")
    made = pool.json(f"{both} monday --thin")
    assert [(row["name"], row["snapshot_of"]) for row in made] == [
        ("fast/log@monday", "fast/log"),
        ("pool/data@monday", "pool/data"),
    ]
    assert volumes(pool)["data"]["type"] == "thin"


def test_the_list_tells_what_deleting_frees_and_draws_the_clones(pool):
    start = int(time.time())
    pool.ok("volume create pool/a 8M --disk vm0")
    write(pool, "vm0", 0, 1, 2)
    pool.ok("volume snapshot pool/a old")
    write(pool, "vm0", 2, 3)
    pool.ok("volume snapshot pool/a new")
    for name in "bc":
        pool.ok(f"volume create pool/{name} --clone-of pool/new")
    pool.ok("volume snapshot pool/b b1")
    pool.ok("volume create pool/d --clone-of pool/b1")
    table = pool.ok("volume list --tree").splitlines()
    assert [line[: table[0].index("TYPE")].rstrip() for line in table[1:]] == [
        "pool/old",
        "pool/new",
        "|- pool/b1",
        "|  |- pool/d",
        "|  pool/b",
        "|- pool/c",
        "pool/a",
    ]
    assert "|" not in pool.ok("volume list")
    old = volumes(pool)["old"]
    assert (old["allocated"], old["exclusive"], old["snapshot_of"]) == (3 * MIB, MIB, "pool/a")
    assert start <= old["created"] <= time.time()
    free = pool.json("store list")[0]["free"]
    pool.ok("volume delete pool/old --destroy-data")
    (store,) = pool.json("store list")
    assert (store["free"], store["overcommit"]) == (free + MIB, 32 * MIB / store["size"])


@pytest.mark.parametrize("source", [None, "u2000"], ids=["format-1", "format-2"])
def test_a_long_chain_stays_at_the_left(source):
    rows = [
        {"name": f"s{n}", "uuid": f"u{n}", "clone_of": f"s{n - 1}", "created": source and n + 1}
        | {"snapshot_of_uuid": source if n < 2000 else None}
        for n in range(2001)
    ]
    assert list(as_tree(rows[::-1])) == rows


def test_flatten_and_inflate_are_jobs(pool):
    pool.ok("volume create pool/a 24M --disk vm0")
    write(pool, "vm0", *range(17))
    pool.ok("volume snapshot pool/a old")
    pool.ok("volume snapshot pool/a new")
    assert pool.json("volume flatten pool/a")["state"] == "done"
    assert volumes(pool)["a"]["clone_of"] == "pool/old"
    job = pool.json("volume inflate pool/a --rate 1M --background")
    assert (job["kind"], job["bytes_per_sec"]) == ("inflate", MIB)
    pool.ok(f"job set-rate {job['id']} 0")
    pool.ok(f"job watch {job['id']}")
    assert (volumes(pool)["a"]["type"], volumes(pool)["a"]["clone_of"]) == ("thick", None)
    assert pool.rig.connect("vm0").read(16 * CLUSTER_SECTORS, 512) == b"a" * 512
    pool.refused("volume flatten pool/a", "no parent")


DOCUMENT = """
    bdevs:
      - {name: drive, type: uring, path: "{dir}/drive.img", size: 32M, block_size: 4096}
    stores:
      - {name: pool, bdev: drive, on_full: error}
    volumes:
      - {name: pool/small, size: 1M, block_size: 512}
      - {name: pool/usual, size: 1M}
"""


def test_block_size_and_on_full_are_declared(op):
    op.apply(DOCUMENT)
    assert {name: row["block_size"] for name, row in volumes(op).items()} == {
        "small": 512,
        "usual": 4096,
    }
    assert op.json("store list")[0]["on_full"] == "error"
    assert op.apply(DOCUMENT.replace(", on_full: error", "")) == []
    assert op.apply(DOCUMENT.replace("error", "Wait")) == ["change store pool"]
    assert op.json("store list")[0]["on_full"] == "wait"
    op.apply_refused(DOCUMENT.replace("error", "pause"), "", "wait, error")
    op.apply_refused(DOCUMENT.replace("512", "4K"), "--destroy-data", "cannot change")
    op.apply_refused(DOCUMENT.replace("512", "8K"), "", "from 512")

    assert op.json("volume create pool/b 1M --block-size 512")["block_size"] == 512
    op.ok("volume snapshot pool/b s")
    op.refused("volume create pool/c --clone-of pool/s --block-size 4K", "its snapshot, 512")
    assert op.json("volume create pool/c --clone-of pool/s")["block_size"] == 512


def test_a_held_write_shows_everywhere_until_the_policy_fails_it(op):
    op.ok("bdev create malloc ram --size 16M")
    size = op.json("store create pool ram --on-full error")["size"]
    op.ok(f"volume create pool/filler {size} --thick")
    op.ok("volume create pool/a 8M --disk vm0")
    op.ok("volume create pool/b 8M --disk vm1")
    expect(findings(op, "storage"), "failure", "new space fail")
    assert op.json("store set-on-full pool wait")["on_full"] == "wait"
    expect(findings(op, "storage"), "failure", "new space will wait")
    guest = op.rig.connect("vm0")
    held = guest.submit(Op.WRITE, 0, bytes(512))
    wait_until(lambda: volumes(op)["a"]["held_writes"], "the write to wait")
    expect(findings(op, "storage"), "failure", "holds writes back (1)", "full", "(disks: vm0)")
    assert "Store pool: writes that wait for space: 1" in op.ok("top -n1 -i0.1")
    metrics = Metrics(op.ok("exporter --once"))
    assert metrics("store_held_writes") == metrics("volume_held_writes", bdev="pool/a") == 1
    op.ok("store set-on-full pool error")
    assert guest.wait(held).status == IOERR


@pytest.fixture
def spoil(pool):
    """Overwrites the first sector of the owner table, or of that and its copy."""
    pool.ok("volume create pool/a 8M --disk vm0")
    write(pool, "vm0", 0)
    pool.ok("volume rename pool/a vm")

    def overwrite(copies):
        reader = Reader(path := pool.folder / "drive.img")
        for offset in (reader.table_offset, reader.area(OWNERS_COPY)[0])[:copies]:
            patch(path, offset, b"?" * 512)

    return overwrite


def test_an_open_store_is_checked_and_repaired_by_any_of_its_names(pool, spoil):
    for where in ("pool", "drive", "{dir}/drive.img"):
        spoil(1)
        result = pool.run(f"store check {where}")
        assert (result.exit_code, "--repair fixes" in result.stdout) == (3, True)
        found = pool.json(f"store check {where} --repair")
        assert (found["online"], found["damage_count"], found["whole"]) == (True, 1, True)
    assert "is whole; volumes: 1" in pool.ok("store check pool")
    pool.ok("store close pool --force")
    assert not pool.json("store check pool")["online"]
    pool.refused("store check pol", "there is no")
    pool.refused("store check pool --guess", "--repair")


def test_lost_data_shows_until_it_is_accepted(pool, spoil):
    pool.daemon.stop()
    spoil(2)
    pool.daemon.start()
    found = findings(pool, "storage")
    expect(found, "warning failure warning", "0 B left", "pool/vm (disks: vm0)", "with no owner")
    assert "damaged volumes: 1; leaked: " in pool.ok("top -n1 -i0.1")
    metrics = Metrics(pool.ok("exporter --once"))
    assert (metrics("store_damaged_volumes"), metrics("store_leaked_bytes") > 0) == (1, True)
    result = pool.run("store check pool --repair")
    assert (result.exit_code, "may have lost data: vm." in result.stdout) == (3, True)
    expect(findings(pool, "storage"), "failure", "--guess")
    pool.refused("store check pool --repair --guess", "--destroy-data")
    pool.ok("store check pool --repair --guess --destroy-data")
    expect(findings(pool, "storage"), "ok")


def test_a_path_is_checked_with_no_daemon(pool, spoil):
    built(RELEASE)
    pool.daemon.stop()
    spoil(1)
    before = (path := pool.folder / "drive.img").read_bytes()
    result = pool.run(f"store check {path} --json")
    assert (result.exit_code, json.loads(result.stdout)["whole"]) == (3, False)
    assert path.read_bytes() == before
    assert "was repaired, and is whole" in pool.ok(f"store check {os.path.relpath(path)} --repair")
    result = pool.run("store check pool")
    assert (result.exit_code, "needs no daemon" in result.stderr) == (1, True)
    pool.daemon.start()
    result = pool.run(f"-s {pool.folder}/none store check {path} --repair")
    assert (result.exit_code, "lock" in result.stderr) == (1, True)
