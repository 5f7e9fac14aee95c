"""Two stores; or two hosts, and the ssh between them."""

from contextlib import closing

import pytest

from move.hosts import Hosts
from move.stores import Stores
from support.sshd import Sshd


@pytest.fixture
def stores(start_rig):
    return Stores(start_rig(), "old", "new")


@pytest.fixture(scope="module")
def shared_sshd():
    with closing(Sshd()) as sshd:
        yield sshd


@pytest.fixture
def hosts(start_rig, tmp_path, shared_sshd):
    shared_sshd.restore()
    hosts = Hosts(start_rig, tmp_path, shared_sshd)
    with closing(hosts.monitor):
        yield hosts
