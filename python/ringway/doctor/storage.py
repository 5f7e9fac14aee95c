"""Checks of what the daemon serves."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial

from ringway import inventory
from ringway.desired import remedies
from ringway.desired.host import Host
from ringway.desired.model import Item, Key, store_of
from ringway.doctor import space, work
from ringway.doctor.patient import Finding, Level, Patient
from ringway.migration import lock_name
from ringway.units import format_size

DISKS_NAMED = 5

_KEEP_OPEN = (
    "only the daemon has its data now, so do not restart that: put the file back if it was moved, "
    "or stop its VMs and copy it out of /proc/{pid}/fd"
)
_STORAGE = "look at its device, server or file system, which may be frozen; see the kernel's log"
# By the reasons of bdev_get_health.
_REMEDIES = {
    "deleted": _KEEP_OPEN,
    "replaced": _KEEP_OPEN,
    "truncated": "what was past its new end is lost; stop its VMs, and restore the file",
    "device_gone": "connect the device again",
    "no_space": "free some space on its file system, or raise the quota",
    "writeback_failed": "writes may be lost; fix the device, and check the guests' file systems",
    "fenced": "another client has taken the image; find that before this host uses it again",
    "leg_lost": "one more failure may lose its data; give it a leg with `ringway raid add`",
    "rebuilding": "`ringway job watch` follows the rebuild",
    "reconnecting": "look at the connection to Ceph",
    "server_away": "start its NBD server, or fix the connection; its I/O waits until then",
    "target_away": "start its NVMe/TCP target, or fix the connection; see `ringway nvme paths`",
    "target_settling": "wait: it goes on by itself, once no write from before the crash can land",
    "export_changed": "bring back the export as it was, or delete the bdev and create it again",
}


def _with_disks(text: str, disks: Iterable[str]) -> str:
    if not (names := sorted(disks)):
        return text
    more = f" and {len(names) - DISKS_NAMED} more" * (len(names) > DISKS_NAMED)
    return f"{text} (disks: {', '.join(names[:DISKS_NAMED])}{more})"


def _health(patient: Patient, host: Host) -> Iterator[Finding]:
    """One finding for each bdev where trouble starts, with all the disks above it."""
    served = inventory.disks_by_bdev(host)
    hit: dict[tuple[str, str, str | None, str | None], list[str]] = defaultdict(list)
    for name, health in patient.health.items():
        # _stores, _transits and _sources tell of those, once for all volumes.
        if health["origin"] and health["reason"] not in (
            "store_full",
            "quota_full",
            "store_failed",
            "waiting_for_space",
            "volume_damaged",
            "in_transit",
            "source_missing",
            "source_changed",
        ):
            trouble = health["origin"], health["status"], health["reason"], health["cause"]
            hit[trouble] += served.get(name, [])
    for (origin, status, reason, cause), disks in hit.items():
        yield Finding(
            "warning" if status in ("slow", "degraded") else "failure",
            _with_disks(f"bdev '{origin}' is {status}: {cause}", disks),
            _REMEDIES.get(reason or "", _STORAGE).format(pid=patient.peer and patient.peer.pid),
        )


def _damage(store: inventory.Row, volumes: list[inventory.Row]) -> Iterator[Finding]:
    name, check = f"store '{store['name']}'", f"ringway store check {shlex.quote(store['name'])}"
    if damaged := [row for row in volumes if row["damaged"]]:
        text = f"{name} has volumes that may have lost data ({len(damaged)}), such as "
        yield Finding(
            "failure",
            _with_disks(text + damaged[0]["name"], (d for row in damaged for d in row["disks"])),
            f"`{check}` lists them; roll them back, restore or delete them, or accept the loss "
            "with its --repair --guess",
        )
    if store["leaked"]:
        text = f"damage has left {format_size(store['leaked'])} of {name} with no owner"
        yield Finding("warning", text, f"`{check} --repair` frees that")


def _stores(patient: Patient, host: Host) -> Iterator[Finding]:
    volumes = defaultdict(list)
    for row in inventory.volumes(host):
        volumes[store_of(row["name"]).name].append(row)
    full = {name for name, health in patient.health.items() if health["reason"] == "store_full"}
    quotas = inventory.quotas(host.client)
    for store in inventory.stores(host):
        name, free, own = f"store '{store['name']}'", store["free"], volumes[store["name"]]
        grow = "delete volumes or snapshots, or enlarge its bdev and run `ringway bdev grow`"
        thin = [row for row in own if row["type"] == "thin"]
        bounds = [quota for quota in quotas if quota["store"] == store["name"]]
        held = store["held_writes"] - sum(q["held_writes"] for q in bounds if not q["free"])
        if store["state"] == "failed":
            advice = "see the daemon's log, fix the cause, and `ringway store close` and `open` it"
            disks = (disk for row in own for disk in row["disks"])
            yield Finding("failure", _with_disks(f"{name} has failed", disks), advice)
        elif store["state"] == "salvaged":
            yield Finding("warning", f"{name} is open for salvage", "export its volumes")
        elif held > 0:
            disks = (disk for row in own if row["held_writes"] for disk in row["disks"])
            lack = "the daemon is short of memory" if free else "it is full"
            text = f"{name} holds writes back ({held}), since {lack}, and their VMs stand still"
            advice = "free memory, or raise the daemon's limit" if free else grow
            yield Finding("failure", _with_disks(text, disks), advice)
        elif (store["no_space_errors"] and not free) or any(row["name"] in full for row in thin):
            outcome = "will wait" if store["on_full"] == "wait" else "fail"
            text = f"{name} is full, and writes that need new space {outcome}"
            yield Finding("failure", _with_disks(text, (d for v in thin for d in v["disks"])), grow)
        elif thin and free < store["size"] * space.NEARLY_FULL:
            text = f"{name} has only {format_size(free)} left for its thin volumes"
            yield Finding("warning", text, grow)
        if store["state"] != "salvaged":
            yield from _damage(store, own)
            yield from space.overcommit(store, own)
        for quota in bounds:
            if bound := [row for row in thin if quota["labels"].items() <= row["labels"].items()]:
                with_disks = partial(_with_disks, disks=[d for row in bound for d in row["disks"]])
                yield from space.quota(quota, store["on_full"], with_disks)


def _transits(patient: Patient, host: Host) -> Iterator[Finding]:
    served = inventory.disks_by_bdev(host)
    for each in host.transits:
        if each["is_active"] or each["job"]:
            is_source = each["vm"] and each["state"] in ("sending", "leaving")
            if is_source and lock_name(each["vm"] or "") not in (
                patient.read("proc/net/unix") or ""
            ):
                text = f"volume '{each['alias']}' is leaving, but no `ringway migrate` is at work"
                yield Finding("warning", text, "run that again, with --resolve")
            continue
        text = f"volume '{each['alias']}' is {each['state'].replace('_', ' ')}, and serves nothing"
        advice = (
            "run `ringway migrate` with --resolve, on the host that its VM came from"
            if each["vm"]
            else f"open the other store of its move, {each['peer_lvs_uuid']}"
        )
        yield Finding(
            "failure",
            _with_disks(text, served.get(each["alias"], [])),
            f"{advice}; if the other side is lost for good, use `ringway volume resolve`",
        )


def _sources(host: Host) -> Iterator[Finding]:
    """One finding for each source in trouble, with the disks of all that read from it."""
    served = inventory.disks_by_bdev(host)
    readers: dict[tuple[str, str], list[Item]] = defaultdict(list)
    for item in sorted(host.items.values(), key=lambda item: (item.name not in served, item.key)):
        if item.source:
            readers[item.source, item.facts["source"]["state"]].append(item)
    for first, *others in readers.values():
        if trouble := remedies.source_trouble(first):
            text = f"{first.key}{f' and {len(others)} more' * bool(others)}: {trouble[0]}"
            disks = (disk for item in (first, *others) for disk in served.get(item.name, []))
            yield Finding("failure", _with_disks(text, disks), trouble[1])


def _bdevs(host: Host) -> Iterator[Finding]:
    for name, bdev in host.bdevs.items():
        file = bdev["driver_specific"].get("uring") or bdev["driver_specific"].get("aio") or {}
        if file.get("direct") is False:
            yield Finding(
                "warning",
                f"bdev '{name}' goes through the page cache",
                f"put {file['filename']} on a file system that has direct I/O",
            )
        path = file.get("filename", "")
        if re.fullmatch("/dev/[^/]+", path) and not file["identity"] and not os.path.islink(path):
            yield Finding(
                "warning",
                f"bdev '{name}' is known only as {path}, which may be another drive after a boot",
                "use its link in /dev/disk",
            )


def _missing(host: Host) -> Iterator[Finding]:
    """One finding for each object that others wait for, with the disks among those."""
    waiting: dict[Key, list[str]] = defaultdict(list)
    for item in host.items.values():
        if item.missing:
            root = remedies.root_of(item, host.items)
            is_served = item.kind in ("disk", "lun") and item is not root
            waiting[root.key] += [item.name] * is_served
    for key, disks in waiting.items():
        root = host.items[key]
        is_damaged = key.kind == "store" and root.bdev in host.bdevs
        text = f"{key} is missing{' or damaged' * is_damaged}: {root.missing}"
        level: Level = "warning" if key.kind == "limit" else "failure"
        yield Finding(level, _with_disks(text, disks), remedies.for_missing(root, host.items))
    for store in host.unopened.values():
        if store["reason"] != "store_closed":
            yield Finding("failure", remedies.unopened_problem(store), remedies.for_unopened(store))


def _problems(patient: Patient, host: Host) -> Iterator[Finding]:
    yield from _missing(host)
    for disk in patient.disks:
        if disk["state"] == "broken":
            advice = "delete the disk, and create it again"
            yield Finding("failure", f"disk '{disk['name']}' has lost its bdev", advice)
        elif disk["state"] == "stopped":
            advice = "start it with the RPC method vhost_start_scsi_controller"
            yield Finding("warning", f"disk '{disk['name']}' has no socket yet", advice)
    for drive in patient.drives:
        if (state := drive["ctrlrs"][0]["state"]) in ("failed", "stuck"):
            advice = "see the daemon's log; the RPC method bdev_nvme_reset_controller resets it"
            yield Finding("failure", f"drive '{drive['name']}' is in the state {state}", advice)
    yield from _health(patient, host)
    yield from work.legs(patient)
    yield from work.jobs(patient)
    yield from _stores(patient, host)
    yield from _transits(patient, host)
    yield from _sources(host)
    yield from _bdevs(host)


def storage(patient: Patient) -> Iterator[Finding]:
    if host := patient.host:
        counts = (
            f"bdevs: {len(host.bdevs)}, disks: {len(patient.disks)}; none is missing, sick or full"
        )
        yield from list(_problems(patient, host)) or [Finding("ok", counts)]
