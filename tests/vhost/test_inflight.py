"""The in-flight record of the vhost-user specification, and recovery from it."""

import os
import struct
from contextlib import suppress

import pytest

from support.blk import SECTOR, Op
from support.rig import ONE_CORE
from support.vhost_user import RefusedError


def recorded(disk):
    """The ids of the buffers that queue 0's record has in flight, oldest first."""
    area = disk.read_inflight()
    features, version, size = struct.unpack_from("<QHH", area)
    assert (features, version, size) == (0, 1, disk.ring_size)
    if not disk.packed:
        entries = enumerate(struct.iter_unpack("<B7xQ", area[16 : 16 + 16 * size]))
        return [head for _, head in sorted((n, head) for head, (busy, n) in entries if busy)]
    entries = list(struct.iter_unpack("<B3xH2xQH14x", area[32 : 32 + 32 * size]))
    heads = sorted((counter, last) for busy, last, counter, _ in entries if busy)
    return [entries[last][3] for _, last in heads]


def crash(rig, **options):
    """Kill the daemon, and bring up another with the same disk."""
    rig.daemon.kill()
    rig.daemon.start()
    return rig.serve_faulty(**options)


def test_record_lists_what_the_device_has(rig, packed):
    fault = rig.serve_faulty()
    disk = rig.connect(packed=packed, ring_size=16)
    for _ in range(5):
        fault.set(hold=["write"])
        writes = []
        for indirect in (False, True, False):
            writes.append(disk.submit(Op.WRITE, 0, bytes(SECTOR), indirect=indirect))
            disk.read(0, SECTOR)
        rig.settle()
        assert recorded(disk) == list(disk.rings[0].outstanding)
        assert len(recorded(disk)) == 3
        fault.release()
        disk.finish(writes)
        rig.settle()
        assert recorded(disk) == []


def test_held_requests_survive_kills_and_complete_once(start_rig, packed):
    rig = start_rig(*ONE_CORE)
    fault = rig.serve_faulty(kind="uring")
    disk = rig.connect(packed=packed, ring_size=32, queues=2)
    blocks, writes = [], []

    def write(**options):
        blocks.append(os.urandom(SECTOR))
        writes.append(disk.submit(Op.WRITE, len(writes), blocks[-1], **options))

    # The second kill finds requests that were themselves recovered.
    for _ in range(2):
        fault.set(hold=["write"])
        for n in range(6):
            write(queue=n % 2, indirect=n % 3 == 0)
            # These overtake the writes and lap the ring, so only the record knows of them.
            for _ in range(13):
                disk.read(100, SECTOR, queue=n % 2)
        fault.wait_held(len(writes))
        fault = crash(rig, kind="uring")
        write()
        fault.set(hold=["write"])
        disk.reconnect()
        fault.wait_held(len(writes))
        assert fault["read"] == 0

    fault.release()
    disk.finish(writes)
    assert disk.read(0, len(blocks) * SECTOR) == b"".join(blocks)
    for queue in range(2):
        assert disk.stop_queue(queue) == disk.rings[queue].position()
    assert not disk.reap()
    assert fault["write"] == len(writes)


def test_recovery_keeps_the_order_of_submission(start_rig, packed):
    rig = start_rig(*ONE_CORE)
    fault = rig.serve_faulty()
    disk = rig.connect(packed=packed, ring_size=8)
    # So that the order of the heads is not that of the requests.
    for _ in range(5):
        disk.read(0, SECTOR, indirect=True)
    fault.set(hold=["write"])
    writes = [disk.submit(Op.WRITE, 0, bytes([n]) * SECTOR, indirect=True) for n in range(8)]
    fault.wait_held(8)
    crash(rig)
    disk.reconnect()
    disk.finish(writes)
    assert disk.read(0, SECTOR) == bytes([7]) * SECTOR


@pytest.mark.parametrize("base", [0, 21])
def test_kill_before_the_first_completion(start_rig, packed, base):
    """After a migration the ring stands anywhere, and the record is new."""
    rig = start_rig(*ONE_CORE)
    fault = rig.serve_faulty()
    fault.set(hold=["write"])
    disk = rig.connect(packed=packed, ring_size=16, base=base)
    request = disk.submit(Op.WRITE, 0, b"k" * SECTOR)
    fault.wait_held(1)
    fault = crash(rig)
    disk.reconnect()
    disk.finish([request])
    assert disk.read(0, SECTOR) == b"k" * SECTOR
    assert fault["write"] == 1


def test_idle_guest_resumes_after_sigterm(start_rig, packed):
    rig = start_rig(*ONE_CORE)
    disk = rig.disk("aio", packed=packed, ring_size=8)
    for sector in range(4):
        disk.write(sector, b"k" * SECTOR)
    rig.daemon.restart()
    rig.serve(kind="aio")
    request = disk.submit(Op.READ, read=4 * SECTOR)
    disk.reconnect()
    assert disk.wait(request).data == b"k" * 4 * SECTOR


@pytest.mark.parametrize("fill", [b"\xff", b"\x01", b"\x01\x00"], ids=bytes.hex)
@pytest.mark.parametrize("start", [0, 12], ids=["all", "after the version"])
def test_corrupt_record_harms_no_one_else(rig, packed, fill, start):
    disk = rig.disk(packed=packed)
    disk.verify()
    disk.disconnect()
    rig.wait_sessions(0)
    size = len(disk.read_inflight()) - start
    os.pwrite(disk.inflight[0], (fill * size)[:size], start)
    with suppress(RefusedError):
        disk.reconnect()
    rig.settle()
    disk.disconnect()
    rig.wait_sessions(0)
    rig.connect(packed=packed).verify()
