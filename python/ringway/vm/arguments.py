"""QEMU's command line."""

import hashlib
import re

from ringway.qemu import Qemu
from ringway.units import MIB
from ringway.vm.device import Device


def identifier(device: Device) -> str:
    """QEMU's ids have a small alphabet. These differ for each socket, from any run or daemon."""
    plain = re.sub(r"[^A-Za-z0-9_.-]", "_", device.name)[:40]
    return f"ringway-{plain}-{hashlib.sha256(device.socket.encode()).hexdigest()[:8]}"


def memory_arguments(size_bytes: int, hugepages: bool) -> list[str]:
    size = f"{size_bytes // MIB}M"
    backend = f"memory-backend-memfd,id=ringway-ram,size={size},share=on"
    if hugepages:
        backend += ",hugetlb=on,prealloc=on"
    return ["-m", size, "-object", backend, "-machine", "memory-backend=ringway-ram"]


def device_arguments(
    device: Device, qemu: Qemu, *, boot_index: int | None = None, slot: int | None = None
) -> list[str]:
    name = identifier(device)
    chardev = ["socket", f"id={name}-socket", f"path={device.socket.replace(',', ',,')}"]
    if device.listens:
        chardev.append("server=on")
    elif not device.scsi or qemu.reconnects_scsi:
        chardev.append(qemu.reconnect_option)
    properties = {
        "id": name,
        "chardev": f"{name}-socket",
        "num_queues" if device.scsi else "num-queues": device.queues,
        "virtqueue_size" if device.scsi else "queue-size": device.queue_size,
        "packed": "on" if device.packed else None,
        "addr": slot and f"{slot:#x}",
        "bootindex": boot_index,
        "boot_tpgt": device.first_target if boot_index is not None and device.scsi else None,
    }
    options = [f"{key}={value}" for key, value in properties.items() if value is not None]
    driver = "vhost-user-scsi-pci" if device.scsi else "vhost-user-blk-pci"
    return ["-chardev", ",".join(chardev), "-device", ",".join([driver, *options])]


def parse_options(text: str) -> dict[str, str]:
    """Read one of QEMU's lists, in which two commas stand for one. A lone word maps to ""."""
    pairs = (part.partition("=") for part in re.findall(r"(?:[^,]|,,)+", text))
    return {key: value.replace(",,", ",") for key, _, value in pairs}
