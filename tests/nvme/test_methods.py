"""Attaching, describing and saving drives, and following their namespaces."""

import errno
import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from nvme.simulated import BLOCKS, Bay
from ringway.cli import main
from support.daemon import BUILD, ROOT, built
from support.rig import CPUS, INVALID_PARAMS, refused
from support.waiting import wait_until

REFUSED_FORMATS = {
    "8 bytes of metadata": {"metadata_bytes": 8},
    "protection information of type 1": {"metadata_bytes": 8, "protection": 1},
    "it is zoned": {"zoned": 1},
    "blocks of 2^8 bytes": {"block_shift": 8},
    "blocks of 2^17 bytes": {"block_shift": 17},
}


def test_attach_describe_and_detach(bay):
    drive = bay.plug(
        [{"blocks": 64, "guid": 0x44332211}, {"nsid": 3, "blocks": 8, "block_shift": 12}]
    )
    assert bay.client.bdev_nvme_attach_controller("Nvme0", "1:0.0") == ["Nvme0n1", "Nvme0n3"]
    first, third = bay.rig.describe("Nvme0n1"), bay.rig.describe("Nvme0n3")
    assert (first["product_name"], first["uuid"][:9]) == ("NVMe disk", "11223344-")
    assert (third["block_size"], third["num_blocks"]) == (4096, 8)
    assert third["driver_specific"]["nvme"][0]["ns_data"] == {"id": 3}
    trid = {"trtype": "PCIe", "traddr": drive.address}
    assert drive.info()["ctrlrs"] == [{"state": "enabled", "trid": trid, "cntlid": 7, "numa_id": 0}]
    assert drive.info()["serial_number"] == "SIM0"

    for name, address in [("Nvme0", "0000:09:00.0"), ("other", drive.address)]:
        with refused(-errno.EEXIST, "already"):
            bay.client.bdev_nvme_attach_controller(name, address)
    with refused(-errno.ENODEV, "not 0000:09:00.0"):
        bay.rig.rpc("bdev_nvme_detach_controller", name="Nvme0", traddr="09:00.0")
    bay.client.bdev_nvme_detach_controller("Nvme0")
    assert (drive["shutdowns"], drive["is_open"], bay.rig.bdev_names()) == (1, 0, [])
    with refused(-errno.ENODEV, "Nvme0"):
        bay.client.bdev_nvme_reset_controller("Nvme0")


@pytest.mark.parametrize(
    ("method", "params", "words"),
    [
        ("attach_controller", {"trtype": "rdma"}, "only PCIe"),
        ("attach_controller", {"traddr": "../../x"}, "not a PCI address"),
        ("attach_controller", {"traddr": "01:20.0"}, "not a PCI address"),
        ("attach_controller", {"prchk_guard": True}, "prchk_guard"),
        ("attach_controller", {"quirks": ["no_sgl", "slow"]}, "no_write_zeroes"),
        ("attach_controller", {"quirks": "no_sgl"}, "must be a list"),
        ("attach_controller", {"serial_number": "S" * 21}, "at most 20"),
        ("attach_controller", {"record": {"namespaces": 1}}, "'record'"),
        ("attach_controller", {"record": {"namespaces": [{"nsid": 1}]}}, "uuid"),
        ("set_options", {"action_on_timeout": "panic"}, "abort, reset or none"),
        ("set_options", {"timeout_us": 5}, "from 1000"),
        ("set_options", {"bdev_retry_count": -2}, "from -1"),
        ("set_options", {"timeout_ms": 5}, "timeout_ms"),
    ],
)
def test_bad_parameters(bay, method, params, words):
    if method == "attach_controller":
        params = {"name": "Nvme0", "trtype": "pcie", "traddr": bay.plug().address} | params
    with refused(INVALID_PARAMS, words):
        bay.rig.rpc(f"bdev_nvme_{method}", **params)
    assert bay.client.framework_get_config("bdev") == []


