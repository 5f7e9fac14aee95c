"""The shapes of RPC results. They are plain dicts, and a newer daemon may add keys."""

from typing import Any, Literal, TypedDict


class Bdev(TypedDict):
    name: str
    aliases: list[str]
    product_name: str
    block_size: int
    num_blocks: int
    uuid: str
    assigned_rate_limits: dict[str, int]
    qos_group: str | None
    claimed: bool
    claimed_by: list[str]
    supported_io_types: dict[str, bool]
    driver_specific: dict[str, Any]


class BdevCounters(TypedDict):
    name: str
    bytes_read: int
    num_read_ops: int
    bytes_written: int
    num_write_ops: int
    bytes_unmapped: int
    num_unmap_ops: int
    read_latency_ticks: int
    write_latency_ticks: int
    unmap_latency_ticks: int
    num_throttled_ops: int
    throttled_ticks: int
    io_error: dict[str, int]


class IoStat(TypedDict):
    """`tick_rate` is ticks a second."""

    tick_rate: int
    ticks: int
    bdevs: list[BdevCounters]


class Histogram(TypedDict):
    """`histogram` holds SPDK's buckets in base64; `percentiles_us` sums them up."""

    histogram: str
    granularity: int
    min_range: int
    max_range: int
    tsc_rate: int
    count: int
    percentiles_us: dict[str, float]


class LastError(TypedDict):
    operation: str
    code: int
    message: str
    age_ms: int


class BdevHealth(TypedDict):
    """`origin` is the bdev where the trouble is. While all is ok, there is none, and no `cause`."""

    name: str
    alias: str | None
    base: str | None
    status: str
    reason: str | None
    origin: str | None
    cause: str | None
    status_age_ms: int
    in_flight: int
    oldest_request_ms: int
    errors: dict[str, int]
    last_error: LastError | None


class BlockBackend(TypedDict):
    """`bdev` is None once the bdev has been deleted."""

    readonly: bool
    bdev: str | None
    migratable: bool


class ScsiLun(TypedDict):
    """`id` is the LUN's number."""

    id: int
    bdev_name: str
    shared: bool
    readonly: bool
    write_through: bool


class ScsiTarget(TypedDict):
    scsi_dev_num: int
    id: int
    target_name: str
    luns: list[ScsiLun]


class ControllerBackend(TypedDict, total=False):
    block: BlockBackend
    scsi: list[ScsiTarget]


class Access(TypedDict):
    """Who may connect, as it was given. None is the daemon's default."""

    owner: str | None
    group: str | None
    mode: str | None


class Holder(TypedDict):
    pid: int


class Account(TypedDict):
    """The traffic of one disk under one set of labels. Times are seconds since 1970."""

    id: str
    ctrlr: str
    labels: dict[str, str]
    opened: int
    closed: int | None
    reads: int
    writes: int
    bytes_read: int
    bytes_written: int


class Controller(TypedDict):
    """`migratable` is whether migration is offered, by the option or for the bdev's sake.

    A `client` connects to `socket`. `absent_holders` have not come back after a restart.
    """

    ctrlr: str
    cpumask: str
    delay_base_us: int
    iops_threshold: int
    socket: str
    packed_ring: bool
    migratable: bool
    shared: bool
    client: bool
    access: Access
    labels: dict[str, str]
    absent_holders: list[Holder]
    sessions: list[dict[str, Any]]
    backend_specific: ControllerBackend


def served_by(controller: Controller) -> list[str]:
    """The names of its bdevs."""
    backend = controller["backend_specific"]
    if "block" in backend:
        return [name] if (name := backend["block"]["bdev"]) else []
    return [lun["bdev_name"] for target in backend.get("scsi", []) for lun in target["luns"]]


class Queue(TypedDict):
    """A running virtqueue. `vid` names its session, and `lcore` its reactor."""

    ctrlr: str
    vid: int
    queue: int
    lcore: int
    requests: int
    pinned: bool


class Balancer(TypedDict):
    period_ms: int


class QosGroup(TypedDict):
    name: str
    assigned_rate_limits: dict[str, int]
    bdevs: list[str]


class MissingCall(TypedDict):
    """`cause` is the lowest missing record under it, which `reason` and `remedy` are then about."""

    kind: str
    name: str
    reason: str
    remedy: str
    cause: dict[str, str] | None
    subsystem: str
    method: str
    params: dict[str, Any]
    code: int
    error: str


class Subsystem(TypedDict):
    subsystem: str
    depends_on: list[str]


class _Call(TypedDict):
    method: str


class ConfigEntry(_Call, total=False):
    params: dict[str, Any]


class Reactor(TypedDict):
    lcore: int
    tid: int
    busy: int
    idle: int
    queues: int


class Reactors(TypedDict):
    tick_rate: int
    reactors: list[Reactor]


class Version(TypedDict):
    version: str
    ringway_version: str
    fields: dict[str, int | str]


class _JobFailure(TypedDict, total=False):
    error: dict[str, Any]


