"""virtio-scsi (virtio 1.2, section 5.6) on top of the front end, and the CDBs that tests share."""

import itertools
import struct
from enum import IntEnum

from support.frontend import Frontend
from support.rings import WRITE, Descriptor
from support.vhost_user import Feature

BLOCK = 512
CONTROL_QUEUE, EVENT_QUEUE, REQUEST_QUEUE = range(3)
HEADER_BYTES, RESPONSE_BYTES = 51, 108
HOTPLUG, CHANGE = 1 << 1, 1 << 2
UNTOUCHED = b"\xa5"

# A command's outcome is one of these, or its sense key, code and qualifier.
GOOD, CONFLICT = "good", "reservation conflict"
POWER_ON = (6, 0x29, 0)
INVALID_FIELD, OUT_OF_RANGE, NO_LUN = (5, 0x24, 0), (5, 0x21, 0), (5, 0x25, 0)
MISCOMPARE = (14, 0x1D, 0)
TEST_UNIT_READY = bytes(6)
_tags = itertools.count(1)


class Response(IntEnum):
    OK = 0
    OVERRUN = 1
    BAD_TARGET = 3
    FAILURE = 9
    SUCCEEDED = 10
    REJECTED = 11
    INCORRECT_LUN = 12


class Function(IntEnum):
    ABORT_TASK = 0
    ABORT_TASK_SET = 1
    CLEAR_ACA = 2
    CLEAR_TASK_SET = 3
    NEXUS_RESET = 4
    LUN_RESET = 5
    QUERY_TASK = 6
    QUERY_TASK_SET = 7


class Action(IntEnum):
    REGISTER = 0
    RESERVE = 1
    RELEASE = 2
    CLEAR = 3
    PREEMPT = 4
    PREEMPT_AND_ABORT = 5
    REGISTER_ANYWAY = 6


def address(target, lun):
    return bytes([1, target, 0x40 | lun >> 8, lun & 0xFF, 0, 0, 0, 0])


def cdb10(opcode, lba, blocks, flags=0):
    return struct.pack(">BBIxHx", opcode, flags, lba, blocks)


def cdb16(opcode, lba, blocks, flags=0):
    return struct.pack(">BBQIxx", opcode, flags, lba, blocks)


def inquiry(page=None):
    return bytes([0x12, page is not None, page or 0, 0, 255, 0])


class Exchange:
    """Bytes for the device to read and room for it to write, cut into buffers of these sizes."""

    def __init__(self, memory, sent, out_sizes, in_sizes):
        assert sum(out_sizes) == len(sent)
        self.memory, self.done = memory, False
        self.chain = []
        stream = sent + UNTOUCHED * sum(in_sizes)
        for flags, sizes in ((0, out_sizes), (WRITE, in_sizes)):
            for size in filter(None, sizes):
                self.chain.append(Descriptor(memory.alloc(size + 1), size, flags))
                memory.write(self.chain[-1].address, stream[:size] + b"!")
                stream = stream[size:]
        self._buffers = [(entry.address, entry.length) for entry in self.chain if entry.flags]

    def complete(self, used_length):
        pieces = [self.memory.read(at, size + 1) for at, size in self._buffers]
        assert all(piece.endswith(b"!") for piece in pieces), "the device wrote past a buffer"
        self.answer = b"".join(piece[:-1] for piece in pieces)
        self.done, self.used_length = True, used_length


class Command(Exchange):
    def __init__(self, memory, cdb, data=b"", read=0, *, at=(0, 0), out_sizes=None, in_sizes=None):
        self.tag = next(_tags)
        lun = at if isinstance(at, bytes) else address(*at)
        sent = struct.pack("<8sQ3x32s", lun, self.tag, cdb) + data
        out_sizes = out_sizes or [HEADER_BYTES, len(data)]
        super().__init__(
            memory, sent[: sum(out_sizes)], out_sizes, in_sizes or [RESPONSE_BYTES, read]
        )

    def complete(self, used_length):
        super().complete(used_length)
        length, self.residual, status, response = struct.unpack_from("<II2xBB", self.answer)
        self.sense, self.data = self.answer[12 : 12 + length], self.answer[RESPONSE_BYTES:]
        assert bool(length) == (status == 2), "sense data goes with CHECK CONDITION"
        if response:
            self.outcome = Response(response)
        elif not length:
            self.outcome = {0: GOOD, 0x18: CONFLICT}[status]
        elif self.sense[0] == 0x72:
            self.outcome = tuple(self.sense[1:4])
        else:
            self.outcome = (self.sense[2], *self.sense[12:14])


