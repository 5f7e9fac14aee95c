"""A guest that writes at random, and knows what its disk must hold."""

import random

from support.blk import OK, SECTOR, UNMAP, Op, extent
from support.memory import KIB
from support.waiting import wait_until

LANES = 4
PIECE = 1024 * KIB


class Scribe:
    """It never blocks: turn() goes on where it can. Requests in flight together do not overlap."""

    def __init__(self, disk, contents=None, flushes=True, seed=None):
        self.disk, self.flushes, self.zeroes = disk, flushes, True
        self.size = disk.geometry().capacity * SECTOR
        self.contents = bytearray(contents or self.size)
        self.rounds = 0
        self._random = random.Random(seed or self.size)
        self._batch = []
        self._memory = disk.memory.regions[-1]
        self._mark = self._memory.free

    def _request(self, lane):
        pick, lane_bytes = self._random, self.size // LANES
        length = min(pick.choice([512, 4 * KIB, 4 * KIB, 70 * KIB, 200 * KIB]), lane_bytes)
        offset = lane * lane_bytes + pick.randrange(0, lane_bytes - length + 1, SECTOR)
        sector, kind = offset // SECTOR, pick.random()
        if kind < 0.2:
            return self.disk.submit(Op.READ, sector, read=length), offset, None
        if kind < 0.25 and self.flushes:
            return self.disk.submit(Op.FLUSH), 0, b""
        if kind < 0.35 and self.zeroes:
            payload = extent(sector, length // SECTOR, pick.choice([0, UNMAP]))
            return self.disk.submit(Op.WRITE_ZEROES, payload=payload), offset, bytes(length)
        data = pick.randbytes(length)
        return self.disk.submit(Op.WRITE, sector, data), offset, data

    def is_idle(self):
        if not all(self.disk.is_done(request) for request, _, _ in self._batch):
            return False
        for request, offset, data in self._batch:
            assert request.status == OK
            if data is None:
                assert request.data == self.contents[offset : offset + len(request.data)]
            else:
                self.contents[offset : offset + len(data)] = data
        self.rounds += bool(self._batch)
        self._batch, self._memory.free = [], self._mark
        return True

    def turn(self):
        if self.is_idle():
            self._batch = [self._request(lane) for lane in range(LANES)]

    def until(self, condition, what):
        return wait_until(lambda: self.turn() or condition(), what)

    def work(self, rounds=10):
        goal = self.rounds + rounds
        self.until(lambda: self.rounds >= goal, "the guest's requests")

    def fill(self):
        wait_until(self.is_idle, "the guest's requests")
        for offset in range(0, self.size, PIECE):
            self.contents[offset : offset + PIECE] = data = self._random.randbytes(PIECE)
            self.disk.write(offset // SECTOR, data)
            self.is_idle()

    def verify(self):
        wait_until(self.is_idle, "the guest's requests")
        for offset in range(0, self.size, PIECE):
            expected = self.contents[offset : offset + PIECE]
            is_right = self.disk.read(offset // SECTOR, len(expected)) == expected
            assert is_right, f"the data from byte {offset} on is wrong"
            self.is_idle()