class Job(_JobFailure):
    """`state` is running, cancelling, done, failed or cancelled. The last two have an `error`."""

    id: int
    kind: str
    objects: list[str]
    state: str
    done_bytes: int
    total_bytes: int
    bytes_per_sec: int
    started_ms: int
    elapsed_ms: int
    idle_ms: int


class RaidLeg(TypedDict):
    """`state` is in_sync, rebuilding, failed, left_out, waiting, missing or empty."""

    name: str | None
    uuid: str
    is_configured: bool
    data_offset: int
    data_size: int
    state: str
    cause: str | None


class _RaidSometimes(TypedDict, total=False):
    process: dict[str, Any]
    error: dict[str, str]


class Raid(_RaidSometimes):
    """It has a `process` while a job brings its legs in sync, and an `error` unless online."""

    name: str
    uuid: str
    state: str
    raid_level: str
    strip_size_kb: int
    superblock: bool
    num_base_bdevs: int
    num_base_bdevs_discovered: int
    num_base_bdevs_operational: int
    num_base_bdevs_in_sync: int
    base_bdevs_list: list[RaidLeg]
    degraded: bool
    paused: bool
    dirty_bytes: int
    timeout_ms: int


class _Progress(TypedDict):
    state: str
    copied_clusters: int
    total_clusters: int


class ShallowCopy(_Progress, total=False):
    error: str


class Store(TypedDict):
    uuid: str
    name: str
    base_bdev: str
    total_data_clusters: int
    free_clusters: int
    reserved_clusters: int
    provisioned_clusters: int
    block_size: int
    cluster_size: int
    no_space_errors: int
    state: str
    on_full: str
    held_writes: int
    overcommit: float
    damaged_volumes: int
    leaked_clusters: int
    format: int
    max_overcommit_percent: int


class Source(TypedDict):
    uuid: str
    name: str | None


class Image(TypedDict):
    name: str
    uuid: str
    state: str


class Volume(TypedDict):
    alias: str
    uuid: str
    name: str
    size: int
    is_thin_provisioned: bool
    is_snapshot: bool
    is_clone: bool
    is_read_only: bool
    is_importing: bool
    is_degraded: bool
    num_allocated_clusters: int
    num_written_clusters: int
    base_snapshot: str | None
    lvs: dict[str, str]
    block_size: int
    created: int | None
    snapshot_of: Source | None
    held_writes: int
    exclusive_clusters: int | None
    clear_method: str | None
    source: Image | None
    is_damaged: bool
    encryption: dict[str, Any] | None
    labels: dict[str, str]


class Quota(TypedDict):
    """`size` and `used` are bytes."""

    lvs_name: str
    label: str
    size: int
    used: int
    volumes: int
    snapshots: int
    held_writes: int


class Extent(TypedDict):
    offset: int
    length: int
    in_doubt: bool


class Findings(TypedDict):
    name: str
    volumes: int
    damage_count: int
    damage: list[str]
    damaged_volumes: list[str]
    leaked_clusters: int
    online: bool
    repaired: bool
    notes: list[str]


class Export(TypedDict):
    socket: str
    bdev_name: str
    size: int
    writable: bool
    since: str | None
    connections: int


class NbdDevice(TypedDict):
    nbd_device: str
    bdev_name: str


QUIRKS = (
    "no_write_zeroes",
    "no_sgl",
    "wait_after_disable",
    "wait_after_function_reset",
    "no_descriptors",
    "shared_identifiers",
)


class NvmeCheck(TypedDict):
    """`result` is passed, skipped, failed or "not run". `quirk` would avoid a failure."""

    check: str
    result: str
    detail: str | None
    quirk: str | None


class _PcieController(TypedDict, total=False):
    quirks: list[str]
    pin_guest_memory: bool
    copies: int


class NvmeController(_PcieController):
    name: str
    ctrlrs: list[dict[str, Any]]
    namespaces: list[dict[str, Any]]
    model_number: str
    serial_number: str
    firmware_revision: str
    failure: str | None
    timeouts: int
    aborts: int
    resets: int
    namespace_changes: int


class _NamedCluster(TypedDict):
    cluster_name: str


class CephCluster(_NamedCluster, total=False):
    user_id: str
    config_param: dict[str, str]
    config_file: str
    key_file: str


class Started(TypedDict):
    """`uuid`, `size` and `block_size` are those of the volume that is read or written."""

    job: int
    uuid: str
    size: int
    block_size: int


class StartedExport(Started):
    encrypted: bool
    image_id: str | None
    base_id: str | None


class Transit(TypedDict):
    """One side of a volume's move. `vm` is set between hosts, and `peer_lvs_uuid` within one."""

    alias: str
    uuid: str
    state: Literal["sending", "arriving", "arrived", "leaving", "handed_over"]
    id: str
    peer_lvs_uuid: str | None
    vm: str | None
    job: int | None
    in_step: bool
    is_active: bool


def has_ended(job: Job) -> bool:
    return job["state"] not in ("running", "cancelling")
