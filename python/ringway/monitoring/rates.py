"""What happened between two looks at a daemon."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ringway import inventory
from ringway.client import Client
from ringway.desired.host import Host
from ringway.errors import if_offered
from ringway.labels import Selector
from ringway.monitoring.counters import OPERATIONS, Latencies
from ringway.monitoring.selection import Selection
from ringway.results import BdevHealth, Job, Reactors, has_ended

Counters = Mapping[str, Any]
# Each is a rate of a bdev, and a limit of a group.
TRAFFIC = ("iops", "read_iops", "write_iops", "bandwidth", "read_bandwidth", "write_bandwidth")
EVERYTHING = Selector()


def _requests(counters: Counters) -> int:
    return sum(counters[operation.requests] for operation in OPERATIONS.values())


@dataclass(frozen=True)
class Sample:
    """The counters of the bdevs that are watched, by plain name.

    The members of `groups` are watched too, even if they are not among those `shown`.
    """

    ticks: int
    reactors: Reactors
    disks: dict[str, list[str]]
    counters: dict[str, Counters]
    latencies: dict[str, Latencies]
    health: dict[str, BdevHealth]
    missing_disks: list[str]
    jobs: dict[int, Job]
    stores: list[inventory.Row]
    troubles: list[inventory.Row]
    shown: set[str]
    groups: list[inventory.Row]

    @classmethod
    def take(
        cls,
        client: Client,
        every_bdev: bool,
        last: "Sample | None",
        selector: Selector = EVERYTHING,
    ) -> "Sample":
        host = Host(client)
        disks = inventory.disks_by_bdev(host)
        chosen = Selection.of(host, selector)
        shown = chosen.bdevs if every_bdev else chosen.bdevs & disks.keys()
        limits = inventory.limits(host)
        groups = [row for row in limits if row["type"] == "group" and row["name"] in chosen.groups]
        watched = shown.union(*(group["members"] for group in groups))
        reactors, stats = client.framework_get_reactors(), client.bdev_get_iostat()
        counters: dict[str, Counters] = {}
        latencies = {}
        for entry in stats["bdevs"]:
            if (name := host.name_of(entry["name"])) not in watched:
                continue
            counters[name] = {key: value for key, value in entry.items() if key != "io_error"} | {
                "errors": sum(entry["io_error"].values())
            }
            # A histogram is 6 KiB, and most disks are idle.
            if last and last.counters.get(name) == counters[name]:
                latencies[name] = last.latencies[name]
            else:
                latencies[name] = Latencies.of(client, name) if _requests(entry) else Latencies({})
        missing = sorted(
            item.name
            for item in host.items.values()
            if item.kind in ("disk", "lun")
            and item.name.partition("/")[0] in chosen.disks
            and (item.missing or not item.settings.get("bdev", True))
        )
        jobs = {
            job["id"]: job for job in if_offered(client.job_get_jobs) or [] if not has_ended(job)
        }
        health, stores, troubles = host.health(), inventory.stores(host), inventory.troubles(host)
        return cls(
            stats["ticks"],
            reactors,
            disks,
            counters,
            latencies,
            health,
            missing,
            jobs,
            stores,
            troubles,
            shown,
            groups,
        )

    def follows(self, earlier: "Sample") -> bool:
        """Whether both are of one run of the daemon."""
        pairs = zip(self.reactors["reactors"], earlier.reactors["reactors"], strict=False)
        return self.ticks > earlier.ticks and all(
            new["tid"] == old["tid"] and new["busy"] >= old["busy"] for new, old in pairs
        )


def _growth(new: Counters, old: Counters) -> dict[str, int]:
    """Counters that went down were reset, and have grown by all that they show."""
    keys = [key for key, value in new.items() if isinstance(value, int)]
    if new["name"] != old.get("name") or any(
        new[key] < old[key] for key in keys if key != "errors"
    ):
        old = {}
    return {key: max(0, new[key] - old.get(key, 0)) for key in keys}


def _bdev(name: str, new: Sample, old: Sample, seconds: float) -> dict[str, Any]:
    grown, rate = _growth(new.counters[name], old.counters[name]), new.reactors["tick_rate"]

    def mean(ticks: str, requests: str) -> float | None:
        return grown[ticks] / grown[requests] / rate if grown[requests] else None

    row: dict[str, Any] = {"bdev": name, "disks": new.disks.get(name, [])}
    for kind in ("read", "write"):
        operation = OPERATIONS[kind]
        row[f"{kind}_iops"] = grown[operation.requests] / seconds
        row[f"{kind}_bandwidth"] = grown[str(operation.size)] / seconds
        row[f"{kind}_latency"] = mean(operation.ticks, operation.requests)
    requests = _requests(grown)
    health: Mapping[str, Any] = new.health.get(name) or {}
    return row | {
        "iops": requests / seconds,
        "bandwidth": row["read_bandwidth"] + row["write_bandwidth"],
        "p99_latency": new.latencies[name].since(old.latencies[name]).percentile(99),
        "throttled": min(1.0, grown["num_throttled_ops"] / max(1, requests)),
        "throttled_wait": mean("throttled_ticks", "num_throttled_ops"),
        "errors": grown["errors"],
        "errors_total": new.counters[name]["errors"],
        "status": health.get("status"),
        "reason": health.get("reason"),
        "oldest_request": health["oldest_request_ms"] / 1000 if health.get("in_flight") else None,
    }


def _group(group: inventory.Row, bdevs: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    members = [bdevs[name] for name in group["members"] if name in bdevs]
    limits = {key: group[key] for key in TRAFFIC if group[key]}
    row: dict[str, Any] = {key: sum(member[key] for member in members) for key in TRAFFIC}
    held = sum(member["throttled"] * member["iops"] for member in members)
    return row | {
        "group": group["name"],
        "members": group["members"],
        "limits": limits,
        "used": max((row[key] / limit for key, limit in limits.items()), default=None),
        "throttled": held / row["iops"] if row["iops"] else 0.0,
    }


def _job(job: Job, old: Sample, seconds: float) -> dict[str, Any]:
    before = old.jobs[job["id"]]["done_bytes"] if job["id"] in old.jobs else 0
    return {**job, "speed": (job["done_bytes"] - before) / seconds}


def rates(new: Sample, old: Sample) -> dict[str, Any]:
    """Times are seconds, and shares are from 0 to 1. A bdev is listed from its second sample on."""
    seconds = (new.ticks - old.ticks) / new.reactors["tick_rate"]
    reactors = []
    for now, then in zip(new.reactors["reactors"], old.reactors["reactors"], strict=True):
        busy, idle = now["busy"] - then["busy"], max(0, now["idle"] - then["idle"])
        load = busy / max(1, busy + idle)
        reactors.append({"cpu": now["lcore"], "busy": load, "queues": now["queues"]})
    bdevs = {name: _bdev(name, new, old, seconds) for name in new.counters if name in old.counters}
    return {
        "seconds": seconds,
        "reactors": reactors,
        "bdevs": [row for name, row in bdevs.items() if name in new.shown],
        "groups": [_group(group, bdevs) for group in new.groups],
        "missing_disks": new.missing_disks,
        "jobs": [_job(job, old, seconds) for job in new.jobs.values()],
        "stores": new.stores,
        "troubles": new.troubles,
    }
