"""Creating, finding, refusing, checking and salvaging stores."""

import errno
import json
import os
import struct
import subprocess

import pytest

from lvol.pool import CLUSTER, Pool, closed_pool, patch
from lvol.reader import OWNERS_COPY, Reader, crc32c, signed
from rpc.test_config import spdk_rpc
from support.memory import MIB
from support.rig import INVALID_PARAMS, Fault, refused
from support.waiting import wait_until


def stores(rig):
    return [store["name"] for store in rig.rpc("bdev_lvol_get_lvstores")]


def config_of(path, *calls):
    calls = [{"method": method, "params": params} for method, params in calls]
    path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]}))
    return path


@pytest.mark.parametrize(
    ("what", "make"),
    [
        ("ext4", lambda path: subprocess.run(["/sbin/mkfs.ext4", "-qF", path], check=True)),
        ("vfat", lambda path: subprocess.run(["/sbin/mkfs.fat", path], check=True)),
        ("swap", lambda path: subprocess.run(["/sbin/mkswap", path], check=True)),
        ("GPT", lambda path: patch(path, 512, b"EFI PART")),
        ("SPDK", lambda path: patch(path, 0, b"SPDKBLOB")),
        ("Ringway", lambda path: patch(path, 4096, b"RINGWAYV")),
    ],
)
def test_creation_over_something_else_needs_force(rig, what, make):
    make(path := rig.file("base", 8 * MIB))
    before = path.read_bytes()
    rig.bdev("base", "uring", filename=str(path))
    with refused(-errno.EEXIST, what, "force"):
        rig.rpc("bdev_lvol_create_lvstore", bdev_name="base", lvs_name="pool")
    assert path.read_bytes() == before
    rig.rpc("bdev_lvol_create_lvstore", bdev_name="base", lvs_name="pool", force=True)
    with refused(-errno.EEXIST, "delete that first"):
        rig.rpc("bdev_lvol_create_lvstore", bdev_name="base", lvs_name="new", force=True)
    rig.rpc("bdev_lvol_delete_lvstore", lvs_name="pool")
    assert not any(path.read_bytes()[: 2 * MIB])
    rig.rpc("bdev_lvol_create_lvstore", bdev_name="base", lvs_name="new")


@pytest.mark.parametrize(
    ("bdev", "params", "code", "word"),
    [
        ({"size": 4 * MIB}, {}, -errno.ENOSPC, "too small"),
        ({"block_size": 8192}, {}, INVALID_PARAMS, "at most 4096"),
        ({}, {"cluster_sz": 3 * MIB}, INVALID_PARAMS, "power of two"),
        ({}, {"clear_method": "shred"}, INVALID_PARAMS, "clear_method"),
        ({"size": 1 << 50}, {"cluster_sz": 4096}, INVALID_PARAMS, "raise cluster_sz"),
    ],
)
def test_impossible_stores_are_refused(rig, bdev, params, code, word):
    rig.bdev("base", "null", **{"size": 64 * MIB} | bdev)
    with refused(code, word):
        rig.rpc("bdev_lvol_create_lvstore", bdev_name="base", lvs_name="pool", **params)
    assert not rig.describe("base")["claimed"]


@pytest.mark.parametrize("offset", [40, 4096 + 40, 8192 + 300, 8192 + MIB + 300])
def test_one_spoilt_copy_loses_nothing_and_is_repaired_by_the_next_change(rig, offset):
    pool, _ = closed_pool(rig)
    patch(pool.path, offset, b"rot")
    before = pool.path.read_bytes()
    findings = pool.client.bdev_lvol_check_lvstore(filename=pool.path)
    assert (findings["damage_count"], len(findings["notes"])) == (0, 1)
    pool.attach()
    assert pool.contents("b") == b"b" * 2 * CLUSTER
    assert pool.path.read_bytes() == before
    pool.create("c")
    pool.detach()
    assert pool.client.bdev_lvol_check_lvstore(filename=pool.path)["notes"] == []


def test_a_write_waits_until_the_catalogs_agree(rig):
    """A snapshot reached only the first catalog, and that is unreadable for one opening."""
    pool, before = closed_pool(rig)
    first, second = before.catalog_offsets
    pool.attach()
    pool.client.bdev_lvol_snapshot("pool/b", "snap")
    pool.detach()
    patch(pool.path, second, before.catalog(second))
    patch(pool.path, first, b"?")
    pool.attach()
    pool.connect("b").write(0, b"n" * 512)
    assert pool["free_clusters"] == 70 - 64
    pool.detach()
    patch(pool.path, first, b"R")
    after = Reader(pool.path).contents()
    assert (sorted(after), after["b"][:513]) == (["a", "b"], b"n" * 512 + b"b")


def in_supers(offset, data):
    def spoil(path, reader):
        for copy in (0, 4096):
            sector = bytearray(reader.image[:512])
            sector[offset : offset + len(data)] = data
            patch(path, copy, signed(sector))

    return spoil


