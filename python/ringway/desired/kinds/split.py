"""Splits: a bdev in equal parts, which are the bdevs BDEVp0, BDEVp1 and so on."""

from collections import ChainMap
from typing import ClassVar

from ringway.client import Client
from ringway.desired import places
from ringway.desired.fields import Field, Fields, Settings, integer, size_field
from ringway.desired.host import Host, size_of
from ringway.desired.kinds import Gap, Removal
from ringway.desired.kinds._storage import Storage
from ringway.desired.model import Item, Items, Key
from ringway.errors import unless_absent
from ringway.results import Bdev
from ringway.units import MIB, format_size, round_up


class Splits(Storage):
    section = "splits"
    title = "split of"
    name_key = "bdev"
    saved_methods = ("bdev_split_create",)
    fields: ClassVar[Fields] = {
        "count": Field(integer(1, 4096), "How many parts.", required=True),
        "size": size_field("The size of each. By default they share the whole bdev."),
    }

    def read_call(self, host: Host, method: str, params: Settings, missing: str | None) -> None:
        base = host.name_of(params["base_bdev"])
        settings = {"count": params["split_count"]}
        if part := host.bdevs.get(host.name_of(f"{params['base_bdev']}p0")):
            settings["size"] = size_of(part)
        else:
            missing = missing or f"bdev '{base}' is missing, or is too small"
            if params.get("split_size_mb"):
                settings["size"] = params["split_size_mb"] * MIB
        host.add(Key("split", base), settings, missing, saved_name=params["base_bdev"])

    def completed(self, item: Item, found: Item | None, host: Host, final: Items) -> Item:
        """Shares of a bdev that has grown would start elsewhere."""
        if not found or item.settings["size"] or item.settings["count"] != found.settings["count"]:
            return item
        bases = [places.whole(item.name, items) for items in (host.items, final)]
        is_same = len({base and base.backend.location(base.own) for base in bases}) == 1
        return item.having(size=found.settings.get("size")) if is_same else item

    def gap(self, wanted: Item, found: Item, host: Host) -> Gap:
        keys = self.differing(wanted, found)
        size, base = wanted.settings["size"], host.bdevs.get(wanted.name)
        if "size" in keys and base and round_up(size, base["block_size"]) == found.settings["size"]:
            keys.remove("size")
        if size and "size" not in keys and wanted.settings["count"] >= found.settings["count"]:
            return Gap(keys, "replace")
        return Gap(keys, "replace", "its parts would move or go, and their data with them")

    def obstacle(self, item: Item, host: Host, wanted: Items, may_appear: bool) -> str | None:
        if not (part := item.settings["size"]):
            return None
        base = wanted.get(Key("bdev", item.name)) or wanted.get(Key("volume", item.name))
        size = base.settings.get("size") if base else None
        if not size and item.name in host.bdevs and not may_appear:
            size = size_of(host.bdevs[item.name])
        if size and item.settings["count"] * part > round_up(size, MIB):
            return f"the parts need more than the bdev's {format_size(size)}"
        found = host.items.get(item.key)
        old = places.block_size(item.name, host.items)
        new = places.block_size(item.name, ChainMap(wanted, host.items))
        if (
            found
            and old
            and new
            and round_up(part, old) == found.settings.get("size") != round_up(part, new)
        ):
            return f"its parts would move, since their size is no multiple of {new} bytes"
        return None

    def create(self, client: Client, item: Item) -> None:
        # The daemon would put off the split of a bdev that is not there.
        (base,) = client.bdev_get_bdevs(item.name)
        params = {"base_bdev": base["name"], "split_count": item.settings["count"]}
        if size := item.settings["size"]:
            params["split_size_blocks"] = round_up(size, base["block_size"]) // base["block_size"]
        client.call("bdev_split_create", **params)

    def bdevs_of(self, client: Client, item: Item) -> list[Bdev]:
        bdevs = []
        for number in range(item.settings["count"]):
            with unless_absent():
                bdevs += client.bdev_get_bdevs(f"{item.facts['saved_name']}p{number}")
        return bdevs

    def remove(self, client: Client, item: Item, how: Removal) -> None:
        self.check_unused(client, item, how.force)
        client.bdev_split_delete(item.name, force=how.force or None)

    def withdraw(self, client: Client, item: Item) -> None:
        client.bdev_split_delete(item.name)

    def forget(self, client: Client, item: Item) -> None:
        client.bdev_split_delete(item.facts["saved_name"])


kind = Splits()
