"""virtio-blk requests (virtio 1.2, section 5.2) on top of the front end."""

import os
import struct
from collections import namedtuple
from enum import IntEnum, IntFlag

from support.frontend import Frontend
from support.rings import WRITE, Descriptor
from support.vhost_user import Feature, Protocol

SECTOR = 512
OK, IOERR, UNSUPP = 0, 1, 2
UNMAP = 1
# What a device-writable byte holds until the device writes it.
UNTOUCHED = b"\xa5"
GUARD = b"guard!"


class Op(IntEnum):
    READ = 0
    WRITE = 1
    FLUSH = 4
    GET_ID = 8
    DISCARD = 11
    WRITE_ZEROES = 13


class BlkFeature(IntFlag):
    SIZE_MAX = 1 << 1
    SEG_MAX = 1 << 2
    RO = 1 << 5
    BLK_SIZE = 1 << 6
    FLUSH = 1 << 9
    TOPOLOGY = 1 << 10
    CONFIG_WCE = 1 << 11
    MQ = 1 << 12
    DISCARD = 1 << 13
    WRITE_ZEROES = 1 << 14


CONFIG = struct.Struct("<QII4xIBBHIBxH5IB3x")
Config = namedtuple(
    "Config",
    "capacity size_max seg_max blk_size physical_block_exp alignment_offset min_io_size "
    "opt_io_size writeback num_queues max_discard_sectors max_discard_seg "
    "discard_sector_alignment max_write_zeroes_sectors max_write_zeroes_seg write_zeroes_may_unmap",
)


def header(op, sector=0):
    return struct.pack("<IIQ", op, 0, sector)


def extent(sector, sectors, flags=0):
    """The payload of a discard or a write-zeroes."""
    return struct.pack("<QII", sector, sectors, flags)


class Request:
    """A request laid out in guest memory, with `chain` ready to post or to tamper with.

    The device reads the header and `payload`, then writes `read` bytes and the status. `out_sizes`
    and `in_sizes` cut those two streams into descriptors. Each buffer starts `skew` bytes into a
    page, but `data_at` places the descriptor after the header.
    """

    def __init__(
        self,
        memory,
        op,
        sector=0,
        payload=b"",
        read=0,
        *,
        out_sizes=None,
        in_sizes=None,
        skew=0,
        data_at=None,
    ):
        self.memory = memory
        self.done = False
        self.status = self.data = self.used_length = None
        self.chain = []
        self._guards = []
        self._placing = skew, data_at
        if out_sizes is None:
            out_sizes = [16, len(payload)] if payload else [16]
        if in_sizes is None:
            in_sizes = [read, 1] if read else [1]
        self._lay_out(header(op, sector) + payload, out_sizes, 0)
        self._lay_out(UNTOUCHED * (read + 1), in_sizes, WRITE)
        self._written = [(entry.address, entry.length) for entry in self.chain[len(out_sizes) :]]

    def _lay_out(self, stream, sizes, flags):
        assert sum(sizes) == len(stream)
        skew, data_at = self._placing
        done = 0
        for size in sizes:
            if data_at is not None and len(self.chain) == 1:
                address = data_at
            else:
                align = 4096 if size >= SECTOR else 16
                address = self.memory.alloc(skew + size + len(GUARD), align) + skew
                self.memory.write(address + size, GUARD)
                self._guards.append(address + size)
            self.memory.write(address, stream[done : done + size])
            self.chain.append(Descriptor(address, size, flags))
            done += size

    def written(self):
        """What the device-writable buffers hold now."""
        return b"".join(self.memory.read(*buffer) for buffer in self._written)

    def complete(self, used_length):
        overrun = [at for at in self._guards if self.memory.read(at, len(GUARD)) != GUARD]
        assert not overrun, "the device wrote past the end of a buffer"
        stream = self.written()
        self.data, self.status = stream[:-1], stream[-1]
        self.done, self.used_length = True, used_length


class Disk(Frontend):
    """A virtio-blk driver. It accepts every feature that it knows, except those in `without`."""

    def __init__(self, path, *, without=0, **options):
        known = sum(BlkFeature) | sum(Feature) - Feature.RING_PACKED.value
        super().__init__(path, known & ~int(without), **options)

    def connect(self):
        first = self.offered is None
        super().connect()
        # QEMU reads the configuration when it creates the device, and not after a reconnect.
        if first and self.protocol & Protocol.CONFIG:
            self.geometry()

    def geometry(self):
        return Config(*CONFIG.unpack(self.config(0, CONFIG.size)))

    def prepare(self, *args, **layout):
        return Request(self.memory, *args, **layout)

    def send(self, request, *, queue=0, indirect=False, notify=True):
        chain = [self.rings[queue].indirect(request.chain)] if indirect else request.chain
        return self.post(request, chain, queue, notify)

    def submit(self, *args, queue=0, indirect=False, notify=True, **layout):
        """Post a request, given as for Request, and do not wait for it."""
        request = self.prepare(*args, **layout)
        return self.send(request, queue=queue, indirect=indirect, notify=notify)

    def run(self, *args, **options):
        return self.wait(self.submit(*args, **options))

    def finish(self, requests):
        """Wait for requests, which must all succeed."""
        assert [self.wait(request).status for request in requests] == [OK] * len(requests)

    def read(self, sector, size, **options):
        request = self.run(Op.READ, sector, read=size, **options)
        assert (request.status, request.used_length) == (OK, size + 1)
        return request.data

    def write(self, sector, data, **options):
        request = self.run(Op.WRITE, sector, data, **options)
        assert (request.status, request.used_length) == (OK, 1)

    def flush(self, **options):
        self.finish([self.submit(Op.FLUSH, **options)])

    def verify(self, sector=0, size=4096, **options):
        """Write new data, and read it back."""
        data = os.urandom(size)
        self.write(sector, data, **options)
        assert self.read(sector, size, **options) == data
