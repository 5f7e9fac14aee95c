"""Encrypted volumes: each verb works on one by its name, and only ciphertext leaves it."""

import json
import os

from luks.vault import CHEAP, Vault, cryptsetup, decrypted_by_qemu, refused_for
from move.scribe import Scribe
from scsi.rig import ScsiRig
from support.blk import SECTOR, Op, extent
from support.memory import KIB, MIB
from support.scsi import POWER_ON
from support.waiting import wait_until


def has_plaintext(path, contents):
    stored = path.read_bytes()
    samples = (bytes(contents[at : at + 16]) for at in range(0, len(contents), 512 * KIB))
    return any(sample in stored for sample in samples if any(sample))


def test_it_is_one_object_of_the_size_that_was_asked_for(vault):
    vault.create("vm", "4M", "--disk", "vm", "--iops", "90k")
    guest, uuid = Scribe(vault.rig.connect("vm")), vault.volumes()["vm"]["uuid"]
    assert guest.size == vault.volumes()["vm"]["size"] == 4 * MIB
    guest.fill()
    described = vault.rig.describe("pool/vm")
    assert (described["num_blocks"], described["claimed_by"]) == (8 * KIB, ["controller 'vm'"])
    assert vault.rig.controller("vm")["backend_specific"]["block"]["bdev"] == uuid
    assert guest.disk.run(Op.GET_ID, read=20).data == uuid[:20].encode()
    for method in ("bdev_get_bdevs", "bdev_get_health"):
        assert [each["name"] for each in vault.rig.rpc(method)] == ["base", uuid]
    assert (
        vault.client.bdev_lvol_create("pool", "vm", 4, thin_provision=True, exist_ok=True) == uuid
    )
    vault.client.bdev_lvol_encrypt("pool/vm", vault.key, exist_ok=True)
    assert vault.key in vault.volume("list")
    assert "pool/vm" in vault.run("luks", "list")

    vault.volume("grow", "pool/vm", "6M")
    assert guest.disk.geometry().capacity * SECTOR == vault.volumes()["vm"]["size"] == 6 * MIB
    guest.disk.verify(6 * MIB // SECTOR - 8)
    vault.volume("rename", "pool/vm", "other")
    guest.work()
    guest.turn()
    vault.crash(guest)
    guest.work()
    assert "in use by controller 'vm'" in vault.volume("delete", "pool/other", status=1)
    vault.hang_up(guest)
    assert vault.rig.describe("pool/other")["claimed_by"] == []
    assert not has_plaintext(vault.drive, guest.contents)
    vault.volume("delete", "pool/other", "--destroy-data")
    assert vault.rig.bdev_names() == ["base"]


def test_snapshots_clones_and_rollback(vault):
    vault.create()
    guest = vault.guest()
    vault.volume("snapshot", "pool/vm", "monday")
    monday = bytes(guest.contents)
    guest.work()
    assert "VM is connected" in vault.volume(
        "rollback", "pool/vm", "monday", "--destroy-data", status=1
    )
    vault.volume("create", "pool/clone", "--clone-of", "pool/monday")
    readers = [vault.guest("pool/monday", name, monday) for name in ("first", "second")]
    vault.hang_up(readers[0], "first")
    readers[1].verify()
    vault.volume("flatten", "pool/clone")
    vault.check("pool/clone", monday)

    guest.verify()
    guest.disk.disconnect()
    vault.rig.wait_sessions(0, "vm")
    vault.volume("rollback", "pool/vm", "monday", "--destroy-data")
    Scribe(vault.rig.connect("vm"), monday).verify()
    assert not has_plaintext(vault.drive, monday)


def test_it_is_billed_by_its_labels(vault):
    vault.create("vm", "4M", "--disk", "vm")
    vault.rig.rpc("bdev_lvol_set_labels", name="pool/vm", labels={"tenant": "acme"})
    vault.rig.connect("vm").write(0, bytes(8 * KIB))
    vault.client.vhost_save_usage()
    (account,) = vault.client.vhost_get_usage()
    assert (account["labels"], account["bytes_written"]) == ({"tenant": "acme"}, 8 * KIB)


def test_as_a_lun(vault):
    vault.create()
    scsi = ScsiRig(vault.rig)
    initiator = scsi.serve("pool/vm")
    initiator.write(1, data := os.urandom(8 * KIB))
    vault.rig.crash()
    vault.wait_missing({})
    initiator = scsi.connect()
    assert initiator.attentions() == [POWER_ON]
    assert initiator.read(1, 16) == data
    scsi.remove()
    assert vault.rig.describe("pool/vm")["claimed_by"] == []


def test_a_copy_of_a_plain_image(vault):
    (image := vault.folder / "image").write_bytes(data := os.urandom(MIB) + bytes(3 * MIB))
    vault.volume("import", image, "pool/golden")
    vault.volume("freeze", "pool/golden")
    vault.create("vm", "4M", "--clone-of", "pool/golden")
    vault.rig.bdev("file", "uring", filename=str(image))
    vault.create("other", "4M", "--from-bdev", "file")
    for name in ("vm", "other"):
        assert not vault.volumes()[name]["is_clone"]
        vault.check(f"pool/{name}", data)


def test_backup_and_restore(vault):
    vault.create()
    guest, backups, new = vault.guest(), vault.folder / "backups", vault.new_key("new")
    vault.script("backup", "pool/vm", backups)
    guest.work()
    guest.verify()
    vault.run("luks", "change-key", "pool/vm", "--key-file", new)
    os.unlink(vault.key)
    vault.script("backup", "pool/vm", backups)
    full, delta = sorted(backups.glob("*.qcow2"))
    assert not any(has_plaintext(path, guest.contents) for path in (full, delta))

    vault.refuses(full, "name its key with --key-file")
    assert "cannot be unlocked yet" in vault.volume("import", full, "pool/back", "--key-file", new)
    vault.volume("import", delta, "pool/back")
    vault.check("pool/back", guest.contents)
    vault.script("restore", backups, "pool/again", new)
    vault.check("pool/again", guest.contents)


def test_raw_images_go_both_ways(vault):
    vault.create()
    contents = vault.hang_up(vault.guest())
    vault.volume("export", "pool/vm", image := vault.folder / "image")
    assert decrypted_by_qemu(image, vault.key) == contents
    vault.refuses(image, "name its key with --key-file")
    vault.refuses(image, "opens no key slot", flags=("--key-file", vault.new_key("wrong")))
    vault.refuses(f"{image}.plain", "is not encrypted", flags=("--key-file", vault.key))
    vault.volume("import", image, "pool/back", "--key-file", vault.key)
    vault.check("pool/back", contents)

    image = vault.rig.file("foreign", 20 * MIB)
    cryptsetup("luksFormat", *CHEAP, "--sector-size", 4096, "--key-file", vault.key, image)
    vault.volume("import", image, "pool/foreign", "--key-file", vault.key)
    assert [vault.volumes()["foreign"][key] for key in ("size", "block_size")] == [4 * MIB, 4096]
    vault.hang_up(vault.guest("pool/foreign"))


def test_nothing_goes_past_the_cipher(vault):
    vault.create()
    client, contents = vault.client, vault.hang_up(vault.guest())
    vault.volume("snapshot", "pool/vm", "kept")
    vault.volume("create", "pool/plain", "4M")
    vault.volume("snapshot", "pool/plain", "bare")
    vault.rig.bdev("ram", size=16 * MIB)
    client.bdev_lvol_create_lvstore("ram", "second")
    for attempt in (
        lambda: client.nbd_export_create("pool/vm", vault.daemon.dir / "nbd", writable=True),
        lambda: client.bdev_copy("pool/plain", "pool/vm", force=True),
        lambda: client.bdev_split_create("pool/vm", 2),
        lambda: client.bdev_lvol_create_lvstore("pool/vm", "inner", force=True),
        lambda: client.bdev_lvol_clone_bdev("pool/kept", "second", "lazy"),
        lambda: client.bdev_luks_format("pool/vm", vault.key, force=True),
        lambda: client.bdev_lvol_encrypt("pool/vm", vault.key),
    ):
        with refused_for("encrypted"):
            attempt()
    for attempt in (
        lambda: client.bdev_lvol_set_parent("pool/plain", "pool/kept"),
        lambda: client.bdev_lvol_set_parent("pool/vm", "pool/bare"),
        lambda: client.bdev_lvol_set_parent_bdev("pool/vm", "ram"),
        lambda: client.bdev_lvol_encrypt("pool/plain", vault.key),
    ):
        with refused_for("invalid", "encrypted"):
            attempt()
    vault.refuses(vault.folder / "key", "already", name="pool/vm")
    vault.check("pool/vm", contents)


def test_a_guest_s_own_header_gains_it_nothing(vault):
    """It has a copy of a whole encrypted volume, whose key the daemon holds."""
    vault.create()
    vault.hang_up(vault.guest())
    stolen = vault.contents("vm")
    vault.volume("create", "pool/own", "6M")
    guest = vault.guest("pool/own")
    for at in range(0, len(stolen), MIB):
        guest.disk.write(at // SECTOR, stolen[at : at + MIB])
    guest.contents[:] = stolen
    vault.crash(guest)
    vault.hang_up(guest)
    with refused_for("encrypted", "has been written to"):
        vault.client.bdev_lvol_encrypt("pool/own", vault.key)
    vault.volume("snapshot", "pool/own", "kept")
    vault.volume("export", "pool/kept", backup := vault.folder / "own.qcow2")
    vault.volume("import", backup, "pool/back")
    assert vault.volumes()["back"]["encryption"] is None
    vault.check("pool/back", stolen)


def test_a_move_under_a_guest(vault):
    vault.create()
    guest = vault.guest()
    vault.volume("snapshot", "pool/vm", "monday")
    monday = bytes(guest.contents)
    vault.client.bdev_lvol_create_lvstore(vault.rig.bdev("other", "uring", 64 * MIB), "new")
    job = vault.client.bdev_lvol_evacuate("pool", "new")
    guest.until(lambda: vault.client.job_get_jobs(job["id"])[0]["state"] != "running", "the move")
    vault.client.job_wait(job["id"])
    guest.work()
    vault.run("store", "delete", "pool", "--destroy-data")
    vault.crash(guest)
    guest.verify()
    vault.check("new/monday", monday)
    assert not has_plaintext(vault.rig.file("other"), guest.contents)


def test_a_long_write_zeroes_pays_its_limit(vault):
    vault.create("vm", "16M")
    disk = vault.guest(contents=None).disk
    vault.rig.rpc("bdev_set_qos_limit", name="pool/vm", w_mbytes_per_sec=1)
    zeroes = disk.submit(Op.WRITE_ZEROES, payload=extent(0, 16 * MIB // SECTOR))

    def written():
        return vault.rig.rpc("bdev_get_iostat", name="pool/vm")["bdevs"][0]["bytes_written"]

    before = written()
    wait_until(lambda: written() > before, "its first pieces")
    vault.rig.settle()
    assert not disk.is_done(zeroes)
    vault.rig.rpc("bdev_set_qos_limit", name="pool/vm", w_mbytes_per_sec=0)
    disk.finish([zeroes])
    assert disk.read(15 * MIB // SECTOR, MIB) == bytes(MIB)


def test_a_write_that_waits_for_space_does_not_keep_its_disk(start_rig):
    vault = Vault(start_rig(), size=16 * MIB)
    vault.create("vm", "64M", "--disk", "vm")
    (store,) = vault.client.bdev_lvol_get_lvstores()
    vault.client.bdev_lvol_create("pool", "rest", store["free_clusters"])
    disk = vault.rig.connect("vm")
    disk.submit(Op.WRITE, 0, bytes(512 * KIB))
    wait_until(lambda: vault.volumes()["vm"]["held_writes"], "the write to be held")
    disk.disconnect()
    vault.rig.wait_sessions(0, "vm")
    vault.client.vhost_delete_controller("vm")
    assert vault.rig.describe("pool/vm")["claimed_by"] == []


def test_its_disk_is_billed_by_its_labels(vault):
    vault.create("vm", "4M", "--disk", "vm")
    vault.client.bdev_lvol_set_labels("pool/vm", {"tenant": "acme"})
    vault.rig.connect("vm").verify()
    (row,) = json.loads(vault.run("usage", "--by", "tenant", "--json"))["rows"]
    assert (row["name"], row["bytes_written"]) == ("acme", 4 * KIB)
