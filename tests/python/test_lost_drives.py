"""What the command makes of a drive that goes and comes back while the daemon runs."""

import itertools

import pytest

from nvme.simulated import Bay
from python.findings import findings
from ringway import Client
from support.blk import Op
from support.waiting import wait_until

DOCUMENT = """
    bdevs: [{name: Nvme0, type: nvme, address: "01:00.0"}]
    splits: [{bdev: Nvme0n1, count: 3}]
    stores: [{name: pool, bdev: Nvme0n1p2}]
    volumes: [{name: pool/a, size: 1M}]
    disks:
      - {name: vm0, bdev: Nvme0n1p0, serial: first}
      - {name: vm1, type: scsi, luns: [{target: 0, bdev: Nvme0n1p1}]}
      - {name: vm2, bdev: pool/a}
"""


class Slot:
    """The place of a drive, worked through a connection of the test's own."""

    def __init__(self, op):
        self.op, self.drive = op, Bay(op.rig).plug([{"blocks": 2**17}], cache=0)
        op.apply(DOCUMENT)

    def pull(self):
        self.drive.set(recalled=1)
        wait_until(lambda: self.op.rpc("state_get_missing"), "the drive to go")

    def push(self):
        self.drive.set(recalled=0)
        wait_until(lambda: not self.op.rpc("state_get_missing"), "the drive to be back")


@pytest.fixture
def slot(op):
    return Slot(op)


def disk_states(op):
    return {row["name"]: row["state"] for row in op.json("disk list")}


def test_a_disk_waits_for_its_drive_and_is_not_broken(op, slot):
    guest = op.rig.connect()
    guest.write(0, b"x" * 512)
    slot.pull()
    assert disk_states(op) == {"vm0": "missing", "vm1": "idle", "vm2": "missing"}
    assert "{name: vm0, type: blk, bdev: Nvme0n1p0, serial: first}" in op.ok("dump")
    assert "has lost its bdev" not in str(findings(op, "storage"))
    assert op.changes(DOCUMENT, "--prune") == []

    without = DOCUMENT.replace("- {name: vm0, bdev: Nvme0n1p0, serial: first}", "")
    assert "a VM is connected" in op.run("apply - --prune", op.document(without)).stderr
    for flag in ("", "--force"):
        assert op.run(f"disk delete vm0 {flag}").exit_code == 1
    slot.push()
    assert guest.read(0, 512) == b"x" * 512


@pytest.mark.parametrize("way", ["verb", "prune"])
def test_a_disk_that_is_deleted_meanwhile_stays_away(op, slot, way):
    slot.pull()
    if way == "verb":
        op.ok("disk delete vm2")
    else:
        text = DOCUMENT.replace("- {name: vm2, bdev: pool/a}", "")
        assert op.apply(text, "--prune") == ["forget disk vm2"]
    slot.push()
    assert disk_states(op) == {"vm0": "idle", "vm1": "idle"}


@pytest.mark.parametrize("event", ["pull", "push"])
def test_apply_sees_no_change_whenever_it_happens(op, slot, monkeypatch, event):
    exchange, calls, turn = Client._exchange, None, 0

    def interrupted(self, request):
        if self is not op.daemon.client and next(calls) == turn:
            getattr(slot, event)()
        return exchange(self, request)

    monkeypatch.setattr(Client, "_exchange", interrupted)
    for turn in itertools.count():
        (slot.push if event == "pull" else slot.pull)()
        calls = itertools.count()
        assert op.changes(DOCUMENT, "--prune --dry-run") == [], f"before call {turn}"
        if next(calls) <= turn:
            break
    assert turn > 5


def test_a_removal_is_waited_for_until_it_counts_as_hung(op, slot):
    op.rpc("vhost_delete_controller", ctrlr="vm0")
    op.rpc("test_fault_create", name="slow", base_bdev="Nvme0n1p0")
    op.rig.export("vm0", "slow")
    op.rpc("test_fault_set", name="slow", hold=["read"])
    op.rig.connect().submit(Op.READ, read=512)
    wait_until(lambda: op.rpc("test_fault_get", name="slow")["held"], "the read to be held")

    slot.drive.set(recalled=1)
    wait_until(lambda: op.rpc("state_get_status")["epoch"] is None, "the removal to start")
    assert "vm1" in disk_states(op)
    assert op.rpc("state_get_status")["epoch"] is not None
    assert op.rpc("state_get_calls"), "the removal still waits"
    op.rpc("test_fault_set", name="slow")
