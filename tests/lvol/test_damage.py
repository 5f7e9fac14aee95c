"""Damage to a store's tables: what it costs, how it is found, and how it is repaired."""

import errno
import struct

import pytest

from lvol.pool import CLUSTER, Pool, closed_pool, patch, sector
from lvol.reader import LOG, OWNERS_COPY, SLOTS, SLOTS_COPY, Reader, signed
from support.blk import IOERR, Op
from support.memory import MIB
from support.rig import refused


def places(reader):
    """The first sector of each table, and of each copy."""
    return [reader.table_offset, *(reader.area(n)[0] for n in (OWNERS_COPY, SLOTS, SLOTS_COPY))]


def pool_with_a_clone(rig):
    pool = Pool(rig)
    pool.load("golden", b"g" * MIB)
    pool.client.bdev_lvol_set_read_only("pool/golden")
    pool.client.bdev_lvol_clone("pool/golden", "vm")
    disk = pool.connect("vm")
    disk.write(8, b"n" * 4096)
    pool.hang_up("vm", disk)
    pool.client.bdev_lvol_rename_lvstore("pool", "checkpoint")
    pool.client.bdev_lvol_rename_lvstore("checkpoint", "pool")
    return pool, Reader(pool.path)


@pytest.mark.parametrize("online", [False, True], ids=["offline", "online"])
def test_one_lost_sector_of_any_table_costs_nothing_and_is_repaired(rig, online):
    pool, reader = pool_with_a_clone(rig)
    where = {"lvs_name": "pool"} if online else {"filename": pool.path}
    if not online:
        pool.detach()
    for offset in places(reader):
        patch(pool.path, offset, b"?" * 512)
        for repair in (False, True):
            found = pool.client.bdev_lvol_check_lvstore(**where, repair=repair)
            assert (found["damage_count"], found["damaged_volumes"]) == (1, [])
            assert f"byte {offset} is damaged" in found["damage"][0]
            assert (found["online"], found["repaired"]) == (online, repair)
        assert pool.client.bdev_lvol_check_lvstore(**where)["damage_count"] == 0
        assert pool.path.read_bytes()[offset:][:512] == reader.image[offset:][:512]
    assert rig.rpc("job_get_jobs")[-1]["kind"] == "check"


def test_a_store_opens_whole_from_the_copies_and_its_first_write_repairs_it(rig):
    pool, reader = pool_with_a_clone(rig)
    pool.detach()
    for offset in (*places(reader)[::2], reader.area(LOG)[3]):
        patch(pool.path, offset, b"?" * 512)
    pool.attach()
    assert pool.contents("vm") == reader.contents()["vm"]
    pool.connect("vm").verify(8)
    pool.detach()
    found = pool.client.bdev_lvol_check_lvstore(filename=pool.path)
    assert (found["damage_count"], found["notes"]) == (0, [])


def test_any_one_wrong_byte_is_corrected_from_the_checksum(rig):
    pool, reader = closed_pool(rig)
    patch(pool.path, reader.area(OWNERS_COPY)[1], bytes(512))
    for at, change in [
        (0, 1),
        (5, 0xFF),
        (300, 0x80),
        (497, 0x10),
        (504, 2),
        (508, 1),
        (511, 0x81),
    ]:
        offset = reader.table_offset + 512 + at
        patch(pool.path, offset, bytes([reader.image[offset] ^ change]))
        pool.attach()
        assert pool.contents("b") == b"b" * 2 * CLUSTER
        pool.detach()
        patch(pool.path, offset, reader.image[offset:][:1])


def lose_second_sector(pool, reader):
    for offset in places(reader)[:2]:
        patch(pool.path, offset + 512, b"?" * 512)
    return 8


def claim(index):
    def spoil(pool, reader):
        rest = reader.image[reader.table_offset + 512 + 8 :][:504]
        patch(pool.path, reader.table_offset + 512, signed(struct.pack("<II", 2, index) + rest))
        return 1 + (index == 1)

    return spoil


@pytest.mark.parametrize(
    "spoil", [lose_second_sector, claim(7), claim(1)], ids=["lost", "beyond", "twice"]
)
def test_what_is_lost_for_good_costs_only_the_volumes_that_it_touches(rig, spoil):
    pool, reader = closed_pool(rig)
    leaked = spoil(pool, reader)
    pool.attach()
    assert (pool["state"], pool["damaged_volumes"]) == ("online", 1)
    pool.connect("a").verify(sector(61))
    damaged = pool.connect("b")
    assert damaged.run(Op.READ, 0, read=512).status == IOERR
    assert rig.rpc("bdev_get_health", name="pool/b")[0]["reason"] == "volume_damaged"
    with refused(-errno.EUCLEAN, "damaged"):
        pool.client.bdev_lvol_inflate("pool/b")
    pool.create("new")

    pool.reopen()
    assert pool.contents("new") == bytes(MIB)
    found = pool.client.bdev_lvol_check_lvstore(lvs_name="pool", repair=True)
    assert (found["damaged_volumes"], found["leaked_clusters"]) == (["b"], leaked)
    assert pool["leaked_clusters"] == 0
    with refused(-errno.EIO, "cannot read"):
        pool.contents("b")
    pool.client.bdev_lvol_check_lvstore(lvs_name="pool", repair=True, guess=True)
    pool.reopen()
    assert pool.contents("b")[:CLUSTER] == bytes(CLUSTER)
    assert pool.client.bdev_lvol_check_lvstore(lvs_name="pool")["damage_count"] == 0


def test_lost_slots_never_show_a_cluster_s_invalid_parts(rig):
    pool, reader = pool_with_a_clone(rig)
    pool.detach()
    for offset in places(reader)[2:]:
        patch(pool.path, offset, b"?" * 512)
    pool.attach()
    assert pool.contents("golden") == b"g" * MIB
    disk = pool.connect("vm")
    assert disk.run(Op.READ, 0, read=512).status == IOERR
    disk.verify()
