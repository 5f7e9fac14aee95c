"""Run in a guest with vhost_scsi: the kernel takes each layout's targets, and they go again."""

import fcntl
import os
import re
import struct
import sys
from pathlib import Path

from ringway.bench.kernel_peer import CONFIG, DEVICE, VhostScsi
from ringway.bench.work import MIB, NULL, RAM, Layout, Storage

VHOST_SET_OWNER, VHOST_SET_MEM_TABLE, VHOST_SCSI_SET_ENDPOINT = 0xAF01, 0x4008AF03, 0x40E8AF40

before = sorted(CONFIG.rglob("*"))
for storage in (NULL, RAM, Storage("file", sys.argv[1], size_bytes=32 * MIB)):
    layout = Layout((storage,), disk_mib=8)
    with VhostScsi(VhostScsi.locate(), [0]) as target:
        target.serve(layout)
        assert len(list(CONFIG.glob("vhost/naa.*/tpgt_1/lun/lun_0/disk"))) == 2
        for vm in range(2):
            name = re.search(r"wwpn=([^,]+)", target.guest_arguments(layout, vm)[1])[1]
            device = os.open(DEVICE, os.O_RDWR)
            fcntl.ioctl(device, VHOST_SET_OWNER)
            fcntl.ioctl(device, VHOST_SET_MEM_TABLE, bytes(8))
            fcntl.ioctl(
                device, VHOST_SCSI_SET_ENDPOINT, struct.pack("i224sHH", 1, name.encode(), 0, 0)
            )
            assert Path(CONFIG, "vhost", name, "tpgt_1/nexus").read_text().strip() == name
            os.close(device)
    assert sorted(CONFIG.rglob("*")) == before
