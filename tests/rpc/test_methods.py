"""Results and errors have the shapes and codes that scripts written for SPDK expect."""

import uuid

import pytest

from support.memory import MIB
from support.rig import CORE, INVALID_PARAMS, KINDS, refused

UUID = "1b4e28ba-2fa1-41d2-883f-0016d3cca427"
NULL = {"name": "new", "num_blocks": 8, "block_size": 512}
BLK = {"ctrlr": "new", "dev_name": "disk"}


@pytest.mark.parametrize(("product", "kind"), KINDS.items())
def test_bdev_is_created_described_and_deleted(rig, product, kind):
    assert rig.bdev("disk", kind, 2 * MIB, 4096, uuid=UUID) == "disk"
    bdev = rig.describe("disk")
    expected = {"name": "disk", "product_name": product, "block_size": 4096, "num_blocks": 512}
    expected |= {"uuid": UUID, "aliases": [UUID], "claimed": False}
    assert {key: bdev[key] for key in expected} == expected
    limits = ["rw_ios_per_sec", "rw_mbytes_per_sec", "r_mbytes_per_sec", "w_mbytes_per_sec"]
    assert bdev["assigned_rate_limits"] == dict.fromkeys(limits, 0)
    for op in ("read", "write", "flush", "unmap", "write_zeroes"):
        assert bdev["supported_io_types"][op] is True
    if kind in ("uring", "aio"):
        assert bdev["driver_specific"][kind]["filename"] == str(rig.file("disk"))
    assert rig.describe(UUID) == bdev

    with refused(-17, "File exists", "disk"):
        rig.bdev("disk", "null")
    with refused(-17, "File exists", "uuid"):
        rig.bdev("twin", "null", uuid=UUID)
    assert rig.rpc(f"bdev_{kind}_delete", name="disk") is True
    with refused(-19, "No such device", "disk"):
        rig.describe("disk")


def test_bdevs_get_distinct_uuids(rig):
    rig.rpc("bdev_split_create", base_bdev=rig.bdev("a"), split_count=2)
    rig.bdev("b")
    assert len({uuid.UUID(bdev["uuid"]) for bdev in rig.rpc("bdev_get_bdevs")}) == 4
    assert rig.describe("ap0")["product_name"] == "Split Disk"


def test_method_of_another_kind_leaves_a_bdev_alone(rig):
    rig.bdev("disk", "malloc")
    before = rig.state()
    for method in ("null_delete", "uring_delete", "aio_delete", "uring_rescan", "aio_rescan"):
        with refused(-19, "No such device", "disk"):
            rig.rpc(f"bdev_{method}", name="disk")
    with refused(-19, "No such device", "disk"):
        rig.rpc("bdev_null_resize", name="disk", new_size=100)
    with refused(-2, "disk"):
        rig.rpc("bdev_split_delete", base_bdev="disk")
    assert rig.state() == before


def test_controller_is_described(rig):
    rig.serve(readonly=True, cpumask=f"[{CORE}]")
    controller = rig.controller()
    expected = {"ctrlr": "vm0", "cpumask": hex(1 << CORE), "sessions": []}
    expected |= {"delay_base_us": 0, "iops_threshold": 60000}
    expected |= {"socket": str(rig.daemon.socket("vm0"))}
    assert {key: controller[key] for key in expected} == expected
    block = controller["backend_specific"]["block"]
    assert (block["readonly"], block["bdev"]) == (True, "vm0-disk")
    rig.connect()
    assert len(rig.controller()["sessions"]) == 1
    with refused(-17, "File exists", "vm0"):
        rig.export("vm0", rig.bdev("other"))
    assert not rig.describe("other")["claimed"]


def test_controller_may_be_named_by_its_socket(rig):
    rig.serve()
    path = str(rig.daemon.socket("vm0"))
    assert rig.controller(path)["ctrlr"] == "vm0"
    assert rig.rpc("vhost_delete_controller", ctrlr=path) is True


@pytest.mark.parametrize(
    ("method", "params"),
    [
        *((f"bdev_{kind}_delete", {"name": "ghost"}) for kind in KINDS.values()),
        ("bdev_get_iostat", {"name": "ghost"}),
        ("bdev_reset_iostat", {"name": "ghost"}),
        ("bdev_get_histogram", {"name": "ghost"}),
        ("bdev_enable_histogram", {"name": "ghost", "enable": True}),
        ("vhost_create_blk_controller", {"ctrlr": "vm0", "dev_name": "ghost"}),
        ("vhost_delete_controller", {"ctrlr": "ghost"}),
        ("vhost_get_controllers", {"name": "ghost"}),
    ],
)
def test_missing_object(rig, method, params):
    with refused(-19, "No such device", "ghost"):
        rig.rpc(method, **params)
    assert rig.state() == ([], [], [])