class Initiator(Frontend):
    """A virtio-scsi driver. Its `queues` and `queue` count request queues only."""

    def __init__(self, path, *, queues=1, without=0, **options):
        known = HOTPLUG | CHANGE | sum(Feature) - Feature.RING_PACKED.value
        super().__init__(path, known & ~without, queues=REQUEST_QUEUE + queues, **options)

    def prepare(self, *args, **options):
        return Command(self.memory, *args, **options)

    def send(self, command, queue=0, indirect=False):
        ring = self.rings[REQUEST_QUEUE + queue]
        chain = [ring.indirect(command.chain)] if indirect else command.chain
        return self.post(command, chain, REQUEST_QUEUE + queue)

    def submit(self, *args, queue=0, indirect=False, **options):
        return self.send(self.prepare(*args, **options), queue, indirect)

    def run(self, *args, **options):
        return self.wait(self.submit(*args, **options))

    def outcome(self, *args, **options):
        return self.run(*args, **options).outcome

    def ask(self, cdb, size, **options):
        """The data of a command that must succeed."""
        command = self.run(cdb, read=size, **options)
        assert command.outcome == GOOD
        assert command.used_length == RESPONSE_BYTES + size - command.residual
        return command.data[: size - command.residual]

    def attentions(self, **options):
        """Take all pending unit attentions."""
        return list(iter(lambda: self.outcome(TEST_UNIT_READY, **options), GOOD))

    def read(self, lba, blocks=1, **options):
        return self.ask(cdb10(0x28, lba, blocks), blocks * BLOCK, **options)

    def begin_write(self, lba, data, **options):
        return self.submit(cdb10(0x2A, lba, len(data) // BLOCK), data, **options)

    def write(self, lba, data, **options):
        return self.wait(self.begin_write(lba, data, **options)).outcome

    def begin_reserve_out(self, action, key=0, action_key=0, kind=0, flags=0):
        cdb = struct.pack(">BBBxxIx", 0x5F, action, kind, 24)
        return self.submit(cdb, struct.pack(">QQ4xB3x", key, action_key, flags))

    def reserve_out(self, *args, **options):
        return self.wait(self.begin_reserve_out(*args, **options)).outcome

    def reserve_in(self, action):
        return self.ask(cdb10(0x5E, 0, 4096, action), 4096)

    def keys(self):
        return [key for (key,) in struct.iter_unpack(">Q", self.reserve_in(0)[8:])]

    def reservation(self):
        """The holder's key and the type, or None."""
        data = self.reserve_in(1)[8:]
        return struct.unpack(">Q5xB2x", data) if data else None

    def control(self, sent, room=1):
        exchange = Exchange(self.memory, sent, [len(sent)], [room])
        return self.post(exchange, exchange.chain, CONTROL_QUEUE)

    def begin_manage(self, function, tag=0, at=(0, 0)):
        return self.control(struct.pack("<II8sQ", 0, function, address(*at), tag))

    def manage(self, *args, **options):
        return Response(self.wait(self.begin_manage(*args, **options)).answer[0])

    def offer_event_buffer(self):
        exchange = Exchange(self.memory, b"", [], [16])
        return self.post(exchange, exchange.chain, EVENT_QUEUE)

    def event(self, buffer=None):
        """Wait for an event, and return its type, target, LUN and reason."""
        return struct.unpack("<IxBxB4xI", self.wait(buffer or self.offer_event_buffer()).answer)
