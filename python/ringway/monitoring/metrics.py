"""A daemon's state as Prometheus metrics. docs/monitoring.md lists them."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ringway import inventory
from ringway.client import Client
from ringway.desired.host import Host, size_of
from ringway.errors import RingwayError, if_offered
from ringway.labels import Selector
from ringway.monitoring.counters import OPERATIONS, Latencies
from ringway.monitoring.selection import Selection, labels_of
from ringway.results import has_ended
from ringway.text import label, printable

# From 10 microseconds to 10 seconds.
BOUNDS = [
    *(float(f"{step}e{power}") for power in range(-5, 1) for step in (1, 2.5, 5)),
    10,
    math.inf,
]
LIMITS = {
    "limit_requests_per_second": ("iops", "read_iops", "write_iops"),
    "limit_bytes_per_second": ("bandwidth", "read_bandwidth", "write_bandwidth"),
}
# A closed account has its last figures, which only need to be scraped.
CLOSED_SHOWN_S = 3600

Samples = Iterable[tuple[Iterable[Any], float]]

_log = logging.getLogger(__name__)


def _metric(name: str, description: str, labels: str, samples: Samples) -> Metric:
    """A counter if its name ends in _total, and else a gauge."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"ringway_{name}", description, labels=labels.split())
    for values, number in samples:
        family.add_metric(["" if value is None else label(str(value)) for value in values], number)
    return family


def _daemon(client: Client) -> Iterator[Metric]:
    version = client.spdk_get_version()["ringway_version"]
    yield _metric("build_info", "The daemon's version.", "version", [([version], 1)])
    missing = [((), len(client.state_get_missing()))]
    yield _metric("missing_objects", "Saved calls that wait for a device.", "", missing)
    status = if_offered(client.state_get_status)
    saving = [((), not status["error"])] if status and status["folder"] else []
    yield _metric("state_writable", "0 if the last write of the state failed.", "", saving)
    answer = client.framework_get_reactors()
    reactors: list[Any] = answer["reactors"]
    for state in ("busy", "idle"):
        times = [([r["lcore"]], r[state] / answer["tick_rate"]) for r in reactors]
        yield _metric(f"reactor_{state}_seconds_total", f"Time spent {state}.", "cpu", times)
    queues = [([reactor["lcore"]], reactor["queues"]) for reactor in reactors]
    yield _metric("reactor_queues", "Queues that a reactor serves.", "cpu", queues)


def _traffic(client: Client, host: Host) -> Iterator[Metric]:
    stats = client.bdev_get_iostat()
    rate = stats["tick_rate"]
    bdevs: dict[str, Mapping[str, Any]] = {
        name: entry
        for entry in stats["bdevs"]
        if (name := host.name_of(entry["name"])) in host.bdevs
    }
    cells = [((n, kind), c, op) for n, c in bdevs.items() for kind, op in OPERATIONS.items()]
    requests = [(labels, counters[op.requests]) for labels, counters, op in cells]
    yield _metric("bdev_requests_total", "Requests that succeeded.", "bdev op", requests)
    sizes = [(labels, counters[op.size]) for labels, counters, op in cells if op.size]
    yield _metric("bdev_bytes_total", "Bytes of the requests that succeeded.", "bdev op", sizes)
    times = [(labels, counters[op.ticks] / rate) for labels, counters, op in cells]
    yield _metric("bdev_request_seconds_total", "Their latencies, summed.", "bdev op", times)
    errors = [(labels, counters["io_error"].get(labels[1], 0)) for labels, counters, _ in cells]
    yield _metric("bdev_errors_total", "Requests that failed.", "bdev op", errors)
    held = [([name], counters["num_throttled_ops"]) for name, counters in bdevs.items()]
    yield _metric("bdev_throttled_requests_total", "Requests that a limit held.", "bdev", held)
    waits = [([name], counters["throttled_ticks"] / rate) for name, counters in bdevs.items()]
    yield _metric("bdev_throttled_seconds_total", "Waits for a limit, summed.", "bdev", waits)


