"""The released package gives way to this one, under a guest that writes and checks its disk."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from fleet.hosts import DEADLINE, Host
from ringway_vm import host as this_machine
from support.waiting import wait_until

DISK = "/run/ringway/disks/vm"
GUEST = (
    "systemd-run --quiet --unit=guest --nice=19 qemu-system-x86_64 -nodefaults -display none -m 32"
    " -machine pc,memory-backend=ram -object memory-backend-memfd,id=ram,size=32M,share=on"
    f" -chardev socket,id=disk,path={DISK},reconnect=1 -debugcon file:/tmp/guest"
    " -drive id=boot,if=none,format=raw,file=/tmp/counter"
    " -device virtio-blk-pci,drive=boot,bootindex=0"
    " -device vhost-user-blk-pci,chardev=disk,bootindex=1"
)
STORAGE = {
    "bdevs": [{"name": "spare", "type": "uring", "path": "/dev/disk/by-id/virtio-spare"}],
    "stores": [{"name": "pool", "bdev": "spare"}],
    "volumes": [{"name": "pool/vm", "size": "16M"}],
    "disks": [{"name": "vm", "bdev": "pool/vm"}],
}


@pytest.fixture
def old_host(released_deb, image, hosts_folder):
    if not released_deb:
        pytest.skip("the released commit is not in this checkout")
    with closing(Host("old", image, hosts_folder)) as host:
        host.wait_until_booted()
        host.install(released_deb)
        yield host


def boot_sector(folder):
    this_machine.run("as", "-o", folder / "counter.o", Path(__file__).with_name("counter.s"))
    this_machine.run("objcopy", "--output-target=binary", folder / "counter.o", folder / "counter")
    return (folder / "counter").read_bytes()


def await_writes(host):
    def printed():
        text = host.run("systemctl --quiet is-active guest; cat /tmp/guest || true")
        assert "!" not in text, "the guest got an error, or read another count than it wrote"
        return len(text)

    before = printed()
    wait_until(lambda: printed() > before + 3, "the guest to write", DEADLINE)


def test_a_guest_rides_through_the_upgrade_of_the_package(old_host, deb, tmp_path):
    host = old_host
    host.run(
        "cat >/tmp/host.yaml; ringway apply /tmp/host.yaml", stdin=json.dumps(STORAGE).encode()
    )
    host.run("cat >/tmp/counter; truncate --size=1M /tmp/counter", stdin=boot_sector(tmp_path))
    host.run(GUEST)
    await_writes(host)
    old = host.version(), host.daemon_pid()

    assert "the old daemon still runs" not in host.install(deb)
    assert host.version() != old[0]
    assert host.daemon_pid() not in (0, old[1])
    await_writes(host)
    host.run("ringway volume snapshot pool/vm after")
    await_writes(host)
    assert json.loads(host.run("ringway apply --dry-run --json /tmp/host.yaml"))["changes"] == []
