"""A Linux guest on a clone, while snapshots come and go and the daemon is killed."""

import hashlib
import json
import os

from guest.rig import MIB, Export, GuestDisk, booted, iostat, sparse_file
from ringway.commands._growth import report_untold
from ringway_vm import Disk
from ringway_vm.fio import Fio
from support.waiting import wait_until


def test_a_guest_runs_on_a_clone_while_snapshots_are_taken(daemon, tmp_path):
    client, golden = daemon.client, os.urandom(4 * MIB)
    client.bdev_uring_create("base", sparse_file(tmp_path / "base", 256), block_size=4096)
    client.bdev_lvol_create_lvstore("base", "pool", cluster_sz=128 << 10)
    client.bdev_lvol_start_import("pool", "golden", 16 * MIB)
    client.bdev_lvol_write("pool/golden", 0, golden)
    client.bdev_lvol_finish_import("pool/golden")
    client.bdev_lvol_set_read_only("pool/golden")
    client.bdev_lvol_clone("pool/golden", "vm")
    client.vhost_create_blk_controller("vm", "pool/vm")
    client.bdev_lvol_create("pool", "small", 4, thin_provision=True, block_size=512)
    client.vhost_create_blk_controller("small", "pool/small")
    saved = [
        {"subsystem": name, "config": client.framework_get_config(name)}
        for name in ("bdev", "vhost_blk")
    ]
    (tmp_path / "config").write_text(json.dumps({"subsystems": saved}))
    daemon.args = ("-c", tmp_path / "config")
    export = Export("pool/vm", Disk(daemon.socket("vm"), queues=2))
    small = Export("pool/small", Disk(daemon.socket("small"), queues=2))

    def written():
        (volume,) = (each for each in client.bdev_lvol_get_lvols() if each["name"] == "vm")
        return volume["num_written_clusters"]

    with booted([export, small]) as guest:
        sectors = GuestDisk(guest, small)
        assert sectors.attribute("queue/logical_block_size") == "512"
        assert sectors.attribute("queue/physical_block_size") == "4096"
        sectors.verify(size_mib=1, bsrange="512-8k")

        disk = GuestDisk(guest, export)
        first = guest.run(f"dd if={disk.path} iflag=direct bs=1M count=1 | md5sum").stdout
        assert first.split()[0] == hashlib.md5(golden[:MIB]).hexdigest()

        fio = Fio(guest, disk.path, size_mib=8, verify_backlog=64, time_based=1, runtime=600)
        snapshots = {"golden": golden}
        for turn in range(8):
            wait_until(lambda: written() >= 16, "the guest to write")
            client.bdev_lvol_snapshot("pool/vm", f"s{turn}")
            snapshots[f"s{turn}"] = client.bdev_lvol_read(f"pool/s{turn}", 0, 4 * MIB)
            if turn % 3 == 2:
                client.bdev_lvol_delete(f"pool/s{turn - 1}")
                del snapshots[f"s{turn - 1}"]
            if turn == 4:
                daemon.kill()
                daemon.start()
        wait_until(lambda: iostat(daemon, export)["num_read_ops"] > 256, "the guest to verify")
        assert fio.stop().verified_bytes > 0
        for name, data in snapshots.items():
            assert client.bdev_lvol_read(f"pool/{name}", 0, 4 * MIB) == data

        client.bdev_lvol_resize("pool/vm", 24)
        wait_until(lambda: not report_untold(client, "pool/vm"), "QEMU to read the new size")
        wait_until(lambda: disk.size() == 24 * MIB, "the guest to see the growth")
        before = written()
        disk.verify(size_mib=2, offset_mib=22)
        assert written() == before + 16
        guest.run(f"blkdiscard -o {22 * MIB} {disk.path}")
        assert written() == before

        # One unit, as the guest was told, over the golden image's data.
        unit = int(disk.attribute("queue/discard_granularity"))
        place = f"of={disk.path} oflag=direct bs={unit} seek=1 count=1"
        guest.run(f"dd if=/dev/urandom {place}")
        free = client.bdev_lvol_get_lvstores()[0]["free_clusters"]
        guest.run(f"blkdiscard -o {unit} -l {unit} {disk.path}")
        assert client.bdev_lvol_get_lvstores()[0]["free_clusters"] == free + 1
        guest.run(
            f"dd if={disk.path} iflag=direct bs={unit} skip=1 count=1 | cmp -n {unit} - /dev/zero"
        )
