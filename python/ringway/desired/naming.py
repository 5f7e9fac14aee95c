"""The names that a document uses, where they are not the daemon's.

An object with `renamed_from` has its old name in the daemon until the plan has run. The daemon
names the parts of a split volume by that volume's UUID, and a document as STORE/VOLUMEp0.
"""

import re
from collections.abc import Iterator

from ringway.client import Client
from ringway.desired.host import Host
from ringway.desired.kinds import kinds
from ringway.desired.model import Item, Items, Key, store_of
from ringway.errors import RefusedError, unless_absent
from ringway.results import Bdev

_PART = re.compile(r"(.+)(p(?:0|[1-9][0-9]*))")


def daemon_name(client: Client, bdev: str) -> str:
    """The name by which the daemon finds a document's bdev. A volume comes before a part."""
    if "/" not in bdev or not (part := _PART.fullmatch(bdev)):
        return bdev
    with unless_absent():
        client.bdev_get_bdevs(bdev)
        return bdev
    with unless_absent():
        return client.bdev_get_bdevs(daemon_name(client, part[1]))[0]["name"] + part[2]
    return bdev


def old_key(item: Item) -> Key:
    """What it is renamed from. A volume's store has been renamed by then."""
    old = item.renamed_from or item.name
    if item.kind == "volume":
        old = f"{store_of(item.name).name}/{old.partition('/')[2]}"
    return Key(item.kind, old)


def mistakes(items: Items) -> Iterator[str]:
    """Renames that would be ambiguous, or would be done again by each run."""
    claimed: dict[Key, Item] = {}
    for item in items.values():
        if not item.renamed_from:
            continue
        old, store = old_key(item), items.get(store_of(item.name))
        stores = (store_of(item.name).name, store and store.renamed_from)
        if item.kind == "volume" and store_of(item.renamed_from).name not in stores:
            yield item.problem("a rename stays in its store; `ringway volume move` changes that")
        elif item.renamed_from == item.name:
            yield item.problem("renamed_from is its own name; give the name that it had")
        elif old == item.key:
            continue  # Only its store is renamed.
        elif old in items and items[old].renamed_from:
            yield item.problem(f"{old} is renamed too; apply one rename after the other")
        elif old in items and item.rules.renaming == "anew":
            yield item.problem(f"{old} is still declared; leave that out, or renamed_from")
        elif (other := claimed.setdefault(old, item)) is not item:
            yield item.problem(f"{other.key} is renamed from {old} too")


class RenamedHost(Host):
    """The daemon in a document's names, as it will be after `renames`.

    Those map each new key to the old name, in the order in which they can be done.
    """

    def __init__(self, client: Client, declared: Items, renames: dict[Key, str]) -> None:
        self.renames = renames
        self._new_names = {old: key.name for key, old in renames.items()}
        super().__init__(client, declared)

    def renamed(self, name: str) -> str:
        store, slash, volume = name.partition("/")
        name = self._new_names.get(store, store) + slash + volume
        return self._new_names.get(name, name) if slash else name

    def _by_name(self, bdevs: list[Bdev]) -> dict[str, Bdev]:
        named = super()._by_name(bdevs)
        volumes = {bdev["name"]: name for name, bdev in named.items() if "/" in name}
        # A part's name is longer than that of what it is a part of.
        for name in sorted(filter(_PART.fullmatch, named), key=len):
            base, _, number = name.rpartition("p")
            if base in volumes and (part := f"{volumes[base]}p{number}") not in named:
                volumes[name], named[part] = part, named.pop(name)
        return named


def _due(declared: Items, host: Host, kind: str) -> Iterator[tuple[Key, str]]:
    for item in declared.values():
        old = host.items.get(old_key(item)) if item.kind == kind else None
        if not old or old.key == item.key:
            continue
        if item.key in host.items and old.key in declared:
            continue  # It is done, and the old name is in use again.
        if item.key in host.items:
            advice = "delete one, or leave renamed_from out"
            raise RefusedError(item.problem(f"it exists, and so does {old.key}; {advice}"))
        if old.missing:
            raise RefusedError(item.problem(f"{old.key} is missing; rename it once it is back"))
        yield item.key, old.name


def survey(client: Client, declared: Items) -> tuple[Items, RenamedHost]:
    """What the daemon has now, and the same after the renames that are due."""
    host = RenamedHost(client, declared, {})
    now = host.items
    for kind in (name for name, rules in kinds().items() if rules.renaming == "in place"):
        if due := dict(_due(declared, host, kind)):
            host = RenamedHost(client, declared, host.renames | due)
    return now, host