@pytest.mark.parametrize("words", REFUSED_FORMATS)
def test_format_is_refused_by_name(bay, words):
    drive = bay.plug([{"blocks": 8} | REFUSED_FORMATS[words]])
    with refused(-errno.ENOTSUP, words):
        drive.attach()
    drive.set([{"nsid": 2, "blocks": 8}])
    assert drive.attach() == ["Nvme0n2"]
    assert words in drive.info()["namespaces"][0]["refused"]


def test_failed_attach_leaves_nothing(bay):
    drive = bay.plug([{"blocks": 8}, {"blocks": 8}], never_ready=1)
    with refused(-errno.ETIMEDOUT, "starting the controller"):
        drive.attach()
    drive.set(never_ready=0)
    bay.rig.bdev("Nvme0n2")
    with refused(-errno.EEXIST, "Nvme0n2"):
        drive.attach()
    assert (bay.rig.bdev_names(), drive["is_open"]) == (["Nvme0n2"], 0)


def test_detach_is_refused_under_a_vm_on_any_namespace(bay):
    bay.plug([{"blocks": 8}, {"blocks": 64}]).attach()
    bay.rig.export("vm0", "Nvme0n2")
    disk = bay.rig.connect()
    with refused(-errno.EBUSY, "vm0", "force"):
        bay.client.bdev_nvme_detach_controller("Nvme0")
    assert bay.rig.bdev_names() == ["Nvme0n1", "Nvme0n2"]
    disk.verify()
    bay.rig.disconnect()
    bay.rig.wait_sessions(0)
    bay.client.bdev_nvme_detach_controller("Nvme0")
    assert bay.rig.bdev_names() == []


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
def test_too_few_queues(start_rig):
    bay = Bay(start_rig("-m", f"[{CPUS[0]},{CPUS[1]}]"))
    with refused(-errno.ENOSPC, "1 I/O queues", "2 reactors"):
        bay.plug(io_queues=1).attach()
    bay.clear()


def test_bdevs_follow_the_namespaces(bay):
    drive = bay.plug()
    disk = drive.connect()
    drive.set([{"blocks": 2 * BLOCKS}])
    wait_until(lambda: disk.geometry().capacity == 2 * BLOCKS, "the disk to grow")
    disk.verify(2 * BLOCKS - 8)
    drive.set([{"nsid": 2, "blocks": 8}])
    wait_until(lambda: bay.rig.bdev_names() == ["Nvme0n1", "Nvme0n2"], "a new bdev")
    drive.set([{"blocks": 0}])
    wait_until(lambda: bay.rig.bdev_names() == ["Nvme0n2"], "a bdev to go")
    info = drive.info()
    assert info["namespaces"] == [{"nsid": 2, "bdev": "Nvme0n2", "refused": None}]
    assert (info["namespace_changes"], info["resets"]) == (3, 0)


def test_volumes_are_found_on_attach(bay):
    drive = bay.plug()
    drive.attach()
    bay.client.bdev_lvol_create_lvstore("Nvme0n1", "pool")
    bay.rig.export("vm0", bay.client.bdev_lvol_create("pool", "disk", 2))
    disk = bay.rig.connect()
    disk.write(8, b"x" * 4096)
    with refused(-errno.EBUSY, "vm0", "force"):
        bay.client.bdev_nvme_detach_controller("Nvme0")
    disk.verify(100)
    bay.client.bdev_nvme_detach_controller("Nvme0", force=True)
    drive.attach()
    bay.rig.export("vm1", "pool/disk")
    assert bay.rig.connect("vm1").read(0, 8192) == bytes(4096) + b"x" * 4096


