"""One cluster serves all of these tests. Each test has images of its own."""

import itertools

import pytest

from remote.ceph.cluster import Cluster

_numbers = itertools.count()


@pytest.fixture(scope="session")
def cluster():
    with Cluster() as running:
        yield running


@pytest.fixture
def new_image(cluster):
    """Makes an image, and returns the parameters of bdev_rbd_create for it.

    A `plain` one lacks librbd's exclusive lock, which would otherwise do some of Ringway's work.
    """

    def make(mib=16, plain=False):
        name = f"image{next(_numbers)}"
        cluster.create_image(name, mib, *(["--image-feature=layering"] if plain else []))
        return cluster.params(name)

    return make


@pytest.fixture
def host(start_rig, tmp_path):
    """A Rig on a daemon that keeps its state."""
    return start_rig("--state-dir", tmp_path / "state")
