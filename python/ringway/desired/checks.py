"""What is wrong with a document on this host, as far as that shows before anything changes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches

from ringway.desired import remedies
from ringway.desired.host import Host
from ringway.desired.model import Item, Items, Key, provider, store_of

SUGGESTIONS_MAX = 20

# The C1 controls, and what breaks or reorders a line. fields.text has refused the other controls.
_NOT_IN_NEW_NAMES = re.compile("[\x80-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def lookalikes(wanted: Items, found: Items) -> Iterator[str]:
    """Names that differ from another only in whether an accent is a character of its own."""
    known = {key.name for key in found}
    spellings = {unicodedata.normalize("NFC", name): name for name in known}
    for item in wanted.values():
        for name in {item.name, *item.children} - known:
            other = spellings.setdefault(unicodedata.normalize("NFC", name), name)
            if other != name:
                yield item.problem(
                    f"{name!a} looks like {other!a}, but is in another Unicode form; "
                    "write it the same way"
                )


def references(wanted: Items, host: Host, unseen: set[Key]) -> Iterator[str]:
    """Names that lead nowhere. `unseen` are the stores whose drives are missing."""
    everything = host.items | wanted
    names = [*host.bdevs, *(key.name for key in wanted if key.kind in ("bdev", "volume"))]
    count = 0
    for item in wanted.values():
        # A mirror may have the name of a leg whose bdev has been deleted, and what is missing that
        # of a volume which is known only by its UUID.
        found = host.items.get(item.key)
        had = found.children if found and (item.kind == "bdev" or found.missing) else ()
        for bdev in item.children:
            if bdev in had or will_exist(bdev, everything, host, unseen):
                continue
            count += 1
            near = get_close_matches(bdev, names, n=1) if count <= SUGGESTIONS_MAX else []
            advice = f"did you mean '{near[0]}'?" if near else "declare it"
            if bdev in near:
                advice = f"a drive's first namespace is '{bdev}n1'"
            reason = host.why_not_open(store_of(bdev).name) if "/" in bdev else None
            yield item.problem(reason or f"there is no bdev '{bdev}'; {advice}")
        if item.is_in_store and store_of(item.name) not in everything:
            store = store_of(item.name)
            yield item.problem(
                host.why_not_open(store.name) or f"there is no {store}; declare it under stores"
            )
        group = item.settings["group"] if item.kind == "limit" else None
        if group and Key("group", group) not in everything:
            yield item.problem(f"there is no group '{group}'; declare it under groups")


def will_exist(bdev: str, everything: Items, host: Host, unseen: set[Key]) -> bool:
    """Whether a bdev is there or is declared, or may be in one of the `unseen` stores."""
    if (key := provider(bdev, everything)) is None:
        # It may be of a type that this program does not know.
        return bdev in host.bdevs and provider(bdev, host.items) is None
    if key.kind == "store":
        return key in unseen
    found = host.items.get(key)
    is_namespace = key.kind == "bdev" and key.name != bdev
    return bdev in host.bdevs or not (is_namespace and found and not found.missing)


def _is_read_only(bdev: str, final: Items) -> bool:
    """Then so is every disk on it, whatever that declares."""
    while (key := provider(bdev, final)) and key.kind == "split":
        bdev = key.name
    return bool(
        key and (final[key].settings.get("readonly") or final[key].facts.get("is_read_only"))
    )


def shares_its_bdev(item: Item) -> bool:
    """A disk that is `shared` has several VMs on its one socket, and its bdev to itself."""
    return item.kind != "disk" and bool(item.settings.get("shared"))


def claims(final: Items, found: Items) -> Iterator[str]:
    """Bdevs with several users, and data with several bdevs."""
    users: dict[str, list[Item]] = defaultdict(list)
    homes: dict[str, list[Item]] = defaultdict(list)
    facts = final | {key: item for key, item in found.items() if key.kind == "volume"}
    for item in final.values():
        if item.source:
            users[item.source].append(replace(item, settings={"readonly": True}))
        elif item.kind in ("disk", "lun") and item.bdev and _is_read_only(item.bdev, facts):
            settings = item.settings | {"readonly": True}
            users[item.bdev].append(replace(item, settings=settings))
        elif item.children and item.kind != "limit":
            for bdev in item.children:
                users[bdev].append(item)
        elif item.kind == "bdev" and (place := item.backend.location(item.own)):
            homes[place].append(item)
    for name, group in [*users.items(), *homes.items()]:
        declared = [item for item in group if item.where]
        if len(group) < 2 or not declared:
            continue
        is_read_only = all(item.settings.get("readonly") for item in group)
        if not is_read_only and not all(map(shares_its_bdev, group)):
            other = next(item for item in group if item is not declared[-1])
            advice = "it can have one writer, or only readonly or only shared users"
            if not other.where:
                advice = "that is not declared: remove it, or give --prune"
            yield declared[-1].problem(f"'{name}' is also used by {other.key}; {advice}")


def repeats(final: Items) -> Iterator[str]:
    """What would have the UUID, the socket or the serial of another."""
    groups = [
        (("bdev", "volume"), ("uuid",)),
        (("disk",), ("connect_to", "socket")),
        (("disk", "lun"), ("serial",)),
    ]
    for kinds, keys in groups:
        first: dict[str, Item] = {}
        # Those that are there come first, so that the message is about an entry.
        for item in sorted((i for i in final.values() if i.kind in kinds), key=_is_entry):
            for key in keys:
                value = item.settings.get(key) or (not item.where and item.facts.get(key))
                other = first.setdefault(value, item) if value else item
                if other is item or not item.where:
                    continue
                if key != "serial":
                    yield item.problem(f"its {key} is also that of {other.key}")
                elif other.bdev != item.bdev and not _keeps_serial(item):
                    advice = "choose another, or declare keep_serial if no VM has both"
                    yield item.problem(f"its serial is also that of {other.key}; {advice}")


def _is_entry(item: Item) -> bool:
    return bool(item.where)


def _keeps_serial(item: Item) -> bool:
    return bool(item.settings["keep_serial"] or item.facts.get("inherited", {}).get("keep_serial"))


def unfit_name(item: Item) -> str | None:
    """Such a name may be in a saved state, but nothing is made under it."""
    has_own_name = item.rules.section and item.rules.name_key != "bdev"
    name = item.name.rpartition("/")[2] if has_own_name else ""
    if found := _NOT_IN_NEW_NAMES.search(name):
        return f"a new name must not have the control character U+{ord(found[0]):04X}"
    return None


def buried_store(item: Item, host: Host, flag: str) -> str | None:
    """Why a new store would be made over one that is known and not open. `flag` orders that."""
    if not (found := host.unopened.get(item.settings["bdev"])):
        return None
    problem = f"{remedies.unopened_problem(found)}; {remedies.for_unopened(found)}"
    # One of the same name, or whose name cannot be read, is most likely the one that is meant.
    return problem if found["name"] in (None, item.name) else f"{problem}; {flag} destroys it"


def obstacle(item: Item, host: Host, wanted: Items, may_appear: bool) -> str | None:
    """Why an object cannot be made or changed. `may_appear`: its bdev has yet to be looked at."""
    return item.rules.obstacle(item, host, wanted, may_appear)
