"""Volumes, with their snapshots and clones."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

from ringway.client import Client
from ringway.desired import fields
from ringway.desired.fields import Field, Fields, Settings, flag_field, size_field
from ringway.desired.host import Host
from ringway.desired.kinds import Gap, Removal, _encrypted, _labels, _origins
from ringway.desired.kinds._storage import Storage, growing, no_shrinking
from ringway.desired.model import Item, Items, Key, store_of
from ringway.results import Bdev
from ringway.retention import POLICY_LABEL, Policy
from ringway.units import KIB, MIB, round_up

FIELDS: Fields = {
    "size": size_field("Its size, such as 20G."),
    "thin": flag_field("Take space only as it is written.", default=True),
    "block_size": Field(fields.power_of_two(512, 4 * KIB), "The size of a block."),
    "clone_of": Field(fields.volume_name, "Start as a clone of this snapshot."),
    "from_bdev": Field(fields.bdev_name, "Read from this bdev wherever it is not written."),
    "image": Field(fields.path, "Start with the data of this disk image on the host."),
    "raw": flag_field("Take the image as raw, whatever it looks like."),
    "freeze": flag_field("Make it read-only once it is made, so that it can be cloned."),
    "readonly": flag_field("It is a snapshot or a frozen volume that exists, and is never made."),
    "snapshot_of": Field(fields.volume_name, "The volume that it is a snapshot of."),
    **_encrypted.FIELDS,
    "uuid": Field(fields.uuid, "Its UUID. By default, a random one."),
    "labels": _labels.FIELD,
}
_LIVE = ("labels", "key_file", "allow_discards")


def _origin(item: Item, items: Items) -> str | None:
    """The nearest snapshot that it reads from, apart from its own."""
    parent: str | None = item.facts["parent"]
    while (below := items.get(Key("volume", parent or ""))) and "parent" in below.facts:
        if below.facts["taken_of"] != item.name:
            break
        parent = below.facts["parent"]
    return parent


def _moved_volume(item: Item, host: Host, wanted: Items) -> str | None:
    """An empty volume must not take the place of one that is elsewhere."""
    if any(host.renamed(each["alias"]) == item.name for each in host.transits):
        return "it is in transit; see `ringway volume transits`"
    for key, user in wanted.items():
        if key.kind in ("disk", "lun") and user.bdev == item.name and key in host.items:
            now = host.items[key].bdev or ""
            if (
                Key("volume", now) not in wanted
                and now.partition("/")[2] == item.name.split("/")[1]
            ):
                return f"{key} serves {now}; declare it as {now}, or use `ringway volume move`"
    return None


def _growth(size: int | None, found: Item, host: Host) -> Gap:
    """A store rounds a volume up to whole clusters, with any header that it has."""
    unit = max(host.items[store_of(found.name)].settings["cluster_size"], MIB)
    header = (found.facts.get("encryption") or {}).get("header_bytes", 0)
    if not size or size <= found.settings["size"] <= round_up(size + header, unit) - header:
        return Gap([], "update")
    if size < found.settings["size"]:
        return no_shrinking(found)
    if found.facts["is_read_only"]:
        return Gap(["size"], "refuse", "it is read-only, and cannot grow; leave its size out")
    return Gap(["size"], "update")


def _relabel(client: Client, item: Item) -> None:
    """Its snapshots follow, so that they stay with its tenant, unless they declare their own."""
    volumes = client.bdev_lvol_get_lvols(store_of(item.name).name)
    declared: Items = item.facts["declared"]
    for own in (volume for volume in volumes if volume["alias"] == item.name):
        changes = _labels.changes(item.settings["labels"], own)
        for volume in volumes:
            entry, of = declared.get(Key("volume", volume["alias"])), volume["snapshot_of"]
            has_its_own = entry and entry.settings["labels"] is not None
            if of and of["uuid"] == own["uuid"] and not has_its_own:
                client.bdev_lvol_set_labels(volume["uuid"], changes)
        # Last, so that the next run repeats all of this after a failure.
        client.bdev_lvol_set_labels(own["uuid"], changes)


class Volumes(Storage):
    section = "volumes"
    is_stored = holds_data = True
    renaming = "in place"
    fields: ClassVar[Fields] = FIELDS

    def parse_name(self, value: Any) -> str:
        return fields.volume_name(value)

    def validate(self, item: Item) -> None:
        _origins.validate(item)
        _encrypted.validate(item)
        if policy := (item.settings.get("labels") or {}).get(POLICY_LABEL):
            Policy.parse(policy)

    def bases(self, item: Item) -> list[Key]:
        origin = item.settings.get("clone_of")
        return [store_of(item.name), *([Key("volume", origin)] if origin else [])]

    def read(self, host: Host) -> None:
        for volume in host.client.bdev_lvol_get_lvols():
            name, store = host.renamed(volume["alias"]), store_of(volume["alias"]).name
            if not (pool := host.items.get(store_of(name))) or pool.missing:
                continue
            settings: Settings = {"size": volume["size"], "thin": volume["is_thin_provisioned"]}
            settings["block_size"] = volume.get("block_size", pool.facts.get("block_size"))
            facts: Settings = dict(volume)
            settings |= {"uuid": volume["uuid"], "labels": _labels.read(volume)}
            settings |= _encrypted.read(facts)
            base, of = facts["base_snapshot"], facts.get("snapshot_of")
            facts["parent"] = base and host.renamed(f"{store}/{base}")
            facts["taken_of"] = of and of["name"] and host.name_of(of["uuid"])
            if source := facts.get("source"):
                bdev = source["name"]
                bdev = host.renamed(bdev) if "/" in bdev else host.name_of(bdev)
                facts["source"] = source | {"name": bdev}
            host.add(Key("volume", name), settings, None, **facts)

    def normalised(self, item: Item, host: Host) -> Item:
        if found := host.items.get(item.key):
            facts = {"source": found.facts.get("source"), "declared": host.declared}
            return replace(item, facts=facts)
        return item

    def described(self, item: Item, items: Items) -> Settings | str:
        if "parent" not in item.facts:
            return item.settings
        if item.facts["is_importing"]:
            return "its import has not ended"
        item = item.having(allow_discards=item.settings.get("allow_discards") or None)
        origin, is_frozen = _origin(item, items), item.facts["is_read_only"]
        has_own_data = item.facts["parent"] or item.facts["num_allocated_clusters"]
        if is_frozen and (has_own_data or item.facts.get("snapshot_of") or not item.source):
            snapshot = {"thin": None, "readonly": True, "snapshot_of": item.facts["taken_of"]}
            return item.settings | snapshot
        if origin:
            return item.settings | {"thin": True, "clone_of": origin}
        if item.source:
            return item.settings | {"thin": True, "from_bdev": item.source, "freeze": is_frozen}
        return item.settings

    def gap(self, wanted: Item, found: Item, host: Host) -> Gap:
        """Its origin is not compared: snapshots, rollbacks and inflating change that."""
        if found.facts["is_importing"] and wanted.settings["image"]:
            return Gap(["image"], "update")
        if found.facts["is_importing"]:
            return Gap(["size"], "refuse", "its import has not ended; wait for that, or delete it")
        if wanted.settings["block_size"] not in (None, block := found.settings["block_size"]):
            reason = f"its blocks have {block} bytes, which cannot change; declare that"
            return Gap(["block_size"], "refuse", reason)
        if wanted.settings["readonly"] and not found.facts["is_read_only"]:
            reason = "it is writable; run `ringway volume freeze`, or leave readonly out"
            return Gap(["readonly"], "refuse", reason)
        if wanted.settings["uuid"] not in (None, uuid := found.settings["uuid"]):
            return Gap(["uuid"], "refuse", f"its UUID is {uuid}, which cannot change; declare that")
        if wanted.settings["key_file"] and "key_file" not in found.settings:
            reason = "it is not encrypted; declare a new volume with a key_file, as a clone of a "
            return Gap(["key_file"], "refuse", reason + "snapshot of this one")
        growth = _growth(wanted.settings["size"], found, host)
        live = [key for key in self.differing(wanted, found) if key in _LIVE]
        return growth if growth.remedy == "refuse" else Gap(growth.keys + live, "update")

    def lapse(self, item: Item, host: Host) -> str | None:
        """Snapshots come and go by schedule, which must not stop a file from being applied."""
        volume = Key("volume", item.settings["snapshot_of"] or "")
        if item.key not in host.items and volume in host.items:
            return f"{volume} no longer has this snapshot; leave it out"
        return None

    def obstacle(self, item: Item, host: Host, wanted: Items, may_appear: bool) -> str | None:
        if item.key in host.items:
            return None
        # Even if that one is pruned: an empty volume would pass for it.
        if (uuid := item.settings.get("uuid")) and (other := host.name_of(uuid)) != uuid:
            return f"its uuid is that of '{other}'; to rename a volume, declare renamed_from"
        return _moved_volume(item, host, wanted) or _origins.obstacle(
            item, host, wanted, may_appear
        )

    def create(self, client: Client, item: Item) -> None:
        _origins.create(client, item)

    def update(self, client: Client, item: Item, keys: Collection[str]) -> None:
        if "image" in keys:
            # The import replaces what an interrupted one has left.
            _origins.import_volume(client, item)
        if "labels" in keys:
            _relabel(client, item)
        _encrypted.update(client, item, keys)
        if "size" in keys:
            with growing(client, item.name):
                client.bdev_lvol_resize(item.name, _origins.mebibytes(item.settings["size"]))

    def rename(self, client: Client, old: str, new: str) -> None:
        client.bdev_lvol_rename(old, new.partition("/")[2])

    def bdevs_of(self, client: Client, item: Item) -> list[Bdev]:
        # An import that was cut off keeps its claim.
        return [] if item.facts.get("is_importing") else client.bdev_get_bdevs(item.name)

    def remove(self, client: Client, item: Item, how: Removal) -> None:
        self.check_unused(client, item, how.force)
        client.bdev_lvol_delete(item.name, force=how.force or None)


kind = Volumes()
