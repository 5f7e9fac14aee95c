"""Which disks show SPDK's names. slow/test_guest.py has the names themselves."""

import json

import pytest

from from_spdk.recorded import facts
from support.rig import INVALID_PARAMS, ONE_CORE, refused
from support.scsi import Initiator, inquiry

TUNING = {"method": "accel_set_options", "params": {"task_count": 2048}}
NULL = {"method": "bdev_null_create", "params": {"name": "a", "num_blocks": 8, "block_size": 512}}
SCSI = {"method": "vhost_create_scsi_controller", "params": {"ctrlr": "s"}}
LUN = {"ctrlr": "s", "scsi_target_num": 0, "bdev_name": "a"}
SPDK, RINGWAY = b"INTEL   ", b"Ringway "


def vendor(rig, target=0):
    initiator = rig.adopt(Initiator(rig.daemon.socket("s"))).open()
    data = initiator.ask(bytes([0x12, 0, 0, 0, 36, 0]), 36, at=(target, 0))
    rig.disconnect()
    rig.wait_sessions(0, "s")
    return data[8:16]


@pytest.mark.parametrize(
    ("tuning", "flag", "given", "expected"),
    [
        (False, None, None, RINGWAY),
        (True, None, None, SPDK),
        (True, "ringway", None, RINGWAY),
        (False, "spdk", None, SPDK),
        (False, None, "spdk", SPDK),
        (True, "spdk", "ringway", RINGWAY),
    ],
)
def test_a_disk_of_a_file_keeps_its_identity(start_rig, tmp_path, tuning, flag, given, expected):
    lun = LUN | ({"identity": given} if given else {})
    calls = [
        *[TUNING] * tuning,
        NULL,
        SCSI,
        {"method": "vhost_scsi_controller_add_target", "params": lun},
    ]
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"subsystems": [{"subsystem": "all", "config": calls}]}))
    state = *ONE_CORE, "--state-dir", tmp_path / "state"
    rig = start_rig(*state, "-c", path, *(["--disk-identity", flag] if flag else []))
    assert vendor(rig) == expected
    rig.daemon.restart(*state, "--disk-identity", "ringway" if expected == SPDK else "spdk")
    assert vendor(rig) == expected


def test_spdk_s_tuning_counts_for_its_own_connection(start_rig):
    rig = start_rig(*ONE_CORE)
    for call in (TUNING, NULL, SCSI):
        rig.rpc(call["method"], **call["params"])
    rig.rpc("vhost_scsi_controller_add_target", **LUN)
    rig.daemon.client.close()
    rig.daemon.client.vhost_scsi_controller_add_target("s", 1, rig.bdev("b"))
    assert [vendor(rig, 0), vendor(rig, 1)] == [SPDK, RINGWAY]
    with refused(INVALID_PARAMS, "identity"):
        rig.daemon.client.vhost_scsi_controller_add_target("s", 2, rig.bdev("c"), identity="intel")


def test_a_script_s_disk_of_an_imported_volume(host):
    host.put("host")
    host.bring()
    host.client.bdev_lvol_create("pool", "new", 1)
    host.client.vhost_create_scsi_controller("s")
    for target, name in enumerate(["data", "new"]):
        host.client.vhost_scsi_controller_add_target("s", target, f"pool/{name}")
    assert [vendor(host.rig, 0), vendor(host.rig, 1)] == [SPDK, RINGWAY]

    # As `apply` makes a LUN anew.
    lun = host.rig.controller("s")["backend_specific"]["scsi"][0]["luns"][0]
    host.client.vhost_scsi_controller_remove_target("s", 0)
    again = {"serial": lun["serial"], "keep_serial": True}
    host.client.vhost_scsi_controller_add_target("s", 0, "pool/data", **again)
    initiator = host.rig.adopt(Initiator(host.daemon.socket("s"))).open()
    page = initiator.ask(inquiry(0x83), 255)
    assert page[4:76].hex() == facts("host")["seen"]["data"]["identity"][-1]


def test_blk_serials_stay_spdk_s_even_where_they_clash(start_rig):
    rig = start_rig(*ONE_CORE, "--disk-identity", "spdk")
    for ctrlr in ("vm0", "vm1"):
        rig.export(ctrlr, rig.bdev(f"customer-database-disk-{ctrlr}"))
        assert (
            rig.controller(ctrlr)["backend_specific"]["block"]["serial"] == "customer-database-di"
        )
