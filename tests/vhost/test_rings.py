"""Ring positions, queues, and notifications in both directions."""

import os
import random

import pytest

from support.blk import SECTOR, Op
from support.memory import KIB, MIB
from support.rig import CPUS, ONE_CORE, refused
from support.vhost_user import Feature, Message, u64
from support.waiting import wait_until

event_idx_or_not = pytest.mark.parametrize(
    "without", [0, Feature.EVENT_IDX], ids=["event_idx", "flags"]
)


def read(disk, **options):
    return disk.submit(Op.READ, read=SECTOR, indirect=True, **options)


def interrupts_so_far(rig, ring):
    rig.settle()
    return ring.interrupts()


@event_idx_or_not
@pytest.mark.parametrize("ring_size", [4, 64])
def test_many_laps_of_mixed_chains(rig, packed, without, ring_size):
    """Waits on interrupts and kicks only when asked, so a lost one of either kind fails it."""
    base = ring_size + 1 if packed else 0xFFFF - 50
    disk = rig.disk("uring", packed=packed, ring_size=ring_size, base=base, without=without)
    rng, ring, waiting, blocks = random.Random(ring_size), disk.rings[0], [], []
    for sector in range(500):
        while ring.room < 4 or (waiting and rng.random() < 0.3):
            disk.finish([waiting.pop(0)])
        blocks.append(rng.randbytes(SECTOR))
        sizes = rng.choice([[528], [16, 512], [16, 12, 500]])
        options = {"out_sizes": sizes, "indirect": rng.random() < 0.3}
        waiting.append(disk.submit(Op.WRITE, sector, blocks[-1], **options))
    disk.finish(waiting)
    assert disk.read(0, 500 * SECTOR) == b"".join(blocks)
    assert disk.stop_queue(0) == ring.position()


def test_packed_ring_size_need_not_be_a_power_of_two(rig):
    disk = rig.disk(packed=True, ring_size=7)
    for sector in range(20):
        disk.verify(sector)


def test_full_ring_of_4096_requests_waits_and_completes(rig, packed):
    fault = rig.serve_faulty()
    disk = rig.connect(packed=packed, ring_size=4096)
    data = os.urandom(4096 * SECTOR)
    fault.set(hold=["write"])
    requests = [
        disk.submit(Op.WRITE, n, data[n * SECTOR : (n + 1) * SECTOR], indirect=True, notify=False)
        for n in range(4096)
    ]
    disk.rings[0].notify()
    wait_until(lambda: fault["held"], "requests to reach the device")
    fault.release()
    disk.finish(requests)
    assert disk.read(0, len(data)) == data


def test_long_chains_wait_for_room(rig, packed):
    fault = rig.serve_faulty(kind="uring", size=16 * MIB)
    disk = rig.connect(packed=packed, ring_size=64)
    fault.set(hold=["write"])
    chunks = [os.urandom(256 * KIB) for _ in range(64)]
    layout = {"out_sizes": [16] + [KIB] * 256, "indirect": True, "skew": 1}
    requests = [disk.submit(Op.WRITE, 512 * n, data, **layout) for n, data in enumerate(chunks)]
    rig.settle()
    fault.release()
    disk.finish(requests)
    assert rig.file().read_bytes() == b"".join(chunks)


def test_requests_complete_out_of_order(rig, packed):
    fault = rig.serve_faulty()
    disk = rig.connect(packed=packed, ring_size=8)
    fault.set(hold=["write"])
    slow = disk.submit(Op.WRITE, 0, b"s" * SECTOR)
    for _ in range(20):
        assert disk.read(1, SECTOR) == bytes(SECTOR)
    assert not slow.done
    fault.release()
    disk.finish([slow])
    assert disk.read(0, SECTOR) == b"s" * SECTOR


def test_128_queues(rig, packed):
    disk = rig.disk(packed=packed, queues=128, ring_size=8)
    disk.finish([disk.submit(Op.WRITE, n, bytes([n]) * SECTOR, queue=n) for n in range(128)])
    assert disk.read(0, 128 * SECTOR) == b"".join(bytes([n]) * SECTOR for n in range(128))


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("kind", ["uring", "aio"])
def test_one_disk_on_two_reactors(start_rig, kind):
    rig = start_rig("-m", f"[{CPUS[0]},{CPUS[1]}]")
    disk = rig.disk(kind, queues=4)
    for sector in range(40):
        data = os.urandom(SECTOR)
        disk.write(sector, data, queue=sector % 4)
        assert disk.read(sector, SECTOR, queue=(sector + 1) % 4) == data
    (counters,) = rig.rpc("bdev_get_iostat")["bdevs"]
    assert counters["num_read_ops"] == counters["num_write_ops"] == 40


