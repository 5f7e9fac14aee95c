from contextlib import closing

import pytest

from scsi.rig import ALL_CORES, ScsiRig
from support.daemon import Daemon


@pytest.fixture(scope="module")
def shared_daemon():
    """With two reactors, where there are two CPUs, so that queues and controllers are apart."""
    with closing(Daemon(*ALL_CORES)) as daemon:
        yield daemon


@pytest.fixture
def scsi(rig):
    return ScsiRig(rig)
