"""Who would miss a disk: a VM that has it or is to come back to it, or a domain that names it."""

from collections.abc import Mapping
from typing import Any

from ringway.desired.model import Item
from ringway.vm.census import Census, Mention


def running_vm(controller: Mapping[str, Any]) -> str | None:
    """Says which VM holds a disk, from its facts or its entry in vhost_get_controllers."""
    if controller.get("sessions"):
        return "a VM is connected"
    for holder in controller.get("absent_holders", []):
        return f"a VM (process {holder['pid']}) has yet to reconnect"
    return None


def domains(disk: Item, census: Census) -> list[Mention]:
    """A missing disk has no socket, so the path that it would have, or its name, stands in."""
    chosen = disk.settings["connect_to"] or disk.settings.get("socket")
    return census.of(disk.facts.get("socket") or chosen or disk.name)
