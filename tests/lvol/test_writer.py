"""A store's writer at its limits, and on a drive that loses what it had acknowledged."""

from lvol.pool import Pool, patch, sector
from support.blk import IOERR, SECTOR, Op
from support.memory import MIB
from support.rig import Fault

STAGE_MIB = 8
DAEMON_OPTIONS = {"tmpfs": False}


def test_writes_that_wait_for_a_buffer_are_served_when_contended_steps_end(rig):
    client = rig.daemon.client
    fault = rig.faults["fault"] = Fault(rig.daemon, "fault", rig.bdev("base", size=32 * MIB))
    client.bdev_lvol_create_lvstore("fault", "pool", cluster_sz=MIB)
    client.bdev_lvol_create("pool", "vm", STAGE_MIB + 1, thin_provision=True)
    rig.export("vm", "pool/vm")
    disk = rig.connect("vm")
    starts = [cluster * MIB // SECTOR for cluster in range(STAGE_MIB)]
    for start in starts:
        disk.write(start, b"g" * 4096)
    client.bdev_lvol_snapshot("pool/vm", "before")

    # The second of these waits for a checkpoint.
    fault.set(hold=["flush", "read"])
    last = STAGE_MIB * MIB // SECTOR
    disk.write(last, b"a" * 4096)
    requests = [disk.submit(Op.WRITE, last, b"b" * 4096)]
    fault.wait_held(1)
    # These take all buffers, and each has another write waiting for it.
    requests += [disk.submit(Op.WRITE, start + 1, b"c" * (MIB - SECTOR)) for start in starts]
    fault.wait_held(1 + STAGE_MIB)
    requests += [disk.submit(Op.WRITE, start + 8, b"d" * 4096) for start in starts]
    rig.settle()

    fault.set(hold=["read"])
    fault.wait_held(STAGE_MIB)
    # This waits for the store's lock, and so for the checkpoint's end.
    rig.rpc("bdev_lvol_get_extents", name="pool/before")
    fault.release()
    disk.finish(requests)


def test_a_failed_flush_shows_nothing_that_the_cluster_held_before(rig):
    pool = Pool(rig, faulty=True)
    pool.create("vm")
    disk = pool.connect("vm")
    disk.write(sector(1), b"w" * 4096)
    pool.fault.set(fail=["flush"])
    disk.write(0, b"a" * 4096)
    assert disk.run(Op.FLUSH).status == IOERR
    # The drive has dropped the write, which is why its flush failed.
    patch(pool.path, pool.path.read_bytes().index(b"a" * 4096), b"another's data")
    pool.fault.release()
    assert disk.run(Op.READ, 0, read=4096).status == IOERR
    pool.detach()
    pool.adopt()
    assert pool.contents("vm")[:4096] == bytes(4096)
