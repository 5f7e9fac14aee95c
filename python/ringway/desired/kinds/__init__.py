"""The kinds of object in a document. The kind `a` is the object `kind` of the module `a`.

A new kind is one such module, and its name in NAMES. The planner orders objects by what each says
that it is on, so any can be stacked on any other.
"""

from __future__ import annotations

import importlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from ringway.client import Client
from ringway.desired import fields as parsers
from ringway.desired.fields import Field, Fields, Settings

if TYPE_CHECKING:
    from ringway.desired.host import Host
    from ringway.desired.model import Item, Items, Key

#: Each comes after those that it can refer to. They are read and written in this order, and
#: made in it where their stacking does not decide.
NAMES = (
    "bdev",
    "split",
    "store",
    "quota",
    "volume",
    "group",
    "limit",
    "disk",
    "lun",
)


@dataclass(frozen=True)
class Gap:
    """`keys` are the settings that differ. `reason` says why it is refused, or what is lost."""

    keys: list[str]
    remedy: Literal["update", "replace", "refuse"]
    reason: str | None = None


@dataclass(frozen=True)
class Removal:
    """`unplug` takes a LUN from a running VM. `force` takes storage from under its disks, and a
    disk from a VM that has yet to reconnect."""

    unplug: bool = False
    force: bool = False


class Kind:
    """All that `apply` and the verbs know of one kind of object.

    Only the methods that take a Client may change anything: a dry run calls all the others. They
    report a failure with a RingwayError. The verbs pass only the settings that they have options
    for, so an optional setting may be absent.
    """

    #: The document's list of them, or None if they are listed inside another kind's entries.
    section: ClassVar[str | None] = None
    #: What a message calls one, where that is not the kind's name.
    title: ClassVar[str | None] = None
    #: The key that names an entry. One that is named by its "bdev" is on that bdev.
    name_key: ClassVar[str] = "name"
    fields: ClassVar[Fields] = {}
    #: The methods that the daemon saves one with, which `read_call` is given.
    saved_methods: ClassVar[tuple[str, ...]] = ()
    #: Storage is made first, in the order of its stacking. The rest follows in the order of NAMES,
    #: so that no guest sees a disk without its limits.
    is_storage: ClassVar[bool] = False
    #: It is a store, or is kept in one: it is found on its drive, and is closed with its store.
    is_stored: ClassVar[bool] = False
    #: Removing it deletes data.
    holds_data: ClassVar[bool] = False
    #: Others join and leave it while they stay. It is removed after they have left.
    is_joined: ClassVar[bool] = False
    #: How `renamed_from` is done: by `rename`, or by making it anew. None refuses that key.
    renaming: ClassVar[Literal["in place", "anew"] | None] = None

    def parse_name(self, value: Any) -> str:
        return parsers.bdev_name(value) if self.name_key == "bdev" else parsers.name(value)

    def name_fields(self) -> Fields:
        """The keys that name an entry. The values of several are joined by slashes."""
        return {self.name_key: Field(self.parse_name, required=True)}

    def types(self) -> Mapping[str, Fields]:
        """The settings for each `type`, if it has types."""
        return {}

    def fields_for(self, settings: Settings) -> Fields:
        return types[settings["type"]] if (types := self.types()) else self.fields

    def validate(self, item: Item) -> None:
        """Raise ValueError for settings that do not go together. The host is not looked at."""

    def bases(self, item: Item) -> list[Key]:
        """What must be there before it, apart from the bdevs that it is on."""
        return []

    def read_call(self, host: Host, method: str, params: Settings, missing: str | None) -> None:
        """Add to `host` what a saved call makes. `missing` is why the daemon cannot restore it."""

    def read(self, host: Host) -> None:
        """Add to `host` those that the daemon lists. All saved calls have been read by now."""

    def normalised(self, item: Item, host: Host) -> Item:
        """A declared one as the daemon would report it. Its bdevs have their plain names."""
        return item

    def completed(self, item: Item, found: Item | None, host: Host, final: Items) -> Item:
        """Fill in what an entry leaves to the daemon, so that this outlasts being made anew.

        `found` is the object as it is now, under its new name or its old one.
        """
        return item

    def described(self, item: Item, items: Items) -> Settings | str:
        """The settings that declare it, or why no document can."""
        return item.settings

    def differing(self, wanted: Item, found: Item) -> list[str]:
        """A setting that is None, or that the daemon does not tell, is no difference."""
        return [
            key
            for key in self.fields_for(wanted.settings)
            if wanted.settings[key] not in (None, found.settings.get(key, wanted.settings[key]))
        ]

    def gap(self, wanted: Item, found: Item, host: Host) -> Gap:
        """What it takes to get from one to the other. With no keys, there is nothing to do."""
        return Gap(self.differing(wanted, found), "update")

    def is_void(self, item: Item) -> bool:
        """Whether it declares what the daemon would not list."""
        return False

    def lapse(self, item: Item, host: Host) -> str | None:
        """Why an entry is ignored, with a warning."""
        return None

    def obstacle(self, item: Item, host: Host, wanted: Items, may_appear: bool) -> str | None:
        """Why it cannot be made or changed. `may_appear`: its bdev has yet to be looked at."""
        return None

    def create(self, client: Client, item: Item) -> None:
        raise NotImplementedError

    def update(self, client: Client, item: Item, keys: Collection[str]) -> None:
        """Change these settings under a running guest, after a gap whose remedy is "update"."""
        self.create(client, item)

    def rename(self, client: Client, old: str, new: str) -> None:
        raise NotImplementedError

    def remove(self, client: Client, item: Item, how: Removal) -> None:
        """Remove one that the daemon has."""
        raise NotImplementedError

    def withdraw(self, client: Client, item: Item) -> None:
        """Take back one that was just made or opened, with the stores that were found on it."""
        self.remove(client, item, Removal())

    def forget(self, client: Client, item: Item) -> None:
        """Give up one that is missing."""
        client.state_forget(item.name)


@cache
def kinds() -> dict[str, Kind]:
    """All kinds, by name."""
    return {name: importlib.import_module(f"{__name__}.{name}").kind for name in NAMES}
