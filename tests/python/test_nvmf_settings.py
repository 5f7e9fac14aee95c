"""How an `nvmf` bdev is declared. tests/remote/nvmf/ has the tests with a target."""

import pytest

from ringway import desired
from ringway.errors import RefusedError

NQN = "nqn.2026-01.test:disks"


def declare(**changes):
    bdev = {"name": "san", "type": "nvmf", "address": "127.0.0.1", "nqn": NQN} | changes
    return desired.from_mapping({"bdevs": [bdev], "disks": [{"name": "vm", "bdev": "san"}]})


def test_dry_run_connects_first_and_changes_nothing(rig):
    outcome = desired.apply(rig.daemon.client, declare(address="0:0::1", port=8009), dry_run=True)
    assert [step.action for step in outcome.changes] == ["prepare", "create", "create"]
    assert f"connect to {NQN} at ::1 port 8009 over tcp" in str(outcome.changes[0])
    assert rig.bdev_names() == []


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"address": "127.0.0.1:4420"}, "with no port"),
        ({"address": "localhost"}, "IPv4 or IPv6"),
        ({"nqn": f"{NQN},ctrl_loss_tmo=1"}, "no comma"),
        ({"host_nqn": "n" * 224}, "at most 223 bytes"),
        ({"nqn": "nqn.2014-08.org.nvmexpress.discovery"}, "nvme discover"),
        ({"nsid": 0}, "from 1 to"),
        ({"transport": "fc"}, "tcp, rdma"),
        ({"engine": "uring_cmd", "shared": True}, "only the engine uring"),
    ],
)
def test_mistake_is_refused(changes, cause):
    with pytest.raises(RefusedError, match=cause):
        declare(**changes)
