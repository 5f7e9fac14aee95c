"""`ringway apply` and encryption: it names keys, and writes no header over data."""

import pytest

from support.memory import MIB
from support.waiting import wait_until

DRIVE = "bdevs:\n  - {name: drive, type: uring, path: {dir}/drive.img, size: 64M}\n"
VOLUME = f"""{DRIVE}stores: [{{name: pool, bdev: drive, cluster_size: 4M}}]
volumes: [{{name: pool/a, size: 8M, key_file: {{dir}}/one}}]
disks: [{{name: vm0, bdev: pool/a}}]
"""
LAYER = DRIVE + "  - {name: clear, type: luks, bdev: drive, key_file: {dir}/one, format: true}\n"
UNDER_STORE = f"""{LAYER}stores: [{{name: pool, bdev: clear}}]
volumes: [{{name: pool/a, size: 8M}}]
disks: [{{name: vm0, bdev: pool/a}}]
"""
ON_VOLUME = f"""{LAYER.replace("bdev: drive", "bdev: pool/a")}stores: [{{name: pool, bdev: drive}}]
volumes: [{{name: pool/a, size: 16M}}]
disks: [{{name: vm0, bdev: clear}}]
"""
DATA = b"precious" * 512
KEYS = {"one": "0123456789abcdef" * 4, "two": "fedcba9876543210" * 4}  # They need no stretching.
EVERYTHING = "--prune --destroy-data --unplug --overwrite pool --repoint vm0"


@pytest.fixture(autouse=True)
def keys(op):
    for name, key in KEYS.items():
        (op.folder / name).touch(0o600)
        (op.folder / name).write_text(key)


@pytest.mark.parametrize("text", [VOLUME, UNDER_STORE, ON_VOLUME], ids=["volume", "under", "over"])
def test_it_is_made_dumped_waited_for_and_found_again(op, text):
    op.apply(text)
    op.visit(DATA)
    dump = op.ok("dump")
    assert (f"key_file: {op.folder}/one" in dump, KEYS["one"] in dump) == (True, False)
    assert op.changes(dump, EVERYTHING) == []

    op.daemon.stop()
    assert b"precious" not in (op.folder / "drive.img").read_bytes()
    (op.folder / "one").rename(op.folder / "away")
    op.daemon.start()
    outcome = op.json(f"apply - {EVERYTHING}", op.document(text))
    assert (outcome["changes"], "/one" in "".join(outcome["waiting"])) == ([], True)
    (op.folder / "away").rename(op.folder / "one")
    wait_until(lambda: not op.rpc("state_get_missing"), "the key to be found")

    op.apply(text.replace("uring", "aio"))
    op.apply("{}", "--prune")
    op.apply(text)
    assert op.visit() == DATA


@pytest.mark.parametrize(
    ("text", "name"), [(VOLUME, "pool/a"), (ON_VOLUME, "clear")], ids=["volume", "bdev"]
)
def test_the_key_file_and_discards_change_under_a_connected_vm(op, text, name):
    op.apply(text)
    guest = op.rig.connect()
    guest.write(0, DATA)
    changed = text.replace("/one", "/two, allow_discards: yes")
    op.refused("apply -", "ringway luks change-key", stdin=op.document(changed))
    op.ok(f"luks add-key {name} --key-file {{dir}}/two")
    assert [change.split()[0] for change in op.apply(changed)] == ["change"]
    assert f"key_file: {op.folder}/two, allow_discards: true" in op.ok("dump")
    assert op.apply(changed.replace("8M", "20M").replace("16M", "20M")) == ["grow volume pool/a"]
    assert guest.read(0, len(DATA)) == DATA


@pytest.mark.parametrize("text", [VOLUME, UNDER_STORE], ids=["volume", "bdev"])
def test_a_key_that_has_moved_is_followed(op, text):
    op.apply(text)
    op.visit(DATA)
    op.daemon.stop()
    (op.folder / "one").rename(op.folder / "moved")
    op.daemon.start()
    op.ok("apply -", op.document(text.replace("/one", "/moved")))
    wait_until(lambda: not op.rpc("state_get_missing"), "the disk to be back")
    assert (op.changes(text.replace("/one", "/moved")), op.visit()) == ([], DATA)


def test_a_store_grows_with_the_drive_under_its_luks_bdev(op):
    op.apply(UNDER_STORE)
    assert op.apply(UNDER_STORE.replace("64M", "128M")) == ["grow bdev drive"]
    assert op.json("store list")[0]["size"] > 100 * MIB


def test_a_volume_is_neither_encrypted_nor_decrypted_in_place(op):
    plain = VOLUME.replace(", key_file: {dir}/one", "")
    op.apply(plain)
    op.visit(DATA)
    op.apply_refused(VOLUME, EVERYTHING, "line 4: volume 'pool/a': it is not encrypted")
    op.rpc("bdev_lvol_snapshot", lvol_name="pool/a", snapshot_name="s")
    copy = VOLUME.replace("pool/a", "pool/b").replace("size: 8M", "clone_of: pool/s")
    op.apply(copy, "--repoint vm0")
    assert op.changes(copy.replace(", key_file: {dir}/one", "")) == []
    assert op.visit() == DATA


@pytest.mark.parametrize("offset", [0, 64 * MIB - len(DATA)], ids=["start", "end"])
def test_no_header_is_written_over_data(op, offset):
    with (image := op.rig.file("drive", 64 * MIB)).open("r+b") as file:
        file.seek(offset)
        file.write(DATA)
    before = image.read_bytes()
    op.apply(DRIVE)
    op.refused(f"apply - {EVERYTHING}", "holds data", stdin=op.document(UNDER_STORE))
    assert image.read_bytes() == before


def test_a_header_is_kept_from_another_key_and_from_a_store(op):
    op.apply(LAYER)
    op.apply(DRIVE, "--prune")
    before = (op.folder / "drive.img").read_bytes()
    op.refused(f"apply - {EVERYTHING}", "/two", stdin=op.document(LAYER.replace("/one", "/two")))
    op.refused("apply - --prune --destroy-data", "LUKS", stdin=op.document(VOLUME))
    assert (op.folder / "drive.img").read_bytes() == before


def test_a_blank_bdev_gets_a_header_only_where_that_is_declared(op):
    unformatted = LAYER.replace(", format: true", "")
    op.apply_refused(unformatted, EVERYTHING, "line 3", "'drive' is made empty", "format: true")
    op.apply(DRIVE)
    op.refused(f"apply - {EVERYTHING}", "ringway luks format", stdin=op.document(unformatted))
