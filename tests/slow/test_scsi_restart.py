"""A SCSI guest rides through restarts of the daemon. QEMU reconnects SCSI only from 8.2 on."""

import json
import re

from guest.rig import sparse_file
from ringway_vm import Guest, Machine, ScsiController
from ringway_vm.fio import Fio
from support.waiting import DEADLINE, wait_until

# The load writes no block twice, so that a lost write cannot hide. It must not run out of disk.
LOAD_MIB = 4096
BACKLOG = 64
RESTARTS = 3
RING_PACKED = 34
COMPLAINT = re.compile(r"error, dev sd|is not a head|out of range|BUG:|WARNING:")


def write_config(folder, packed):
    file = sparse_file(folder / "disk", LOAD_MIB)
    calls = {
        "bdev_uring_create": {"name": "base", "filename": str(file), "block_size": 512},
        "test_fault_create": {"name": "disk", "base_bdev": "base"},
        "vhost_create_scsi_controller": {"ctrlr": "vm", "packed_ring": packed, "delay": True},
        "vhost_scsi_controller_add_target": {
            "ctrlr": "vm",
            "scsi_target_num": 0,
            "bdev_name": "disk",
        },
        "vhost_start_scsi_controller": {"ctrlr": "vm"},
    }
    config = [{"method": method, "params": params} for method, params in calls.items()]
    path = folder / "config.json"
    path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": config}]}))
    return path


def test_restarts_under_load(start_daemon, tmp_path, packed):
    daemon = start_daemon("-c", write_config(tmp_path, packed))
    controller = ScsiController(daemon.socket("vm"), 2, packed=packed, reconnect=True)

    def progress():
        def writes():
            assert fio.job.running(), fio.job.wait()
            return daemon.rpc("bdev_get_iostat", name="disk")["bdevs"][0]["num_write_ops"]

        goal = writes() + 8 * BACKLOG
        wait_until(lambda: writes() > goal, "fio to make progress")

    with Guest(Machine(disks=[controller])) as guest:
        device = guest.scsi_device(controller)
        sysfs = device.replace("/dev/", "/sys/block/")
        features = guest.run(f"cat {sysfs}/device/../../../features").stdout
        assert features[RING_PACKED] == str(int(packed))
        # A lost request must hang. Otherwise Linux would abort it, and send it again.
        guest.run(f"echo 3600 >{sysfs}/device/timeout")

        fio = Fio(guest, device, size_mib=LOAD_MIB, verify_backlog=BACKLOG)
        progress()
        for _ in range(RESTARTS):
            daemon.restart()
            progress()
            daemon.rpc("test_fault_set", name="disk", hold=["write"])
            wait_until(lambda: daemon.rpc("test_fault_get", name="disk")["held"], "a held write")
            daemon.kill()
            daemon.start()
            progress()
        assert fio.stop(DEADLINE).verified_bytes
        assert guest.run(f"cat {sysfs}/inflight").stdout.split() == ["0", "0"]
        assert "resubmitting" in daemon.log()
        assert not COMPLAINT.search(guest.console()), guest.console()
    (tmp_path / "disk").unlink()
