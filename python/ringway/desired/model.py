"""The objects of a host, as they are declared and as they are found."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ringway.desired.backends import Backend, backends
from ringway.desired.fields import Fields, Settings
from ringway.desired.kinds import Kind, kinds


class Key(NamedTuple):
    """`kind` is one of kinds.NAMES."""

    kind: str
    name: str

    def __str__(self) -> str:
        rules = kinds().get(self.kind)
        return f"{(rules and rules.title) or self.kind} '{self.name}'"


@dataclass(frozen=True)
class Item:
    """One object. `where` starts a message about a declared one, which may have `renamed_from`.

    The rest is for found ones. `missing` is why the daemon cannot restore it, and `facts` is what
    else it says of it. `cause` is the missing object at the bottom of what it waits for.
    """

    key: Key
    settings: Settings
    where: str = ""
    missing: str | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)
    cause: Key | None = None
    renamed_from: str | None = None

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def kind(self) -> str:
        return self.key.kind

    @property
    def rules(self) -> Kind:
        return kinds()[self.key.kind]

    @property
    def fields(self) -> Fields:
        return self.rules.fields_for(self.settings)

    @property
    def is_in_store(self) -> bool:
        """Then its name starts with that store's, and it comes and goes with the store."""
        return self.rules.is_stored and self.kind != "store"

    @property
    def backend(self) -> Backend:
        return backends()[self.settings["type"]]

    @property
    def own(self) -> Settings:
        """The settings that are its back end's."""
        return {key: value for key, value in self.settings.items() if key != "type"}

    @property
    def bdev(self) -> str | None:
        """The bdev that it is on."""
        if self.kind == "bdev":
            return None
        return self.name if self.rules.name_key == "bdev" else self.settings.get("bdev")

    @property
    def children(self) -> tuple[str, ...]:
        """All the bdevs that it is on."""
        if self.kind != "bdev":
            return (self.bdev,) if self.bdev else ()
        below = self.settings[key] if (key := self.backend.children_key) else ()
        return (below,) if isinstance(below, str) else below

    @property
    def source(self) -> str | None:
        """The bdev that a lazy volume reads from. Once it exists, only the daemon knows that."""
        if "source" not in self.facts:
            return self.settings.get("from_bdev")
        return str(self.facts["source"]["name"]) if self.facts["source"] else None

    def having(self, **settings: Any) -> "Item":
        return replace(self, settings=self.settings | settings)

    def with_bdevs(self, translate: Callable[[str], str]) -> "Item":
        """The same, with another name for each bdev that it is on or reads from."""
        if self.rules.name_key == "bdev":
            return replace(self, key=Key(self.kind, translate(self.name)))
        keys = (self.backend.children_key,) if self.kind == "bdev" else ("bdev", "from_bdev")
        names = {
            key: translate(value) if isinstance(value, str) else tuple(map(translate, value))
            for key in keys
            if key and (value := self.settings.get(key))
        }
        return self.having(**names)

    def problem(self, text: str) -> str:
        return f"{self.where}{self.key}: {text}"


Items = dict[Key, Item]


@dataclass(frozen=True)
class Options:
    """What `apply` may do beyond adding and growing. docs/apply.md explains each."""

    prune: bool = False
    destroy_data: bool = False
    unplug: bool = False
    overwrite: frozenset[str] = frozenset()
    repoint: frozenset[str] = frozenset()


def lun_key(disk: str, target: int, lun: int) -> Key:
    return Key("lun", f"{disk}/{target}:{lun}")


def lun_address(item: Item) -> tuple[str, int, int]:
    disk, _, address = item.name.partition("/")
    target, _, lun = address.partition(":")
    return disk, int(target), int(lun)


def disk_of(item: Item) -> Key:
    """The disk itself, or a LUN's controller."""
    return Key("disk", item.name.partition("/")[0])


def is_unseen_volume(bdev: str | None) -> bool:
    """The daemon knows a volume that is not there, and its parts, only by its UUID."""
    return bool(re.fullmatch("[0-9a-f]{8}(-[0-9a-f]{4}){4}[0-9a-f]{8}(p[0-9]+)*", bdev or ""))


def store_of(volume: str) -> Key:
    return Key("store", volume.partition("/")[0])


def provider(bdev: str, items: Mapping[Key, Item]) -> Key | None:
    """The object that makes a bdev. For a volume that is not known, that is its store."""
    whole = items.get(Key("volume" if "/" in bdev else "bdev", bdev))
    if whole and not (whole.kind == "bdev" and whole.backend.has_namespaces):
        return whole.key
    part = re.fullmatch(r"(.+)([np])(0|[1-9][0-9]*)", bdev)
    if part and (item := items.get(Key("split" if part[2] == "p" else "bdev", part[1]))):
        is_split = item.kind == "split"
        if int(part[3]) < item.settings["count"] if is_split else item.backend.has_namespaces:
            return item.key
    return store_of(bdev) if "/" in bdev and store_of(bdev) in items else None


def bases(item: Item, items: Items) -> list[Key]:
    """The objects among `items` that must be there before this one."""
    keys = [*(provider(child, items) for child in item.children), *item.rules.bases(item)]
    return [key for key in keys if key and key in items]


def needs(item: Item, items: Items) -> list[Key]:
    """Its bases, and a lazy volume's source, which can go and come back while the volume stays."""
    source = provider(item.source, items) if item.source else None
    return bases(item, items) + ([source] if source else [])


def disks_waiting_for(missing: Item, items: Items) -> list[Item]:
    """The disks that are missing, or lack a LUN, because this is missing."""
    unseen_stores = [item for item in items.values() if item.kind == "store" and item.missing]
    # One that is itself in an unseen volume is reached only through another.
    unseen_stores = [store for store in unseen_stores if not is_unseen_volume(store.bdev)]

    def is_on_it(item: Item) -> bool:
        if item.key == missing.key:
            return True
        if is_unseen_volume(item.bdev):
            has_its_cause = item.cause in (None, missing.key, missing.cause)
            return has_its_cause and any(map(is_on_it, unseen_stores))
        return any(is_on_it(items[base]) for base in bases(item, items))

    served = (item for item in items.values() if item.kind in ("disk", "lun") and item.missing)
    return [items[disk_of(item)] for item in served if is_on_it(item)]


def validate(item: Item) -> None:
    """Raise ValueError for settings that do not go together."""
    item.rules.validate(item)
