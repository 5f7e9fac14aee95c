"""While the cluster does not answer."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

from remote.ceph.steps import reset, serve, wait_restored
from ringway import Client
from scsi.rig import ALL_CORES, ScsiRig
from support.blk import IOERR, UNTOUCHED, Op
from support.rig import refused
from support.scsi import GOOD, Function
from support.vhost_user import Protocol
from support.waiting import wait_until


def blocks(count):
    return [os.urandom(512) for _ in range(count)]


def test_a_pause_loses_no_request(start_rig, cluster, new_image, packed):
    """The requests go back into the ring, in and around which others have completed."""
    rig = start_rig(*ALL_CORES)
    serve(rig, new_image())
    rig.serve("local")
    for protocol in (sum(Protocol), sum(Protocol) - Protocol.INFLIGHT_SHMFD):
        disk, data = (
            rig.connect(packed=packed, queues=2, ring_size=32, protocol=protocol),
            blocks(12),
        )
        for _ in range(8):
            disk.read(0, 512)
        with cluster.frozen():
            writes = []
            for i, block in enumerate(data):
                writes.append(disk.submit(Op.WRITE, i, block, queue=i % 2, indirect=i % 3 == 0))
                disk.run(Op.GET_ID, read=20, queue=i % 2)
            for _ in range(2):
                for index in range(2):
                    disk.stop_queue(index)
                # Whoever goes on, as after a migration, has no record of these requests.
                disk.forget_inflight()
                rig.connect("local").verify()
                disk.start()
            assert not any(map(disk.is_done, writes))
        disk.finish(writes)
        assert disk.read(0, 512 * len(data)) == b"".join(data)
        disk.disconnect()
    assert "put back" in rig.daemon.log()
    assert "fails a request" not in rig.daemon.log()


def test_a_read_that_was_cut_off_leaves_guest_memory_alone(host, cluster, new_image):
    serve(host, new_image())
    disk = host.connect(ring_size=1024)
    disk.write(0, b"d" * 512)
    with cluster.frozen():
        # More than there are slots for.
        reads = [disk.submit(Op.READ, 0, read=512) for _ in range(200)]
        disk.run(Op.GET_ID, read=20)
        reset(disk)
        host.settle()
    disk.verify()
    assert {read.written()[:-1] for read in reads} == {UNTOUCHED * 512}


def test_scsi_commands_that_wait_for_each_other_stop_and_go_on(start_rig, cluster, new_image):
    rig = start_rig(*ALL_CORES)
    scsi = ScsiRig(rig)
    initiator = scsi.serve(rig.rpc("bdev_rbd_create", **new_image()), queues=2)
    with cluster.frozen():
        write = initiator.begin_write(0, b"s" * 512, queue=1)
        scsi.settle()
        abort = initiator.begin_manage(Function.ABORT_TASK_SET)
        scsi.settle()
        for index in range(initiator.queues):
            initiator.stop_queue(index)
        initiator.forget_inflight()
        initiator.start()
        assert not initiator.is_done(write)
    assert initiator.wait(write).outcome == GOOD
    initiator.wait(abort)
    assert initiator.read(0) == b"s" * 512

    with cluster.frozen():
        write = initiator.begin_write(0, b"t" * 512)
        scsi.settle()
        scsi.remove()
        assert initiator.wait(write).outcome != GOOD


def test_calls_give_up_in_time_and_hold_up_no_others(host, cluster, new_image):
    unopened, deleted = new_image(), new_image()
    serve(host, deleted)
    serve(host, new_image(), "vm1")
    disk = host.connect()
    disk.verify()

    def call(method, **params):
        with Client(host.daemon.rpc_socket, timeout=15) as client:
            return client.call(method, **params)

    with ThreadPoolExecutor() as pool, cluster.frozen():
        write = disk.submit(Op.WRITE, 0, b"w" * 512)
        host.settle()
        creation = pool.submit(call, "bdev_rbd_create", **unopened)
        resize = pool.submit(call, "bdev_rbd_resize", name="vm1-disk", new_size=32)
        deletion = pool.submit(call, "bdev_rbd_delete", name="vm0-disk")
        assert disk.wait(write).status == IOERR
        host.serve("local")
        host.connect("local").verify()
        assert not any(future.done() for future in (creation, resize, deletion))
        assert deletion.result() is True
        with refused(-110, "OSDs"):
            creation.result()
        with refused(-110, "nothing has changed"):
            resize.result()
    assert host.rpc("state_get_missing") == []
    host.rpc("bdev_rbd_resize", name="vm1-disk", new_size=0)
    assert host.describe("vm1-disk")["num_blocks"] == 16 * 2048
    serve(host, unopened, "vm2")
    serve(host, deleted, "vm3")
    assert host.connect("vm3").read(0, 512) == b"w" * 512


def test_a_restart_serves_local_disks_and_the_others_come_back(host, cluster, new_image):
    forgotten, scsi = new_image(), ScsiRig(host)
    serve(host, new_image())
    scsi.serve(host.rpc("bdev_rbd_create", **new_image()), "vm1").disconnect()
    host.rpc("bdev_rbd_create", name="forgotten", **forgotten)
    host.serve("local", "uring")
    disk = host.connect()
    disk.verify()
    with cluster.frozen():
        write = disk.submit(Op.WRITE, 0, b"w" * 512)
        disk.run(Op.GET_ID, read=20)
        host.daemon.restart()
        assert "left open" in host.daemon.log()
        host.connect("local").verify()
        # With no socket, their guests wait instead of seeing errors.
        assert not host.daemon.socket("vm0").exists()
        assert not host.daemon.socket("vm1").exists()
        missing = json.dumps(host.rpc("state_get_missing"))
        assert "mon_host" in missing
        assert cluster.key not in missing + host.daemon.log()
        host.rpc("state_forget", name="forgotten")
        assert not disk.is_done(write)
    wait_restored(host)
    disk.reconnect()
    disk.finish([write])
    assert disk.read(0, 512) == b"w" * 512
    assert scsi.connect("vm1").attentions()
    host.rpc("bdev_rbd_create", **forgotten)


def test_disks_come_back_when_the_monitor_does(host, cluster, new_image):
    serve(host, new_image())
    host.daemon.stop()
    with cluster.frozen("mon"):
        host.daemon.start()
        wait_until(lambda: host.rpc("state_get_missing")[0]["code"] == -110, "a try to fail")
    wait_restored(host)
    host.connect().verify()