def _latencies(client: Client, host: Host, chosen: Selection) -> Iterator[Metric]:
    description = "Latencies of a bdev that a disk serves."
    family = HistogramMetricFamily("ringway_bdev_latency_seconds", description, labels=["bdev"])
    for name in sorted(inventory.disks_by_bdev(host).keys() & host.bdevs.keys() & chosen.bdevs):
        latencies = Latencies.of(client, name)
        buckets = [(floatToGoString(bound), latencies.up_to(bound)) for bound in BOUNDS]  # type: ignore[no-untyped-call]
        family.add_metric([label(name)], buckets, latencies.total_seconds())
    yield family


def _health(host: Host) -> Iterator[Metric]:
    health = host.health()
    states = [((n, h["status"], h["reason"], h["origin"]), 1) for n, h in health.items()]
    states += [
        ((item.name, "missing", None, item.name), 1)
        for item in host.items.values()
        if item.kind == "bdev" and item.missing and item.name not in health
    ]
    yield _metric("bdev_status", "How a bdev is doing.", "bdev status reason origin", states)
    ages = [([name], each["oldest_request_ms"] / 1000) for name, each in health.items()]
    yield _metric("bdev_oldest_request_seconds", "0 with nothing in flight.", "bdev", ages)
    counts = [([name], each["in_flight"]) for name, each in health.items()]
    yield _metric("bdev_requests_in_flight", "Requests that have not ended.", "bdev", counts)


def _storage(host: Host) -> Iterator[Metric]:
    kinds = [((n, inventory.bdev_type(host, n), b["uuid"]), 1) for n, b in host.bdevs.items()]
    yield _metric("bdev_info", "What a bdev is.", "bdev type uuid", kinds)
    sizes = [([name], size_of(bdev)) for name, bdev in host.bdevs.items()]
    yield _metric("bdev_size_bytes", "A bdev's size.", "bdev", sizes)
    volumes = inventory.volumes(host)
    taken = [([row["name"]], row["allocated"]) for row in volumes]
    yield _metric("volume_allocated_bytes", "Its own space in its store.", "bdev", taken)
    held = [([row["name"]], row["held_writes"]) for row in volumes if row["type"] != "snapshot"]
    yield _metric("volume_held_writes", "Its writes that wait for space.", "bdev", held)
    lazy = [((r["name"], r["source"], r["source_state"]), 1) for r in volumes if r["source"]]
    yield _metric("volume_source_info", "What a lazy volume reads from.", "bdev source state", lazy)
    moving = [((t["alias"], t["state"]), t["is_active"] or bool(t["job"])) for t in host.transits]
    description = "1 while a volume's move goes on, and 0 while it waits to be resolved."
    yield _metric("volume_in_transit", description, "bdev state", moving)
    stores = inventory.stores(host)
    for key, name, description in [
        ("size", "size_bytes", "A store's room for data."),
        ("free", "free_bytes", "What volumes can still take."),
        ("provisioned", "provisioned_bytes", "The sizes of its writable volumes, summed."),
        ("no_space_errors", "no_space_errors_total", "Writes refused for lack of space."),
        ("held_writes", "held_writes", "Writes that wait for space."),
        ("damaged_volumes", "damaged_volumes", "Volumes that may have lost data."),
        ("leaked", "leaked_bytes", "Space that damage has left with no owner."),
        ("format", "format", "The version of its format."),
    ]:
        yield _metric(
            f"store_{name}", description, "store", [([s["name"]], s[key]) for s in stores]
        )
    known = stores + inventory.absent_stores(host)
    states = [((row["name"], row["bdev"], row["state"]), 1) for row in known]
    yield _metric("store_info", "Where a store is, and its state.", "store bdev state", states)