def bad(method, good, parameter, *values):
    """Cases whose error must name `parameter`. None leaves it out."""
    for value in values:
        params = {key: v for key, v in (good | {parameter: value}).items() if v is not None}
        yield pytest.param(method, params, parameter, id=f"{method} {parameter}={value!r:.20}")


@pytest.mark.parametrize(
    ("method", "params", "cause"),
    [
        *bad("bdev_null_create", NULL, "name", None, 5, ["a"], "", "a/b", "a\nb", "x" * 5000),
        *bad("bdev_null_create", NULL, "num_blocks", None, "8", 8.5, True, 0, -1, (1 << 63) - 1),
        *bad("bdev_null_create", NULL, "block_size", None, 0, 256, 520, (1 << 32) + 512),
        *bad("bdev_null_create", NULL, "physical_block_size", 256, 3000),
        *bad("bdev_null_create", NULL, "uuid", "not-a-uuid", 7),
        *bad("bdev_null_create", NULL, "numblocks", 8),
        *bad("bdev_null_create", NULL, "md_size", 8),
        *bad("bdev_malloc_create", NULL, "dif_type", 1),
        *bad("bdev_malloc_create", NULL, "name", "../x"),
        *bad("bdev_aio_create", {"name": "new"}, "filename", None, 3),
        *bad("bdev_split_create", {"base_bdev": "disk"}, "split_count", None, 0, -1, 1 << 32),
        *bad("bdev_get_iostat", {}, "names", "disk", [1]),
        *bad("bdev_get_bdevs", {}, "nmae", "disk"),
        *bad("spdk_get_version", {}, "verbose", True),
        *bad("spdk_kill_instance", {}, "sig_name", "SIGNOPE"),
        *bad("vhost_create_blk_controller", BLK, "ctrlr", None, 1),
        *bad("vhost_create_blk_controller", BLK, "readonly", "true", 1),
        *bad("vhost_create_blk_controller", BLK, "read_only", True, False),
        *bad("vhost_create_blk_controller", BLK, "cpumask", "zz", "0x0", "[1000]", "[3-1]"),
        *bad("vhost_create_blk_controller", BLK, "transport", "vfio_user"),
    ],
)
def test_bad_parameter_is_named_and_changes_nothing(rig, method, params, cause):
    rig.bdev("disk")
    before = rig.state()
    with refused(INVALID_PARAMS, cause):
        rig.rpc(method, **params)
    assert rig.state() == before


@pytest.mark.parametrize("name", ["a/b", "../out", "", ".", ".."])
def test_controller_name_cannot_leave_the_socket_folder(rig, name):
    rig.bdev("disk")
    before = rig.state(), sorted(rig.daemon.dir.iterdir())
    with refused(INVALID_PARAMS, "name"):
        rig.export(name, "disk")
    assert (rig.state(), sorted(rig.daemon.dir.iterdir())) == before


def test_ram_disk_larger_than_memory_is_refused(rig):
    with refused(-12, "huge", "memory"):
        rig.bdev("huge", "malloc", 1 << 50)


def test_options_that_are_off_are_accepted(rig):
    off = {"md_size": 0, "dif_type": 0, "dif_is_head_of_md": False}
    rig.bdev("null", "null", **off)
    rig.bdev("malloc", "malloc", optimal_io_boundary=0, md_interleave=False, numa_id=-1, **off)
    rig.bdev("aio", "aio", readonly=False, fallocate=False, nowait=False)
    rig.export("vm0", "aio", readonly=False, packed_ring=False, transport="vhost_user_blk")
    assert rig.bdev_names() == ["null", "malloc", "aio"]


def test_subsystems_come_after_what_they_depend_on(rig):
    seen = []
    for entry in rig.rpc("framework_get_subsystems"):
        assert set(entry["depends_on"]) <= set(seen)
        seen.append(entry["subsystem"])
    assert seen.index("bdev") < seen.index("vhost_blk")
    with refused(INVALID_PARAMS, "nonsense"):
        rig.rpc("framework_get_config", name="nonsense")


def test_reactors_follow_the_mask(rig):
    assert [r["lcore"] for r in rig.rpc("framework_get_reactors")["reactors"]] == [CORE]
