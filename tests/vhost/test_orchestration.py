"""What an orchestrator needs of disks: its own socket paths, labels, and calls it can repeat."""

from errno import EBUSY, EEXIST, ENODEV, ENOENT

import pytest

from scsi.rig import ScsiRig
from support.blk import Disk
from support.rig import CORE, INVALID_PARAMS, refused

LABELS = {"tenant": "acme", "vm": "web1"}


def test_a_chosen_socket_and_labels_outlast_a_crash(start_rig, tmp_path):
    rig = start_rig("--state-dir", tmp_path / "state")
    path = rig.daemon.dir / "elsewhere.sock"
    rig.serve(socket=str(path), labels={"tenant": "acme", "old": "1"})
    ScsiRig(rig).create("hba", labels=LABELS)
    rig.rpc("vhost_controller_set_labels", ctrlr="vm0", labels={"vm": "web1", "old": None})
    rig.crash()
    assert (rig.controller()["socket"], rig.controller()["labels"]) == (str(path), LABELS)
    assert rig.controller("hba")["labels"] == LABELS
    assert not rig.daemon.socket("vm0").exists()
    rig.adopt(Disk(path)).open().verify()
    rig.rpc("vhost_delete_controller", ctrlr="vm0", force=True)
    assert not path.exists()


def test_a_bad_socket_or_label_changes_nothing(rig):
    rig.serve("taken")
    (file := rig.daemon.dir / "precious").write_text("data")
    rig.bdev("disk")
    before = rig.state()
    for params, code, words in [
        ({"socket": "here.sock"}, INVALID_PARAMS, "absolute"),
        ({"socket": "/" + "x" * 5000}, INVALID_PARAMS, "5001 bytes"),
        ({"socket": str(file), "connect_to": str(file)}, INVALID_PARAMS, "not both"),
        ({"socket": str(file)}, -EEXIST, "not a socket"),
        ({"socket": str(rig.daemon.socket("taken"))}, -EEXIST, "controller 'taken'"),
        ({"socket": str(rig.daemon.dir / "absent" / "s")}, -ENOENT, "cannot create"),
        ({"labels": ["a"]}, INVALID_PARAMS, "labels"),
        ({"labels": {"a": 1}}, INVALID_PARAMS, "label"),
    ]:
        with refused(code, words):
            rig.export("vm0", "disk", **params)
    assert (rig.state(), file.read_text()) == (before, "data")


def test_the_socket_of_a_missing_disk_goes_to_no_other(start_rig, tmp_path):
    rig = start_rig("--state-dir", tmp_path / "state")
    rig.serve("plain", "aio")
    rig.serve("placed", "aio", socket=str(rig.daemon.socket("other")))
    scsi = ScsiRig(rig)
    scsi.create("hba")
    scsi.add(rig.bdev("lun", "aio"), ctrlr="hba")
    rig.daemon.kill()
    for name in ("plain-disk", "placed-disk", "lun"):
        rig.file(name).unlink()
    rig.daemon.start()
    (link := rig.daemon.dir / "link").symlink_to(rig.daemon.socket_dir)
    rig.bdev("disk")
    with refused(-EBUSY, "'plain'", "state_forget"):
        rig.export("vm0", "disk", socket=str(link / "plain"))
    with refused(-EBUSY, "'placed'"):
        rig.export("other", "disk")
    # They would come back with their files, so they are not as good as deleted.
    with refused(-EBUSY, "state_forget"):
        rig.rpc("vhost_delete_controller", ctrlr="plain", missing_ok=True)
    with refused(-EBUSY, "state_forget"):
        scsi.remove(ctrlr="hba", missing_ok=True)


SETTINGS = {"serial": "s1", "labels": LABELS, "mode": "0660", "cpumask": f"[{CORE}]"}


def test_a_repeated_create_leaves_a_running_disk_alone(rig):
    rig.serve(**SETTINGS, exist_ok=True)
    disk = rig.connect()
    rig.export("vm0", "vm0-disk", **SETTINGS, exist_ok=True)
    disk.verify()
    with refused(-EEXIST, "File exists"):
        rig.export("vm0", "vm0-disk", **SETTINGS)


@pytest.mark.parametrize(
    "change",
    [
        {"dev_name": "other"},
        {"serial": "s2"},
        {"labels": {"tenant": "evil"}},
        {"labels": None},
        {"mode": "0600"},
        {"cpumask": None},
        {"readonly": True},
        {"write_through": True},
        {"shared": True},
        {"migratable": True},
        {"packed_ring": True},
    ],
)
def test_a_create_that_differs_is_no_repeat(rig, change):
    call = {"ctrlr": "vm0", "dev_name": rig.bdev("disk"), "exist_ok": True, **SETTINGS}
    rig.bdev("other")
    rig.rpc("vhost_create_blk_controller", **call)
    with refused(-EEXIST, f"differs in '{next(iter(change))}'"):
        rig.rpc("vhost_create_blk_controller", **call | change)


def test_scsi_calls_and_deletes_can_be_repeated(rig):
    scsi = ScsiRig(rig)
    rig.bdev("a"), rig.bdev("b")
    for _ in range(2):
        scsi.create(delay=True, exist_ok=True)
        assert [scsi.add(name, -1, serial=name, exist_ok=True) for name in "ab"] == [0, 1]
        rig.rpc("vhost_start_scsi_controller", ctrlr="vm0")
    with refused(-EEXIST, "differs in 'kind'"):
        rig.export("vm0", "a", exist_ok=True)
    for change in ({"target": 1}, {"lun": 1}, {"serial": "c"}, {"readonly": True}):
        with refused(-EEXIST, "not as asked"):
            scsi.add("a", exist_ok=True, **change)
    for _ in range(2):
        scsi.remove(0, missing_ok=True)
    with refused(-ENODEV, "No such device"):
        scsi.remove(0)
    assert [target["id"] for target in rig.controller()["backend_specific"]["scsi"]] == [1]
    for _ in range(2):
        assert rig.rpc("vhost_delete_controller", ctrlr="vm0", missing_ok=True) is True
    scsi.remove(1, missing_ok=True)
    with refused(-ENODEV, "No such device"):
        rig.rpc("vhost_delete_controller", ctrlr="vm0")
