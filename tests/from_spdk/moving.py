"""A host with one guest, which first lives on SPDK and then moves as docs/from-spdk.md says."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from from_spdk.peer import running_spdk
from ringway_vm import Disk, Guest, Machine, ScsiController
from support.daemon import ROOT
from support.waiting import DEADLINE

# An operator's script.
SET_UP = """
bdev_aio_create old.img old 512
bdev_lvol_create_lvstore old lvs
bdev_lvol_create -l lvs -t root 16
bdev_lvol_create -l lvs data 8
bdev_lvol_create -l lvs -t logs 8
bdev_malloc_create -b a-bdev-with-a-name-of-over-32-bytes- 8 512
bdev_split_create -s 3 a-bdev-with-a-name-of-over-32-bytes- 5
bdev_null_create short 8 512
bdev_set_qos_limit lvs/data --rw-ios-per-sec 20000
bdev_enable_histogram --histogram -o read old
vhost_create_blk_controller vm.root lvs/root
vhost_create_blk_controller vm.short short
vhost_create_scsi_controller vm.scsi
vhost_scsi_controller_add_target vm.scsi 0 lvs/data
vhost_scsi_controller_add_target vm.scsi 1 lvs/logs
vhost_scsi_controller_add_target vm.scsi 3 a-bdev-with-a-name-of-over-32-bytes-p1
"""
UDEV = """
export SYSTEMD_IGNORE_CHROOT=1
mkdir -p /run/udev
/lib/systemd/systemd-udevd --daemon --resolve-names=never 2>/dev/null
udevadm trigger --action=add --settle /sys/class/block/[sv]d?
"""
FILL = """
mkfs.ext4 -q -O ^has_journal -E nodiscard {0}
mount {0} /mnt; yes {1} | head -c 300000 > /mnt/{1} || true; umount /mnt
"""


def manual(title):
    """The commands of one step."""
    page = (ROOT / "docs" / "from-spdk.md").read_text()
    step = re.search(rf"^### \d\. {title}\n.*?```sh\n(.*?)```", page, re.MULTILINE | re.DOTALL)
    return step[1].replace("/dev/nvme0n1", "old.img").replace("/dev/nvme1n1", "$PWD/new.img")


def shell(script, folder, rpc_socket):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "RINGWAY_SOCKET": str(rpc_socket),
    }
    prelude = 'spdk-rpc() { command spdk-rpc -s "$RINGWAY_SOCKET" "$@"; }\n'
    run = subprocess.run(
        ["bash", "-ec", prelude + script],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=4 * DEADLINE,
        check=False,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@contextmanager
def booted(target):
    """Gives the guest, and its disks' paths."""
    root, short = Disk(target.socket("vm.root")), Disk(target.socket("vm.short"))
    scsi = ScsiController(target.socket("vm.scsi"))
    with Guest(Machine(disks=[root, short, scsi], modules=["ext4"])) as guest:
        luns = {"data": 0, "logs": 1, "part": 3}
        devices = {name: guest.scsi_device(scsi, number) for name, number in luns.items()}
        yield guest, devices | {"root": guest.device(root), "short": guest.device(short)}


def observe(guest, devices):
    """For each disk: its names, all that udev's rules could make others of, and its data."""
    guest.run(UDEV, timeout=120)
    seen = {}
    for name, path in devices.items():
        here = f"/sys/class/block/{Path(path).name}"
        links = guest.run(f"find /dev/disk/by-id -lname '*/{Path(path).name}' -printf '%f\\n'")
        seen[name] = {"by-id": sorted(links.stdout.split())}
        seen[name]["size"] = guest.run(f"cat {here}/size {here}/queue/logical_block_size").stdout
        if path.startswith("/dev/sd"):
            # Bytes 4 to 75 of page 0x83 are the designators of the logical unit.
            pages = f"""cd {here}/device; cat vendor model rev; od -An -tx1 vpd_pg80 | tr -d ' \\n'
                echo; od -An -tx1 -v -j4 -N72 vpd_pg83 | tr -d ' \\n'"""
            seen[name]["identity"] = guest.run(pages).stdout.splitlines()
        if name in ("root", "data", "logs"):
            seen[name]["sum"] = guest.run(f"dd if={path} bs=1M iflag=direct | cksum").stdout
    return seen


def live_on_spdk(folder):
    """Leaves old.img and spdk.json, after the manual's first step. Returns what the guest saw."""
    (folder / "old.img").write_bytes(b"")
    os.truncate(folder / "old.img", 64 << 20)
    with running_spdk(folder) as spdk:
        shell(f"spdk-rpc <<E{SET_UP}E", folder, spdk.rpc_socket)
        with booted(spdk) as (guest, devices):
            for name in ("root", "data", "logs"):
                guest.run(FILL.format(devices[name], name))
            spdk.rpc("bdev_lvol_snapshot", lvol_name="lvs/root", snapshot_name="golden")
            spdk.rpc("bdev_lvol_clone", snapshot_name="lvs/golden", clone_name="spare")
            guest.run(f"mount {devices['root']} /mnt; echo later > /mnt/later; umount /mnt")
            seen = observe(guest, devices)
        shell(manual("Save the configuration, and stop SPDK"), folder, spdk.rpc_socket)
        assert spdk.process.wait(DEADLINE) == 0
    return seen
