"""A store is held to the bdev that it was recorded on, and is never replaced unasked."""

import errno
import lzma
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner

from lvol.pool import Pool, patch
from lvol.reader import Reader, crc32c
from lvol.test_stores import config_of, stores
from ringway import Client
from ringway.cli import main
from support.memory import KIB, MIB
from support.rig import INVALID_PARAMS, Rig, refused
from support.waiting import DEADLINE, wait_until

RELEASED = Path(__file__).parents[1] / "survival" / "data"
OLD, NEW = b"o" * 512, b"n" * 512


@pytest.fixture
def rig(start_rig, tmp_path):
    return start_rig("--state-dir", tmp_path / "state")


def missing(rig: Rig) -> dict[str, int]:
    return {call["method"]: call["code"] for call in rig.rpc("state_get_missing")}


def pool_with_stale_copy(rig: Rig) -> Pool:
    """The bdev `spare` is older than the store's, and so is opened first."""
    rig.bdev("spare", "uring", 8 * MIB)
    pool = Pool(rig)
    pool.create("vm")
    rig.export("vm0", "pool/vm")
    disk = rig.connect()
    disk.write(0, OLD)
    pool.client.bdev_lvol_set_on_full("pool", "error")  # which enters that write in the tables
    shutil.copyfile(pool.path, rig.file("spare"))
    disk.write(0, NEW)
    disk.disconnect()
    rig.wait_sessions(0)
    return pool


def test_a_stale_copy_is_not_served_after_a_restart(rig):
    pool = pool_with_stale_copy(rig)
    rig.daemon.restart()
    assert (pool["base_bdev"], rig.connect().read(0, 512)) == ("base", NEW)

    away = pool.path.rename(rig.file("away"))
    rig.daemon.restart()
    assert (stores(rig), missing(rig)["bdev_examine"]) == ([], -errno.ENODEV)
    for salvage in (False, True):
        with refused(-errno.EEXIST, "a copy of store 'pool'", "recorded on bdev 'base'"):
            pool.client.bdev_examine("spare", salvage=salvage)
    away.rename(pool.path)
    wait_until(lambda: not missing(rig), "the store to come back")
    assert rig.connect().read(0, 512) == NEW


def test_a_store_moves_once_its_record_is_given_up(rig):
    pool = pool_with_stale_copy(rig)
    pool.path.unlink()
    rig.daemon.restart()
    pool.client.state_forget(lvs_name="pool")
    pool.client.bdev_examine("spare")
    wait_until(rig.daemon.socket("vm0").exists, "the disk to come back")
    assert rig.connect().read(0, 512) == OLD


def test_a_copy_opens_on_request_under_a_new_identity(rig):
    pool = pool_with_stale_copy(rig)
    rig.daemon.restart()
    with refused(-errno.EEXIST, "copy_as"):
        pool.client.bdev_examine("spare")
    with refused(-errno.EEXIST, "already a store 'pool'"):
        pool.client.bdev_examine("spare", copy_as="pool")
    with refused(-errno.EBUSY, "is open"):
        pool.client.bdev_examine("base", copy_as="other")
    with refused(INVALID_PARAMS, "copy_as"):
        pool.client.bdev_examine("spare", copy_as="other", salvage=True)
    words = ["-s", str(rig.daemon.rpc_socket), "store", "open", "spare", "--copy-as", "backup"]
    assert CliRunner().invoke(main, words, catch_exceptions=False).exit_code == 0

    rig.daemon.restart()
    assert len({store["uuid"] for store in rig.rpc("bdev_lvol_get_lvstores")}) == 2
    assert len({volume["uuid"] for volume in rig.rpc("bdev_lvol_get_lvols")}) == 2
    assert pool.client.bdev_lvol_read("backup/vm", 0, 512) == OLD
    assert rig.connect().read(0, 512) == NEW
    assert Reader(rig.file("spare")).contents()["vm"][:512] == OLD
    pool.client.bdev_lvol_close_lvstore("backup")
    assert pool.client.bdev_lvol_check_lvstore("spare")["notes"] == []


