"""Finds out what a daemon has, in a document's terms."""

import time
from dataclasses import replace
from functools import cached_property
from typing import Any

from ringway.client import Client
from ringway.desired import remedies
from ringway.desired.fields import Settings
from ringway.desired.kinds import kinds
from ringway.desired.model import Item, Items, Key, bases
from ringway.errors import RpcError, if_offered, in_verbs
from ringway.results import Bdev, BdevHealth, MissingCall, Transit
from ringway.vm.census import Census

# On a host that never comes to rest, the last reading has to do.
_REST_TIMEOUT_S = 3.0


def plain_name(bdev: Bdev) -> str:
    """STORE/VOLUME for a volume, whose name in the daemon is its UUID."""
    return next((alias for alias in bdev["aliases"] if "/" in alias), bdev["name"])


def size_of(bdev: Bdev) -> int:
    return bdev["num_blocks"] * bdev["block_size"]


def _epoch(client: Client) -> int | None:
    """None while something is being removed. The daemon of an older release has none to tell."""
    epoch: int | None = (if_offered(client.state_get_status) or {}).get("epoch", 0)
    return epoch


class Host:
    """The daemon at one moment. `declared` decides the type of a bdev that could be of two."""

    def __init__(self, client: Client, declared: Items | None = None) -> None:
        self.client, self.declared = client, declared or {}
        self.census = Census()
        # Drives go and come back between the calls, and half of such a change makes no sense.
        deadline = time.monotonic() + _REST_TIMEOUT_S
        while time.monotonic() < deadline:
            if (epoch := _epoch(client)) is None:
                time.sleep(0.02)
                continue
            self._read()
            if _epoch(client) == epoch:
                return
        self._read()

    def _read(self) -> None:
        client = self.client
        self.items: Items = {}
        # What is being opened may be reported both ways. With this asked first, none is left out.
        missing = client.state_get_missing()
        subsystems = ("bdev", "vhost_blk", "vhost_scsi")
        saved = [call for name in subsystems for call in client.framework_get_config(name)]
        self.calls: list[Any] = [*missing, *saved]
        self.bdevs = self._by_name(client.bdev_get_bdevs())
        self.raids = {each["name"]: each for each in if_offered(client.bdev_raid_get_bdevs) or []}
        self.controllers = client.vhost_get_controllers()
        self.cpus = tuple(sorted(r["lcore"] for r in client.framework_get_reactors()["reactors"]))
        self._names = {bdev["uuid"]: name for name, bdev in self.bdevs.items()}
        self._names |= {b["name"]: name for name, b in self.bdevs.items() if "/" in name}
        self._readers = {m: kind for kind in kinds().values() for m in kind.saved_methods}
        self._last_added: Key | None = None
        self._add_missing(missing)
        for entry in saved:
            self._add_call(entry["method"], entry.get("params", {}), None)
        for kind in kinds().values():
            kind.read(self)
        self._blame_arrays()

    def _by_name(self, bdevs: list[Bdev]) -> dict[str, Bdev]:
        names = map(plain_name, bdevs)
        return {self.renamed(n) if "/" in n else n: b for n, b in zip(names, bdevs, strict=True)}

    def renamed(self, name: str) -> str:
        """The name under which `items` has the store or volume that the daemon calls this."""
        return name

    def name_of(self, bdev: str) -> str:
        """The plain name of a bdev that may be given by its UUID."""
        return self._names.get(bdev.lower(), bdev)

    @cached_property
    def bdevs_by_location(self) -> dict[str, Item]:
        """Asking for it looks at each bdev's path."""
        bdevs = (item for item in self.items.values() if item.kind == "bdev")
        return {place: item for item in bdevs if (place := item.backend.location(item.own))}

    @cached_property
    def unopened(self) -> dict[str, dict[str, Any]]:
        """By their bdevs, the stores that were found and are neither open nor missing.

        What looks like a store on a bdev that a disk serves, or that is split, is others' data.
        """
        users = ("store", "split", "disk", "lun")
        taken = {item.bdev for item in self.items.values() if item.kind in users}
        return {
            bdev: store | {"base_bdev": bdev, "error": in_verbs(store["error"])}
            for store in if_offered(self.client.bdev_lvol_get_unopened) or []
            if (bdev := self.name_of(store["base_bdev"])) not in taken
        }

    @cached_property
    def transits(self) -> list[Transit]:
        """The volumes that are on their way to or from another store or host."""
        return if_offered(self.client.bdev_lvol_get_transits) or []

    def why_not_open(self, store: str) -> str | None:
        """Why a store of this name is not open although one is known, and what to do."""
        if item := self.items.get(Key("store", store)):
            return remedies.missing_problem(item, self.items) if item.missing else None
        for found in self.unopened.values():
            if found["name"] == store:
                return f"{remedies.unopened_problem(found)}; {remedies.for_unopened(found)}"
        return None

    def why_offline(self, array: str) -> str:
        """What to do about an array that is not online."""
        return remedies.for_missing(self.items[Key("bdev", array)], self.items)

    def exclusive_bytes(self, store: str | None) -> dict[str, int]:
        """What deleting each volume would free, by UUID. The daemon walks their maps for it."""
        stores = (item for item in self.items.values() if "format" in item.facts)
        return {
            volume["uuid"]: (volume["exclusive_clusters"] or 0) * item.facts["cluster_size"]
            for item in stores
            if store in (None, item.name)
            for volume in self.client.bdev_lvol_get_lvols(item.name, usage=True)
        }

    def user(self) -> int:
        """Whom the daemon runs as."""
        return self.client.peer().uid

    def health(self) -> dict[str, BdevHealth]:
        """How its bdevs are doing now, by plain names."""
        found = {}
        for entry in if_offered(self.client.bdev_get_health) or []:
            entry["origin"] = entry["origin"] and self.name_of(entry["origin"])
            if (name := self.name_of(entry["name"])) in self.bdevs:
                found[name] = entry
        return found

    def store_in(self, path: str) -> str | None:
        """The name of the whole store in a file or on a device that the daemon has not opened."""
        try:
            findings = self.client.bdev_lvol_check_lvstore(filename=path)
        except RpcError as error:
            if error.reason in ("busy", "hung"):
                raise
            return None
        return None if findings["damage_count"] else findings["name"]

    def add(self, key: Key, settings: Settings, missing: str | None = None, **facts: Any) -> None:
        """For the kinds, as they read."""
        self.items[key] = Item(key, settings, missing=missing, facts=facts)
        self._last_added = key

    def _add_missing(self, calls: list[MissingCall]) -> None:
        made: list[tuple[MissingCall, Key]] = []
        for call in calls:
            self._last_added = None
            self._add_call(call["method"], call["params"], in_verbs(call["error"]))
            if self._last_added:
                made.append((call, self._last_added))
        keys = {(call.get("kind"), call.get("name")): key for call, key in made}
        for call, key in made:
            item, below = self.items[key], call.get("cause") or {}
            facts = {**item.facts, "reason": call.get("reason"), "remedy": call.get("remedy")}
            cause = keys.get((below["kind"], below["name"])) if below else None
            self.items[key] = replace(item, facts=facts, cause=cause)

    def _add_call(self, method: str, params: dict[str, Any], missing: str | None) -> None:
        self._readers.get(method, kinds()["bdev"]).read_call(self, method, params, missing)

    def _blame_arrays(self) -> None:
        """What waits for an array that is not online has that as its cause, not a leg."""
        arrays = [item for item in self.items.values() if item.facts.get("is_open")]
        blamed = {leg: array.key for array in arrays for leg in bases(array, self.items)}
        for item in [item for item in self.items.values() if item.missing and arrays]:
            root = self.items[item.cause or item.key]
            below = (key for key in bases(root, self.items) if self.items[key] in arrays)
            if cause := (item.cause and blamed.get(item.cause)) or next(below, None):
                self.items[item.key] = replace(item, cause=cause)

    def normalised(self, item: Item) -> Item:
        """A declared item as the daemon would report it."""
        return item.rules.normalised(item.with_bdevs(self.name_of), self)
