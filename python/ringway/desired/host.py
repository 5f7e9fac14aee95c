"""Finds out what a daemon has, in a document's terms."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from ringway.client import Client
from ringway.desired import remedies
from ringway.desired.backends import backends
from ringway.desired.fields import Settings
from ringway.desired.model import Item, Items, Key, bases, lun_key, store_of
from ringway.desired.sections import ACCESS, SHARES, rates_from_params
from ringway.errors import RpcError, if_offered, in_verbs
from ringway.results import Bdev, BdevHealth, MissingCall, Transit
from ringway.units import MIB
from ringway.vm.census import Census


def plain_name(bdev: Bdev) -> str:
    """STORE/VOLUME for a volume, whose name in the daemon is its UUID."""
    return next((alias for alias in bdev["aliases"] if "/" in alias), bdev["name"])


def size_of(bdev: Bdev) -> int:
    return bdev["num_blocks"] * bdev["block_size"]


def _flags(params: Mapping[str, Any], *keys: str) -> Settings:
    return {key: bool(params.get(key)) for key in keys}


class Host:
    """The daemon at one moment. `declared` settles the type of a bdev that could be of two."""

    def __init__(self, client: Client, declared: Items | None = None) -> None:
        self._client, self._declared = client, declared or {}
        self.items: Items = {}
        self.census = Census()
        # The daemon retries what is missing between these calls. Asked first, it may be reported
        # both ways, but never in neither.
        missing = client.state_get_missing()
        saved = [*client.framework_get_config("bdev"), *client.framework_get_config("vhost_scsi")]
        self.bdevs = {plain_name(bdev): bdev for bdev in client.bdev_get_bdevs()}
        self.raids = {each["name"]: each for each in if_offered(client.bdev_raid_get_bdevs) or []}
        self.cpus = tuple(sorted(r["lcore"] for r in client.framework_get_reactors()["reactors"]))
        self._names = {bdev["uuid"]: name for name, bdev in self.bdevs.items()}
        self._started: set[str] = set()
        self._last_added: Key | None = None
        self._add_missing(missing)
        for entry in saved:
            self._add_call(entry["method"], entry.get("params", {}), None)
        self._add_volumes(client)
        for controller in client.vhost_get_controllers():
            self._add_controller(controller)
        self._blame_arrays()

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
            for store in if_offered(self._client.bdev_lvol_get_unopened) or []
            if (bdev := self.name_of(store["base_bdev"])) not in taken
        }

    @cached_property
    def transits(self) -> list[Transit]:
        """The volumes that are on their way to or from another store or host."""
        return if_offered(self._client.bdev_lvol_get_transits) or []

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
            for volume in self._client.bdev_lvol_get_lvols(item.name, usage=True)
        }

    def user(self) -> int:
        """Whom the daemon runs as."""
        return self._client.peer().uid

    def health(self) -> dict[str, BdevHealth]:
        """How its bdevs are doing now, by plain names."""
        found = {}
        for entry in if_offered(self._client.bdev_get_health) or []:
            entry["origin"] = entry["origin"] and self.name_of(entry["origin"])
            if (name := self.name_of(entry["name"])) in self.bdevs:
                found[name] = entry
        return found

    def store_in(self, path: str) -> str | None:
        """The name of the whole store in a file or on a device that the daemon has not opened."""
        try:
            findings = self._client.bdev_lvol_check_lvstore(filename=path)
        except RpcError as error:
            if error.reason in ("busy", "hung"):
                raise
            return None
        return None if findings["damage_count"] else findings["name"]

    def _add(self, key: Key, settings: Settings, missing: str | None = None, **facts: Any) -> None:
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
        if method == "bdev_split_create":
            self._add_split(params, missing)
        elif method == "bdev_examine":
            if missing:
                settings = {"bdev": self.name_of(params["name"])}
                self._add(Key("store", params["lvs_name"]), settings, missing, uuid=params["uuid"])
        elif method == "bdev_set_qos_group":
            self._add(Key("group", params["name"]), rates_from_params(params), missing)
        elif method == "bdev_set_qos_limit":
            settings = rates_from_params(params) | {"group": params.get("group", "")}
            settings |= {key: params.get(key, 0) for key in SHARES}
            self._add(Key("limit", self.name_of(params["name"])), settings, missing)
        elif method == "vhost_start_scsi_controller":
            self._started.add(params["ctrlr"])
        elif method.startswith("vhost_"):
            self._add_vhost_call(method, params, missing)
        else:
            self._add_bdev(method, params, missing)

    def _add_bdev(self, method: str, params: dict[str, Any], missing: str | None) -> None:
        key = Key("bdev", params.get("name", ""))
        types = [name for name, backend in backends().items() if not backend.borrows_method]
        if key in self._declared:
            types.insert(0, self._declared[key].settings["type"])
        for name in types:
            backend = backends()[name]
            if backend.recognises(method, params):
                bdev = self.bdevs.get(f"{key.name}n1" if backend.has_namespaces else key.name)
                settings = {"type": name, **backend.read(params, bdev)}
                self._add(key, settings, missing, identity=params.get("identity"))
                self._complete_array(key)
                return

    def _complete_array(self, key: Key) -> None:
        """One that is not online counts as missing, although the daemon has its record open."""
        item = self.normalised(self.items[key])
        if key.name in self.raids and (error := self.raids[key.name].get("error")):
            facts = {"reason": error["reason"], "remedy": error["remedy"], "is_open": True}
            item = replace(item, missing=in_verbs(error["message"]), facts=facts)
        self.items[key] = item

    def _blame_arrays(self) -> None:
        """What waits for an array that is not online has that as its cause, not a leg."""
        arrays = [item for item in self.items.values() if item.facts.get("is_open")]
        blamed = {leg: array.key for array in arrays for leg in bases(array, self.items)}
        for item in [item for item in self.items.values() if item.missing and arrays]:
            root = self.items[item.cause or item.key]
            below = (key for key in bases(root, self.items) if self.items[key] in arrays)
            if cause := (item.cause and blamed.get(item.cause)) or next(below, None):
                self.items[item.key] = replace(item, cause=cause)

    def _add_split(self, params: dict[str, Any], missing: str | None) -> None:
        base = self.name_of(params["base_bdev"])
        settings = {"count": params["split_count"]}
        if part := self.bdevs.get(f"{params['base_bdev']}p0"):
            settings["size"] = size_of(part)
        else:
            missing = missing or f"bdev '{base}' is missing, or is too small"
            if params.get("split_size_mb"):
                settings["size"] = params["split_size_mb"] * MIB
        self._add(Key("split", base), settings, missing, saved_name=params["base_bdev"])

    def _add_vhost_call(self, method: str, params: dict[str, Any], missing: str | None) -> None:
        key = Key("disk", params.get("ctrlr", ""))
        if method == "vhost_scsi_controller_add_target":
            key = lun_key(key.name, params["scsi_target_num"], params.get("lun", 0))
            settings = self._serving(params["bdev_name"], params) | _flags(params, "shared")
            self._add(key, settings, missing)
        elif method == "vhost_create_blk_controller":
            serving = self._serving(params["dev_name"], params)
            self._add(key, {"type": "blk", **serving, **self._common(params)}, missing)
        elif method == "vhost_create_scsi_controller":
            self._add(key, {"type": "scsi", **self._common(params)}, missing)
        elif method == "vhost_controller_set_coalescing" and key in self.items:
            self.items[key].settings.update(self._coalescing(params))

    def _serving(self, bdev: str | None, params: Mapping[str, Any]) -> Settings:
        return {"bdev": bdev and self.name_of(bdev), **_flags(params, "readonly", "write_through")}

    @staticmethod
    def _coalescing(params: Mapping[str, Any]) -> Settings:
        delay = params.get("delay_base_us", 0)
        threshold = params["iops_threshold"] if delay else None
        return {"coalescing_delay_us": delay, "coalescing_iops": threshold}

    def _common(self, params: Mapping[str, Any]) -> Settings:
        mask = int(params.get("cpumask", "0"), 16)
        cpus = tuple(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)
        return {
            "cpus": () if cpus == self.cpus else cpus,
            **_flags(params, "packed_ring", "migratable", "shared"),
            "connect_to": params.get("connect_to"),
            **{key: params.get(key) for key in ACCESS},
            "mode": params.get("mode") and f"{int(params['mode'], 8):04o}",
            **self._coalescing(params),
        }

    def _add_volumes(self, client: Client) -> None:
        for store in client.bdev_lvol_get_lvstores():
            base = self.name_of(store["base_bdev"])
            settings = {"bdev": base, "cluster_size": store["cluster_size"]}
            settings["on_full"] = store.get("on_full", "error")
            self._add(Key("store", store["name"]), settings, None, **store)
        for volume in client.bdev_lvol_get_lvols():
            settings = {"size": volume["size"], "thin": volume["is_thin_provisioned"]}
            if pool := self.items.get(store_of(volume["alias"])):
                settings["block_size"] = volume.get("block_size", pool.facts.get("block_size"))
                self._add(Key("volume", volume["alias"]), settings, None, **volume)

    def _add_controller(self, controller: Mapping[str, Any]) -> None:
        name, specific = controller["ctrlr"], controller["backend_specific"]
        params = {**controller, **controller.get("access", {})}
        params["connect_to"] = controller["socket"] if controller.get("client") else None
        if block := specific.get("block"):
            settings = {"type": "blk", **self._serving(block["bdev"], block)}
            params["migratable"] = block.get("migratable")
        else:
            settings = {"type": "scsi"}
        self._add(
            Key("disk", name),
            settings | self._common(params),
            migrates=controller["migratable"],
            absent_holders=controller.get("absent_holders", []),
            started=bool(block) or name in self._started,
            socket=controller["socket"],
            sessions=controller["sessions"],
        )

    def normalised(self, item: Item) -> Item:
        """A declared item as the daemon would report it."""
        key, settings = item.key, dict(item.settings)
        if item.bdev and "bdev" in settings:
            settings["bdev"] = self.name_of(item.bdev)
        elif item.bdev:
            key = Key(item.kind, self.name_of(item.bdev))
        elif item.children:
            settings[str(item.backend.children_key)] = tuple(map(self.name_of, item.children))
        if item.kind == "disk" and settings["cpus"] == self.cpus:
            settings["cpus"] = ()
        if settings.get("from_bdev"):
            settings["from_bdev"] = self.name_of(settings["from_bdev"])
        if item.kind == "volume" and key in self.items:
            item = replace(item, facts={"source": self.items[key].facts.get("source")})
        return replace(item, key=key, settings=settings)
