"""A bad descriptor fails its request, or stops its queue, and harms nothing else."""

import random

import pytest

from support.blk import IOERR, SECTOR, UNTOUCHED, Op
from support.memory import GIB, KIB, MIB
from support.rings import INDIRECT, WRITE, Descriptor

HOLE = 2 * GIB
LOW_END = 16 * MIB


@pytest.mark.parametrize("indirect", [False, True], ids=["direct", "indirect"])
@pytest.mark.parametrize("op", [Op.READ, Op.WRITE], ids=lambda op: op.name)
def test_bad_data_address_fails_the_request(rig, packed, op, indirect):
    disk = rig.disk(packed=packed)
    disk.write(0, b"k" * 2 * KIB)
    for address, length in [
        (HOLE, KIB),
        (LOW_END, KIB),
        (LOW_END - KIB + 1, KIB),
        (4 * GIB - 1, KIB),
        ((1 << 64) - SECTOR, KIB),
        (4 * GIB, (1 << 32) - SECTOR),
    ]:
        request = disk.prepare(op, 0, bytes(KIB)) if op == Op.WRITE else disk.prepare(op, read=KIB)
        request.chain.insert(2, Descriptor(address, length, request.chain[1].flags))
        assert disk.wait(disk.send(request, indirect=indirect)).status == IOERR, hex(address)
    assert disk.read(0, 2 * KIB) == b"k" * 2 * KIB


@pytest.mark.parametrize("position", [0, 1], ids=["header", "data"])
@pytest.mark.parametrize("address", [HOLE, LOW_END - 8, (1 << 64) - 8], ids=hex)
def test_bad_address_in_a_table_of_three_fails_the_request(rig, packed, position, address):
    """That shape has a path of its own."""
    disk = rig.disk(packed=packed)
    request = disk.prepare(Op.WRITE, 0, b"k" * SECTOR)
    request.chain[position].address = address
    assert disk.wait(disk.send(request, indirect=True)).status == IOERR
    assert disk.read(0, SECTOR) == bytes(SECTOR)


def test_three_buffers_need_not_be_header_data_and_status(rig, packed):
    disk = rig.disk(packed=packed)
    disk.write(0, b"k" * KIB, out_sizes=[16 + SECTOR, SECTOR], indirect=True)
    disk.write(2, b"l" * SECTOR, out_sizes=[8, 8 + SECTOR], indirect=True)
    assert disk.read(1, KIB, in_sizes=[SECTOR, SECTOR + 1], indirect=True) == (
        b"k" * SECTOR + b"l" * SECTOR
    )
    wrong_way = disk.prepare(Op.WRITE, 0, b"m" * SECTOR)
    wrong_way.chain[1].flags = WRITE
    assert disk.wait(disk.send(wrong_way, indirect=True)).status == IOERR
    assert disk.read(0, SECTOR) == b"k" * SECTOR


def test_bad_header_fails_the_request(rig, packed):
    disk = rig.disk(packed=packed)
    unmapped, short, absent = (disk.prepare(Op.READ, read=SECTOR) for _ in range(3))
    unmapped.chain[0].address = HOLE
    short.chain[0].length = 15
    del absent.chain[0]
    for request in (unmapped, short, absent):
        disk.wait(disk.send(request))
        assert (request.status, request.data) == (IOERR, UNTOUCHED * SECTOR)
    disk.verify()


@pytest.mark.parametrize("indirect", [False, True], ids=["direct", "indirect"])
def test_device_never_writes_a_read_only_buffer(rig, packed, indirect):
    disk = rig.disk(packed=packed)
    request = disk.prepare(Op.READ, read=SECTOR)
    request.chain[1].flags = 0
    assert disk.wait(disk.send(request, indirect=indirect)).data == UNTOUCHED * SECTOR


def test_descriptors_are_read_once(rig, packed):
    """The guest changes a request that the device has already taken."""
    fault = rig.serve_faulty()
    disk = rig.connect(packed=packed)
    fault.set(hold=["write"])
    request = disk.prepare(Op.WRITE, 1, b"k" * SECTOR)
    table = disk.rings[0].indirect(request.chain)
    disk.post(request, [table])
    fault.wait_held(1)
    disk.memory.write(table.address, b"\xff" * table.length)
    disk.memory.write(request.chain[0].address, b"\xff" * 16)
    fault.release()
    disk.finish([request])
    assert disk.read(1, SECTOR) == b"k" * SECTOR


def edited(position, *, table=False, **fields):
    """Change one descriptor of header, data and status."""

    def post(ring, chain):
        vars(chain[position]).update(fields)
        ring.post([ring.indirect(chain)] if table else chain)

    return post


