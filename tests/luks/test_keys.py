"""Key files, where keys must never be, and what a header can cost."""

import hashlib
import json
import os
import re
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from luks.vault import CHEAP, Vault, cryptsetup, decrypted_by_qemu, refused_for, write_key
from lvol.pool import patch
from ringway import Client
from support.memory import KIB, MIB
from support.nbd import tool
from support.rig import ONE_CORE, Fault
from support.waiting import wait_until

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can do this to another user")


def exported(vault, name="vm"):
    vault.volume("export", "--force", f"pool/{name}", image := vault.folder / f"{name}.luks")
    return image


def slots(image):
    dump = cryptsetup("luksDump", image)
    return dump.count("ENABLED") + dump.count(": luks2")


def test_key_files_that_are_refused(vault):
    def refuses(key, *words):
        message = vault.volume("create", "pool/vm", "4M", "--key-file", key, status=1)
        assert all(word in message for word in words), message
        assert vault.volumes() == {}

    for mode in (0o640, 0o604, 0o620):
        os.chmod(vault.key, mode)
        refuses(vault.key, "others can read or change", f"{mode:04o}")
    refuses(vault.folder / "absent", "No such file")
    refuses(vault.folder, "regular file")
    os.mkfifo(vault.folder / "pipe", 0o600)
    refuses(vault.folder / "pipe", "regular file")
    refuses(vault.new_key("long", bytes(64 * KIB + 1)), "64 KiB")
    refuses(vault.new_key("blank", bytes(32)), "only zeros")
    refuses("tenant1", "credential 'tenant1'")
    assert "needs --key-file" in vault.volume("create", "pool/vm", "4M", "--encrypt", status=2)
    with refused_for("invalid", "absolute path"):
        vault.client.bdev_luks_create("plain", "base", "../key")


@needs_root
def test_a_systemd_credential(start_rig, tmp_path_factory):
    """As systemd makes it: root's, and open to the service's user through an ACL."""
    rig = start_rig(user=(NOBODY, NOBODY), start=False)
    (folder := rig.daemon.dir / "credentials").mkdir()
    rig.daemon._env["CREDENTIALS_DIRECTORY"] = str(folder)
    rig.daemon.start()
    key = write_key(folder / "key_acme")
    rig.bdev("ram")
    format_it = {"base_bdev": "ram", "key_file": "key_acme"}
    with refused_for("key_missing", "Permission denied"):
        rig.rpc("bdev_luks_format", **format_it)
    tool("setfacl", "-m", f"u:{NOBODY}:r,u:1234:r", key)
    with refused_for("key_exposed"):
        rig.rpc("bdev_luks_format", **format_it)
    tool("setfacl", "-x", "u:1234", key)
    rig.rpc("bdev_luks_format", **format_it)
    rig.export("vm0", rig.rpc("bdev_luks_create", name="plain", **format_it))
    rig.connect().verify()


def test_a_key_as_an_editor_saves_it(vault):
    word = Path(vault.key).read_bytes().strip()
    vault.create()
    for content in (word, word + b"\r\n", b"\xef\xbb\xbf" + word + b"\r\n", word + b"\n\n"):
        vault.client.bdev_luks_set_key("pool/vm", key_file=vault.new_key("saved", content))
    with refused_for("key_wrong", "opens no key slot"):
        vault.client.bdev_luks_set_key("pool/vm", key_file=vault.new_key("other", word[1:]))


def test_a_passphrase_that_could_be_guessed_is_stretched(vault):
    vault.create("random")
    assert re.search(r"Iterations:\s+1000\n", cryptsetup("luksDump", exported(vault, "random")))
    vault.key = vault.new_key("weak", b"correct horse battery staple, and then some more")
    vault.create("weak", "4M", "--luks-version", 2)
    assert re.search(
        r"argon2id.*Memory:\s+65536", cryptsetup("luksDump", exported(vault, "weak")), re.DOTALL
    )


