"""RBD bdevs on a healthy cluster."""

import json
import os
import random

import pytest
from click.testing import CliRunner

from remote.ceph.cluster import POOL, USER, new_key
from remote.ceph.steps import serve, wait_restored
from ringway import RpcError
from ringway.cli import main
from ringway.desired import apply, from_mapping
from support.blk import IOERR, UNMAP, Op, extent
from support.memory import MIB
from support.rig import INVALID_PARAMS, refused


def test_every_operation_reaches_the_image(host, cluster, new_image, tmp_path):
    image = new_image()
    serve(host, image)
    disk, model, rng = host.connect(), bytearray(16 * MIB), random.Random(1)

    def extents(count):
        """They cross slots and objects, and leave out the last MiB."""
        for sectors in rng.choices([1, 7, 8, 513, 1500], k=count):
            start = rng.choice([rng.randrange(29_000), 8192 - sectors // 2])
            yield start, sectors, slice(start * 512, (start + sectors) * 512)

    for start, sectors, span in extents(16):
        model[span] = data = rng.randbytes(sectors * 512)
        disk.write(start, data, out_sizes=[16, 100, len(data) - 100])
    for flags, (start, sectors, span) in zip([0, UNMAP] * 3, extents(6), strict=True):
        model[span] = bytes(sectors * 512)
        disk.finish([disk.submit(Op.WRITE_ZEROES, payload=extent(start, sectors, flags))])
    disk.flush()
    for start, sectors, span in extents(8):
        assert disk.read(start, sectors * 512) == model[span]
    assert disk.run(Op.READ, 16 * 2048, read=512).status == IOERR
    cluster.run("rbd", "export", f"{POOL}/{image['rbd_name']}", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == model

    disk.finish([disk.submit(Op.DISCARD, payload=extent(0, 16 * 2048))])
    usage = json.loads(cluster.run("rbd", "du", "--format=json", f"{POOL}/{image['rbd_name']}"))
    assert usage["images"][0]["used_size"] == 0
    (counts,) = host.rpc("bdev_get_iostat", name="vm0-disk")["bdevs"]
    assert [counts[f"num_{op}_ops"] for op in ("write", "write_zeroes", "unmap")] == [16, 6, 1]


def test_more_requests_than_slots_and_one_longer_than_a_turn(host, new_image):
    serve(host, new_image())
    disk = host.connect(ring_size=1024)
    blocks = [os.urandom(512) for _ in range(250)]
    disk.finish([disk.submit(Op.WRITE, i, block) for i, block in enumerate(blocks)])
    assert disk.read(0, 250 * 512) == b"".join(blocks)
    disk.verify(1, 3 * MIB)


def test_disks_share_a_connection_and_a_clean_stop_leaves_nothing_behind(host, cluster, new_image):
    images, fenced = [new_image(), new_image()], cluster.blocklist()
    images[1]["config"] = dict(reversed(images[1]["config"].items()))
    assert [host.rpc("bdev_rbd_create", **image) for image in images] == ["Ceph0", "Ceph1"]
    first, second = (cluster.watchers(image["rbd_name"]) for image in images)
    assert first == second != []

    host.rpc("bdev_set_qos_limit", name="Ceph0", rw_ios_per_sec=1000)
    before = host.rpc("bdev_get_bdevs")
    host.daemon.restart()
    wait_restored(host)
    assert sorted(host.rpc("bdev_get_bdevs"), key=lambda bdev: bdev["name"]) == before
    assert cluster.blocklist() == fenced
    host.daemon.client.bdev_rbd_delete("Ceph0")
    cluster.run("rbd", "rm", f"{POOL}/{images[0]['rbd_name']}")

    shown = host.rpc("bdev_get_bdevs"), host.rpc("framework_get_config", name="bdev")
    assert cluster.key not in json.dumps(shown) + host.daemon.log()


def test_resize(start_rig, new_image):
    image, first, second = new_image(), start_rig(), start_rig()
    for rig in (first, second):
        serve(rig, image, shared=True)
    disk = first.connect()
    first.daemon.client.bdev_rbd_resize("vm0-disk", 24)
    disk.backend_request()
    assert disk.geometry().capacity == 24 * 2048
    disk.verify(23 * 2048)
    with refused(INVALID_PARAMS, "shrink"):
        first.rpc("bdev_rbd_resize", name="vm0-disk", new_size=20)
    # The other host must not cut off what this one has added.
    second.rpc("bdev_rbd_resize", name="vm0-disk", new_size=20)
    assert second.describe("vm0-disk")["num_blocks"] == 24 * 2048


def test_what_the_cluster_refuses(host, cluster, new_image):
    image = new_image()
    for change, code, word in [
        ({"rbd_name": "none"}, -2, "rbd ls"),
        ({"pool_name": "none"}, -2, "pool ls"),
    ]:
        with refused(code, word):
            host.rpc("bdev_rbd_create", **image | change)
    with pytest.raises(RpcError, match="refuses the user or the key"):
        host.rpc("bdev_rbd_create", **image | {"config": image["config"] | {"key": new_key()}})
    host.rpc("bdev_rbd_create", name="disk", **image)
    with refused(INVALID_PARAMS, "cannot hold a store"):
        host.rpc("bdev_lvol_create_lvstore", bdev_name="disk", lvs_name="pool")


def test_the_cache_stays_off(host, cluster, new_image):
    image = new_image(plain=True)
    image["config"] |= {"rbd_cache": "true", "rbd_cache_writethrough_until_flush": "false"}
    serve(host, image)
    disk = host.connect()
    disk.verify()
    with cluster.frozen():
        write = disk.submit(Op.WRITE, 0, bytes(4096))
        for _ in range(20):
            host.settle()
        assert not disk.is_done(write)
    disk.finish([write])

    other = new_image()
    cluster.run("rbd", "config", "image", "set", f"{POOL}/{other['rbd_name']}", "rbd_cache", "true")
    with refused(INVALID_PARAMS, "rbd_cache", "rbd config image remove"):
        host.rpc("bdev_rbd_create", **other)


def test_a_read_only_bdev_of_a_registered_cluster(host, cluster, new_image):
    image, client = new_image(), host.daemon.client
    serve(host, image)
    host.connect().write(0, b"r" * 512)
    client.bdev_rbd_register_cluster(
        "main", user_id=USER, config_file=cluster.config_file, key_file=cluster.keyring
    )
    client.bdev_rbd_create("view", POOL, image["rbd_name"], cluster_name="main", read_only=True)
    host.export("vm1", "view")
    host.daemon.restart()
    wait_restored(host)
    disk = host.connect("vm1")
    assert disk.read(0, 512) == b"r" * 512
    assert disk.run(Op.WRITE, 0, bytes(512)).status == IOERR
    with refused(-16, "view"):
        client.bdev_rbd_unregister_cluster("main")
    with refused(-30):
        client.bdev_rbd_resize("view", 32)


def test_apply(host, cluster, new_image):
    entry = {"name": "far", "type": "rbd", "pool": POOL, "image": new_image()["rbd_name"]}
    entry |= {"user": f"client.{USER}", "keyring": str(cluster.keyring), "shared": True}
    entry["monitors"] = f"[v2:127.0.0.1:{cluster.port}]"

    def changes(**more):
        document = {"bdevs": [entry | more], "disks": [{"name": "vm0", "bdev": "far"}]}
        outcome = apply(host.daemon.client, from_mapping(document))
        return [(change.action, change.key.name) for change in outcome.changes]

    assert changes(size="8M") == [("create", "far"), ("create", "vm0")]
    assert changes(size="8M") == []
    assert changes(size="20.5M") == [("grow", "far")]
    host.daemon.restart()
    wait_restored(host)
    assert changes(size="20.5M") == changes() == []
    host.connect().verify(21 * 2048 - 8)


def test_the_verbs(host, cluster, new_image):
    def ringway(line):
        words = ["-s", str(host.daemon.rpc_socket), *line.split()]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    image = new_image()["rbd_name"]
    access = f"--user {USER} --config-file {cluster.config_file} --keyring {cluster.keyring}"
    assert "16 MiB" in ringway(f"bdev create rbd far --pool {POOL} --image {image} {access}")
    cluster.run("rbd", "resize", "--size", 20, f"{POOL}/{image}")
    ringway("bdev grow far")
    assert host.describe("far")["num_blocks"] == 20 * 2048
    ringway("bdev grow far 24M")
    (row,) = json.loads(ringway("bdev list --json"))
    assert (row["type"], row["size"]) == ("rbd", 24 * MIB)
    ringway("bdev delete far")
    assert cluster.watchers(image) == []
