"""A daemon's objects as flat rows: what the verbs list, and the exporter's labels."""

from collections import defaultdict
from typing import Any

from ringway.client import Client
from ringway.desired import remedies
from ringway.desired.host import Host, size_of
from ringway.desired.model import Item, Key, lun_address, provider, store_of
from ringway.desired.sections import RATES, SHARES
from ringway.errors import RefusedError, if_offered
from ringway.labels import parse_labels

Row = dict[str, Any]


def _of_kind(host: Host, *kinds: str) -> list[Item]:
    return [host.items[key] for key in sorted(host.items) if key.kind in kinds]


def _size(host: Host, bdev: str | None) -> int | None:
    return size_of(host.bdevs[bdev]) if bdev in host.bdevs else None


def disks_by_bdev(host: Host) -> dict[str, list[str]]:
    """The disks, and the LUNs as DISK/TARGET:LUN, that serve each bdev."""
    served = defaultdict(list)
    for item in _of_kind(host, "disk", "lun"):
        if item.bdev:
            served[item.bdev].append(item.name)
    return dict(served)


def bdev_type(host: Host, name: str) -> str:
    if not (key := provider(name, host.items)):
        return host.bdevs[name]["product_name"]
    return str(host.items[key].settings["type"]) if key.kind == "bdev" else key.kind


def bdevs(host: Host) -> list[Row]:
    """All but volumes, with those that are missing."""
    users = defaultdict(list)
    for user in _of_kind(host, "split", "store", "disk", "lun"):
        users[user.bdev].append("split" if user.kind == "split" else f"{user.kind} {user.name}")
    for array in _of_kind(host, "bdev"):
        for leg in array.children:
            users[leg].append(f"{array.settings['type']} {array.name}")
    for volume in _of_kind(host, "volume"):
        if (
            volume.source
            and (clones := f"clones in {store_of(volume.name).name}") not in users[volume.source]
        ):
            users[volume.source].append(clones)
    names = [name for name in host.bdevs if "/" not in name]
    names += [item.name for item in _of_kind(host, "bdev") if item.missing]
    rows = []
    for name in dict.fromkeys(names):
        bdev, key = host.bdevs.get(name), provider(name, host.items)
        item = host.items.get(key or Key("bdev", name))
        source = item.name if item and item.kind == "split" else None
        if item and item.kind == "bdev":
            source = item.settings.get("path") or item.backend.location(item.own)
            source = source or ", ".join(item.children) or None
        rows.append(
            {
                "name": name,
                "type": bdev_type(host, name) if bdev else item and item.settings["type"],
                "size": _size(host, name),
                "block_size": bdev and bdev["block_size"],
                "readonly": bdev and not bdev["supported_io_types"]["write"],
                "uuid": bdev and bdev["uuid"],
                "source": source,
                "used_by": users[name],
                "missing": item and item.missing,
            }
        )
    return rows


def stores(host: Host) -> list[Row]:
    """Those that are open."""
    return [
        {
            "name": item.name,
            "bdev": item.bdev,
            "state": item.facts["state"],
            "size": item.facts["total_data_clusters"] * item.facts["cluster_size"],
            "free": item.facts["free_clusters"] * item.facts["cluster_size"],
            "provisioned": item.facts["provisioned_clusters"] * item.facts["cluster_size"],
            "cluster_size": item.facts["cluster_size"],
            "no_space_errors": item.facts["no_space_errors"],
            "uuid": item.facts["uuid"],
            "block_size": item.facts["block_size"],
            "on_full": item.settings["on_full"],
            "overcommit": item.facts["provisioned_clusters"]
            / max(item.facts["total_data_clusters"], 1),
            # After an upgrade, the old daemon runs until a restart.
            "format": item.facts.get("format", 1),
            "max_overcommit": item.facts.get("max_overcommit_percent", 0) / 100 or None,
            "held_writes": item.facts.get("held_writes", 0),
            "damaged_volumes": item.facts.get("damaged_volumes", 0),
            "leaked": item.facts.get("leaked_clusters", 0) * item.facts["cluster_size"],
        }
        for item in _of_kind(host, "store")
        if not item.missing
    ]


def absent_stores(host: Host) -> list[Row]:
    """Those that are recorded and missing, and those that were found and are not open."""
    rows = [
        {
            "name": item.name,
            "bdev": item.bdev,
            "state": "missing",
            "uuid": item.facts["uuid"],
            "reason": item.facts.get("reason"),
            "problem": f"{item.key} is missing: {remedies.root_of(item, host.items).missing}",
            "remedy": remedies.for_missing(item, host.items),
        }
        for item in _of_kind(host, "store")
        if item.missing
    ]
    return rows + [
        {
            "name": store["name"],
            "bdev": bdev,
            "state": "closed" if store["reason"] == "store_closed" else "unopened",
            "uuid": store["uuid"],
            "reason": store["reason"],
            "problem": remedies.unopened_problem(store),
            "remedy": remedies.for_unopened(store),
        }
        for bdev, store in host.unopened.items()
    ]


