"""Commands through the transport: layouts, residuals, durability and bad input."""

import os
import struct

import pytest

from support.memory import GIB, KIB, MIB
from support.scsi import (
    BLOCK,
    GOOD,
    INVALID_FIELD,
    NO_LUN,
    OUT_OF_RANGE,
    REQUEST_QUEUE,
    TEST_UNIT_READY,
    UNTOUCHED,
    Response,
    cdb10,
    cdb16,
    inquiry,
)

BLOCKS = 4 * MIB // BLOCK
FUA = 8


def unmap(*ranges):
    data = b"".join(struct.pack(">QI4x", *each) for each in ranges)
    return cdb10(0x42, 0, len(data) + 8), struct.pack(">HH4x", len(data) + 6, len(data)) + data


@pytest.mark.parametrize("indirect", [False, True], ids=["direct", "indirect"])
def test_any_layout(scsi, rig, packed, indirect):
    initiator = scsi.serve(rig.bdev("disk", "uring"), packed=packed)
    for out_sizes, in_sizes in [
        ([51, 1024], [108, 1024]),
        ([1075], [1132]),
        ([1, 17, 40, 1017], [3, 8, 100, 1021]),
        ([43] * 25, [54, 54, *[32] * 32]),
    ]:
        data = os.urandom(1024)
        assert initiator.write(5, data, out_sizes=out_sizes, indirect=indirect) == GOOD
        assert rig.file("disk").read_bytes()[5 * BLOCK : 7 * BLOCK] == data
        assert initiator.read(5, 2, in_sizes=in_sizes, indirect=indirect) == data
        short = initiator.run(cdb10(0x28, 5, 1), in_sizes=in_sizes)
        assert (short.outcome, short.residual) == (GOOD, BLOCK)
        assert short.data == data[:BLOCK] + UNTOUCHED * BLOCK
        failed = initiator.run(cdb10(0x28, BLOCKS - 1, 2), in_sizes=in_sizes)
        assert (failed.outcome, failed.residual) == (OUT_OF_RANGE, 1024)
        assert failed.data == UNTOUCHED * 1024


def test_bad_commands_touch_no_data(scsi):
    fault = scsi.faulty_bdev()
    initiator = scsi.serve()
    before = {op: fault[op] for op in ("read", "write", "discard", "write_zeroes")}
    block, write = bytes(BLOCK), cdb10(0x2A, 0, 1)
    for expected, cdb, options in [
        ((5, 0x20, 0), b"\xc1", {}),
        (INVALID_FIELD, cdb16(0x9E, 0, 32, 0x1F), {"read": 32}),
        (INVALID_FIELD, cdb10(0x2A, 0, 1, 0x20), {"data": block}),
        (INVALID_FIELD, write[:9] + b"\x04", {"data": block}),
        (INVALID_FIELD, cdb16(0x89, 0, 1), {"data": block}),
        (INVALID_FIELD, cdb10(0x41, 0, 1), {"data": block * 2}),
        (OUT_OF_RANGE, cdb10(0x2A, BLOCKS, 1), {"data": block}),
        (OUT_OF_RANGE, cdb10(0x2A, BLOCKS - 1, 2), {"data": block * 2}),
        (OUT_OF_RANGE, cdb16(0x8A, 1 << 55, 1), {"data": block}),
        (OUT_OF_RANGE, unmap((0, 1), (BLOCKS, 1))[0], {"data": unmap((0, 1), (BLOCKS, 1))[1]}),
        (Response.OVERRUN, write, {"data": block[1:]}),
        (Response.OVERRUN, write, {"read": BLOCK}),
        (Response.OVERRUN, cdb10(0x28, 0, 1), {"data": block}),
        (Response.OVERRUN, inquiry(), {"read": 8}),
        (Response.FAILURE, write, {"data": block, "read": BLOCK}),
        (Response.FAILURE, write, {"out_sizes": [50]}),
        (Response.BAD_TARGET, write, {"data": block, "at": (1, 0)}),
        (Response.BAD_TARGET, write, {"data": block, "at": (255, 0)}),
        (Response.BAD_TARGET, write, {"data": block, "at": bytes(8)}),
        (NO_LUN, write, {"data": block, "at": (0, 1)}),
        (NO_LUN, write, {"data": block, "at": (0, 256)}),
    ]:
        command = initiator.run(cdb, **options)
        assert command.outcome == expected, (cdb, options)
        assert command.data == UNTOUCHED * options.get("read", 0)
    stray = initiator.prepare(write, block)
    stray.chain[1].address = 1 << 50
    assert initiator.wait(initiator.send(stray)).outcome == Response.FAILURE
    assert {op: fault[op] for op in before} == before


