"""Evacuating a store."""

import pytest

from move.scribe import Scribe
from move.steps import start_slowly, start_stepwise, step_to
from support.memory import MIB
from support.waiting import wait_until


def family(stores):
    """Three clones of a snapshot, two of them through one that is deleted, and a thick volume."""
    client, rig = stores.client, stores.rig
    first = stores.serve("old/a", flushes=False)
    first.work(30)
    guests, frozen = {"a": first}, {}
    for snapshot, clone in ("golden", "b"), ("gone", "c"):
        first.verify()
        client.bdev_lvol_snapshot("old/a", snapshot)
        frozen[snapshot] = bytes(first.contents)
        client.bdev_lvol_clone(f"old/{snapshot}", clone)
        rig.export(clone, f"old/{clone}")
        guests[clone] = Scribe(rig.connect(clone), first.contents, flushes=False)
        first.work(2)
    client.bdev_lvol_delete("old/gone")
    rig.export("golden", "old/golden")
    guests["golden"] = Scribe(rig.connect("golden"), frozen["golden"])
    client.bdev_lvol_create("old", "thick", 1, thin_provision=False)
    return guests


def shape(stores):
    keys = "uuid", "size", "base_snapshot", "is_snapshot", "is_read_only", "is_thin_provisioned"
    return {each["name"]: [each[key] for key in keys] for each in stores.volumes().values()}


def test_an_evacuation_keeps_snapshots_and_what_they_share(stores):
    guests = family(stores)
    for each in guests.values():
        each.verify()
    before, used = shape(stores), stores.used("old")
    assert "is empty" in stores.ringway("store", "evacuate", "old", "new")
    assert (shape(stores), stores.used("old")) == (before, 0)
    assert stores.used("new") <= used

    writers = [guests[name] for name in "abc"]
    job = start_slowly(
        stores, writers[0], lambda **rate: stores.client.bdev_lvol_evacuate("new", "old", **rate)
    )
    stores.client.job_set_rate(job["id"], 16 * MIB)
    assert (
        wait_until(lambda: [each.turn() for each in writers] and stores.ended(job), "it")["state"]
        == "done"
    )
    stores.client.bdev_lvol_delete_lvstore("new")
    assert shape(stores) == before
    for each in guests.values():
        each.verify()


@pytest.mark.parametrize("state", ["arrived", "handed_over"])
def test_a_family_is_switched_as_a_whole(stores, state):
    rig, guests = stores.rig, family(stores)
    before = shape(stores)
    job = start_stepwise(stores, stores.client.bdev_lvol_evacuate, "old", "new")
    while step_to(stores, job, None, 0) and state not in stores.transits().values():
        next(f for f in stores.faults.values() if f["held"]).set(hold=["flush"], let=1)
    rig.daemon.kill()
    rig.daemon.start()
    for name in "new", "old":
        stores.attach(name)
    stores.wait_resolved()
    home = "old" if state == "arrived" else "new"
    assert set(stores.volumes()) == {"old/thick", *(f"{home}/{name}" for name in guests)}
    assert shape(stores) == before
    stores.ringway("store", "evacuate", "old", "new")
    for name, guest in guests.items():
        rig.export(guest.disk.path.name, f"new/{name}")
        guest.disk.reconnect()
        guest.verify()
    assert stores.used("old") == 0