def _volume_type(item: Item) -> str:
    if item.facts["is_importing"]:
        return "importing"
    if item.facts["is_read_only"]:
        return "snapshot"
    return "thin" if item.settings["thin"] else "thick"


def volumes(host: Host) -> list[Row]:
    served, rows = disks_by_bdev(host), []
    for item in _of_kind(host, "volume"):
        store, origin = host.items[store_of(item.name)], item.facts["base_snapshot"]
        source = item.facts.get("snapshot_of") or {"uuid": None, "name": None}
        rows.append(
            {
                "name": item.name,
                "type": _volume_type(item),
                "size": item.settings["size"],
                "allocated": item.facts["num_allocated_clusters"] * store.facts["cluster_size"],
                "clone_of": origin and f"{store.name}/{origin}",
                "disks": served.get(item.name, []),
                "uuid": item.facts["uuid"],
                "block_size": item.settings["block_size"],
                "created": item.facts.get("created"),
                "snapshot_of": source["name"] and host.name_of(source["uuid"]),
                "snapshot_of_uuid": source["uuid"],
                "held_writes": item.facts.get("held_writes", 0),
                "damaged": item.facts.get("is_damaged", item.facts["is_degraded"]),
                "key_file": (item.facts.get("encryption") or {}).get("key_file"),
                "source": item.source,
                "source_state": item.source and item.facts["source"]["state"],
                "labels": item.facts.get("labels", {}),
            }
        )
    return rows


def quotas(client: Client) -> list[Row]:
    return [
        {
            "store": quota["lvs_name"],
            "label": quota["label"],
            "labels": parse_labels([quota["label"]]),
            "size": quota["size"],
            "used": quota["used"],
            "free": max(quota["size"] - quota["used"], 0),
            "volumes": quota["volumes"],
            "snapshots": quota["snapshots"],
            "held_writes": quota["held_writes"],
        }
        for quota in if_offered(client.bdev_lvol_get_quotas) or []
    ]


def _disk_state(item: Item) -> str:
    if item.missing:
        return "missing"
    if item.settings["type"] == "blk" and not item.bdev:
        return "broken"
    if not item.facts["started"]:
        return "stopped"
    if item.facts["sessions"]:
        return "connected"
    return "held" if item.facts["absent_holders"] else "idle"


def _serving(host: Host, item: Item) -> Row:
    flags = {key: item.settings[key] for key in ("readonly", "write_through")}
    flags["serial"] = item.facts.get("serial")
    return {"bdev": item.bdev, "size": _size(host, item.bdev), **flags, "missing": item.missing}


def disks(host: Host) -> list[Row]:
    luns = defaultdict(list)
    for item in sorted(_of_kind(host, "lun"), key=lun_address):
        disk, target, lun = lun_address(item)
        shared = item.settings["shared"]
        luns[disk].append({"target": target, "lun": lun, **_serving(host, item), "shared": shared})
    rows = []
    for item in _of_kind(host, "disk"):
        row = {"name": item.name, **item.settings, "state": _disk_state(item)}
        row |= {"cpus": list(item.settings["cpus"]), "socket": item.facts.get("socket")}
        row |= {"sessions": item.facts.get("sessions", []), "missing": item.missing}
        row["absent_holders"] = item.facts.get("absent_holders", [])
        row["migrates"] = item.facts.get("migrates")
        rows.append(
            row | (_serving(host, item) if row["type"] == "blk" else {"luns": luns[item.name]})
        )
    return rows


def limits(host: Host) -> list[Row]:
    """Of groups, and then of bdevs. A rate that is not limited is None."""
    members = defaultdict(list)
    for item in _of_kind(host, "limit"):
        members[item.settings["group"]].append(item.name)
    rows = []
    for item in _of_kind(host, "group", "limit"):
        row: Row = {"name": item.name, **{key: item.settings[key] or None for key in RATES}}
        if item.kind == "group":
            rows.append(row | {"type": "group", "members": members[item.name]})
        else:
            row |= {key: item.settings[key] or None for key in SHARES}
            rows.append(row | {"type": "bdev", "group": item.settings["group"] or None})
    return rows


def troubles(host: Host) -> list[Row]:
    """Sources that are not there or have changed, arrays that are not whole, and stuck moves."""
    sources = {
        (item.source, item.facts["source"]["state"])
        for item in host.items.values()
        if remedies.source_trouble(item)
    }
    found = [("source", *each) for each in sorted(sources)]
    found += [
        ("array", name, "degraded" if array["state"] == "online" else array["state"])
        for name, array in host.raids.items()
        if array["degraded"] or array["state"] != "online"
    ]
    found += [
        ("volume", each["alias"], "unresolved")
        for each in host.transits
        if not each["is_active"] and not each["job"]
    ]
    return [{"kind": kind, "name": name, "state": state} for kind, name, state in found]


def only(rows: list[Row], name: str) -> Row:
    """The row of an object that was there a moment ago."""
    for row in rows:
        if row["name"] == name:
            return row
    raise RefusedError(f"another program has just removed '{name}'")