def _limits(host: Host) -> Iterator[Metric]:
    rows = inventory.limits(host)
    for owner in ("bdev", "group"):
        for name, keys in LIMITS.items():
            limits = [
                ((row["name"], op), row[key])
                for row in rows
                for op, key in zip(("all", "read", "write"), keys, strict=True)
                if row["type"] == owner and row[key]
            ]
            yield _metric(f"{owner}_{name}", f"A limit of a {owner}.", f"{owner} op", limits)
    weights = [([row["name"]], row["weight"]) for row in rows if row.get("weight")]
    yield _metric("bdev_weight", "A bdev's part of a busy drive, if it is set.", "bdev", weights)
    members = [((row["group"], row["name"]), 1) for row in rows if row.get("group")]
    yield _metric("group_member_info", "A bdev shares a group's limits.", "group bdev", members)


def _disks(host: Host) -> Iterator[Metric]:
    disks = inventory.disks(host)
    served = [
        ((disk["name"], disk["type"], part["bdev"], part.get("target"), part.get("lun")), 1)
        for disk in disks
        for part in disk.get("luns", [disk])
    ]
    yield _metric("disk_info", "What a disk serves.", "disk type bdev target lun", served)
    up = [([disk["name"]], disk["state"] in ("idle", "connected", "held")) for disk in disks]
    yield _metric("disk_up", "1 if it has a socket, and as blk a bdev.", "disk", up)
    sessions = [([disk["name"]], len(disk["sessions"])) for disk in disks]
    yield _metric("disk_connections", "Front ends that are connected.", "disk", sessions)
    absent = [([disk["name"]], len(disk["absent_holders"])) for disk in disks]
    yield _metric("disk_absent_vms", "VMs that have not come back after a restart.", "disk", absent)
    waiting = [([d["name"]], sum(s.get("waiting", 0) for s in d["sessions"])) for d in disks]
    yield _metric("disk_waiting_vms", "VMs that wait for another to leave it.", "disk", waiting)
    queues = [([d["name"]], sum(s["running_queues"] for s in d["sessions"])) for d in disks]
    yield _metric("disk_running_queues", "Queues that its guests have started.", "disk", queues)


def _drives(client: Client) -> Iterator[Metric]:
    drives: list[Any] = client.bdev_nvme_get_controllers()
    about = [
        ((d["name"], d["model_number"], d["serial_number"], d["ctrlrs"][0]["state"]), 1)
        for d in drives
    ]
    yield _metric(
        "nvme_info", "A drive of the user-space driver.", "drive model serial state", about
    )
    for event in ("timeouts", "aborts", "resets"):
        counts = [([drive["name"]], drive[event]) for drive in drives]
        yield _metric(f"nvme_{event}_total", f"A drive's {event}.", "drive", counts)


def _arrays(host: Host) -> Iterator[Metric]:
    arrays = host.raids.items()
    about = [((name, each["raid_level"], each["state"]), 1) for name, each in arrays]
    yield _metric("raid_info", "An array, and whether it is online.", "bdev level state", about)
    legs = [
        ((name, host.name_of(leg["name"]), leg["state"]), 1)
        for name, each in arrays
        for leg in each["base_bdevs_list"]
        if leg["name"]
    ]
    yield _metric("raid_leg_info", "A leg of an array, and its state.", "bdev leg state", legs)
    degraded = [([name], each["degraded"]) for name, each in arrays]
    yield _metric("raid_degraded", "1 if a mirror has too few legs in sync.", "bdev", degraded)
    dirty = [([name], each["dirty_bytes"]) for name, each in arrays]
    yield _metric("raid_dirty_bytes", "What a resync would copy now.", "bdev", dirty)


def _jobs(client: Client) -> Iterator[Metric]:
    jobs = if_offered(client.job_get_jobs) or []
    counts = Counter((job["kind"], job["state"]) for job in jobs)
    yield _metric("jobs", "Jobs that run, and the last that ended.", "kind state", counts.items())
    running = [((j["id"], j["kind"], *j["objects"][:1]), j) for j in jobs if not has_ended(j)]
    for name, description, value in [
        ("done_bytes", "A running job's progress.", lambda job: job["done_bytes"]),
        ("size_bytes", "All that it has to do.", lambda job: job["total_bytes"]),
        ("limit_bytes_per_second", "Its limit, or 0.", lambda job: job["bytes_per_sec"]),
        ("idle_seconds", "Since it last made progress.", lambda job: job["idle_ms"] / 1000),
    ]:
        samples = [(labels, value(job)) for labels, job in running]  # type: ignore[no-untyped-call]
        yield _metric(f"job_{name}", description, "id kind object", samples)


