"""Rate limits through RPC and a front end. Their exactness is tested on a fake clock, in C."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from lvol.pool import CLUSTER, Pool, sector
from support.blk import Op, extent
from support.memory import MIB
from support.rig import INVALID_PARAMS, refused

NONE = dict.fromkeys(
    ("rw_ios_per_sec", "rw_mbytes_per_sec", "r_mbytes_per_sec", "w_mbytes_per_sec"), 0
)


def limits(rig, bdev="vm0-disk"):
    return rig.describe(bdev)["assigned_rate_limits"]


def throttle(rig, disk, count=20):
    """Leave requests waiting behind a debt of a minute, which is longer than any deadline here."""
    rig.rpc("bdev_set_qos_limit", name="vm0-disk", rw_mbytes_per_sec=1)
    disk.finish([disk.submit(Op.WRITE_ZEROES, 0, extent(0, 64 * MIB // 512))])
    requests = [disk.submit(Op.READ, 0, read=4096) for _ in range(count)]
    rig.settle()
    assert disk.reap() == []
    return requests


def test_a_limit_that_is_left_out_stays(rig):
    rig.serve()
    client = rig.daemon.client
    client.bdev_set_qos_limit("vm0-disk", rw_ios_per_sec=1234, w_mbytes_per_sec=7)
    client.bdev_set_qos_limit("vm0-disk", r_ios_per_sec=1, burst_ios=50, w_mbytes_per_sec=0)
    assert limits(rig) == NONE | {"rw_ios_per_sec": 1234, "r_ios_per_sec": 1, "burst_ios": 50}


@pytest.mark.parametrize(
    "bad",
    [
        {"rw_ios_per_sec": -1},
        {"rw_ios_per_sec": 10**9 + 1},
        {"w_ios_per_sec": 1.5},
        {"r_mbytes_per_sec": 10**6 + 1},
        {"rw_mbytes_per_sec": 2**44},
        {"burst_ios": "many"},
        {"rw_iops": 5},
    ],
    ids=str,
)
def test_a_bad_value_leaves_the_old_limit(rig, bad):
    rig.serve()
    rig.rpc("bdev_set_qos_limit", name="vm0-disk", rw_ios_per_sec=500)
    with refused(INVALID_PARAMS, *bad):
        rig.rpc("bdev_set_qos_limit", name="vm0-disk", **{"rw_ios_per_sec": 9} | bad)
    assert limits(rig) == NONE | {"rw_ios_per_sec": 500}


def test_groups(rig):
    client = rig.daemon.client
    rig.serve()
    with refused(-19, "No such device", "tenant"):
        client.bdev_set_qos_limit("vm0-disk", group="tenant", rw_ios_per_sec=5)
    with refused(INVALID_PARAMS, "give a limit"):
        client.bdev_set_qos_limit("vm0-disk")
    with refused(INVALID_PARAMS, "slash"):
        client.bdev_set_qos_group("a/b", rw_ios_per_sec=5)
    with refused(INVALID_PARAMS, "rw_ios_per_sec"):
        client.bdev_set_qos_group("tenant", rw_ios_per_sec=-5)
    assert (limits(rig), client.bdev_get_qos_groups()) == (NONE, [])

    client.bdev_set_qos_group("tenant", rw_ios_per_sec=5)
    client.bdev_set_qos_limit("vm0-disk", group="tenant")
    client.bdev_set_qos_limit("vm0-disk", w_ios_per_sec=2)
    assert rig.describe("vm0-disk")["qos_group"] == "tenant"
    assert client.bdev_get_qos_groups("tenant") == [
        {
            "name": "tenant",
            "assigned_rate_limits": NONE | {"rw_ios_per_sec": 5},
            "bdevs": ["vm0-disk"],
        }
    ]
    with refused(-16, "vm0-disk"):
        client.bdev_delete_qos_group("tenant")
    client.bdev_set_qos_limit("vm0-disk", group="")
    client.bdev_delete_qos_group("tenant")
    assert client.bdev_get_qos_groups() == []


def test_the_disks_of_a_group_share_its_budget(start_rig):
    rig = start_rig()
    rig.rpc("bdev_set_qos_group", name="vm", rw_mbytes_per_sec=1)
    for ctrlr in ("a", "b"):
        rig.serve(ctrlr, "null", 64 * MIB)
        rig.rpc("bdev_set_qos_limit", name=f"{ctrlr}-disk", group="vm")
    first, second = rig.connect("a"), rig.connect("b")
    first.read(0, 4096)
    # Each alone would need one second. A slow machine can only make it longer.
    before = rig.rpc("bdev_get_iostat")
    requests = [disk.submit(Op.READ, 0, read=MIB) for disk in (first, second)]
    first.wait(requests[0])
    second.wait(requests[1])
    second.read(0, 512)
    first.read(0, 512)
    after = rig.rpc("bdev_get_iostat")
    assert after["ticks"] - before["ticks"] > 1.9 * after["tick_rate"]


def test_clearing_a_limit_releases_requests_and_the_wait_is_counted(rig):
    disk = rig.disk("malloc", 64 * MIB)
    requests = throttle(rig, disk)
    rig.rpc("bdev_set_qos_limit", name="vm0-disk", rw_mbytes_per_sec=0)
    disk.finish(requests)
    (stats,) = rig.rpc("bdev_get_iostat", name="vm0-disk")["bdevs"]
    assert stats["num_throttled_ops"] == 20
    assert 0 < stats["throttled_ticks"] <= stats["read_latency_ticks"]


def test_a_stop_is_not_held_up_and_is_no_way_round_the_limit(rig, packed):
    disk = rig.disk("malloc", 64 * MIB, packed=packed)
    requests = throttle(rig, disk)
    disk.stop_queue(0)
    assert disk.reap() == requests

    disk.start_queue(0)
    later = disk.submit(Op.READ, 0, read=4096)
    rig.settle()
    disk.stop_queue(0)
    assert not disk.is_done(later)
    disk.start_queue(0)
    rig.rpc("bdev_set_qos_limit", name="vm0-disk", rw_mbytes_per_sec=0)
    disk.finish([later])


@pytest.mark.parametrize("ending", ["delete", "sigterm"])
def test_throttled_requests_hold_up_no_ending(start_rig, ending):
    rig = start_rig()
    disk = rig.disk("malloc", 64 * MIB)
    requests = throttle(rig, disk)
    if ending == "delete":
        rig.rpc("bdev_malloc_delete", name="vm0-disk", force=True)
    else:
        rig.daemon.stop()
    assert [request.status for request in disk.reap()] == [0] * len(requests)


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
def test_a_limit_is_set_changed_and_cleared_a_thousand_times(rig, busy):
    disk = rig.disk()
    for turn in range(1000):
        requests = []
        for rate in (1, 1000 + turn, 0):
            rig.rpc("bdev_set_qos_limit", name="vm0-disk", rw_ios_per_sec=rate)
            assert limits(rig)["rw_ios_per_sec"] == rate
            if busy and rate == 1:
                requests = [disk.submit(Op.READ, read=512) for _ in range(5)]
        # At one a second, all these would take an hour.
        disk.finish(requests)


def test_spdks_client_sets_saves_and_loads_limits(start_rig):
    def spdk_rpc(rig, *words, text=None):
        command = [Path(sys.executable).with_name("spdk-rpc"), "-s", rig.daemon.rpc_socket, *words]
        return subprocess.run(
            command, input=text, capture_output=True, text=True, check=True, timeout=60
        ).stdout

    rig, other = start_rig(), start_rig()
    rig.bdev("base")
    rig.rpc("bdev_split_create", base_bdev="base", split_count=2)
    spdk_rpc(rig, "bdev_set_qos_limit", "basep1", "--rw-ios-per-sec=1500", "--r-mbytes-per-sec=3")
    rig.rpc("bdev_set_qos_group", name="vm", w_ios_per_sec=70, burst_mbytes=9)
    rig.rpc("bdev_set_qos_limit", name="basep0", group="vm")
    rig.rpc("vhost_set_balancer", period_ms=0)
    assert limits(rig, "basep1") == NONE | {"rw_ios_per_sec": 1500, "r_mbytes_per_sec": 3}

    saved = spdk_rpc(rig, "save_config")
    spdk_rpc(other, "load_config", text=saved)
    assert json.loads(spdk_rpc(other, "save_config")) == json.loads(saved)
    for method in ("bdev_get_bdevs", "bdev_get_qos_groups", "vhost_get_balancer"):
        assert other.rpc(method) == rig.rpc(method)


@pytest.mark.parametrize("limited", ["base", "basep0"])
def test_a_limit_under_a_store_holds_its_volumes_and_none_of_its_own_work(rig, limited):
    client = rig.daemon.client
    (part,) = client.bdev_split_create(rig.bdev("base", size=16 * MIB), 1)
    client.bdev_lvol_create_lvstore(part, "pool", cluster_sz=CLUSTER)
    for name in ("vm0", "vm1"):
        client.bdev_lvol_create("pool", name, 128, thin_provision=True)
        rig.export(name, f"pool/{name}")
    disk, other = rig.connect("vm0"), rig.connect("vm1")
    disk.write(0, b"a" * 512)
    client.bdev_set_qos_limit(limited, w_mbytes_per_sec=1)
    for _ in range(64):
        other.submit(Op.DISCARD, 0, extent(0, MIB // 512), indirect=True)
    rig.settle()
    requests = [disk.submit(Op.WRITE, at, b"b" * 512) for at in (0, sector(1))]
    rig.settle()

    client.bdev_lvol_snapshot("pool/vm0", "before")
    client.bdev_lvol_delete("pool/vm1", force=True)
    assert disk.reap() == []
    client.bdev_set_qos_limit(limited, w_mbytes_per_sec=0)
    disk.finish(requests)
    assert client.bdev_lvol_read("pool/before", 0, 512) == b"a" * 512
    assert disk.read(0, 512) == disk.read(sector(1), 512) == b"b" * 512


def test_a_volume_s_request_pays_each_limit_under_it_once(rig):
    """The burst covers these requests, but not the pieces that they are cut into."""
    pool = Pool(rig)
    pool.create("vm0")
    disk = pool.connect("vm0")
    for name in ("base", "pool/vm0"):
        pool.client.bdev_set_qos_limit(name, rw_ios_per_sec=1, burst_ios=8)
    for _ in range(6):
        disk.write(sector(1) - 1, b"a" * 1024)
    assert [bdev["num_throttled_ops"] for bdev in rig.rpc("bdev_get_iostat")["bdevs"]] == [0, 0]


@pytest.mark.parametrize("limited", ["pool/vm0", "base"])
def test_zeroing_an_empty_volume_is_charged_as_a_discard(rig, limited):
    """2 GiB at the full price would hold the write up for 40 s. The burst covers the discards'."""
    pool = Pool(rig)
    pool.create("vm0", 2048)
    disk = pool.connect("vm0")
    pool.client.bdev_set_qos_limit(limited, w_mbytes_per_sec=50, burst_mbytes=33)
    sectors = 64 * MIB // 512
    disk.finish([disk.submit(Op.WRITE_ZEROES, 0, extent(i * sectors, sectors)) for i in range(32)])
    disk.write(0, b"a" * 4096)
    assert [bdev["num_throttled_ops"] for bdev in rig.rpc("bdev_get_iostat")["bdevs"]] == [0, 0]


def test_weights_are_a_bdev_s_own(rig):
    client = rig.daemon.client
    first, second = client.bdev_split_create(rig.bdev("base", "uring"), 2)
    client.bdev_set_qos_limit("base", drive_depth=1)
    client.bdev_set_qos_limit(first, weight=300)
    assert (limits(rig, first), limits(rig, "base")) == (
        NONE | {"weight": 300},
        NONE | {"drive_depth": 1},
    )
    with refused(INVALID_PARAMS, "from 1 to 10000, or 0 for the default"):
        client.bdev_set_qos_limit(first, weight=10_001)
    with refused(INVALID_PARAMS, "weight"):
        rig.rpc("bdev_set_qos_group", name="group", weight=1)

    for part in (first, second):
        rig.export(part, part)
    disks = [rig.connect(part) for part in (first, second)]
    for _ in range(20):
        sent = [[disk.submit(Op.WRITE, 8 * i, bytes(4096)) for i in range(16)] for disk in disks]
        for disk, requests in zip(disks, sent, strict=True):
            disk.finish(requests)
