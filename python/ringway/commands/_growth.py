"""Finds out whether running guests have learnt that their disks have grown."""

import time
from collections.abc import Iterator

from ringway.client import Client
from ringway.commands._output import echo
from ringway.results import Controller, served_by

#: A front end answers the notice by reading the new size, which takes it a moment.
TIMEOUT = 2.0
_POLL = 0.02
_VIRTIO_SCSI_F_CHANGE = 1 << 2


def _untold(disk: Controller) -> Iterator[str]:
    """A guest whose driver has yet to start reads the size then."""
    if disk["absent_holders"]:
        yield "its VM has yet to reconnect, and is told then"
    for session in disk["sessions"]:
        if "block" not in disk["backend_specific"]:
            if session["started"] and not session.get("features", -1) & _VIRTIO_SCSI_F_CHANGE:
                yield "its driver takes no events; rescan the disk in the guest"
        elif session.get("has_read_config", True):
            continue
        elif session["started"]:
            yield "its VM has not taken the notice; restart the VM, or attach the disk again"
        else:
            yield "its VM is paused or not using the disk, and is told when it starts to"


def report_untold(client: Client, bdev: str) -> list[str]:
    """Warns of each disk whose guest does not know the bdev's size, and returns their names."""
    name, deadline = client.bdev_get_bdevs(bdev)[0]["name"], time.monotonic() + TIMEOUT
    while True:
        disks = [disk for disk in client.vhost_get_controllers() if name in served_by(disk)]
        may_answer = any(
            "block" in disk["backend_specific"]
            and session["started"]
            and not session.get("has_read_config", True)
            for disk in disks
            for session in disk["sessions"]
        )
        if not may_answer or time.monotonic() > deadline:
            break
        time.sleep(_POLL)
    untold = {disk["ctrlr"]: why for disk in disks for why in _untold(disk)}
    for disk, why in untold.items():
        echo(f"Warning: the guest of disk '{disk}' still sees the old size: {why}.", err=True)
    return list(untold)
