"""Where a bdev's data is, and so whether a change would show a guest other data."""

from collections.abc import Mapping
from dataclasses import replace

from ringway.desired.host import Host
from ringway.desired.model import Item, Items, Key, is_unseen_volume, provider, store_of
from ringway.desired.naming import old_key
from ringway.desired.sections import ACCESS


def location(bdev: str, items: Items) -> object:
    """Equal for two bdevs that show the same data, and None for data that does not last."""
    if (key := provider(bdev, items)) is None:
        return bdev
    item, suffix = items[key], bdev.removeprefix(key.name)
    if key.kind == "bdev" and item.children:
        # A mirror's data stays the same while its legs change.
        parts = frozenset(location(child, items) for child in item.children)
        below: object = (any(parts) and (key.name if item.backend.is_redundant else parts)) or None
    elif key.kind == "bdev":
        below = item.backend.location(item.own)
    elif key.kind == "split":
        below = location(key.name, items)
    else:
        below, suffix = location(items[store_of(bdev)].settings["bdev"], items), bdev
    return below and (below, suffix)


def whole(bdev: str, items: Mapping[Key, Item]) -> Item | None:
    """The bdev itself, or the one that it is a part or a namespace of. None for a volume."""
    while (key := provider(bdev, items)) and key.kind == "split":
        bdev = key.name
    return items[key] if key and key.kind == "bdev" else None


def block_size(bdev: str, items: Mapping[Key, Item]) -> int | None:
    """None where it is not the document's to choose."""
    base = whole(bdev, items)
    return base.settings.get("block_size") if base else None


def _may_be_another_device(old: Item | None, new: Item | None) -> bool:
    """A path or an address can lead to another device than the one that was recorded there."""
    if not old or not new or old is new or not old.facts.get("identity"):
        return False
    if "identity" in new.settings:
        return new.settings["identity"] not in (None, old.settings.get("identity"))
    return bool(old.missing)


def upheaval(old: str | None, new: str, before: Items, after: Items) -> str | None:
    """What a guest would find, if its disk went from the bdev `old` to `new`. None: the same."""
    will = location(new, after)
    if old is None:
        return f"it has lost its bdev, and would get '{new}'"
    if is_unseen_volume(old) and not provider(old, before):
        # A store in RAM is gone after each restart, and its volumes with it.
        is_in_ram = "/" in new and not will
        return None if is_in_ram else f"its volume is missing, and '{new}' holds other data"
    was = location(old, before)
    if (was != will) if was else (old != new):
        other = "would be other data" if old == new else f"would be exchanged for '{new}'"
        return f"its bdev '{old}' {other}"
    if _may_be_another_device(whole(old, before), whole(new, after)):
        return f"its bdev '{old}' may be another device than the one that is recorded"
    sizes = block_size(old, before), block_size(new, after)
    if all(sizes) and sizes[0] != sizes[1]:
        return f"its blocks would have {sizes[1]} bytes, not {sizes[0]}, which moves all partitions"
    return None


def completed(declared: Items, host: Host) -> Items:
    """Fills in what a document leaves to the daemon, so that it outlasts being made anew."""
    wanted = {item.key: item for item in map(host.normalised, declared.values())}
    everything = host.items | wanted
    block_sizes = {p: item.settings.get("block_size") for p, item in host.bdevs_by_location.items()}

    def predecessor(item: Item) -> Item | None:
        return host.items.get(item.key) or host.items.get(old_key(item))

    def kept(item: Item, found: Item | None) -> dict[str, object]:
        settings = item.settings
        if item.kind == "bdev" and (place := item.backend.location(item.own)) in block_sizes:
            inherited: dict[str, object] = {"was_served": True} if "raw" in settings else {}
            if settings.get("block_size", 0) is None:
                inherited["block_size"] = block_sizes[place]
            return inherited
        if found and item.kind == "disk" and not any(settings[key] for key in ACCESS):
            return {key: found.settings[key] for key in ACCESS}
        if found and item.kind == "split" and not settings["size"]:
            # Shares of a bdev that has grown would start elsewhere.
            bases = [whole(item.name, items) for items in (host.items, everything)]
            places = {base and base.backend.location(base.own) for base in bases}
            if len(places) == 1 and settings["count"] == found.settings["count"]:
                return {"size": found.settings.get("size")}
        return {}

    return {
        key: replace(item, settings=item.settings | kept(item, predecessor(item)))
        for key, item in wanted.items()
    }
