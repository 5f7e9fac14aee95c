"""Where a bdev's data is, and so whether a change would show a guest other data."""

from collections.abc import Mapping

from ringway.desired.model import Item, Items, Key, is_unseen_volume, provider, store_of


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
