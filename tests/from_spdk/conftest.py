import pytest

from from_spdk.host import Host
from support.rig import ONE_CORE


@pytest.fixture
def host(rig):
    return Host(rig)


@pytest.fixture
def own_host(start_rig, tmp_path):
    """For a test that restarts the daemon."""
    return Host(start_rig(*ONE_CORE, "--state-dir", tmp_path / "state"))
