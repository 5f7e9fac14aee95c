"""Two hosts, which all tests share: each test leaves them deployed and serving.

A test that takes `fleet` and `a`, or `fleet` and `b`, keeps to that host. Those of the two hosts
run side by side, after all others, since an emulated guest keeps one core busy.
"""

import itertools
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

pytest.register_assert_rewrite("fleet.hosts")

from fleet.hosts import DRIVE, Host, play  # noqa: E402
from fleet.image import image_for  # noqa: E402
from ringway_vm import host as this_machine  # noqa: E402
from support.daemon import BUILD  # noqa: E402

# An emulated CPU must have time left for Ansible.
LIMIT = {"iops": 10}


def storage(first_bdev, served):
    image = {"name": "image", "type": "uring", "path": "/var/lib/ringway/images/a", "size": "16M"}
    return {
        "bdevs": [first_bdev, image],
        "stores": [{"name": "pool", "bdev": served}],
        "volumes": [{"name": "pool/vm", "size": "32M"}],
        "limits": [{"bdev": "pool/vm", **LIMIT}],
        "disks": [
            {"name": "vm", "bdev": "pool/vm"},
            {"name": "scsi", "type": "scsi", "luns": [{"target": 0, "bdev": "image"}]},
        ],
    }


class Fleet:
    """`a` serves its NVMe drive through VFIO, and `b` a block device through io_uring."""

    def __init__(self, a, b, deb, folder):
        self.a, self.b, self.deb, self.folder = a, b, deb, folder
        self.hosts = (a, b)
        self._releases = itertools.count(1)
        spare = {"name": "spare", "type": "uring", "path": "/dev/disk/by-id/virtio-spare"}
        self.variables = {
            a: {
                "ringway_drives": [DRIVE],
                "ringway_hugepages": {"2M": 8},
                "ringway_storage": storage(
                    {"name": "ssd", "type": "nvme", "address": DRIVE}, "ssdn1"
                ),
            },
            b: {
                "ringway_daemon_options": ["--cpumask=[0]"],
                "ringway_exporter": True,
                "ringway_exporter_options": ["--listen=9743"],
                "ringway_ceph_files": {"ceph.client.vm.keyring": "[client.vm]\nkey = FILEKEY\n"},
                "ringway_storage": storage(spare, "spare"),
            },
        }

    def play(self, playbook, *flags, only=None, fails=False, **variables):
        hosts = {
            host: {"ringway_deb": str(self.deb), **self.variables[host], **variables}
            for host in ([only] if only else self.hosts)
        }
        return play(playbook, hosts, self.folder, *flags, fails=fails)

    def release(self):
        """Makes `deb` a later version of the package, and returns that version."""
        number = next(self._releases)
        tree = self.folder / f"release-{number}"
        this_machine.run("dpkg-deb", "--raw-extract", self.deb, tree)
        control = tree / "DEBIAN/control"
        version = re.search(r"Version: (.*)", control.read_text())[1] + f".{number}"
        control.write_text(re.sub(r"Version: .*", f"Version: {version}", control.read_text()))
        this_machine.run("dpkg-deb", "-Zgzip", "--build", tree, f"{tree}.deb")
        self.deb = Path(f"{tree}.deb")
        return version


@pytest.fixture(scope="session")
def deb():
    found = list(BUILD.glob("deb/ringway_*.deb"))
    assert len(found) == 1, "run `make deb`"
    return found[0]


@pytest.fixture(scope="session")
def released_deb():
    """None if the checkout lacks the released commit."""
    return next(BUILD.glob("released-package/build/deb/ringway_*.deb"), None)


@pytest.fixture(scope="session")
def image(deb, released_deb):
    return image_for(*filter(None, [deb, released_deb]))


@pytest.fixture(scope="session")
def hosts_folder():
    """Short enough for the paths of ssh's sockets."""
    with tempfile.TemporaryDirectory(prefix="fleet-", dir="/tmp") as path:
        yield Path(path)


@pytest.fixture(scope="session")
def bare_fleet(deb, image, hosts_folder):
    with ExitStack() as stack:
        hosts = [stack.enter_context(closing(Host(name, image, hosts_folder))) for name in "ab"]
        for host in hosts:
            host.wait_until_booted()
        yield Fleet(*hosts, deb, hosts_folder)


@pytest.fixture(scope="session")
def first_check(bare_fleet):
    """What check mode said before anything was installed, and what it left on the hosts."""
    remote = {"bdevs": [{"name": "far", "type": "rbd", "key": "DOCKEY"}, {"type": "nvmf"}]}
    b, variables = bare_fleet.b, bare_fleet.variables
    ordinary = variables[b]
    variables[b] = ordinary | {"ringway_storage": remote}
    checked = bare_fleet.play("deploy", "--check", "--diff")
    variables[b] = ordinary
    search = "find /etc /usr/bin /usr/sbin /var/cache /var/lib -name '*ringway*' -o -name ceph"
    return checked, [host.run(search) for host in bare_fleet.hosts]


@pytest.fixture(scope="session")
def fleet(bare_fleet, first_check):
    bare_fleet.play("deploy")
    return bare_fleet


@pytest.fixture(scope="session")
def lanes(request, fleet):
    """Starts the tests that keep to one host, and maps each to its future."""
    threads = {host.name: ThreadPoolExecutor(1) for host in fleet.hosts}
    yield {
        item: threads[name].submit(item.function, fleet, getattr(fleet, name))
        for item in request.session.items
        if (name := lane_of(item))
    }
    for thread in threads.values():
        thread.shutdown(wait=False, cancel_futures=True)


@pytest.fixture
def a(fleet, lanes):
    return fleet.a


@pytest.fixture
def b(fleet, lanes):
    return fleet.b


def lane_of(item):
    return next((name for name in "ab" if name in item.fixturenames), None)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: bool(lane_of(item)))


def pytest_pyfunc_call(pyfuncitem):
    if not lane_of(pyfuncitem):
        return None
    pyfuncitem.funcargs["lanes"][pyfuncitem].result()
    return True
