"""`ringway apply` and what orchestrators choose for a disk: its serial, socket and labels."""

import pytest

LONG = "customer-database-disk"
BDEVS = f"""
bdevs:
  - {{name: {LONG}1, type: uring, path: {{dir}}/1.img, size: 1M}}
  - {{name: {LONG}2, type: uring, path: {{dir}}/2.img, size: 1M}}
"""
BLK = f"{{name: vm0, bdev: {LONG}1, %s}}"
SCSI = f"{{name: vm0, type: scsi, luns: [{{target: 0, bdev: {LONG}1, %s}}]}}"


def host(*disks):
    return f"{BDEVS}disks: [{', '.join(disks)}]"


def serial(op, disk="vm0"):
    specific = op.rig.controller(disk)["backend_specific"]
    return (specific.get("block") or specific["scsi"][0]["luns"][0])["serial"]


@pytest.mark.parametrize("disk", [BLK, SCSI], ids=["blk", "scsi"])
def test_a_serial_is_set_and_kept_until_another_is_declared(op, disk):
    op.apply(host(disk % "serial: 0042"))
    assert (serial(op), 'serial: "0042"' in op.ok("dump")) == ("0042", True)
    assert op.changes(host(disk % "readonly: no")) == []
    assert op.apply(host(disk % "write_through: yes"))
    op.apply(host(disk % "write_through: yes").replace("vm0", "vm1, renamed_from: vm0"))
    assert serial(op, "vm1") == "0042"
    op.apply(host(disk % "serial: other"), "--prune")
    assert serial(op) == "other"


def test_default_serials_outlast_new_disks_and_a_new_name_for_the_bdev(op):
    text = host(BLK % "readonly: no", f"{{name: vm1, bdev: {LONG}2}}")
    op.apply(text)
    before = serial(op), serial(op, "vm1")
    assert len(set(before)) == 2
    assert op.changes(text.replace("readonly: no", f"serial: {before[0]}")) == []
    assert "create disk vm1" in op.apply(text.replace("uring", "aio"))
    op.apply(text.replace(LONG, "short"), "--prune")
    assert (serial(op), serial(op, "vm1")) == before


def test_two_disks_have_one_serial_only_if_that_is_declared(op):
    text = host(BLK % "serial: root", f"{{name: vm1, bdev: {LONG}2, serial: root}}")
    op.apply_refused(text, "", "disk 'vm1': its serial is also that of disk 'vm0'", "keep_serial")
    op.apply(text.replace("vm1,", "vm1, keep_serial: true,"))
    dump = op.ok("dump")
    assert op.changes(text) == op.changes(dump) == []
    op.apply("{}", "--prune")
    op.apply(dump)
    assert serial(op) == serial(op, "vm1") == "root"


def test_a_socket_is_chosen_and_moves_only_from_under_no_vm(op):
    op.apply(host(BLK % "readonly: no"))
    assert op.changes(host(BLK % f"socket: {op.daemon.socket('vm0')}")) == []
    chosen = op.daemon.rpc_socket.with_name("chosen")
    text = host(BLK % f"socket: {chosen}")
    op.rig.connect()
    op.apply_refused(text, "", "a VM is connected")
    op.rig.disconnect()
    op.rig.wait_sessions(0)
    op.apply(text)
    assert (chosen.is_socket(), op.daemon.socket("vm0").exists()) == (True, False)
    assert f"socket: {chosen}" in op.ok("dump")
    second = f"{{name: vm1, bdev: {LONG}2, socket: {chosen}}}"
    op.apply_refused(host(second), "", "its socket is also that of disk 'vm0'")


def test_labels_change_under_a_connected_vm_and_stay_when_left_out(op):
    op.apply(host(BLK % "labels: {tenant: acme, tier: 1}"))
    op.rig.connect()
    assert op.apply(host(BLK % "labels: {tenant: bolt}")) == ["change disk vm0"]
    op.rig.disconnect()
    op.rig.wait_sessions(0)
    assert "create disk vm0" in op.apply(host(BLK % "readonly: yes"))
    assert op.rig.controller("vm0")["labels"] == {"tenant": "bolt"}
    assert "labels: {tenant: bolt}" in op.ok("dump")
    op.apply(host(BLK % "readonly: yes, labels: {}"))
    assert op.rig.controller("vm0")["labels"] == {}


def test_a_lun_keeps_the_identity_that_its_guest_knows(op):
    def identity():
        return op.rig.controller("vm0")["backend_specific"]["scsi"][0]["luns"][0]["identity"]

    op.apply(host(SCSI % "identity: spdk"))
    assert "create lun vm0/0:0" in op.apply(host(SCSI % "write_through: yes"))
    assert (identity(), "identity: spdk" in op.ok("dump")) == ("spdk", True)
    op.apply(host(SCSI % "identity: ringway"))
    assert identity() == "ringway"
