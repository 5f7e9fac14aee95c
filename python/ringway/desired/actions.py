"""Makes, changes and removes one object of any kind. `apply` and the verbs both go through here."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from ringway.client import Client
from ringway.desired.kinds import Removal
from ringway.desired.kinds._storage import Storage
from ringway.desired.model import Item
from ringway.desired.naming import daemon_name
from ringway.errors import unless_absent

# The daemon tries what is missing once a second.
RETURN_TIMEOUT_MS = 5000


def _for_daemon(client: Client, item: Item) -> Item:
    return item.with_bdevs(partial(daemon_name, client))


def prepare(client: Client, item: Item, is_missing: bool) -> None:
    item.backend.prepare(item.own)
    if is_missing:
        with unless_absent():
            client.bdev_get_bdevs(item.name, timeout=RETURN_TIMEOUT_MS)


def create(client: Client, item: Item) -> None:
    item.rules.create(client, _for_daemon(client, item))


def update(client: Client, item: Item, keys: Collection[str]) -> None:
    """Change these settings, which can be changed under a running guest."""
    item.rules.update(client, _for_daemon(client, item), keys)


def grow(client: Client, item: Item) -> None:
    """Grow a bdev or a volume, and the stores on it."""
    update(client, item, ["size"])


def restore(client: Client, found: Item) -> None:
    """Make an object again as it was found. A SCSI controller has yet to be started."""
    settings = {key: field.default for key, field in found.fields.items()} | found.settings
    if found.kind == "bdev" and found.backend.location(found.own) and "size" in settings:
        settings["size"] = None
    create(client, replace(found, settings=settings))


def withdraw(client: Client, item: Item) -> None:
    """Take back an object that was just made or opened, with the stores that were found on it."""
    item.rules.withdraw(client, _for_daemon(client, item))


def check_unused(client: Client, item: Item, force: bool = False) -> None:
    """Refuse if anything is on its bdevs. `force` overlooks disks and lazy volumes."""
    if isinstance(item.rules, Storage):
        item.rules.check_unused(client, item, force)


def forget(client: Client, item: Item) -> None:
    """Give up something missing. It may have gone already, with what it was on."""
    with unless_absent():
        item.rules.forget(client, item)


def remove(client: Client, item: Item, unplug: bool = False, force: bool = False) -> None:
    """Remove an object that the daemon has. Removal explains the flags."""
    item.rules.remove(client, _for_daemon(client, item), Removal(unplug, force))
