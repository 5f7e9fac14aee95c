"""Labels, the quotas that go by them, and the cap on overcommit."""

import errno

import pytest

from lvol.pool import CLUSTER, Pool, sector
from lvol.reader import Reader
from support.blk import IOERR, Op, extent
from support.memory import MIB
from support.rig import INVALID_PARAMS, refused
from support.waiting import wait_until

ACME, PER_MIB = {"tenant": "acme"}, MIB // CLUSTER


def create(pool, name, mib=2, thin=True, labels=ACME):
    return pool.client.bdev_lvol_create("pool", name, mib, thin_provision=thin, labels=labels)


def labels(pool):
    return {name: volume["labels"] for name, volume in pool.volumes().items()}


def used(pool, store="pool"):
    """In clusters, by label."""
    quotas = pool.client.bdev_lvol_get_quotas(store)
    return {quota["label"]: quota["used"] // CLUSTER for quota in quotas}


def fill(disk, clusters):
    for cluster in clusters:
        disk.write(sector(cluster), b"a" * 512)


def test_snapshots_inherit_labels_and_clones_do_not(rig):
    pool = Pool(rig)
    client = pool.client
    create(pool, "a", labels={"tier": "gold", "tenant": "acme", "ringway/mark": "1"})
    client.bdev_lvol_snapshot("pool/a", "s", labels={"tier": None, "kind": "daily"})
    client.bdev_lvol_clone("pool/s", "plain")
    client.bdev_lvol_clone("pool/s", "other", labels={"tenant": "other"})
    client.bdev_lvol_set_labels("pool/a", {"tier": "a:b/c@d+e", "ringway/mark": None, "x": None})
    client.bdev_lvol_rollback("pool/a", "s")
    expected = {
        "a": {"tenant": "acme", "tier": "a:b/c@d+e"},
        "s": {"tenant": "acme", "kind": "daily"},
        "plain": {},
        "other": {"tenant": "other"},
    }
    assert labels(pool) == expected
    client.bdev_lvol_set_quota("pool", "tenant=acme", 3)
    client.bdev_lvol_set_max_overcommit("pool", 250)
    pool.reopen()
    assert labels(pool) == expected
    reader = Reader(pool.path)
    assert reader.labels() == expected
    assert (reader.quotas, reader.max_overcommit) == ({"tenant=acme": 3 * MIB}, 250)


def test_labels_have_limits_and_a_refusal_changes_nothing(rig):
    pool = Pool(rig)
    most = {f"{number}".ljust(63, "k"): "v" * 63 for number in range(4)}
    create(pool, "a", labels=most)
    for changes, word in [
        ({"a": "b"}, "512 bytes"),
        *(({key: "v"}, "key") for key in ("", "-a", "a b", "a=b", "a,b", "é", "k" * 64)),
        *(({"a": value}, "value") for value in ("", "a,b=c", 'a"', "a\n", "v" * 129)),
        ({"a": 1}, "object of strings"),
        (["a=b"], "object of strings"),
    ]:
        with refused(INVALID_PARAMS, word):
            rig.rpc("bdev_lvol_set_labels", name="pool/a", labels=changes)
    assert labels(pool) == {"a": most}
    pool.client.bdev_lvol_snapshot("pool/a", "s", labels={"ringway/taken-by": "policy"})
    pool.client.bdev_lvol_set_labels("pool/a", {"0": "v" * 128} | dict.fromkeys(most))
    assert labels(pool)["a"] == {"0": "v" * 128}


@pytest.mark.parametrize(
    "make_room",
    [
        lambda client: client.bdev_lvol_set_quota("pool", "tenant=acme", 2),
        lambda client: client.bdev_lvol_set_quota("pool", "tenant=acme", 0),
        lambda client: client.bdev_lvol_delete("pool/s"),
        lambda client: client.bdev_lvol_set_labels("pool/s", {"tenant": None}),
    ],
    ids=["raised", "removed", "deletion", "relabelled"],
)
def test_a_tenant_at_its_quota_stops_only_its_own_first_writes(rig, make_room):
    pool = Pool(rig)
    create(pool, "a"), create(pool, "b"), create(pool, "other", labels={"tenant": "other"})
    for tenant in ("other", "acme", "idle"):
        pool.client.bdev_lvol_set_quota("pool", f"tenant={tenant}", 1)
    a, b, other = map(pool.connect, ("a", "b", "other"))
    fill(a, range(4))
    pool.client.bdev_lvol_snapshot("pool/a", "s")
    fill(a, range(2))
    fill(b, range(PER_MIB - 6))
    held = a.submit(Op.WRITE, sector(9), b"b" * 512)
    wait_until(lambda: pool["held_writes"] == 1, "the write to wait")
    fill(other, range(PER_MIB - 1))
    a.verify(sector(1) + 8)
    assert used(pool) == {"tenant=acme": PER_MIB, "tenant=idle": 0, "tenant=other": PER_MIB - 1}
    quota = pool.client.bdev_lvol_get_quotas()[0]
    assert (quota["volumes"], quota["snapshots"], quota["held_writes"]) == (2, 1, 1)
    reasons = [rig.rpc("bdev_get_health", name=f"pool/{n}")[0]["reason"] for n in ("a", "other")]
    assert (reasons, a.is_done(held)) == (["quota_full", None], False)
    make_room(pool.client)
    a.finish([held])
    assert a.read(sector(9), 512) == b"b" * 512


def test_many_writes_at_once_do_not_pass_a_quota_and_a_discard_gives_room_back(rig):
    pool = Pool(rig, on_full="error")
    create(pool, "a")
    pool.client.bdev_lvol_set_quota("pool", "tenant=acme", 1)
    disk = pool.connect("a")
    writes = [disk.submit(Op.WRITE, sector(n), b"a" * 512) for n in range(PER_MIB + 5)]
    assert [disk.wait(write).status for write in writes].count(IOERR) == 5
    disk.finish([disk.submit(Op.DISCARD, 0, extent(0, sector(2)))])
    assert used(pool) == {"tenant=acme": PER_MIB - 2}
    fill(disk, (30, 31))
    pool.hang_up("a", disk)
    pool.reopen()
    assert used(pool) == {"tenant=acme": PER_MIB}
    disk = pool.connect("a")
    assert disk.wait(disk.submit(Op.WRITE, 0, b"a" * 512)).status == IOERR


def test_first_writes_that_a_kill_leaves_in_the_log_are_charged(start_rig):
    pool = Pool(rig := start_rig())
    create(pool, "a")
    pool.client.bdev_lvol_set_quota("pool", "tenant=acme", 1)
    fill(pool.connect("a"), range(5))
    rig.crash()
    pool.attach()
    assert used(pool) == {"tenant=acme": 5}


def test_what_reserves_or_copies_is_refused_beyond_a_quota(rig):
    pool = Pool(rig, clusters=128)
    client = pool.client
    pool.load("golden", b"g" * MIB)
    client.bdev_lvol_set_read_only("pool/golden")
    client.bdev_lvol_clone("pool/golden", "clone", labels=ACME)
    client.bdev_lvol_set_quota("pool", "tenant=acme", 1)
    create(pool, "thick", 1, thin=False)
    fill(pool.connect("thick"), range(PER_MIB))
    for call, *arguments in [
        (create, pool, "second", 1, False),
        (client.bdev_lvol_resize, "pool/thick", 2),
        (client.bdev_lvol_snapshot, "pool/thick", "s"),
        (client.bdev_lvol_inflate, "pool/clone"),
        (client.bdev_lvol_decouple_parent, "pool/clone"),
    ]:
        with refused(-errno.EDQUOT, "tenant=acme uses 1 of its quota of 1 MiB"):
            call(*arguments)
    client.bdev_lvol_snapshot("pool/thick", "s", thin_provision=True)
    assert used(pool) == {"tenant=acme": PER_MIB}
    with refused(INVALID_PARAMS, "go by the label 'tenant'"):
        client.bdev_lvol_set_quota("pool", "project=x", 1)
    with refused(INVALID_PARAMS, "KEY=VALUE"):
        client.bdev_lvol_set_quota("pool", "acme", 1)


def test_a_deleted_snapshot_is_charged_while_only_one_tenant_reads_it(rig):
    pool = Pool(rig)
    client = pool.client
    pool.load("image", b"g" * 3 * CLUSTER)
    client.bdev_lvol_set_read_only("pool/image")
    client.bdev_lvol_set_quota("pool", "tenant=acme", 1)
    for name, tenant in (("a", "acme"), ("b", "acme"), ("c", "other")):
        client.bdev_lvol_clone("pool/image", name, labels={"tenant": tenant})
    client.bdev_lvol_delete("pool/image")
    assert used(pool) == {"tenant=acme": 0}
    for name in ("c", "b"):
        client.bdev_lvol_delete(f"pool/{name}")
        assert used(pool) == {"tenant=acme": 3}


def test_the_cap_refuses_what_would_add_to_overcommit(rig):
    pool = Pool(rig, clusters=128)
    client = pool.client
    most = 2 * pool["total_data_clusters"] // PER_MIB
    client.bdev_lvol_set_max_overcommit("pool", 200)
    create(pool, "a", most - 1), create(pool, "b", 1)
    client.bdev_lvol_snapshot("pool/b", "s")
    for call, *arguments in [
        (create, pool, "c", 1),
        (client.bdev_lvol_resize, "pool/b", 2),
        (client.bdev_lvol_clone, "pool/s", "c"),
        (client.bdev_lvol_start_import, "pool", "c", MIB),
    ]:
        with refused(-errno.ENOSPC, "its cap is 2.00"):
            call(*arguments)
    client.bdev_lvol_set_max_overcommit("pool", 100)
    client.bdev_lvol_rollback("pool/b", "s")
    client.bdev_lvol_set_max_overcommit("pool", 0)
    create(pool, "c", 1000)


def test_a_move_carries_labels_and_an_evacuation_quotas_too(rig):
    pool = Pool(rig)
    client = pool.client
    base = rig.bdev("spare", size=16 * MIB)
    client.bdev_lvol_create_lvstore(base, "new", cluster_sz=CLUSTER)
    create(pool, "a"), create(pool, "b", labels={"tenant": "other"})
    fill(disk := pool.connect("a"), range(PER_MIB + 1))
    pool.hang_up("a", disk)
    client.bdev_lvol_snapshot("pool/a", "s")
    for store, label, mib in (("pool", "acme", 1), ("pool", "other", 1), ("new", "other", 5)):
        client.bdev_lvol_set_quota(store, f"tenant={label}", mib)
    before = labels(pool)
    client.job_wait(client.bdev_lvol_move("pool/b", "new")["id"])
    client.job_wait(client.bdev_lvol_evacuate("pool", "new")["id"])
    assert {each["name"]: each["labels"] for each in client.bdev_lvol_get_lvols("new")} == before
    assert [quota["size"] for quota in client.bdev_lvol_get_quotas("new")] == [MIB, 5 * MIB]
    assert used(pool, "new") == {"tenant=acme": PER_MIB + 1, "tenant=other": 0}


def test_labels_that_fill_the_catalog_are_refused_and_deleting_makes_room(start_rig):
    rig = start_rig()
    client = rig.daemon.client
    client.bdev_lvol_create_lvstore(rig.bdev("base", size=8 * MIB), "pool", cluster_sz=CLUSTER)
    most = {f"{number}".ljust(63, "k"): "v" * 63 for number in range(4)}
    for number in range(128):
        client.bdev_lvol_create("pool", f"v{number}", 1, thin_provision=True, labels=most)
    client.bdev_lvol_create("pool", "bare", 1, thin_provision=True)
    taken = 0
    for count in (128, 16, 1):
        with refused(-errno.ENOSPC, "limit"):
            while True:
                client.bdev_lvol_snapshot_group(
                    {f"pool/v{n}": f"s{taken + n}" for n in range(count)}
                )
                taken += count
    assert taken + 128 == (MIB - 256 - 128) // (128 + 8 + 512)
    with refused(-errno.ENOSPC, "no room for more labels"):
        client.bdev_lvol_set_labels("pool/bare", most)
    client.bdev_lvol_delete("pool/s0")
    client.bdev_lvol_set_labels("pool/bare", most)
    assert client.bdev_lvol_check_lvstore("base")["damage_count"] == 0
