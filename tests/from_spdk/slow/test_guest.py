"""docs/from-spdk.md, from its start to its end, under a real guest."""

import json
import os

import pytest

from from_spdk import moving
from from_spdk.peer import FLAGS, needs_spdk
from from_spdk.recorded import facts, image
from support.memory import MIB


def from_a_recording(folder):
    (folder / "old.img").write_bytes(image("host"))
    (folder / "spdk.json").write_text(json.dumps(facts("host")["config"]))
    return facts("host")["seen"]


@pytest.mark.parametrize(
    "earlier_life", [from_a_recording, pytest.param(moving.live_on_spdk, marks=needs_spdk)]
)
def test_a_host_moves(start_daemon, earlier_life):
    daemon = start_daemon(*FLAGS, "--state-dir", "state", start=False)
    folder = daemon.dir

    def follow(title):
        return moving.shell(moving.manual(title), folder, daemon.rpc_socket)

    before = earlier_life(folder)
    assert all(disk["by-id"] for disk in before.values())
    old = (folder / "old.img").read_bytes()
    assert "golden" in follow("Check the store")

    daemon.start()
    (folder / "new.img").touch()
    os.truncate(folder / "new.img", 64 * MIB)
    follow("Copy the volumes")
    assert "vm.scsi" in follow("Load the configuration")
    follow("Let the old drive go")
    daemon.restart()

    with moving.booted(daemon) as (guest, devices):
        assert moving.observe(guest, devices) == before
        for name, file in [("root", "later"), ("data", "data")]:
            path = f"/dev/disk/by-id/{before[name]['by-id'][0]}"
            text = guest.run(
                f"mount {path} /mnt; head -1 /mnt/{file}; date > /mnt/new; umount /mnt"
            )
            assert text.stdout == f"{file}\n"
    (data,) = daemon.rpc("bdev_get_bdevs", name="lvs/data")
    assert data["assigned_rate_limits"]["rw_ios_per_sec"] == 20000
    assert (folder / "old.img").read_bytes() == old
