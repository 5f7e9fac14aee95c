"""The examples of docs/architecture.md: one file gives a bdev that is served, saved and guarded."""

import errno

import pytest

from support.memory import MIB
from support.rig import refused


@pytest.fixture
def rig(start_rig, tmp_path):
    return start_rig("--state-dir", tmp_path / "state")


def crash(rig):
    rig.daemon.kill()
    rig.daemon.restart()


def test_a_back_end_and_a_layer_are_served_and_restored(rig):
    rig.rpc("bdev_filled_create", name="sevens", size_in_mib=3, value=7)
    rig.rpc("bdev_tail_create", name="tail", base_bdev="sevens", skip_mib=1)
    rig.export("vm0", "tail")
    before = rig.state()
    crash(rig)
    assert rig.state() == before
    assert rig.describe("tail")["num_blocks"] == 2 * MIB // 512
    assert rig.connect().read(0, 4096) == b"\7" * 4096

    rig.rpc("bdev_filled_delete", name="sevens", force=True)
    crash(rig)
    assert (rig.bdev_names(), rig.rpc("state_get_missing")) == ([], [])


def test_a_layer_waits_for_its_base_and_keeps_its_name(rig):
    rig.bdev("base", "uring")
    rig.rpc("bdev_tail_create", name="tail", base_bdev="base", skip_mib=1)
    rig.export("vm0", "tail")
    rig.connect().write(1, b"x" * 512)
    assert rig.file("base").read_bytes().index(b"x") == MIB + 512

    away = rig.file("base").rename(rig.file("away"))
    crash(rig)
    assert "bdev_tail_create" in [call["method"] for call in rig.rpc("state_get_missing")]
    with refused(-errno.EBUSY, "state_forget"):
        rig.bdev("tail")
    away.rename(rig.file("base"))
    crash(rig)
    assert rig.connect().read(1, 512) == b"x" * 512
