"""Calls that are repeated after their reply was lost, and UUIDs that the caller chooses."""

import errno
import uuid

import pytest

from lvol.pool import Pool
from ringway.errors import RpcError
from support.waiting import wait_until

A, B, C = (str(uuid.UUID(int=number)) for number in (0xA, 0xB, 0xC))


def refusal(call, *arguments, **options):
    with pytest.raises(RpcError) as caught:
        call(*arguments, **options)
    return -caught.value.code, caught.value.reason


EXISTS = errno.EEXIST, "exists"


def test_a_repeated_call_gives_the_same_volume_and_any_other_is_refused(rig):
    pool = Pool(rig)
    client, thin = pool.client, {"thin_provision": True}
    image = rig.bdev("image")
    for _ in range(2):
        assert client.bdev_lvol_create("pool", "a", 1, lvol_uuid=A.upper(), **thin) == A
        assert client.bdev_lvol_snapshot("pool/a", "b", lvol_uuid=B, labels={"k": "v"}) == B
        assert client.bdev_lvol_clone("pool/b", "c", lvol_uuid=C) == C
        client.bdev_lvol_snapshot("pool/c", "d", exist_ok=True)
        client.bdev_lvol_clone_bdev(image, "pool", "e", exist_ok=True)
        pool.reopen()
    wait_until(lambda: pool.volumes()["e"]["source"]["state"] == "ok", "the source to be checked")
    before = pool.volumes()
    assert sorted(before) == list("abcde")

    create, snapshot = client.bdev_lvol_create, client.bdev_lvol_snapshot
    for call, arguments, options in [
        (create, ("pool", "a", 1), thin),
        (create, ("pool", "a", 2), {"lvol_uuid": A, **thin}),
        (create, ("pool", "a", 1), {"lvol_uuid": A}),
        (create, ("pool", "a", 1), {"lvol_uuid": A, "block_size": 4096, **thin}),
        (create, ("pool", "a", 1), {"lvol_uuid": A, "labels": {"k": "v"}, **thin}),
        (create, ("pool", "a", 1), {"lvol_uuid": str(uuid.uuid4()), **thin}),
        (create, ("pool", "other", 1), {"lvol_uuid": A, **thin}),
        (create, ("pool", "c", 1), {"lvol_uuid": C, **thin}),
        (create, ("pool", "other", 1), {"lvol_uuid": client.bdev_get_bdevs(image)[0]["uuid"]}),
        (snapshot, ("pool/a", "b"), {}),
        (snapshot, ("pool/c", "b"), {"lvol_uuid": B}),
        (snapshot, ("pool/a", "b"), {"lvol_uuid": B, "labels": {"k": "w"}}),
        (client.bdev_lvol_clone, ("pool/d", "a"), {"exist_ok": True}),
        (client.bdev_lvol_clone_bdev, (image, "pool", "c"), {"exist_ok": True}),
    ]:
        assert refusal(call, *arguments, **options) == EXISTS, (arguments, options)
    for bad in ("pool", str(uuid.UUID(int=0))):
        assert refusal(create, "pool", "other", 1, lvol_uuid=bad)[1] == "invalid"
    assert pool.volumes() == before


def test_a_group_of_snapshots_is_repeated_whole_or_not_at_all(rig):
    pool = Pool(rig)
    pool.create("a"), pool.create("b")

    def take(first, second):
        wishes = [
            {"lvol_name": f"pool/{name}", "snapshot_name": f"{name}@s", "lvol_uuid": chosen}
            for name, chosen in (("a", first), ("b", second))
        ]
        return rig.rpc("bdev_lvol_snapshot_group", snapshots=wishes)

    assert refusal(take, A, A) == EXISTS
    assert sorted(pool.volumes()) == ["a", "b"]
    assert take(A, B) == take(A, B) == [A, B]
    pool.client.bdev_lvol_delete(B)
    assert refusal(take, A, B) == EXISTS


def test_missing_ok_never_calls_a_volume_gone_that_may_come_back(rig):
    pool = Pool(rig, faulty=True)
    client, delete = pool.client, pool.client.bdev_lvol_delete
    client.bdev_lvol_create_lvstore(rig.bdev("spare", "malloc", size=8 << 20), "other")
    for name, chosen in (("a", A), ("b", B)):
        client.bdev_lvol_create("pool", name, 1, lvol_uuid=chosen)
    for name in (A, A, "pool/a"):
        delete(name, missing_ok=True)
    assert list(pool.volumes()) == ["b"]
    assert refusal(delete, A) == (errno.ENODEV, "not_found")
    assert refusal(delete, "a", missing_ok=True)[1] == "invalid"

    pool.fault.set(fail=["write"])
    assert refusal(delete, B)[0] == errno.EIO
    assert refusal(delete, B, missing_ok=True) == (errno.EIO, "store_failed")
    pool.fault.release()
    client.bdev_lvol_close_lvstore("pool")
    for name in (B, "pool/b"):
        assert refusal(delete, name, missing_ok=True) == (errno.EAGAIN, "store_not_open")
    delete(C, missing_ok=True, lvs_name="other")
    client.bdev_examine("fault")
    assert list(pool.volumes()) == ["b"]


def test_a_uuid_that_comes_again_is_not_taken_for_the_same_image(rig):
    pool = Pool(rig)
    client, ids = pool.client, set()
    pool.create("a")
    for _ in range(2):
        client.bdev_lvol_snapshot("pool/a", "s", lvol_uuid=A)
        client.bdev_lvol_create("pool", "frozen", 1, lvol_uuid=B)
        client.bdev_lvol_set_read_only(B)
        for name in (A, B):
            started = client.bdev_lvol_export(name)
            ids.add(started["image_id"])
            client.job_cancel(started["job"])
            client.bdev_lvol_delete(name)
    assert len(ids) == 4
