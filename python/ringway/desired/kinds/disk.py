"""Disks: the controllers that VMs connect to."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ringway import access
from ringway.client import Client
from ringway.desired import fields, holders
from ringway.desired.fields import Field, Fields, Settings, flag_field, integer
from ringway.desired.host import Host
from ringway.desired.kinds import Gap, Kind, Removal, _labels, _serving
from ringway.desired.model import Item, Items, Key
from ringway.desired.sections import ACCESS, IOPS_MAX
from ringway.errors import RefusedError, unless_absent

SERIAL_BYTES_MAX = 20

_COALESCING = {
    "coalescing_delay_us": Field(integer(0, 1_000_000), "Space interrupts by this.", default=0),
    "coalescing_iops": Field(integer(100, IOPS_MAX), "Space them above this rate."),
}
_CONTROLLER = {
    "cpus": Field(fields.cpus, "The reactors that may serve it.", default=(), show=list),
    "packed_ring": flag_field("Offer packed rings."),
    **_COALESCING,
    "migratable": flag_field("Allow live migration: the other host serves the same data."),
    "shared": flag_field("Let several VMs write at once, as a cluster file system needs."),
    "connect_to": Field(fields.socket_path, "Connect to this socket, on which QEMU listens."),
    "socket": Field(fields.socket_path, "Listen at this path, not in the daemon's folder."),
    **ACCESS,
    "labels": _labels.FIELD,
}
DISK_TYPES: dict[str, Fields] = {
    "blk": _serving.fields_with(SERIAL_BYTES_MAX) | _CONTROLLER,
    "scsi": _CONTROLLER,
}
# These change under a running guest.
_LIVE = {*_COALESCING, *ACCESS, "labels"}


def set_access(client: Client, disk: str, settings: Settings) -> None:
    """What the settings leave out goes back to the daemon's default."""
    client.vhost_controller_set_access(disk, **{key: settings[key] or "" for key in ACCESS})


def _set_coalescing(client: Client, item: Item) -> None:
    delay, threshold = item.settings["coalescing_delay_us"], item.settings["coalescing_iops"]
    client.vhost_controller_set_coalescing(item.name, delay, threshold or 0)


def _read_coalescing(params: Mapping[str, Any]) -> Settings:
    delay = params.get("delay_base_us", 0)
    threshold = params["iops_threshold"] if delay else None
    return {"coalescing_delay_us": delay, "coalescing_iops": threshold}


def _read_controller(host: Host, params: Mapping[str, Any]) -> Settings:
    mask = int(params.get("cpumask", "0"), 16)
    cpus = tuple(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)
    return {
        "cpus": () if cpus == host.cpus else cpus,
        **_serving.flags(params, "packed_ring", "migratable", "shared"),
        **{key: params.get(key) for key in (*ACCESS, "connect_to", "socket")},
        "labels": _labels.read(params),
        "mode": params.get("mode") and f"{int(params['mode'], 8):04o}",
        **_read_coalescing(params),
    }


