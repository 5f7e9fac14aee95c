"""LUKS bdevs: their data path, and images that go to and come from qemu-img and cryptsetup."""

import os
import subprocess
from pathlib import Path

import pytest

from luks.vault import (
    CHEAP,
    HEADER,
    cryptsetup,
    decrypted_by_cryptsetup,
    decrypted_by_qemu,
    refused_for,
    write_key,
)
from lvol.pool import patch
from move.scribe import Scribe
from support.blk import IOERR, SECTOR, UNMAP, Op, extent
from support.memory import KIB, MIB
from support.rig import Fault


@pytest.fixture
def key(tmp_path):
    return write_key(tmp_path / "key")


def opened(rig, key, base="image", **params):
    rig.rpc("bdev_luks_create", name="plain", base_bdev=base, key_file=key, **params)
    rig.export("vm0", "plain")
    return rig.connect()


def formatted(rig, key, block_size=512, **params):
    rig.bdev("image", "uring", HEADER + 4 * MIB, block_size)
    rig.rpc("bdev_luks_format", base_bdev="image", key_file=key, **params)
    return rig.file("image")


def attach(rig, block_size=512):
    rig.bdev("image", "uring", block_size=block_size, filename=str(rig.file("image")))


def read_all(disk, size):
    return b"".join(disk.read(at // SECTOR, MIB) for at in range(0, size, MIB))


def test_qemu_reads_what_a_guest_wrote(rig, key):
    image = formatted(rig, key)
    guest = Scribe(opened(rig, key))
    assert guest.size == 4 * MIB
    guest.fill()
    guest.work(30)
    guest.verify()
    assert decrypted_by_qemu(image, key) == guest.contents
    assert "Version:       \t1" in cryptsetup("luksDump", image)
    cryptsetup("open", "--test-passphrase", "--key-file", key, image)


def test_a_guest_reads_what_qemu_wrote(rig, key):
    rig.file("raw").write_bytes(data := os.urandom(MIB))
    command = ["qemu-img", "convert", "--object", f"secret,id=key,file={key}", "-O", "luks"]
    command += ["-o", "key-secret=key,iter-time=1", rig.file("raw"), rig.file("image")]
    # Its benchmark of PBKDF2 gives up when a round is shorter than a tick of the kernel's clock.
    said = b"accurate CPU usage"
    while b"accurate CPU usage" in said:
        said = subprocess.run(command, capture_output=True, check=False).stderr
    assert not said
    attach(rig)
    assert opened(rig, key).read(0, MIB) == data


@pytest.mark.parametrize(("sector", "block"), [(512, 512), (4096, 4096)])
def test_cryptsetup_reads_what_a_guest_wrote(rig, key, sector, block):
    image = formatted(rig, key, block, version=2, sector_size=sector)
    disk = opened(rig, key)
    assert disk.geometry().blk_size == sector
    data = bytearray(os.urandom(4 * MIB))
    for at in range(0, len(data), MIB):
        disk.write(at // SECTOR, data[at : at + MIB])
    disk.finish([disk.submit(Op.WRITE_ZEROES, payload=extent(8, MIB // SECTOR, UNMAP))])
    data[4 * KIB : 4 * KIB + MIB] = bytes(MIB)
    assert decrypted_by_cryptsetup(image, key)[: len(data)] == data


@pytest.mark.parametrize(
    ("sector", "bits", "kdf"),
    [
        (4096, 512, ("--pbkdf", "argon2id", "--pbkdf-memory", 64, "--pbkdf-force-iterations", 4)),
        (2048, 256, CHEAP),
    ],
)
def test_a_guest_reads_what_cryptsetup_wrote(rig, key, sector, bits, kdf):
    rig.file("image").write_bytes((data := os.urandom(2 * MIB)) + bytes(8 * MIB))
    cryptsetup(
        *("reencrypt", "--encrypt", "--force-offline-reencrypt", "--reduce-device-size", "8M"),
        *("--sector-size", sector, "--key-size", bits, *kdf, "--key-file", key, rig.file("image")),
    )
    attach(rig)
    assert read_all(opened(rig, key), len(data)) == data


def test_buffers_of_any_shape(rig, key):
    formatted(rig, key, version=2, sector_size=4096)
    disk, data = opened(rig, key), os.urandom(264 * KIB)
    sizes = [1, 4094, 2, 5000, 128 * KIB, 511]
    sizes.append(len(data) - sum(sizes))
    disk.write(8, data, out_sizes=[16, *sizes], skew=3)
    assert disk.read(8, len(data)) == data
    assert disk.read(8, len(data), in_sizes=[*reversed(sizes), 1], skew=1) == data
    assert disk.run(Op.READ, 1, read=512).status == IOERR


def test_the_storage_never_has_a_guest_s_memory(rig, key):
    image = formatted(rig, key)
    fault = rig.faults["fault"] = Fault(rig.daemon, "fault", "image")
    disk, data = opened(rig, key, "fault"), os.urandom(4 * KIB)
    fault.set(hold=["write"])
    write = disk.submit(Op.WRITE, 0, data)
    fault.wait_held(1)
    address = write.chain[1].address
    assert disk.memory.read(address, len(data)) == data
    disk.memory.write(address, b"changed meanwhile")
    fault.release()
    disk.finish([write])
    assert disk.read(0, len(data)) == data
    assert b"changed" not in image.read_bytes()

    fault.set(fail=["read"])
    failed = disk.run(Op.READ, 0, read=len(data))
    assert (failed.status, set(failed.data)) == (IOERR, {0xA5})


def test_more_requests_than_buffers(rig, key):
    formatted(rig, key)
    fault = rig.faults["fault"] = Fault(rig.daemon, "fault", "image")
    disk, pieces = opened(rig, key, "fault"), [os.urandom(16 * KIB) for _ in range(40)]
    fault.set(hold=["write"])
    writes = [disk.submit(Op.WRITE, 32 * i, piece, indirect=True) for i, piece in enumerate(pieces)]
    fault.wait_held(32)
    fault.release()
    disk.finish(writes)
    assert disk.read(0, 640 * KIB) == b"".join(pieces)


def test_discards_are_passed_on_only_if_allowed(rig, key):
    image = formatted(rig, key)
    disk = opened(rig, key)
    disk.write(0, data := os.urandom(MIB))
    discard = {"payload": extent(0, 512 * KIB // SECTOR)}
    disk.finish([disk.submit(Op.DISCARD, **discard)])
    assert disk.read(0, MIB) == data

    header = image.read_bytes()[:HEADER]
    rig.rpc("bdev_luks_set_key", name="plain", allow_discards=True)
    disk.finish([disk.submit(Op.DISCARD, **discard)])
    assert image.read_bytes()[: HEADER + 512 * KIB] == header + bytes(512 * KIB)
    assert disk.read(KIB, 512 * KIB) == data[512 * KIB :]
    disk.finish([disk.submit(Op.WRITE_ZEROES, payload=extent(0, MIB // SECTOR, UNMAP))])
    assert disk.read(0, MIB) == bytes(MIB)


def test_it_grows_with_its_base(rig, key):
    formatted(rig, key)
    disk = opened(rig, key)
    rig.file("image", HEADER + 6 * MIB)
    rig.rpc("bdev_uring_rescan", name="image")
    assert disk.geometry().capacity * SECTOR == 6 * MIB
    disk.verify(6 * MIB // SECTOR - 8)


def test_formatting_destroys_nothing_unasked(rig, key):
    image = formatted(rig, key)
    before, call = image.read_bytes(), {"base_bdev": "image", "key_file": key}
    with refused_for("holds_data"):
        rig.rpc("bdev_luks_format", **call)
    with refused_for("invalid", "sector_size"):
        rig.rpc("bdev_luks_format", **call, version=1, sector_size=4096, force=True)
    opened(rig, key)
    with refused_for("in_use", "LUKS bdev 'plain'"):
        rig.rpc("bdev_luks_format", **call, force=True)
    with refused_for("in_use"):
        rig.export("raw", "image")
    with refused_for("vm_connected"):
        rig.rpc("bdev_luks_delete", name="plain")
    assert image.read_bytes() == before


@pytest.mark.parametrize(
    ("options", "reason", "words"),
    [
        (None, "not_luks", "no valid LUKS header"),
        (("--cipher", "aes-cbc-essiv:sha256"), "not_luks", "another cipher"),
        (("--type", "luks1", "--offset", 4097), "invalid", "within one of its blocks"),
    ],
)
def test_headers_that_it_cannot_serve(rig, key, options, reason, words):
    image = rig.file("image", 20 * MIB)
    if options and "--offset" in options:
        cryptsetup("luksFormat", *CHEAP, *options[:2], "--key-file", key, image)
        patch(image, 104, options[-1].to_bytes(4, "big"))
    elif options:
        cryptsetup("luksFormat", *CHEAP, *options, "--key-file", key, image)
    attach(rig, 4096)
    before = rig.state()
    with refused_for(reason, words):
        opened(rig, key)
    assert rig.state() == before


def test_a_reencryption_must_be_finished_first(rig, key):
    cryptsetup("luksFormat", *CHEAP, "--key-file", key, image := rig.file("image", 20 * MIB))
    cryptsetup("reencrypt", "--init-only", "--force-offline-reencrypt", *CHEAP, "-d", key, image)
    attach(rig)
    with refused_for("not_luks", "reencrypted"):
        opened(rig, key)


def test_it_comes_back_or_waits_and_keeps_its_base(vault):
    rig = vault.rig
    rig.bdev("image", "uring", HEADER + 4 * MIB)
    vault.run("luks", "format", "image", "--key-file", vault.key)
    vault.run("bdev", "create", "luks", "plain", "--bdev", "image", "--key-file", vault.key)
    guest = vault.guest("plain")
    vault.run("luks", "change-key", "plain", "--key-file", new := vault.new_key("new"))
    Path(vault.key).unlink()
    vault.crash(guest)
    guest.verify()

    Path(new).rename(away := vault.folder / "away")
    vault.daemon.kill()
    vault.daemon.start()
    vault.wait_missing({"plain": "key_missing", "vm": "key_missing"})
    assert f"cannot read the file '{new}'" in vault.run("doctor", status=1)
    with refused_for("reserved"):
        rig.export("raw", "image")
    away.rename(new)
    vault.wait_missing({})
    guest.disk.reconnect()
    guest.verify()

    Path(new).unlink()
    rig.crash()
    vault.run("bdev", "delete", "plain", "--force")
    assert vault.missing() == {}
