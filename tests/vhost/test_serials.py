"""New disks get serials of their own, and a disk that has been served keeps the one it had."""

import json
import subprocess
import sys
from errno import EEXIST
from pathlib import Path

import pytest

from scsi.rig import ScsiRig
from support.blk import Op
from support.memory import MIB
from support.rig import INVALID_PARAMS, refused
from support.scsi import inquiry

LONG = ("customer-database-disk1", "customer-database-disk2", "customer-database-disk3")
CUT = "customer-database-di"
UUID = "0f9d3a52-6f0e-4c1b-9d55-3b1e7c2a8e41"
# As SPDK and release 0.1.0 save them.
OLD_CONFIG = {
    "subsystems": [
        {
            "subsystem": "bdev",
            "config": [
                {
                    "method": "bdev_malloc_create",
                    "params": {"name": name, "num_blocks": 64, "block_size": 512},
                }
                for name in LONG[:2]
            ],
        },
        {
            "subsystem": "vhost_blk",
            "config": [
                {
                    "method": "vhost_create_blk_controller",
                    "params": {"ctrlr": f"vm{i}", "dev_name": name, "readonly": False},
                }
                for i, name in enumerate(LONG[:2])
            ],
        },
    ]
}


def seen(rig, *controllers):
    """The serials that guests get, which the daemon must report too."""
    serials = []
    for ctrlr in controllers:
        disk = rig.connect(ctrlr)
        serials.append(disk.run(Op.GET_ID, read=20).data.rstrip(b"\0").decode())
        assert rig.controller(ctrlr)["backend_specific"]["block"]["serial"] == serials[-1]
        rig.disconnect()
        rig.wait_sessions(0, ctrlr)
    return serials


def test_long_names_give_distinct_serials_that_outlast_a_crash(start_rig, tmp_path):
    rig = start_rig("--state-dir", tmp_path / "state")
    for i, name in enumerate(LONG):
        rig.export(f"vm{i}", rig.bdev(name))
    serials = seen(rig, "vm0", "vm1", "vm2")
    assert serials == [CUT, "customer-da-a9de506e", "customer-da-5bb5d36d"]
    # The reason for the others' serials goes, and they stay.
    rig.rpc("vhost_delete_controller", ctrlr="vm0")
    rig.crash()
    assert seen(rig, "vm1", "vm2") == serials[1:]


def test_a_missing_disk_keeps_its_serial_from_new_ones(start_rig, tmp_path):
    rig = start_rig("--state-dir", tmp_path / "state")
    rig.export("vm0", rig.bdev(LONG[0], "aio"))
    rig.daemon.kill()
    rig.file(LONG[0]).unlink()
    rig.daemon.start()
    rig.export("vm1", rig.bdev(LONG[1]))
    assert seen(rig, "vm1") != [CUT]


@pytest.mark.parametrize("how", ["-c", "load_config"])
def test_an_old_configuration_keeps_even_equal_serials(start_rig, tmp_path, how):
    (path := tmp_path / "config.json").write_text(json.dumps(OLD_CONFIG))
    rig = start_rig("--state-dir", tmp_path / "state", *(("-c", path) if how == "-c" else ()))
    if how == "load_config":
        client = [Path(sys.executable).with_name("spdk-rpc"), "-s", rig.daemon.rpc_socket]
        subprocess.run([*client, "load_config", "-j", path], check=True, timeout=60)
    assert seen(rig, "vm0", "vm1") == [CUT, CUT]
    # So the saved state has these calls just as release 0.1.0 wrote them.
    assert (
        rig.rpc("framework_get_config", name="vhost_blk") == OLD_CONFIG["subsystems"][1]["config"]
    )
    rig.crash()
    rig.export("vm2", rig.bdev(LONG[2]))
    assert [serial == CUT for serial in seen(rig, "vm0", "vm1", "vm2")] == [True, True, False]


def test_a_chosen_serial_is_refused_if_another_bdev_shows_it(rig):
    rig.serve("vm0", serial=UUID[:20], readonly=True)
    rig.export("twin", "vm0-disk", serial=UUID[:20], readonly=True)
    rig.export("plain", rig.bdev("data"))
    other = rig.bdev("other")
    for serial, holder in ((UUID[:20], "vm0"), ("data", "plain")):
        with refused(-EEXIST, f"'{holder}' shows the serial", "keep_serial"):
            rig.export("vm1", other, serial=serial)
    rig.export("vm1", other, serial="data", keep_serial=True)
    assert seen(rig, "vm0", "twin", "vm1") == [UUID[:20], UUID[:20], "data"]


@pytest.mark.parametrize("serial", ["", UUID, "tab\t", "é", " a", "a "])
def test_a_serial_that_a_guest_cannot_show_as_it_is_is_refused(rig, serial):
    with refused(INVALID_PARAMS, "serial"):
        rig.serve(serial=serial)
    assert rig.rpc("vhost_get_controllers") == []


def test_a_volume_keeps_its_serial_when_it_and_its_store_are_renamed(start_rig, tmp_path):
    rig = start_rig("--state-dir", tmp_path / "state")
    rig.rpc("bdev_lvol_create_lvstore", bdev_name=rig.bdev("d", "aio", 64 * MIB), lvs_name="pool")
    uuid = rig.rpc("bdev_lvol_create", lvs_name="pool", lvol_name="a", size_in_mib=4)
    rig.export("vm0", "pool/a")
    rig.rpc("bdev_lvol_rename", old_name="pool/a", new_name="b")
    rig.rpc("bdev_lvol_rename_lvstore", old_name="pool", new_name="tank")
    rig.crash()
    assert seen(rig, "vm0") == [uuid[:20]]


def test_a_lun_shows_its_chosen_serial_in_both_pages(start_rig, tmp_path):
    rig = start_rig("--state-dir", tmp_path / "state")
    scsi = ScsiRig(rig)
    scsi.create()
    scsi.add(rig.bdev("a"), serial=UUID)
    scsi.add(rig.bdev("b"), 1, serial="odd")
    with refused(-EEXIST, "shows the serial"):
        scsi.add(rig.bdev("c"), 2, serial=UUID)
    with refused(INVALID_PARAMS, "from 1 to 36"):
        scsi.add("c", 2, serial=UUID + "0")
    rig.crash()
    initiator = scsi.connect()
    targets = rig.controller()["backend_specific"]["scsi"]
    assert [target["luns"][0]["serial"] for target in targets] == [UUID, "odd"]
    for target, serial in enumerate((UUID.encode(), b"odd")):
        pages = {page: initiator.ask(inquiry(page), 255, at=(target, 0)) for page in (0x80, 0x83)}
        assert pages[0x80] == bytes([0, 0x80, 0, len(serial)]) + serial
        rest, designators = pages[0x83][4:], {}
        while rest:
            designators[rest[1] & 0xF], rest = rest[4 : 4 + rest[3]], rest[4 + rest[3] :]
        assert designators.keys() == {1, 3, 4}
        assert designators[1] == b"Ringway " + serial
