"""What a host has that a document does not ask for.

`waiting` has the objects that are behind a missing device.
"""

from collections.abc import Collection, Reversible

from ringway.desired.model import Items, Key, bases, disk_of, needs, provider, store_of
from ringway.desired.naming import old_key


def superseded(wanted: Items, found: Items, waiting: Collection[Key]) -> dict[Key, str]:
    """What goes because it is made anew under another name, with a controller's LUNs."""
    olds = {
        old_key(item): f"it is renamed to '{item.name}'"
        for key, item in wanted.items()
        if item.renamed_from and item.rules.renaming == "anew" and key not in waiting
    }
    return {
        key: olds[whole]
        for key, item in found.items()
        if (whole := disk_of(item) if key.kind == "lun" else key) in olds
    }


def _keep_sources(kept: set[Key], found: Items, everything: Items) -> None:
    """A snapshot stays for as long as its store does, and so does what it reads from."""
    lazy = [item for item in found.values() if item.source and item.facts["is_read_only"]]
    pending: list[Key] = []
    while pending := pending or [
        item.key for item in lazy if store_of(item.name) in kept and item.key not in kept
    ]:
        if (key := pending.pop()) not in kept:
            kept.add(key)
            pending += needs(everything[key], everything)


def _kept(
    wanted: Items, found: Items, order: Reversible[Key], waiting: Collection[Key]
) -> set[Key]:
    everything = found | wanted
    # One whose rename has to wait keeps its old name until then.
    renamed_later = {old_key(i) for key, i in wanted.items() if key in waiting} - wanted.keys()
    kept = wanted.keys() | (renamed_later & found.keys())
    has_unseen_store = any(key.kind == "store" for key in waiting)
    for key, item in wanted.items():
        # A leg stays for as long as its mirror has it.
        if key.kind == "bdev" and key in found and item.backend.is_redundant:
            kept.update(bases(found[key], everything))
    for key in reversed(order):
        item = everything[key]
        if key.kind == "lun" and disk_of(item) in renamed_later:
            kept.add(key)
        if item.rules.name_key == "bdev" and item.missing:
            # Its bdev may be a volume of an unseen store. Limits are forgotten only with a bdev.
            base = provider(key.name, everything)
            if (not base and has_unseen_store) or (base in wanted and key.kind == "limit"):
                kept.add(key)
        if key in kept:
            kept.update(needs(item, everything))
    _keep_sources(kept, found, everything)
    return kept


def undeclared(
    wanted: Items, found: Items, order: Reversible[Key], waiting: Collection[Key]
) -> list[Key]:
    """What --prune removes: all but what is declared, what that is on, and snapshots.

    `order` has all keys, with bases before what is on them.
    """
    kept, renamed = _kept(wanted, found, order, waiting), superseded(wanted, found, waiting)
    # A controller's missing LUNs can only be forgotten all at once.
    incomplete = {key.name.partition("/")[0] for key in kept & set(waiting) if key.kind == "lun"}
    return [
        key
        for key, item in found.items()
        if key not in kept
        and key not in renamed
        and not (item.facts.get("is_read_only") or item.facts.get("is_importing"))
        and not (key.kind == "lun" and item.missing and disk_of(item).name in incomplete)
    ]