@pytest.mark.parametrize("version", [1, 2])
def test_a_key_is_changed_under_a_guest(vault, version):
    vault.create("vm", "4M", "--luks-version", version)
    guest, old, new = vault.guest(), vault.key, vault.new_key("new")
    vault.volume("snapshot", "pool/vm", "before")
    assert "pool/before" in vault.run("luks", "change-key", "pool/vm", "--key-file", new)
    assert vault.volumes()["vm"]["num_allocated_clusters"] <= 2
    guest.work()
    assert "another key first" in vault.run(
        "luks", "remove-key", "pool/vm", "--key-file", new, status=1
    )
    assert "read-only" in vault.run("luks", "add-key", "pool/before", "--key-file", new, status=1)
    assert "opens no key slot" in vault.run("luks", "set", "pool/vm", "--key-file", old, status=1)
    vault.crash(guest)
    vault.hang_up(guest)

    # A rollback brings back neither the old key nor the need for it.
    vault.volume("rollback", "pool/vm", "before", "--destroy-data")
    image = exported(vault)
    assert slots(image) == 1
    cryptsetup("open", "--test-passphrase", "--key-file", new, image)
    before = vault.guest(
        "pool/vm", contents=None if version == 2 else decrypted_by_qemu(image, new)
    )
    vault.hang_up(before)
    for _ in range(2):
        vault.run("luks", "add-key", "pool/vm", "--key-file", old)
    assert slots(exported(vault)) == 2


def test_a_disk_waits_for_its_key(vault):
    vault.create()
    vault.create("lun")
    vault.run("disk", "create", "--scsi", "hba")
    vault.client.vhost_scsi_controller_add_target("hba", 0, "pool/lun")
    guest, content = vault.guest(), Path(vault.key).read_bytes()
    Path(vault.key).unlink()
    assert "would stay locked" in vault.run("doctor")
    vault.daemon.kill()
    vault.daemon.start()

    def waits(reason, words):
        wait_until(lambda: vault.missing().get("vm") == reason, reason)
        assert words in vault.run("doctor", status=1)
        assert [each["ctrlr"] for each in vault.client.vhost_get_controllers()] == ["hba"]

    waits("key_missing", f"cannot read the file '{vault.key}', which has the key of 'pool/vm'")
    vault.new_key("key", b"wrong")
    waits("key_wrong", "opens no key slot of 'pool/vm'")
    assert "scsi_socket" in {each["kind"] for each in vault.client.state_get_missing()}
    os.chmod(vault.new_key("key", content), 0o644)
    waits("key_exposed", "others can read")
    os.chmod(vault.key, 0o400)
    vault.wait_missing({})
    guest.disk.reconnect()
    guest.verify()


def memory_of(pid):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
            if line.split()[1].startswith("rw"):
                yield os.pread(memory.fileno(), end - start, start)


@needs_root
def test_keys_are_kept_nowhere_else(start_rig, tmp_path):
    """On the optimised daemon, whose memory is small enough to search."""
    limit = ("prlimit", "--core=unlimited")
    vault = Vault(
        start_rig(*ONE_CORE, "--state-dir", tmp_path / "state", release=True, prefix=limit)
    )
    vault.create()
    dump = cryptsetup("luksDump", "--dump-volume-key", "--key-file", vault.key, exported(vault))
    key = bytes.fromhex(dump.partition("MK dump:")[2])
    halves, word = (key[:16], key[32:48]), Path(vault.key).read_bytes().strip()

    def in_memory(*secrets):
        return any(secret in area for area in memory_of(vault.daemon.pid) for secret in secrets)

    assert not in_memory(*halves, word)
    guest = vault.guest()
    assert in_memory(*halves)
    assert not in_memory(word)
    methods = ("bdev_get_bdevs", "bdev_lvol_get_lvols", "vhost_get_controllers", "events_get")
    said = [json.dumps(vault.rig.rpc(method)).encode() for method in methods]
    said += [vault.daemon.log().encode(), vault.drive.read_bytes()]
    said += [path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file()]
    secrets = (*halves, word, key[:16].hex().encode())
    assert not any(secret in text for secret in secrets for text in said)
    vault.hang_up(guest)
    assert not in_memory(*halves, word)

    vault.guest()
    os.kill(vault.daemon.pid, signal.SIGABRT)
    ended = os.waitid(os.P_PID, vault.daemon.pid, os.WEXITED | os.WNOWAIT)
    assert (ended.si_code, vault.daemon.wait()) == (os.CLD_KILLED, -signal.SIGABRT)