def test_a_copy_that_appears_leaves_an_idle_recorded_store_open(rig):
    pool = Pool(rig)
    pool.reopen()
    shutil.copyfile(pool.path, rig.file("copy"))
    rig.bdev("copy", "aio", filename=str(rig.file("copy")))
    assert pool["base_bdev"] == "base"


def test_without_a_record_neither_of_two_copies_is_opened(start_rig, tmp_path):
    pool = pool_with_stale_copy(rig := start_rig())
    saved = [(c["method"], c["params"]) for c in rig.rpc("framework_get_config", name="bdev")]
    rig.daemon.restart("-c", config_of(tmp_path / "saved.json", *saved))
    assert pool.contents("vm")[:512] == NEW

    shutil.copyfile(rig.file("spare"), rig.file("third"))
    calls = [
        ("bdev_uring_create", {"name": name, "filename": str(rig.file(name))})
        for name in ("spare", "base", "third")
    ]
    rig.daemon.restart("-c", config_of(tmp_path / "plain.json", *calls))
    assert stores(rig) == []
    assert "both hold store 'pool'" in rig.daemon.log()
    pool.client.bdev_examine("base")
    assert pool.contents("vm")[:512] == NEW


def test_neither_is_opened_of_two_copies_that_come_at_once(start_rig):
    pool_with_stale_copy(rig := start_rig())
    rig.daemon.restart()
    names = ("spare", "base")

    def create(name):
        with Client(rig.daemon.rpc_socket, timeout=DEADLINE) as client:
            together.wait(DEADLINE)
            client.bdev_aio_create(name=name, filename=str(rig.file(name)))

    together = threading.Barrier(len(names))
    with ThreadPoolExecutor() as threads:
        for _ in range(20):
            list(threads.map(create, names))
            assert stores(rig) == []
            for name in names:
                rig.rpc("bdev_aio_delete", name=name)


@pytest.mark.parametrize("wiped", [8 * KIB, 3 * MIB])
def test_a_wiped_store_is_not_formatted_without_an_order(rig, wiped):
    pool = Pool(rig)
    pool.create("vm")
    pool.connect("vm").write(0, NEW)
    rig.bdev("other", size=8 * MIB)
    rig.daemon.stop()
    start = pool.path.read_bytes()[:wiped]
    patch(pool.path, 0, bytes(wiped))
    before = pool.path.read_bytes()
    for _ in range(2):
        rig.daemon.restart()
        assert missing(rig)["bdev_examine"] == -errno.EUCLEAN
        for bdev, name in (("base", "pool"), ("base", "new"), ("other", "pool")):
            with refused(-errno.EEXIST, "store 'pool' is recorded on bdev 'base'", "; set force"):
                pool.client.bdev_lvol_create_lvstore(bdev, name)
    with refused(-errno.EBUSY, "recorded"):
        rig.export("raw", "base")
    with refused(-errno.EBUSY, "recorded"):
        pool.client.bdev_split_create("base", 2)
    with refused(-errno.EUCLEAN, "holds no store"):
        pool.client.bdev_examine("base")
    pool.client.bdev_lvol_create_lvstore("other", "new")
    with refused(-errno.EEXIST, "recorded"):
        pool.client.bdev_lvol_rename_lvstore("new", "pool")
    assert pool.path.read_bytes() == before

    pool.detach()
    patch(pool.path, 0, start)
    pool.attach()
    wait_until(lambda: not missing(rig), "the store to come back")
    assert rig.connect("vm").read(0, 512) == NEW


def test_the_command_formats_a_wiped_store_only_with_overwrite(rig):
    pool = Pool(rig)
    pool.create("vm")
    rig.daemon.stop()
    patch(pool.path, 0, bytes(8 * KIB))
    before = pool.path.read_bytes()
    rig.daemon.start()
    words = ["-s", str(rig.daemon.rpc_socket), "store", "create", "pool", "base"]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert (result.exit_code, pool.path.read_bytes()) == (1, before)
    assert "missing or damaged" in result.output
    result = CliRunner().invoke(main, [*words, "--overwrite"], catch_exceptions=False)
    assert (result.exit_code, pool.volumes(), missing(rig)) == (0, {}, {})