def _labels(host: Host) -> Iterator[Metric]:
    for kind, name in (("volume", "bdev"), ("disk", "disk")):
        items = (item for item in host.items.values() if item.kind == kind)
        pairs = [((item.name, *pair), 1) for item in items for pair in labels_of(item).items()]
        yield _metric(f"{kind}_label_info", f"A label of a {kind}.", f"{name} key value", pairs)


def _quotas(client: Client, selector: Selector) -> Iterator[Metric]:
    rows = [row for row in inventory.quotas(client) if selector.matches(row["labels"])]
    for key, description in (("size", "A quota's size."), ("used", "What is charged to it.")):
        values = [((row["store"], row["label"]), row[key]) for row in rows]
        yield _metric(f"quota_{key}_bytes", description, "store label", values)


def _usage(client: Client, selector: Selector) -> Iterator[Metric]:
    """Each account is a series of its own, so that none falls when another is dropped."""
    recent = time.time() - CLOSED_SHOWN_S
    accounts: list[Any] = [
        each
        for each in if_offered(client.vhost_get_usage) or []
        if selector.matches(each["labels"]) and (each["closed"] or math.inf) > recent
    ]
    for name, keys in (
        ("requests", ("reads", "writes")),
        ("bytes", ("bytes_read", "bytes_written")),
    ):
        samples = [
            ((each["id"], each["ctrlr"], each["labels"].get("vm"), op), each[key])
            for each in accounts
            for op, key in zip(("read", "write"), keys, strict=True)
        ]
        description = f"Guests' {name}, through all restarts."
        yield _metric(f"usage_{name}_total", description, "account disk vm op", samples)
    pairs = [((each["id"], *pair), 1) for each in accounts for pair in each["labels"].items()]
    yield _metric("usage_label_info", "A label of an account.", "account key value", pairs)


def _narrow(metrics: list[Metric], chosen: Selection) -> None:
    """Leaves what is about the chosen objects and no others, and nothing of the host as a whole."""
    names = {
        key: set(map(label, each))
        for key, each in (("bdev", chosen.bdevs), ("disk", chosen.disks), ("group", chosen.groups))
    }
    for metric in metrics:
        metric.samples = [
            sample
            for sample in metric.samples
            if (keys := [key for key in names if sample.labels.get(key)])
            and all(sample.labels[key] in names[key] for key in keys)
        ]


class DaemonCollector(Collector):
    """Asks the daemon at each scrape. While it does not answer, there is only ringway_up."""

    def __init__(self, client: Client, selector: Selector | None = None) -> None:
        self._client, self._selector = client, selector or Selector()
        self._lock = threading.Lock()
        self._failure: str | None = None

    def collect(self) -> list[Metric]:
        client, metrics, failure = self._client, [], None
        # One scrape at a time, so that they cannot crowd out the daemon's other clients.
        with self._lock:
            try:
                host = Host(client)
                chosen = Selection.of(host, self._selector)
                metrics = [*_daemon(client), *_traffic(client, host), *_labels(host)]
                metrics += _latencies(client, host, chosen)
                metrics += [*_health(host), *_storage(host), *_limits(host), *_disks(host)]
                metrics += [*_drives(client), *_arrays(host), *_jobs(client)]
                if self._selector:
                    _narrow(metrics, chosen)
                metrics += _usage(client, self._selector)
                metrics += _quotas(client, self._selector)
            except RingwayError as error:
                metrics, failure = [], str(error)
            if failure != self._failure:
                _log.warning("%s", printable(failure or "the daemon answers again"))
            self._failure = failure
        return [_metric("up", "1 if the daemon answered.", "", [((), not failure)]), *metrics]