def test_a_request_with_no_room_for_its_response_stops_only_its_queue(scsi, rig):
    initiator = scsi.serve(rig.bdev("disk"), queues=2)
    lost = initiator.submit(TEST_UNIT_READY, in_sizes=[107])
    assert initiator.outcome(TEST_UNIT_READY, queue=1) == GOOD
    scsi.settle()
    initiator.stop_queue(REQUEST_QUEUE)
    assert not initiator.is_done(lost)
    assert "no room for its response" in rig.daemon.log()


def test_durability(scsi):
    fault, through = scsi.faulty_bdev(), scsi.faulty_bdev("through")
    initiator, block = scsi.serve(), os.urandom(BLOCK)
    for cdb, data, forced in [
        (cdb10(0x2A, 0, 1), block, 0),
        (bytes([0x0A, FUA, 0, 0, 1, 0]), block, None),  # here that bit is part of the address
        (cdb10(0x2A, 0, 1, FUA), block, 1),
        (cdb16(0x8A, 0, 1, FUA | 0x10), block, 1),
        (cdb10(0x2E, 0, 1), block, 1),
        (cdb16(0x89, 0, 1, FUA), block * 2, 1),
        (cdb16(0x8B, 0, 1, FUA), block, 1),
    ]:
        before = fault["fua_writes"]
        assert initiator.outcome(cdb, data) == (OUT_OF_RANGE if forced is None else GOOD)
        assert fault["fua_writes"] - before == (forced or 0)
    assert initiator.outcome(cdb10(0x35, 0, 0)) == GOOD
    assert initiator.ask(cdb10(0x28, 0, 1, FUA), BLOCK) == block
    assert initiator.outcome(b"\x1b") == GOOD
    assert fault["flush"] == 3

    other = scsi.serve("through", "vm1", {"write_through": True})
    assert other.write(0, block) == GOOD
    assert through["fua_writes"] == 1
    caching = bytes([0x1A, 8, 8, 0, 255, 0])
    assert [each.ask(caching, 255)[6] for each in (initiator, other)] == [4, 0]


def test_storage_errors_become_sense_data(scsi):
    fault = scsi.faulty_bdev()
    initiator = scsi.serve()
    fault.set(fail=["read", "write", "flush"])
    assert initiator.outcome(cdb10(0x28, 0, 1), read=BLOCK) == (3, 0x11, 0)
    assert initiator.outcome(cdb16(0x89, 0, 1), bytes(2 * BLOCK)) == (3, 0x11, 0)
    assert initiator.write(0, bytes(BLOCK)) == (3, 0x0C, 0)
    assert initiator.outcome(cdb10(0x35, 0, 0)) == (3, 0x0C, 0)
    fault.release()
    assert initiator.outcome(cdb16(0x89, 0, 1), bytes(2 * BLOCK)) == GOOD


def test_a_read_only_lun(scsi, rig):
    initiator = scsi.serve(rig.bdev("disk"), params={"readonly": True})
    assert initiator.write(0, b"x" * BLOCK) == (7, 0x27, 0)
    assert initiator.outcome(*unmap((0, 1))) == (7, 0x27, 0)
    assert initiator.read(0) == bytes(BLOCK)
    assert initiator.ask(bytes([0x1A, 0, 0x3F, 0, 4, 0]), 4)[2] & 0x80


def test_a_disk_past_2_tib_and_the_limit_on_transfers(scsi, rig):
    initiator = scsi.serve(rig.bdev("disk", "null", 32768 * GIB, 4096))
    last = 32768 * GIB // 4096 - 1
    assert initiator.ask(b"\x25", 8) == struct.pack(">II", 0xFFFFFFFF, 4096)
    assert initiator.ask(cdb16(0x9E, 0, 12, 0x10), 32) == struct.pack(">QI", last, 4096)
    assert initiator.outcome(cdb16(0x88, last, 1), read=4 * KIB) == GOOD
    assert initiator.outcome(cdb16(0x88, last + 1, 1), read=4 * KIB) == OUT_OF_RANGE
    assert initiator.outcome(cdb16(0x88, 0, 256 * MIB // 4096 + 1)) == INVALID_FIELD


def test_identifiers_never_change(scsi, rig):
    initiator = scsi.serve(rig.bdev("disk", uuid="00112233-4455-6677-8899-aabbccddeeff"))
    serial = b"00112233445566778899aabbccddeeff"
    assert initiator.ask(inquiry(), 255)[8:32] == b"Ringway Virtual disk    "
    assert initiator.ask(inquiry(0), 255)[4:] == bytes([0, 0x80, 0x83, 0xB0, 0xB1, 0xB2])
    assert initiator.ask(inquiry(0x80), 255)[4:] == serial
    page = initiator.ask(inquiry(0x83), 255)
    assert page[4:16].hex() == "010300083ea11d4a5dbefbae"
    assert page[20:60] == b"Ringway " + serial