def test_a_header_cannot_demand_much_memory(vault):
    image = vault.rig.file("image", 20 * MIB)
    argon = ("--pbkdf", "argon2id", "--pbkdf-memory", 32, "--pbkdf-force-iterations", 4)
    cryptsetup("luksFormat", *argon, "--key-file", vault.key, image)
    for at in (0, 16 * KIB):
        copy = bytearray(image.read_bytes()[at : at + 16 * KIB])
        copy = copy.replace(b'"memory":32', b'"memory":4000000')[: 16 * KIB]
        copy[448:512] = bytes(64)
        copy[448:480] = hashlib.sha256(copy).digest()
        patch(image, at, copy)
    vault.rig.bdev("image", "uring", filename=str(image))
    with refused_for("key_costly", "1 GiB"):
        vault.client.bdev_luks_create("plain", "image", vault.key)


def test_a_slow_key_holds_up_nothing_and_is_given_up(start_rig):
    vault = Vault(start_rig("--call-timeout=200"))
    image = vault.rig.file("image", 6 * MIB)
    cryptsetup("luksFormat", "--type", "luks1", *CHEAP, "--key-file", vault.key, image)
    patch(image, 212, b"\x7f\xff\xff\xff")  # the iterations of the first slot
    vault.volume("import", image, "pool/slow")
    vault.client.bdev_lvol_encrypt("pool/slow", vault.key, existing=True, check_key=False)

    def serve():
        with Client(vault.daemon.rpc_socket, 200) as client:
            client.vhost_create_blk_controller("slow", "pool/slow")

    with ThreadPoolExecutor() as pool:
        call = pool.submit(serve)
        (pid,) = wait_until(vault.subprocesses, "the key to be derived")
        wait_until(lambda: resource.prlimit(pid, resource.RLIMIT_CPU) == (60, 61), "its limit")
        assert Path(f"/proc/{pid}/cmdline").read_bytes() == b"ringway-luks\0"
        reactors = {each["lcore"] for each in vault.rig.rpc("framework_get_reactors")["reactors"]}
        shares_a_cpu = bool(reactors & os.sched_getaffinity(pid))
        assert (os.getpriority(os.PRIO_PROCESS, pid) > os.nice(0)) == shares_a_cpu
        # In the same store, and of the same volume.
        vault.create()
        vault.volume("snapshot", "pool/slow", "meanwhile")
        vault.guest().work()
        assert not call.done()
        resource.prlimit(pid, resource.RLIMIT_CPU, (0, 61))
        with refused_for("key_costly", "60 s"):
            call.result()

        pool.submit(serve)
        (pid,) = wait_until(vault.subprocesses, "the key to be derived")
        vault.rig.disconnect()
        vault.daemon.stop()
        assert not Path(f"/proc/{pid}").exists()


@pytest.mark.parametrize("version", [1, 2])
def test_a_new_slot_is_durable_before_the_header_names_it(rig, tmp_path, version):
    old, new = (write_key(tmp_path / name) for name in ("old", "new"))
    rig.bdev("image", "uring")
    rig.rpc("bdev_luks_format", base_bdev="image", key_file=old, version=version)
    fault = rig.faults["fault"] = Fault(rig.daemon, "fault", "image")
    rig.rpc("bdev_luks_create", name="plain", base_bdev="fault", key_file=old)
    before = rig.file("image").read_bytes()
    fault.set(fail=["flush"])
    with refused_for("io_error", "LUKS header"):
        rig.rpc("bdev_luks_add_key", name="plain", key_file=new)
    after, metadata = rig.file("image").read_bytes(), 4 * KIB if version == 1 else 32 * KIB
    assert after != before
    assert after[:metadata] == before[:metadata]
    cryptsetup("open", "--test-passphrase", "--key-file", old, rig.file("image"))
