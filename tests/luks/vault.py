"""A daemon that keeps its state, with key files, and the other programs that know LUKS."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from images.host import ImageHost
from move.scribe import Scribe
from ringway import RpcError
from support.memory import MIB
from support.nbd import tool
from support.waiting import wait_until

HEADER = 2 * MIB
CHEAP = ("--pbkdf", "pbkdf2", "--pbkdf-force-iterations", 1000)


def write_key(path, content=None):
    path.unlink(missing_ok=True)
    path.touch(0o600)
    path.write_bytes(content or os.urandom(32).hex().encode() + b"\n")
    return str(path)


@contextmanager
def refused_for(reason, *words):
    with pytest.raises(RpcError) as caught:
        yield
    assert caught.value.reason == reason, caught.value
    assert all(str(word) in caught.value.message for word in words), caught.value


def cryptsetup(*words):
    return tool("cryptsetup", "--batch-mode", "--disable-locks", *words).decode()


def qemu_luks(image, key):
    """The arguments with which qemu-img opens an image."""
    secret = f"secret,id=key,file={key}"
    return "--object", secret, f"driver=luks,key-secret=key,file.filename={image},file.locking=off"


def decrypted_by_qemu(image, key):
    *secret, options = qemu_luks(image, key)
    tool("qemu-img", "convert", *secret, "--image-opts", options, plain := f"{image}.plain")
    return Path(plain).read_bytes()


def decrypted_by_cryptsetup(image, key):
    """Its offline reencryption needs no device mapper. It moves the data to the file's start."""
    shutil.copy(image, copy := Path(f"{image}.plain"))
    offline = ("--force-offline-reencrypt", "--key-file", key, "--header", f"{copy}.header")
    cryptsetup("reencrypt", "--decrypt", *offline, *CHEAP, copy)
    return copy.read_bytes()


class Vault(ImageHost):
    """The store `pool` is on the file `drive`. `key` is a key file."""

    def __init__(self, rig, **options):
        super().__init__(rig, **{"size": 128 * MIB} | options)
        self.drive = rig.file(options.get("base", "base"))
        self.key = self.new_key("key")

    def new_key(self, name, content=None):
        return write_key(self.folder / name, content)

    def create(self, name="vm", size="4M", *options):
        self.volume("create", f"pool/{name}", size, "--encrypt", "--key-file", self.key, *options)

    def guest(self, bdev="pool/vm", ctrlr="vm", contents=None):
        """A guest of a new disk. Without `contents` it fills the disk first."""
        self.rig.export(ctrlr, bdev)
        guest = Scribe(self.rig.connect(ctrlr), contents)
        (guest.verify if contents else guest.fill)()
        return guest

    def hang_up(self, guest, ctrlr="vm"):
        guest.verify()
        guest.disk.disconnect()
        self.rig.wait_sessions(0, ctrlr)
        self.client.vhost_delete_controller(ctrlr)
        return bytes(guest.contents)

    def check(self, bdev, contents):
        self.hang_up(self.guest(bdev, "check", contents), "check")

    def missing(self):
        return {each["name"]: each["reason"] for each in self.client.state_get_missing()}

    def wait_missing(self, expected):
        wait_until(lambda: self.missing() == expected, f"the missing to be {expected}")

    def crash(self, *guests):
        self.daemon.kill()
        self.daemon.start()
        self.wait_missing({})
        for guest in guests:
            guest.disk.reconnect()

    def subprocesses(self):
        """The processes in which the daemon derives keys."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            try:
                start, _, rest = (process / "stat").read_text().rpartition(") ")
            except OSError:
                continue
            if start.endswith("(ringway-luks") and int(rest.split()[1]) == self.daemon.pid:
                found.append(int(start.split()[0]))
        return found
