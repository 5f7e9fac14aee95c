from contextlib import ExitStack, closing

import pytest

from nvme.tcp.steps import KEEP_ALIVE_MS
from support.nvme_tcp import Target


@pytest.fixture
def start_target():
    with ExitStack() as stack:
        yield lambda *args, **settings: stack.enter_context(closing(Target(*args, **settings)))


@pytest.fixture
def target(start_target):
    return start_target()


@pytest.fixture
def rig(start_target, rig):
    """Its controllers are detached before their targets end."""
    rig.rpc("bdev_nvme_set_options", action_on_timeout="none", bdev_retry_count=3)
    rig.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=KEEP_ALIVE_MS)
    yield rig
    rig.disconnect()
    for drive in rig.rpc("bdev_nvme_get_controllers"):
        rig.rpc("bdev_nvme_detach_controller", name=drive["name"], force=True)
