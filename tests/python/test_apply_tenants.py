"""`ringway apply` and tenants: labels, chosen UUIDs, quotas, the overcommit cap and policies."""

import pytest

from support.memory import MIB

UUID = "0f0e0d0c-0b0a-4908-8706-050403020100"
HOST = f"""
bdevs: [{{name: drive, type: uring, path: {{dir}}/drive.img, size: 64M}}]
stores: [{{name: pool, bdev: drive, max_overcommit: 250%}}]
volumes:
  - {{name: pool/a, size: 8M, thin: no, uuid: {UUID}, labels: {{tenant: acme, keep-snapshots: 7d}}}}
quotas: [{{store: pool, label: tenant=acme, size: 9.5M}}]
disks: [{{name: vm0, bdev: pool/a}}]
"""
BLANKET = "--prune --destroy-data"


def labels(op):
    return {each["name"]: each["labels"] for each in op.rpc("bdev_lvol_get_lvols")}


def quotas(op):
    return {each["label"]: each["size"] // MIB for each in op.rpc("bdev_lvol_get_quotas")}


def cap(op):
    return op.rpc("bdev_lvol_get_lvstores")[0]["max_overcommit_percent"]


def test_a_tenant_is_made_and_its_dump_makes_it_again(op):
    op.apply(HOST)
    dump = op.ok("dump --uuids")
    for _ in range(2):
        assert op.rig.describe("pool/a")["uuid"] == UUID
        assert labels(op) == {"a": {"tenant": "acme", "keep-snapshots": "7d"}}
        assert (quotas(op), cap(op)) == ({"tenant=acme": 10}, 250)
        assert op.changes(dump, BLANKET) == []
        op.apply("{}", BLANKET)
        (op.folder / "drive.img").unlink()
        op.apply(dump)


def test_quotas_and_the_cap_grow_before_the_volumes_that_need_them(op):
    op.apply(HOST)
    op.rig.connect()
    larger = HOST.replace("8M", "20M").replace("9.5M", "20M").replace("250%", "5")
    changes = op.apply(larger.replace("volumes:", "volumes:\n  - {name: pool/b, size: 200M}"))
    assert changes[:2] == ["change store pool", "change quota pool/tenant=acme"]
    assert (quotas(op), cap(op)) == ({"tenant=acme": 20}, 500)
    bare = "stores: [{name: pool, bdev: drive%s}]\ndisks: [{name: vm0, bdev: pool/a}]"
    assert op.changes(bare % "") == []
    op.apply(bare % ", max_overcommit: none", BLANKET)
    assert (quotas(op), bool(cap(op))) == ({}, False)


def test_quotas_stay_in_a_store_that_is_closed_renamed_or_put_on_a_new_bdev(op):
    op.apply(HOST)
    without = "\n".join(line for line in HOST.splitlines() if "quotas" not in line)
    assert not [change for change in op.apply(without.replace("uring", "aio")) if "quota" in change]
    op.apply("{}", BLANKET)
    assert op.apply(HOST) == ["create bdev drive", "create disk vm0"]
    renamed = HOST.replace("pool", "tank").replace("tank, bdev", "tank, renamed_from: pool, bdev")
    assert op.apply(renamed, BLANKET) == ["rename store tank"]
    assert quotas(op) == {"tenant=acme": 10}


def test_new_labels_go_to_the_snapshots_too_and_ringways_marks_stay(op):
    text = HOST.replace("thin: no, ", "")
    op.apply(text)
    for name in ("monday", "own"):
        op.rpc("bdev_lvol_snapshot", lvol_name="pool/a", snapshot_name=name, labels={"day": "1"})
    op.rpc("bdev_lvol_set_labels", name="pool/a", labels={"ringway/mark": "1"})
    text = text.replace("{tenant: acme, keep-snapshots: 7d}", "{tenant: bolt}")
    own = "volumes:\n  - {name: pool/own, readonly: true, labels: {}}"
    op.apply(text.replace("volumes:", own))
    assert labels(op) == {
        "a": {"tenant": "bolt", "ringway/mark": "1"},
        "monday": {"tenant": "bolt", "day": "1"},
        "own": {},
    }
    assert op.changes(op.ok("dump"), BLANKET) == op.changes("volumes: [{name: pool/a}]") == []


def test_every_origin_takes_labels_and_a_clone_its_uuid(pool):
    (pool.folder / "golden.raw").write_bytes(b"golden!\n" * (MIB // 8))
    pool.apply(f"""
        bdevs: [{{name: source, type: aio, path: {{dir}}/golden.raw, readonly: true}}]
        volumes:
          - {{name: pool/golden, image: {{dir}}/golden.raw, freeze: true, labels: {{a: b}}}}
          - {{name: pool/clone, clone_of: pool/golden, uuid: {UUID}, labels: {{c: d}}}}
          - {{name: pool/lazy, from_bdev: source, labels: {{e: f}}}}
    """)
    assert labels(pool) == {"golden": {"a": "b"}, "clone": {"c": "d"}, "lazy": {"e": "f"}}
    assert pool.rig.describe("pool/clone")["uuid"] == UUID


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("0100,", "0101,", f"line 4: volume 'pool/a': its UUID is {UUID}"),
        ("pool/a", "pool/b", "its uuid is that of 'pool/a'; to rename"),
        ("tenant=acme", "acme", "line 5: label: write a label as KEY=VALUE"),
        ("9.5M}", "9.5M}, {store: pool, label: team=x, size: 1M}", "go by one key"),
        ("store: pool", "store: pond", "there is no store 'pond'"),
    ],
)
def test_mistakes(op, old, new, cause):
    op.apply(HOST)
    op.apply_refused(HOST.replace(old, new), f"{BLANKET} --repoint vm0", cause)
