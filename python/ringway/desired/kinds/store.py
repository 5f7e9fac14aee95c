"""Stores, which divide a bdev into volumes."""

import errno
from collections import ChainMap
from collections.abc import Collection
from typing import Any, ClassVar

from ringway.client import Client
from ringway.desired import fields, places
from ringway.desired.fields import BDEV_FIELD, Field, Fields, Settings
from ringway.desired.host import Host
from ringway.desired.kinds import Gap, Kind, Removal
from ringway.desired.model import Item, Items, Key
from ringway.errors import RefusedError, RpcError
from ringway.units import KIB, MIB, exact_size, parse_ratio

BLOCK_BYTES_MAX = 4096
ON_FULL = ("wait", "error")


def _cap(value: Any) -> float:
    return 0 if str(value).lower() == "none" else parse_ratio(value)


FIELDS: Fields = {
    "bdev": BDEV_FIELD,
    "cluster_size": Field(
        fields.power_of_two(4 * KIB, 256 * MIB), "The unit of allocation.", show=exact_size
    ),
    "on_full": Field(fields.choice(*ON_FULL), "What a write does that finds no room."),
    "max_overcommit": Field(
        _cap,
        "Refuse volumes whose sizes would be more than so many times the store's.",
        show=lambda times: times or "none",
    ),
}


def _closed_store_on(client: Client, bdev: str) -> str | None:
    try:
        return client.bdev_lvol_check_lvstore(bdev)["name"]
    except RpcError as error:
        if error.code == -errno.ENOENT:
            return None
        raise


def create_store(client: Client, item: Item, overwrite: bool, how_to_overwrite: str) -> None:
    """Format its bdev. One that holds data needs `overwrite`."""
    bdev = item.settings["bdev"]
    options = {"cluster_sz": item.settings["cluster_size"], "on_full": item.settings["on_full"]}
    try:
        client.bdev_lvol_create_lvstore(bdev, item.name, **options)
    except RpcError as error:
        if error.reason not in ("holds_data", "holds_store", "store_recorded"):
            raise
        if error.reason == "holds_store" and _closed_store_on(client, bdev) == item.name:
            raise RefusedError(
                f"bdev '{bdev}' holds a store of this name that is not open, as after a move from "
                f"another host. If no guest has had that bdev, run `ringway store open {bdev}`"
            ) from error
        if not overwrite:
            raise RefusedError(f"{error.explained()} (with {how_to_overwrite})") from error
        client.bdev_lvol_create_lvstore(bdev, item.name, force=True, **options)


def open_store(client: Client, item: Item, uuid: str) -> None:
    """Open the store that was known by this UUID, and no other."""
    if not any(store["uuid"] == uuid for store in client.bdev_lvol_get_lvstores()):
        client.call("bdev_examine", name=item.settings["bdev"], uuid=uuid, lvs_name=item.name)


class Stores(Kind):
    section = "stores"
    saved_methods = ("bdev_examine",)
    is_storage = is_stored = holds_data = True
    renaming = "in place"
    fields: ClassVar[Fields] = FIELDS

    def parse_name(self, value: Any) -> str:
        return fields.store_name(value)

    def read_call(self, host: Host, method: str, params: Settings, missing: str | None) -> None:
        if missing:
            settings = {"bdev": host.name_of(params["name"])}
            host.add(Key("store", params["lvs_name"]), settings, missing, uuid=params["uuid"])

    def read(self, host: Host) -> None:
        for store in host.client.bdev_lvol_get_lvstores():
            base = host.name_of(store["base_bdev"])
            settings = {"bdev": base, "cluster_size": store["cluster_size"]}
            settings["on_full"] = store.get("on_full", "error")
            settings["max_overcommit"] = (store.get("max_overcommit_percent") or 0) / 100
            host.add(Key("store", host.renamed(store["name"])), settings, None, **store)

    def described(self, item: Item, items: Items) -> Settings | str:
        return item.settings | {"max_overcommit": item.settings.get("max_overcommit") or None}

    def gap(self, wanted: Item, found: Item, host: Host) -> Gap:
        if "cluster_size" in (keys := self.differing(wanted, found)):
            size = exact_size(found.settings["cluster_size"])
            reason = f"its clusters have {size}, which cannot change; declare that"
            return Gap(keys, "refuse", reason)
        return Gap(keys, "replace" if "bdev" in keys else "update")

    def obstacle(self, item: Item, host: Host, wanted: Items, may_appear: bool) -> str | None:
        if not (base := places.whole(item.settings["bdev"], ChainMap(wanted, host.items))):
            return None
        if base.settings["type"] == "null" or any(map(base.settings.get, ("shared", "readonly"))):
            return "a store cannot be on a null bdev, a shared one or a read-only one"
        found = host.items.get(item.key)
        most = (found and found.facts.get("block_size")) or BLOCK_BYTES_MAX
        if (base.settings.get("block_size") or 0) > most:
            return f"it needs a block_size of at most {most} on {base.key}"
        return None

    def create(self, client: Client, item: Item) -> None:
        """One that was found is opened again."""
        if "uuid" in item.facts:
            open_store(client, item, item.facts["uuid"])
        else:
            is_allowed = bool(item.facts.get("may_overwrite"))
            create_store(client, item, is_allowed, f"--overwrite {item.name}")
            self.update(client, item, ["max_overcommit"] * bool(item.settings["max_overcommit"]))

    def update(self, client: Client, item: Item, keys: Collection[str]) -> None:
        if "on_full" in keys:
            client.bdev_lvol_set_on_full(item.name, item.settings["on_full"])
        if "max_overcommit" in keys:
            percent = round(item.settings["max_overcommit"] * 100)
            client.bdev_lvol_set_max_overcommit(item.name, percent)

    def rename(self, client: Client, old: str, new: str) -> None:
        client.bdev_lvol_rename_lvstore(old, new)

    def remove(self, client: Client, item: Item, how: Removal) -> None:
        """It is destroyed, with its volumes."""
        if item.missing:
            self.forget(client, item)
        else:
            client.bdev_lvol_delete_lvstore(item.name, force=how.force or None)

    def withdraw(self, client: Client, item: Item) -> None:
        client.bdev_lvol_close_lvstore(item.name)

    def forget(self, client: Client, item: Item) -> None:
        client.state_forget(lvs_name=item.name)


kind = Stores()