def bad_table(**fields):
    def post(ring, chain):
        ring.post([Descriptor(**vars(ring.indirect(chain)) | fields)])

    return post


def table_in_itself(ring, chain):
    address = ring.memory.alloc(16)
    ring.post([ring.indirect([Descriptor(address, 16, INDIRECT)], address)])


def endless_packed_chain(ring, chain):
    ring.post([Descriptor(chain[2].address, 1, WRITE | 1)] * ring.size)


BOTH = {
    "no status": lambda ring, chain: ring.post(chain[:2]),
    "status not writable": edited(2, flags=0),
    "status empty": edited(2, length=0),
    "status unmapped": edited(2, address=HOLE),
    "status not writable in a table": edited(2, flags=0, table=True),
    "status empty in a table": edited(2, length=0, table=True),
    "status unmapped in a table": edited(2, address=HOLE, table=True),
    "writable header in a table": edited(0, flags=WRITE, table=True),
    "table unmapped": bad_table(address=HOLE),
    "table past the end of memory": bad_table(address=LOW_END - 16),
    "table empty": bad_table(length=0),
    "table ragged": bad_table(length=40),
    "table in itself": table_in_itself,
}
SPLIT = {
    "loop": edited(2, link=1),
    "loop to itself": edited(2, link=2),
    "loop of empty descriptors": edited(1, link=1, length=0),
    "loop in a table": edited(2, link=2, table=True),
    "loop of the header in a table": edited(0, link=0, table=True),
    "next out of range": edited(1, link=128),
    "next out of the table": edited(1, link=3, table=True),
    "head out of range": lambda ring, chain: ring.publish(128),
    "index leaps": lambda ring, chain: ring.publish(0, step=1000),
}
FATAL = [
    *(pytest.param(False, post, id=f"split, {name}") for name, post in (BOTH | SPLIT).items()),
    *(pytest.param(True, post, id=f"packed, {name}") for name, post in BOTH.items()),
    pytest.param(True, endless_packed_chain, id="packed, endless chain"),
    pytest.param(True, bad_table(length=0xFFFF_FFF0), id="packed, table of 4 GiB"),
]


@pytest.mark.parametrize(("packed", "post"), FATAL)
def test_broken_chain_stops_its_queue_until_it_is_set_up_again(rig, packed, post):
    disk = rig.disk(packed=packed, queues=2)
    disk.write(0, b"k" * SECTOR)
    ring = disk.rings[0]
    post(ring, disk.prepare(Op.WRITE, 0, bytes(SECTOR)).chain)
    ring.kick()
    rig.settle()
    if ring.room:
        disk.submit(Op.WRITE, 0, bytes(SECTOR))
    ring.kick()
    rig.settle()
    assert disk.read(0, SECTOR, queue=1) == b"k" * SECTOR
    assert not list(ring.reap())
    rig.daemon.wait_idle()

    for index in range(2):
        disk.stop_queue(index)
        disk.new_ring(index)
    disk.forget_inflight()
    disk.start()
    disk.verify()


def test_requests_before_a_broken_chain_complete(rig, packed):
    fault = rig.serve_faulty()
    disk = rig.connect(packed=packed)
    fault.set(hold=["write"])
    earlier = [disk.submit(Op.WRITE, n, b"k" * SECTOR, notify=False) for n in range(3)]
    disk.rings[0].post(disk.prepare(Op.FLUSH).chain[:1])
    disk.rings[0].notify()
    fault.wait_held(3)
    fault.release()
    disk.finish(earlier)


def test_bad_requests_do_not_flood_the_log(rig):
    disk = rig.disk()
    lines = rig.daemon.log().count("\n")
    for _ in range(1000):
        request = disk.prepare(Op.READ, read=SECTOR)
        request.chain[1].address = HOLE
        assert disk.wait(disk.send(request)).status == IOERR
    assert rig.daemon.log().count("\n") - lines < 100


def test_scrambled_rings_harm_no_one_else(rig, packed):
    rng = random.Random(packed)
    rig.serve(kind="uring")
    for _ in range(40):
        disk = rig.frontend(packed=packed, ring_size=32)
        ring = disk.rings[0]
        for _ in range(8):
            request = disk.prepare(rng.choice(list(Op)), 0, bytes(SECTOR), read=SECTOR)
            disk.send(request, indirect=rng.random() < 0.5, notify=False)
        for _ in range(12):
            disk.memory.write(ring.descriptors + rng.randrange(16 * 24), rng.randbytes(1))
        disk.open()
        ring.kick()
        rig.settle()
        disk.disconnect()
        rig.wait_sessions(0)
    rig.connect(packed=packed).verify()
