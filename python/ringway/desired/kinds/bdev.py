"""Bdevs of any type. What each type does is in ringway.desired.backends."""

from collections.abc import Collection, Mapping

from ringway.client import Client
from ringway.desired.backends import backends
from ringway.desired.fields import Fields, Settings
from ringway.desired.host import Host
from ringway.desired.kinds import Gap, Removal
from ringway.desired.kinds._storage import Storage, growing, no_shrinking
from ringway.desired.model import Item, Items, Key, provider
from ringway.errors import in_verbs
from ringway.results import Bdev


def _will_be_blank(bdev: str, host: Host, wanted: Items) -> bool:
    """Of one that is on nothing which has yet to be looked at."""
    if bdev in host.bdevs or not (key := provider(bdev, wanted)) or key.kind == "split":
        return False
    return not any(map(wanted[key].settings.get, ("clone_of", "from_bdev", "image", "key_file")))


class Bdevs(Storage):
    section = "bdevs"

    def types(self) -> Mapping[str, Fields]:
        return {name: backend.fields for name, backend in backends().items()}

    def fields_for(self, settings: Settings) -> Fields:
        return backends()[settings["type"]].fields

    def validate(self, item: Item) -> None:
        item.backend.validate(item.own)

    def read_call(self, host: Host, method: str, params: Settings, missing: str | None) -> None:
        """It is given every call that no other kind has asked for."""
        key = Key("bdev", params.get("name", ""))
        types = [name for name, backend in backends().items() if not backend.borrows_method]
        if key in host.declared:
            types.insert(0, host.declared[key].settings["type"])
        if not (name := next((t for t in types if backends()[t].recognises(method, params)), None)):
            return
        backend = backends()[name]
        bdev = host.bdevs.get(f"{key.name}n1" if backend.has_namespaces else key.name)
        settings = {"type": name, **backend.read(params, bdev)}
        settings = Item(key, settings).with_bdevs(host.name_of).settings
        if key.name in host.raids and (error := host.raids[key.name].get("error")):
            # An array that is not online counts as missing, although the daemon has it open.
            facts = {"reason": error["reason"], "remedy": error["remedy"], "is_open": True}
            host.add(key, settings, in_verbs(error["message"]), **facts)
        else:
            host.add(key, settings, missing, identity=backend.identity(params))

    def completed(self, item: Item, found: Item | None, host: Host, final: Items) -> Item:
        """The bdev that has had its data may have had another name."""
        if not (former := host.bdevs_by_location.get(item.backend.location(item.own) or "")):
            return item
        if "raw" in item.settings:
            item = item.having(was_served=True)
        if item.settings.get("block_size", 0) is None:
            item = item.having(block_size=former.settings.get("block_size"))
        return item

    def gap(self, wanted: Item, found: Item, host: Host) -> Gap:
        loss = "the RAM disk would be emptied" if found.backend.volatile else None
        if wanted.settings["type"] != found.settings["type"]:
            return Gap(["type"], "replace", loss)
        keys = wanted.backend.differences(wanted.own, found.own)
        if wanted.backend.can_change(keys) and not found.missing:
            return Gap(keys, "update")
        if keys == ["size"] and wanted.backend.can_grow(wanted.own) and not found.missing:
            if wanted.settings["size"] > found.settings["size"]:
                return Gap(keys, "update")
            if wanted.backend.location(wanted.own):
                return no_shrinking(found)
        return Gap(keys, "replace", loss)

    def obstacle(self, item: Item, host: Host, wanted: Items, may_appear: bool) -> str | None:
        place = item.backend.location(item.own)
        is_blank = place and item.backend.is_blank(item.own)
        if place and is_blank and (other := host.bdevs_by_location.get(place)):
            return (
                f"{place} is gone, and is not made anew while {other.key} is recorded on it; "
                f"bring it back, or give it up with `ringway bdev delete {other.name}`"
            )
        problem = None if may_appear else item.backend.blank_base_problem(item.own)
        for child in item.children if problem else ():
            if _will_be_blank(child, host, wanted):
                return f"'{child}' is made empty, so {problem}"
        found = host.items.get(item.key)
        same_type = found and found.settings["type"] == item.settings["type"]
        return item.backend.obstacle(item.own, found.own if found and same_type else None)

    def create(self, client: Client, item: Item) -> None:
        item.backend.create(client, item.name, item.own)

    def update(self, client: Client, item: Item, keys: Collection[str]) -> None:
        if item.backend.can_change(list(keys)):
            item.backend.change(client, item.name, item.own)
            return
        with growing(client, item.name):
            item.backend.grow(client, item.name, item.own)

    def bdevs_of(self, client: Client, item: Item) -> list[Bdev]:
        if not item.backend.has_namespaces:
            return client.bdev_get_bdevs(item.name)
        stem = f"{item.name}n"
        return [
            bdev
            for bdev in client.bdev_get_bdevs()
            if bdev["name"].startswith(stem) and bdev["name"].removeprefix(stem).isdecimal()
        ]

    def remove(self, client: Client, item: Item, how: Removal) -> None:
        self.check_unused(client, item, how.force)
        item.backend.delete(client, item.name, how.force)

    def withdraw(self, client: Client, item: Item) -> None:
        item.backend.delete(client, item.name)

    def forget(self, client: Client, item: Item) -> None:
        if item.facts.get("is_open"):
            item.backend.delete(client, item.name)
        else:
            super().forget(client, item)


kind = Bdevs()