@event_idx_or_not
def test_no_interrupt_unless_wanted(rig, packed, without):
    disk = rig.disk(packed=packed, without=without)
    ring = disk.rings[0]
    disk.verify()
    ring.refuse_interrupts()
    interrupts_so_far(rig, ring)
    for _ in range(10):
        disk.poll(read(disk))
    assert interrupts_so_far(rig, ring) == 0
    ring.ask_interrupt()
    disk.poll(read(disk))
    assert interrupts_so_far(rig, ring) == 1


@pytest.mark.parametrize("base", [0, 0xFFFB])
def test_event_idx_interrupts_at_the_named_entry(rig, packed, base):
    disk = rig.disk(packed=packed, ring_size=8, base=base)
    ring = disk.rings[0]
    assert disk.features & Feature.EVENT_IDX
    disk.wait(read(disk))
    for _ in range(3):
        interrupts_so_far(rig, ring)
        ring.ask_interrupt(skip=4)
        counts = []
        for _ in range(7):
            disk.poll(read(disk))
            counts.append(interrupts_so_far(rig, ring))
        assert counts == [0, 0, 0, 0, 1, 0, 0]


def test_event_idx_interrupts_when_a_batch_passes_the_named_entry(rig, packed):
    fault = rig.serve_faulty()
    disk = rig.connect(packed=packed, ring_size=8)
    ring = disk.rings[0]
    disk.verify()
    interrupts_so_far(rig, ring)
    ring.ask_interrupt(skip=3)
    fault.set(hold=["read"])
    batch = [read(disk) for _ in range(8)]
    fault.wait_held(8)
    fault.release()
    for request in batch:
        disk.poll(request)
    assert interrupts_so_far(rig, ring) == 1


def test_new_call_descriptor_gets_an_interrupt(rig, packed):
    """QEMU swaps it when the guest masks a vector, and a completion may fall in between."""
    disk = rig.disk(packed=packed)
    ring = disk.rings[0]
    disk.verify()
    os.close(ring.call_fd)
    ring.call_fd = os.eventfd(0, os.EFD_NONBLOCK)
    disk.channel.tell(Message.SET_VRING_CALL, u64(0), [ring.call_fd])
    wait_until(ring.interrupts, "an interrupt")
    disk.verify()


def test_queue_without_a_call_descriptor_is_served(rig):
    disk = rig.disk()
    disk.channel.tell(Message.SET_VRING_CALL, u64(0x100))
    assert disk.poll(read(disk)).data == bytes(SECTOR)


@event_idx_or_not
def test_idle_reactor_asks_for_a_kick(rig, packed, without):
    disk = rig.disk(packed=packed, without=without)
    for _ in range(3):
        disk.verify()
        rig.daemon.wait_idle()
        kicks = disk.rings[0].kicks
        disk.finish([read(disk)])
        assert disk.rings[0].kicks == kicks + 1


def test_always_poll_needs_no_kick(start_rig, packed):
    disk = start_rig("--always-poll", *ONE_CORE).disk(packed=packed, without=Feature.EVENT_IDX)
    disk.verify()
    kicks = disk.rings[0].kicks
    disk.finish([read(disk, notify=False)])
    disk.verify()
    assert disk.rings[0].kicks == kicks


def test_coalescing_spares_interrupts_and_loses_none(rig, packed):
    disk = rig.disk("null", packed=packed, without=Feature.EVENT_IDX)
    ring = disk.rings[0]

    def interrupts_for(count):
        ring.interrupts()
        for _ in range(count):
            request = read(disk)
            while not disk.is_done(request):
                os.sched_yield()
        return interrupts_so_far(rig, ring)

    def coalesce(delay):
        params = {"delay_base_us": delay, "iops_threshold": 100}
        assert rig.rpc("vhost_controller_set_coalescing", ctrlr="vm0", **params) is True
        assert params.items() <= rig.controller().items()

    coalesce(10_000)
    wait_until(lambda: interrupts_for(100) < 50, "interrupts to be coalesced")
    for _ in range(3):
        disk.finish([read(disk)])
    coalesce(0)
    assert interrupts_for(100) >= 100


def test_coalescing_needs_a_controller(rig):
    with refused(-19, "No such device", "vm9"):
        rig.rpc("vhost_controller_set_coalescing", ctrlr="vm9", delay_base_us=1, iops_threshold=100)