def test_health(bay):
    drive = bay.plug()
    drive.attach()
    for warning in (1, 4):
        drive.set(critical_warning=warning)
        line = f"critical_warning is {warning:#x}"
        wait_until(lambda line=line: line in bay.rig.daemon.log(), "a warning")
    expected = {
        "critical_warning": 4,
        "temperature_celsius": 41,
        "temperature_sensor_celsius": [50],
        "available_spare_percentage": 97,
        "available_spare_threshold_percentage": 10,
        "percentage_used": 3,
        "data_units_read": 2**63 - 1,
        "power_cycles": 1,
        "media_errors": 5,
        "model_number": "Simulated drive",
    }
    health = bay.client.bdev_nvme_get_controller_health_info("Nvme0")
    assert {key: health[key] for key in expected} == expected


def test_saved_configuration_loads(bay):
    drive = bay.plug()
    # As SPDK saves it.
    extras = dict.fromkeys(["prchk_reftag", "prchk_guard", "hdgst", "ddgst"], False) | {
        "ctrlr_loss_timeout_sec": 0,
        "hostnqn": "nqn.2014-08.org.nvmexpress:uuid:0",
        "multipath": "multipath",
        "fabrics_connect_timeout_us": 500000,
        "num_io_queues": 1024,
        "multipath_opts": {"policy": "active_passive"},
    }
    attach = {"name": "Nvme0", "trtype": "PCIe", "traddr": drive.address}
    bay.rig.rpc("bdev_nvme_attach_controller", **attach, **extras)
    bay.client.bdev_split_create("Nvme0n1", 2)
    bay.client.bdev_nvme_set_options(action_on_timeout="reset", timeout_us=5_000_000)
    saved = bay.client.framework_get_config("bdev")
    assert [saved[0]["params"]["timeout_us"], saved[1]["params"]] == [5_000_000, attach]

    bay.client.bdev_nvme_detach_controller("Nvme0")
    bay.client.bdev_nvme_set_options(action_on_timeout="none", timeout_us=1)
    assert bay.client.framework_get_config("bdev") == []
    for call in saved:
        bay.rig.rpc(call["method"], **call["params"])
    assert bay.client.framework_get_config("bdev") == saved
    assert bay.rig.bdev_names() == ["Nvme0n1", "Nvme0n1p0", "Nvme0n1p1"]


def test_apply_sets_a_drives_options(bay):
    def apply(options, status=0):
        text = f"bdevs: [{{name: Nvme0, type: nvme, address: '{drive.address}', {options}}}]"
        words = ["-s", str(bay.rig.daemon.rpc_socket), "apply", "-"]
        result = CliRunner().invoke(main, words, input=text)
        assert result.exit_code == status, result.output
        return result.output

    drive = bay.plug()
    for _ in range(2):
        apply("pin_guest_memory: true, quirks: [no_write_zeroes, no_sgl]")
    assert drive.info()["quirks"] == ["no_write_zeroes", "no_sgl"]
    assert (drive.info()["pin_guest_memory"], drive["opens"]) == (True, 1)
    assert "write one of no_write_zeroes" in apply("quirks: [slow]", status=1)
    assert "declare `serial: SIM0`" in apply("", status=1)
    apply("serial: SIM0")
    assert (drive.info()["pin_guest_memory"], drive.info()["quirks"]) == (False, [])


def test_passthrough_takes_only_generic_devices(rig):
    for path in (rig.file("plain", 4096), "/dev/null"):
        with refused(INVALID_PARAMS, "such as /dev/ng0n1"):
            rig.daemon.client.bdev_uring_cmd_create("disk", path)
    rig.bdev("ram")
    for method in (
        rig.daemon.client.bdev_uring_cmd_rescan,
        rig.daemon.client.bdev_uring_cmd_delete,
    ):
        with refused(-errno.ENODEV, "not uring_cmd"):
            method("ram")


def test_cost_of_an_io():
    """These are counts, which the machine's load does not change."""
    built(BUILD / "nvme-bench")
    command = [sys.executable, ROOT / "perf" / "nvme_cost.py", "--ios=20000", "--depth=128"]
    cost = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert 20 < cost["instructions_per_io"] <= 175
    assert cost["doorbell_writes"] == cost["doorbell_writes_seen"]
    assert cost["ios_per_doorbell_write"] >= 16
