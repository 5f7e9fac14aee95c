"""The daemon's accounts of usage, summed by VM or by a label."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ringway import inventory
from ringway.client import Client
from ringway.desired.host import Host, size_of
from ringway.errors import RefusedError, RpcError
from ringway.labels import Selector
from ringway.results import Account

COUNTERS = ("reads", "writes", "bytes_read", "bytes_written")
VM_LABEL = "vm"

#: By an account's id, its counters at the last bill.
Baseline = Mapping[str, Mapping[str, int]]


def accounts(client: Client, selector: Selector) -> list[Account]:
    """Up to this moment, or through the read-only socket as they were last saved."""
    try:
        client.vhost_save_usage()
    except RpcError as error:
        if error.reason != "read_only_socket":
            raise
    return [each for each in client.vhost_get_usage() if selector.matches(each["labels"])]


def read_baseline(name: str, text: bytes, selector: Selector) -> Baseline:
    """From an earlier report. One with another selector may lack accounts that were billed."""
    try:
        report = json.loads(text)
        baseline = {
            each["id"]: {key: each[key] + 0 for key in COUNTERS} for each in report["accounts"]
        }
        chosen = report["selector"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise RefusedError(f"{name} is not what `ringway usage --json` printed") from error
    if chosen and chosen != str(selector):
        raise RefusedError(f"{name} has only the accounts of --selector {chosen}; give that again")
    return baseline


def domains(host: Host) -> dict[str, str]:
    """By disk, the libvirt domain that has it, if only one does. Raises RefusedError."""
    found = {
        item.name: {mention.domain for mention in host.census.of(item.facts["socket"])}
        for item in host.items.values()
        if item.kind == "disk" and item.facts.get("socket")
    }
    return {disk: names.pop() for disk, names in found.items() if len(names) == 1}


def _space(host: Host) -> dict[str, dict[str, tuple[int, int]]]:
    """By disk and bdev, the size and the space that is taken."""
    thin = {row["name"]: row["allocated"] for row in inventory.volumes(host)}
    space: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    for bdev, parts in inventory.disks_by_bdev(host).items():
        for part in parts if bdev in host.bdevs else []:
            size = size_of(host.bdevs[bdev])
            space[part.partition("/")[0]][bdev] = size, thin.get(bdev, size)
    return space


def summed(
    host: Host,
    every: Iterable[Account],
    name_of: Callable[[Account], str | None],
    baseline: Baseline,
) -> list[inventory.Row]:
    """A row for each name. Accounts that have none get a row for each disk, so none is lost."""
    groups: dict[tuple[bool, str], list[Mapping[str, Any]]] = defaultdict(list)
    for account in every:
        name = name_of(account)
        groups[name is None, name or account["ctrlr"]].append(account)
    space, rows = _space(host), []
    for (is_nameless, name), members in sorted(groups.items()):
        row: inventory.Row = {"name": None if is_nameless else name}
        row["disks"] = sorted({each["ctrlr"] for each in members})
        for key in COUNTERS:
            grown = (each[key] - baseline.get(each["id"], {}).get(key, 0) for each in members)
            row[key] = sum(max(0, each) for each in grown)
        present = [each["ctrlr"] for each in members if not each["closed"]]
        bdevs = {bdev: sizes for disk in present for bdev, sizes in space[disk].items()}
        row["size"] = sum(size for size, _ in bdevs.values())
        row["allocated"] = sum(taken for _, taken in bdevs.values())
        if present or any(row[key] for key in COUNTERS):
            rows.append(row)
    return rows