class Disks(Kind):
    section = "disks"
    saved_methods = (
        "vhost_create_blk_controller",
        "vhost_create_scsi_controller",
        "vhost_controller_set_coalescing",
    )
    renaming = "anew"

    def types(self) -> Mapping[str, Fields]:
        return DISK_TYPES

    def validate(self, item: Item) -> None:
        if len({bool(item.settings.get(key)) for key in _COALESCING}) > 1:
            raise ValueError("give both coalescing_delay_us and coalescing_iops, or neither")
        if item.settings.get("socket") and item.settings.get("connect_to"):
            raise ValueError("it either listens on a socket or has one to connect_to; give one")

    def read_call(self, host: Host, method: str, params: Settings, missing: str | None) -> None:
        key = Key("disk", params.get("ctrlr", ""))
        if method == "vhost_create_blk_controller":
            serving = _serving.read(host, params["dev_name"], params)
            settings = {"type": "blk", **serving, **_read_controller(host, params)}
            host.add(key, settings, missing, serial=serving["serial"])
        elif method == "vhost_create_scsi_controller":
            host.add(key, {"type": "scsi", **_read_controller(host, params)}, missing)
        elif key in host.items:
            host.items[key].settings.update(_read_coalescing(params))

    def read(self, host: Host) -> None:
        starts = (call for call in host.calls if call["method"] == "vhost_start_scsi_controller")
        started = {call["params"]["ctrlr"] for call in starts}
        for controller in host.controllers:
            name, specific = controller["ctrlr"], controller["backend_specific"]
            params: Settings = {**controller, **controller.get("access", {})}
            params["connect_to"] = controller["socket"] if controller.get("client") else None
            # Only the saved call tells whether these were chosen.
            saved = item.settings if (item := host.items.get(Key("disk", name))) else {}
            params["socket"] = saved.get("socket")
            facts: Settings = {
                "migrates": controller["migratable"],
                "absent_holders": controller.get("absent_holders", []),
                "socket": controller["socket"],
                "sessions": controller["sessions"],
            }
            block = specific.get("block")
            if item and item.missing and block and not block["bdev"]:
                # Its drive has gone while the daemon ran, so it has kept its socket and its VM.
                host.items[item.key] = replace(item, facts={**item.facts, **facts})
                continue
            if block:
                settings = {"type": "blk", **_serving.read(host, block["bdev"], block)}
                settings["serial"] = saved.get("serial")
                params["migratable"] = block.get("migratable")
            else:
                settings = {"type": "scsi"}
            host.add(
                Key("disk", name),
                settings | _read_controller(host, params),
                started=bool(block) or name in started,
                serial=block and block.get("serial"),
                **facts,
            )

    def normalised(self, item: Item, host: Host) -> Item:
        if item.settings["cpus"] == host.cpus:
            return item.having(cpus=())
        return item

    def completed(self, item: Item, found: Item | None, host: Host, final: Items) -> Item:
        if found and not any(item.settings[key] for key in ACCESS):
            item = item.having(**{key: found.settings[key] for key in ACCESS})
        if found and item.settings["labels"] is None:
            item = item.having(labels=found.settings["labels"])
        return _serving.completed(item, found, host, final)

    def described(self, item: Item, items: Items) -> Settings | str:
        if item.settings["type"] == "blk" and not item.bdev:
            return "it has lost its bdev"
        return item.settings

    def gap(self, wanted: Item, found: Item, host: Host) -> Gap:
        if wanted.settings["type"] != found.settings["type"]:
            return Gap(["type"], "replace")
        keys = _serving.that_count(self.differing(wanted, found), wanted, found, host)
        if "socket" in keys and wanted.settings["socket"] == found.facts.get("socket"):
            keys.remove("socket")
        optional = (*ACCESS, "connect_to", "socket")
        keys += [key for key in optional if found.settings[key] and not wanted.settings[key]]
        return Gap(keys, "update" if _LIVE.issuperset(keys) and not found.missing else "replace")

    def obstacle(self, item: Item, host: Host, wanted: Items, may_appear: bool) -> str | None:
        if not set(item.settings["cpus"]) <= set(host.cpus):
            return f"the daemon's reactors are on the CPUs {list(host.cpus)}; choose among those"
        found = host.items.get(item.key)
        sessions = found.facts.get("sessions", []) if found else []
        return access.obstacle(item.settings, sessions, host.user())

    def create(self, client: Client, item: Item) -> None:
        """A SCSI controller has no socket until it is started."""
        settings = item.settings
        common = {
            "cpumask": str(list(settings["cpus"])) if settings["cpus"] else None,
            "packed_ring": settings["packed_ring"],
            "migratable": settings["migratable"] or None,
            "shared": settings["shared"] or None,
            **{key: settings[key] for key in (*ACCESS, "connect_to")},
            **{key: settings.get(key) or None for key in ("socket", "labels")},
        }
        if settings["type"] == "scsi":
            client.vhost_create_scsi_controller(item.name, delay=True, **common)
        else:
            own = _serving.params(item)
            client.vhost_create_blk_controller(item.name, settings["bdev"], **common, **own)
        if settings["coalescing_delay_us"]:
            _set_coalescing(client, item)

    def update(self, client: Client, item: Item, keys: Collection[str]) -> None:
        if ACCESS.keys() & keys:
            set_access(client, item.name, item.settings)
        if "labels" in keys:
            (now,) = client.vhost_get_controllers(item.name)
            changes = _labels.changes(item.settings["labels"], now)
            client.vhost_controller_set_labels(item.name, changes)
        if _COALESCING.keys() & keys:
            _set_coalescing(client, item)

    def remove(self, client: Client, item: Item, how: Removal) -> None:
        (now,) = client.vhost_get_controllers(item.name)
        # With force, the daemon would also hang up on a VM that is connected.
        force = how.force and not now["sessions"]
        # The daemon keeps a controller for the sake of its missing LUNs.
        if item.settings["type"] == "scsi" and (force or not holders.running_vm(now)):
            with unless_absent():
                client.state_forget(ctrlr=item.name)
        client.vhost_delete_controller(item.name, force=force or None)

    def forget(self, client: Client, item: Item) -> None:
        has_controller = "sessions" in item.facts
        if has_controller and client.vhost_get_controllers(item.name)[0]["sessions"]:
            raise RefusedError(f"a VM is connected to {item.key}; stop it, or detach the disk")
        # Its record may have gone with its bdev's. While it is there, the controller cannot go.
        with unless_absent():
            client.state_forget(ctrlr=item.name)
        if has_controller:
            client.vhost_delete_controller(item.name, force=True)


kind = Disks()