def test_force_replaces_a_recorded_store_and_serves_no_old_disk_from_it(rig):
    pool = Pool(rig)
    rig.export("vm0", pool.create("vm"))
    rig.daemon.stop()
    patch(pool.path, 0, bytes(8 * KIB))
    rig.daemon.start()
    pool.client.bdev_lvol_create_lvstore("base", "pool", force=True)
    pool.create("vm")
    assert list(missing(rig)) == ["vhost_create_blk_controller"]
    rig.daemon.restart()
    assert (stores(rig), list(missing(rig))) == (["pool"], ["vhost_create_blk_controller"])


def test_another_store_in_the_recorded_one_s_place_is_not_opened(rig, start_rig):
    pool = Pool(rig)
    rig.daemon.stop()
    Pool(other := start_rig())
    other.daemon.stop()
    rig.daemon.start()
    (call,) = rig.rpc("state_get_missing")
    assert (stores(rig), call["params"]["lvs_name"]) == ([], "pool")
    assert "not the one" in call["error"]
    pool.client.state_forget(lvs_name="pool")
    pool.client.bdev_examine("base")
    assert stores(rig) == ["pool"]


def test_a_salvage_keeps_the_record(rig):
    pool = Pool(rig)
    rig.daemon.stop()
    os.truncate(pool.path, 5 * MIB)
    rig.daemon.start()
    pool.client.bdev_examine("base", salvage=True)
    rig.daemon.restart()
    assert pool["state"] == "salvaged"
    pool.client.bdev_lvol_close_lvstore("pool")
    assert list(missing(rig)) == ["bdev_examine"]


def test_without_a_record_the_catalogs_keep_a_wiped_store_from_being_formatted(start_rig):
    pool = Pool(start_rig())
    pool.detach()
    patch(pool.path, 0, bytes(MIB))
    pool.attach()
    with refused(-errno.EEXIST, "remains of a Ringway store", "; set force"):
        pool.client.bdev_lvol_create_lvstore("base", "pool")
    assert "no superblock" in pool.client.bdev_lvol_check_lvstore("base")["damage"][0]


@pytest.mark.parametrize("host_id", ["", "uninitialized"])
def test_without_a_host_id_only_a_record_or_a_request_opens_a_store(start_rig, tmp_path, host_id):
    """Any guest can make the seal of such a host."""
    rig = start_rig("--state-dir", tmp_path / "state", env={"RINGWAY_HOST_ID": host_id})
    pool = Pool(rig)
    rig.daemon.restart()
    assert stores(rig) == ["pool"]
    pool.reopen()
    assert (stores(rig), rig.describe("base")["claimed"]) == ([], False)
    assert "a guest could have written" in rig.daemon.log()
    pool.client.bdev_examine("base")
    assert stores(rig) == ["pool"]


def test_a_released_state_opens_whole_and_gains_its_record(start_rig, tmp_path):
    """Release 0.1.0 wrote both fixtures, on a file system with sectors of 4 KiB."""
    body = (RELEASED / "state-1-files").read_bytes().partition(b"\n")[2]
    body = body.replace(b"/tmp/ringway-fixture", bytes(tmp_path))
    (tmp_path / "state").mkdir()
    (tmp_path / "state/state").write_bytes(b"ringway-state 1 %08x\n%s" % (crc32c(body), body))
    rig = start_rig(
        "--state-dir", tmp_path / "state", env={"RINGWAY_HOST_ID": "released"}, start=False
    )
    rig.file("base").write_bytes(lzma.decompress((RELEASED / "state-1-store.xz").read_bytes()))
    rig.file("spare", 8 * MIB)
    rig.file("raw", MIB)
    rig.daemon.start()
    assert not missing(rig)
    for name in ("pool/vm", "raw"):
        assert [rig.describe(name)[key] for key in ("block_size", "physical_block_size")] == [
            4096,
            4096,
        ]
    assert rig.connect().read(0, 4096) == b"r" * 4096

    rig.daemon.kill()
    shutil.copyfile(rig.file("base"), rig.file("spare"))
    rig.daemon.start()
    assert [store["base_bdev"] for store in rig.rpc("bdev_lvol_get_lvstores")] == ["base"]