def in_catalogs(offset, data, sign=True):
    def spoil(path, reader):
        for copy in reader.catalog_offsets:
            catalog = bytearray(reader.catalog(copy))
            catalog[offset : offset + len(data)] = data
            if sign:
                struct.pack_into("<I", catalog, 8, crc32c(catalog[12:]))
            patch(path, copy, catalog)

    return spoil


def with_first_owner(layer, index):
    def spoil(path, reader):
        rest = reader.image[reader.table_offset + 8 :][:504]
        patch(path, reader.table_offset, signed(struct.pack("<II", layer, index) + rest))

    return spoil


DAMAGE = {
    "version 2": (errno.EPROTONOSUPPORT, in_supers(8, b"\2")),
    "features 4": (errno.EPROTONOSUPPORT, in_catalogs(40, b"\4")),
    "features 8": (errno.EPROTONOSUPPORT, in_catalogs(48, b"\x08")),
    "both superblocks": (errno.EUCLEAN, in_supers(32, b"\3")),
    "both catalogs": (errno.EUCLEAN, in_catalogs(300, b"rot", sign=False)),
    "impossible name or layout": (errno.EUCLEAN, in_catalogs(56, b"\xff" * 4)),
    "unknown flags": (errno.EUCLEAN, in_catalogs(256 + 16, b"\x80")),
    "parent is missing": (errno.EUCLEAN, in_catalogs(256 + 4, b"\1")),
    "size is impossible": (errno.EUCLEAN, in_catalogs(256 + 15, b"\1")),
    "newer than the catalog": (errno.EUCLEAN, with_first_owner(9, 0)),
    "its bdev only": (errno.EUCLEAN, lambda path, _: os.truncate(path, 5 * MIB)),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_or_newer_store_is_refused_and_left_alone(rig, cause):
    pool, reader = closed_pool(rig)
    code, spoil = DAMAGE[cause]
    spoil(pool.path, reader)
    before, log_start = pool.path.read_bytes(), len(rig.daemon.log())
    pool.attach()
    assert (stores(rig), rig.describe("base")["claimed"]) == ([], False)
    with refused(-code, cause):
        pool.client.bdev_examine("base")
    if code == errno.EUCLEAN:
        assert cause in pool.client.bdev_lvol_check_lvstore("base")["damage"][0]
    with refused(-errno.EEXIST, "Ringway store"):
        pool.client.bdev_lvol_create_lvstore("base", "new")
    wait_until(lambda: "no store was opened" in rig.daemon.log()[log_start:], "the log")
    assert pool.path.read_bytes() == before


def test_a_new_flag_with_a_feature_for_writers_is_no_damage(rig):
    pool, _ = closed_pool(rig)
    for spoil in (in_catalogs(48, b"\1"), in_catalogs(256 + 16, b"\x80")):
        spoil(pool.path, Reader(pool.path))
    findings = pool.client.bdev_lvol_check_lvstore(filename=pool.path)
    assert (findings["damage_count"], findings["volumes"]) == (0, 2)
    assert "newer" in findings["notes"][0]
    pool.attach(readonly=True)
    assert pool.contents("a") == b"a" * 62 * CLUSTER


def test_salvage_serves_what_is_certain(rig):
    pool, reader = closed_pool(rig)
    for offset in (reader.table_offset, reader.area(OWNERS_COPY)[0]):
        patch(pool.path, offset + 512, b"rot")
    before = pool.path.read_bytes()
    pool.attach()
    pool.client.bdev_lvol_close_lvstore("pool")
    pool.client.bdev_examine("base", salvage=True)
    assert pool["state"] == "salvaged"
    assert pool.contents("a") == b"a" * 62 * CLUSTER
    with refused(-errno.EIO, "cannot read"):
        pool.contents("b")
    with refused(-errno.EROFS, "read-only"):
        pool.client.bdev_lvol_delete("pool/b")
    pool.client.bdev_lvol_close_lvstore("pool")
    pool.client.bdev_examine("base", salvage=True, guess=True)
    assert pool.contents("b") == bytes(2 * CLUSTER)
    assert pool.path.read_bytes() == before


@pytest.mark.parametrize(
    ("offset", "magic"), [(0, b"XFSB"), (4096, b"\xfc\x4e\x2b\xa9")], ids=["xfs", "md"]
)
def test_what_was_made_over_a_store_is_not_repaired_away(rig, offset, magic):
    pool, _ = closed_pool(rig)
    patch(pool.path, offset, magic.ljust(512, b"\0"))
    pool.attach()
    assert stores(rig) == []


def test_a_read_only_base_and_a_copy_of_an_open_store(rig):
    pool, reader = closed_pool(rig)
    pool.attach(readonly=True)
    assert (pool["state"], pool.contents("b")) == ("read_only", b"b" * 2 * CLUSTER)
    rig.export("vm0", "pool/b", readonly=True)
    rig.file("copy").write_bytes(reader.image)
    rig.bdev("copy", "aio", filename=str(rig.file("copy")))
    with refused(-errno.EEXIST, "a copy of store 'pool'"):
        pool.client.bdev_examine("copy")


def test_a_store_from_elsewhere_is_opened_only_when_asked(rig, start_rig):
    """To the probe, this is what a guest can write onto its raw disk."""
    pool, _ = closed_pool(start_rig(env={"RINGWAY_HOST_ID": "a guest"}))
    host = start_rig(env={"RINGWAY_HOST_ID": "the host"})
    host.bdev("base", "uring", filename=str(pool.path))
    assert (stores(host), host.bdev_names()) == ([], ["base"])
    wait_until(lambda: "bdev_examine opens it" in host.daemon.log(), "the log")
    host.export("vm0", "base")
    with refused(-errno.EBUSY, "controller"):
        host.rpc("bdev_examine", name="base")
    host.rpc("vhost_delete_controller", ctrlr="vm0")
    host.rpc("bdev_examine", name="base")
    host.daemon.restart()
    host.bdev("base", "uring", filename=str(pool.path))
    assert stores(host) == ["pool"]


def test_a_store_on_the_first_part_is_not_taken_for_the_whole_drive_s(rig):
    for expected in ([], ["pool"]):
        rig.bdev("base", "uring", size=16 * MIB)
        assert stores(rig) == []
        rig.rpc("bdev_split_create", base_bdev="base", split_count=2)
        assert stores(rig) == expected
        if not expected:
            rig.rpc("bdev_lvol_create_lvstore", bdev_name="basep0", lvs_name="pool")
        rig.rpc("bdev_uring_delete", name="base")


def test_volumes_and_what_is_on_them_are_never_probed(rig):
    pool = Pool(rig, clusters=128)
    pool.create("vm", 8)
    Fault(rig.daemon, "layer", "pool/vm")
    assert rig.rpc("test_fault_get", name="layer")["read"] == 0
    rig.rpc("test_fault_delete", name="layer")
    pool.client.bdev_lvol_create_lvstore("pool/vm", "inner")
    pool.reopen()
    pool.client.bdev_lvol_snapshot("pool/vm", "snap")
    assert stores(rig) == ["pool"]
    pool.client.bdev_examine("pool/vm")
    assert stores(rig) == ["pool", "inner"]


def test_a_bdev_that_the_configuration_exports_is_not_read(start_rig, tmp_path):
    pool, _ = closed_pool(rig := start_rig())
    config = config_of(
        tmp_path / "config.json",
        ("bdev_set_options", {"bdev_auto_examine": False}),
        ("bdev_uring_create", {"name": "base", "filename": str(pool.path)}),
        ("bdev_set_options", {"bdev_auto_examine": True}),
        ("test_fault_create", {"name": "raw", "base_bdev": "base"}),
        ("vhost_create_blk_controller", {"ctrlr": "vm0", "dev_name": "raw"}),
    )
    rig.daemon.restart("-c", config)
    assert (stores(rig), rig.rpc("test_fault_get", name="raw")["read"]) == ([], 0)


@pytest.mark.parametrize("auto_examine", [True, False])
def test_spdk_rpc_drives_it_all_and_a_saved_configuration_finds_the_volumes(
    start_rig, tmp_path, auto_examine
):
    rig = start_rig()
    script = f"""
        bdev_set_options {"" if auto_examine else "--no-auto-examine"}
        bdev_aio_create {rig.file("base", 32 * MIB)} base 512
        bdev_lvol_create_lvstore base first --cluster-sz 2097152 --clear-method none
        bdev_lvol_rename_lvstore first pool
        bdev_lvol_grow_lvstore -l pool
        bdev_lvol_create -l pool -t -c unmap old 3
        bdev_lvol_rename pool/old vm
        bdev_lvol_snapshot pool/vm snap
        bdev_lvol_clone pool/snap clone
        bdev_lvol_decouple_parent pool/clone
        bdev_lvol_set_read_only pool/clone
        bdev_lvol_inflate pool/vm
        bdev_lvol_resize pool/vm 5
        bdev_lvol_delete pool/snap
        bdev_lvol_get_lvstores -l pool
        bdev_lvol_get_lvols -l pool
        bdev_examine -b base
        bdev_set_qos_limit pool/vm --rw-ios-per-sec 5000
        vhost_create_blk_controller vm0 pool/vm
    """
    spdk_rpc(rig, "", script.strip())
    volumes = rig.rpc("bdev_lvol_get_lvols")
    assert [(v["alias"], v["size"], v["is_read_only"]) for v in volumes] == [
        ("pool/vm", 6 * MIB, False),
        ("pool/clone", 4 * MIB, True),
    ]
    before = rig.state()
    (config := tmp_path / "saved.json").write_text(spdk_rpc(rig, "save_config"))
    rig.daemon.restart()
    spdk_rpc(rig, "load_config", config.read_text())
    assert rig.state()[:2] == before[:2]
    rig.daemon.restart("-c", config)
    assert (rig.state()[:2], rig.rpc("bdev_lvol_get_lvols")) == (before[:2], volumes)
    spdk_rpc(rig, "", "vhost_delete_controller vm0\nbdev_lvol_delete_lvstore -l pool")
    assert rig.bdev_names() == ["base"]
