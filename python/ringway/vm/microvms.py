"""The settings of Cloud Hypervisor and Firecracker, which take vhost-user-blk disks only."""

import re
from collections.abc import Sequence
from typing import Any

from ringway.units import MIB
from ringway.vm.arguments import identifier
from ringway.vm.device import Device, VmError

SECTOR_BYTES = 512


def check_devices(devices: Sequence[Device], monitor: str) -> None:
    for device in devices:
        if device.scsi:
            raise VmError(f"{monitor} has no SCSI; serve '{device.name}' as a blk disk")
        if device.listens:
            raise VmError(
                f"{monitor} cannot listen for a disk; create '{device.name}' without --connect-to"
            )


def cloud_hypervisor_config(
    devices: Sequence[Device], memory_bytes: int | None, hugepages: bool
) -> dict[str, Any]:
    """Those members of the API's VmConfig. Each of `disks` also suits vm.add-disk."""
    check_devices(devices, "Cloud Hypervisor")
    disks = []
    for device in devices:
        disk = {"id": identifier(device), "vhost_user": True, "vhost_socket": device.socket}
        queues = {"num_queues": device.queues, "queue_size": device.queue_size}
        disks.append(disk | {key: value for key, value in queues.items() if value})
    if memory_bytes is None:
        return {"disks": disks}
    memory = {"size": memory_bytes, "shared": True} | ({"hugepages": True} if hugepages else {})
    return {"memory": memory, "disks": disks}


def _option(key: str, value: Any) -> str:
    text = "on" if value is True else str(value)
    # Its parser splits at commas, pairs brackets and trims spaces, but not within quotes.
    if re.search(r'[,\[\]"\s]', text):
        text = '"' + text.replace('"', '""') + '"'
    return f"{'socket' if key == 'vhost_socket' else key}={text}"


def cloud_hypervisor_arguments(config: dict[str, Any]) -> list[str]:
    """The command line that says the same as cloud_hypervisor_config()."""

    def options(settings: dict[str, Any]) -> str:
        return ",".join(_option(key, value) for key, value in settings.items())

    words = []
    if memory := config.get("memory"):
        words += ["--memory", options(memory | {"size": f"{memory['size'] // MIB}M"})]
    # Older releases take --disk only once.
    return [*words, "--disk", *map(options, config["disks"])]


def firecracker_drives(
    devices: Sequence[Device], block_sizes: Sequence[int], root: bool
) -> list[dict[str, Any]]:
    """For the configuration file, or each for PUT /drives/ID. `root` makes the first the root."""
    check_devices(devices, "Firecracker")
    for device, block_size in zip(devices, block_sizes, strict=True):
        if block_size != SECTOR_BYTES:
            raise VmError(
                f"disk '{device.name}' has blocks of {block_size} bytes, which Firecracker does "
                "not tell its guest, so small requests would fail; give it a bdev or a volume "
                "with --block-size 512"
            )
    return [
        {
            "drive_id": re.sub(r"\W", "_", identifier(device)),
            "is_root_device": root and device is devices[0],
            # Otherwise it hides flushes from the guest, and the daemon makes each write durable.
            "cache_type": "Writeback",
            "socket": device.socket,
        }
        for device in devices
    ]
