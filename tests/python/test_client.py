"""The typed methods against the daemon."""

import re
import typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ringway import Client, RpcError
from support.memory import MIB


def check_type(value, hint):
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if typing.is_typeddict(hint):
        assert hint.__required_keys__ <= value.keys(), hint
        for key, member in typing.get_type_hints(hint).items():
            if key in value:
                check_type(value[key], member)
    elif origin in (list, dict):
        assert isinstance(value, origin)
        for member in value.values() if origin is dict else value:
            check_type(member, args[-1])
    elif type(None) in args:
        if value is not None:
            check_type(value, args[0])
    elif hint is not typing.Any:
        assert isinstance(value, int | float if hint is float else hint), (value, hint)


class Checked:
    """A client that compares each result with the method's annotation."""

    def __init__(self, client):
        self.client, self.called = client, set()

    def __getattr__(self, name):
        method = getattr(self.client, name)

        def call(*args, **kwargs):
            result = method(*args, **kwargs)
            check_type(result, typing.get_type_hints(method)["return"])
            self.called.add(name)
            return result

        return call


def call_volume_methods(client):
    client.bdev_malloc_create("drive", 4096, 4096)
    client.bdev_lvol_create_lvstore("drive", "first")
    client.bdev_lvol_rename_lvstore("first", "pool")
    client.bdev_lvol_grow_lvstore("pool")
    client.bdev_lvol_create("pool", "spare", 1)
    client.bdev_lvol_set_read_only("pool/spare")
    client.bdev_lvol_start_import("pool", "image", MIB)
    client.bdev_lvol_write("pool/image", 0, b"x" * 4096)
    client.bdev_lvol_finish_import("pool/image")
    client.bdev_lvol_rename("pool/image", "vm")
    client.bdev_lvol_snapshot("pool/vm", "snap")
    client.bdev_lvol_snapshot_group({"pool/vm": "later"})
    client.bdev_lvol_rollback("pool/vm", "pool/later")
    client.bdev_lvol_delete("pool/later")
    client.bdev_lvol_set_on_full("pool", "error")
    client.bdev_lvol_clone("pool/snap", "clone")
    client.bdev_lvol_decouple_parent("pool/clone")
    client.bdev_lvol_inflate("pool/clone")
    client.bdev_lvol_resize("pool/clone", 2)
    client.bdev_lvol_delete("pool/spare")
    client.bdev_lvol_close_lvstore("pool")
    assert client.bdev_lvol_check_lvstore("drive")["volumes"] == 3
    assert client.bdev_lvol_get_unopened()[0]["reason"] == "store_closed"
    client.bdev_examine("drive")
    assert client.bdev_lvol_get_extents("pool/clone")[0]["length"] == MIB
    assert client.bdev_lvol_read("pool/clone", 0, 4096) == b"x" * 4096
    assert len(client.bdev_lvol_get_lvols()) == 3
    assert client.bdev_lvol_get_lvstores()[0]["free_clusters"] == 9
    client.bdev_lvol_delete_lvstore("pool")
    client.bdev_malloc_delete("drive")


def test_every_typed_method(start_rig):
    rig = start_rig("--wait-for-rpc")
    client = Checked(rig.daemon.client)
    client.framework_start_init()
    client.framework_wait_init()
    call_volume_methods(client)
    assert client.bdev_null_create("null", 8, 512, physical_block_size=4096) == "null"
    assert client.bdev_malloc_create("ram", 2048, 512) == "ram"
    assert client.bdev_uring_create("uring", rig.file("u", MIB), block_size=4096) == "uring"
    assert client.bdev_aio_create("aio", rig.file("a", MIB), readonly=True) == "aio"
    assert client.bdev_split_create("ram", 2) == ["ramp0", "ramp1"]
    client.bdev_wait_for_examine()
    client.bdev_null_resize("null", 2)
    client.bdev_uring_rescan("uring")
    client.bdev_aio_rescan("aio")
    assert client.bdev_get_bdevs("null")[0]["num_blocks"] == 4096
    assert len(client.bdev_get_bdevs()) == 6

    client.vhost_create_blk_controller("vm0", "ramp1", packed_ring=True, write_through=True)
    client.vhost_controller_set_coalescing("vm0", 10, 50_000)
    client.vhost_controller_set_access("vm0", mode="0600")
    client.bdev_enable_histogram("ramp1")
    client.bdev_reset_iostat()
    rig.connect(packed=True).verify()
    assert client.vhost_get_controllers("vm0")[0]["iops_threshold"] == 50_000
    assert client.bdev_get_iostat(names=["ramp1"])["bdevs"][0]["bytes_read"] == 4096
    assert client.bdev_get_histogram("ramp1")["count"] == 2
    assert client.bdev_get_health("ramp1")[0]["base"] == "ram"
    assert all(client.framework_get_config(name) for name in ("bdev", "vhost_blk"))
    assert client.framework_get_subsystems()
    assert client.framework_get_reactors()["reactors"]
    assert client.spdk_get_version()["version"]

    client.bdev_split_delete("ram", force=True)
    assert client.vhost_get_controllers()[0]["backend_specific"]["block"]["bdev"] is None
    rig.disconnect()
    rig.wait_sessions(0)
    client.vhost_delete_controller("vm0")
    client.vhost_create_scsi_controller("vm1", delay=True)
    assert client.vhost_scsi_controller_add_target("vm1", -1, "null", lun=1) == 0
    client.vhost_start_scsi_controller("vm1")
    assert client.vhost_get_controllers("vm1")[0]["backend_specific"]["scsi"]
    client.vhost_scsi_controller_remove_target("vm1", 0, lun=1)
    client.vhost_delete_controller("vm1")
    client.bdev_null_delete("null")
    client.bdev_malloc_delete("ram")
    client.bdev_uring_delete("uring")
    client.bdev_aio_delete("aio")
    assert rig.state() == ([], [], [])
    client.vhost_set_balancer(0)
    assert client.vhost_get_balancer() == {"period_ms": 0}
    offered = client.rpc_get_methods()
    client.spdk_kill_instance()
    assert rig.daemon.wait() == 0
    assert client.called <= set(offered)
    released = (Path(__file__).parent / "data" / "released_signatures.txt").read_text()
    elsewhere = re.compile("qos|queue|nvme|uring_cmd|rbd|state_")
    names = re.findall(r"^\w+", released, re.MULTILINE)
    assert {name for name in names if not elsewhere.search(name)} <= client.called


def test_client_outlives_a_restart(daemon):
    with Client(daemon.rpc_socket) as client:
        client.bdev_null_create("disk", 8, 512)
        daemon.restart()
        assert client.bdev_get_bdevs() == []


def test_threads_share_a_client(rig):
    names = [f"disk{number}" for number in range(100)]
    with Client(rig.daemon.rpc_socket) as client, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda name: client.bdev_null_create(name, 8, 512), names)) == names


def test_oversized_request_gets_the_daemon_s_reason(rig):
    with Client(rig.daemon.rpc_socket) as client:
        with pytest.raises(RpcError, match="16 MiB"):
            client.bdev_get_bdevs("x" * 20 * MIB)
        assert client.bdev_get_bdevs() == []
