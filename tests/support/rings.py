"""The driver's side of split and packed virtqueues (virtio 1.2, sections 2.7 and 2.8).

Nothing here checks what is posted, so a test can lay descriptors out in any way, right or wrong.
What comes back is checked.
"""

import os
import struct
import threading
from dataclasses import dataclass

NEXT, WRITE, INDIRECT = 1, 2, 4
AVAIL, USED = 1 << 7, 1 << 15
EVENTS_ON, EVENTS_OFF, EVENTS_AT = 0, 1, 2
DESCRIPTOR = struct.Struct("<QIHH")
_FENCE = threading.Lock()


@dataclass
class Descriptor:
    """NEXT is added when a chain is written.

    On a split ring, `link` replaces the natural successor: it is a position in the chain, or
    beyond the chain's length a raw index.
    """

    address: int
    length: int
    flags: int = 0
    link: int | None = None


def _fence():
    """Order an earlier store before a later load: taking a lock is an atomic operation."""
    with _FENCE:
        pass


def _passed(event, new, old):
    """Tell whether an index went past `event` on its way from `old` to `new`."""
    return (new - event - 1) & 0xFFFF < (new - old) & 0xFFFF


class Ring:
    """What both layouts share. `base` is the position as SET_VRING_BASE gives it."""

    def __init__(self, memory, size, event_idx):
        self.memory, self.size, self.event_idx = memory, size, event_idx
        self.kick_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.call_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.kicks = 0
        self.outstanding = {}

    def _alloc(self, size):
        return self.memory.alloc(size, align=64, region=0)

    def indirect(self, chain, address=None):
        """Write a table, at `address` if given, and return the descriptor that points to it."""
        table = b"".join(self._table(chain))
        if address is None:
            address = self.memory.alloc(len(table))
        self.memory.write(address, table)
        return Descriptor(address, len(table), INDIRECT)

    def kick(self):
        self.kicks += 1
        os.eventfd_write(self.kick_fd, 1)

    def notify(self):
        """Kick if the device asks for it."""
        _fence()
        if self._wants_kick():
            self.kick()

    def interrupts(self):
        """Count the interrupts since the last call."""
        try:
            return os.eventfd_read(self.call_fd)
        except BlockingIOError:
            return 0

    def _retire(self, buffer_id):
        assert buffer_id in self.outstanding, f"buffer {buffer_id} is used but was not outstanding"
        return self.outstanding.pop(buffer_id)

    def close(self):
        os.close(self.kick_fd)
        os.close(self.call_fd)


class SplitRing(Ring):
    def __init__(self, memory, size, event_idx, base=0):
        super().__init__(memory, size, event_idx)
        self.descriptors = self._alloc(16 * size)
        self.driver_area = self._alloc(6 + 2 * size)
        self.device_area = self._alloc(6 + 8 * size)
        self.base = self.next_avail = self.next_used = self._notified = base
        self._free = list(range(size))
        memory.store16(self.driver_area + 2, base)
        memory.store16(self.device_area + 2, base)
        memory.store16(self.device_area + 4 + 8 * size, base)

    @property
    def room(self):
        return len(self._free)

    def _table(self, chain, slots=None):
        slots = slots or range(len(chain))
        for position, entry in enumerate(chain):
            if entry.link is not None:
                more, link = NEXT, slots[entry.link] if entry.link < len(chain) else entry.link
            elif position + 1 < len(chain):
                more, link = NEXT, slots[position + 1]
            else:
                more, link = 0, 0
            yield DESCRIPTOR.pack(entry.address, entry.length, entry.flags | more, link)

    def post(self, chain):
        """Make a chain available, and return its id."""
        assert len(chain) <= self.room, "the test overfilled the ring"
        slots, self._free = self._free[: len(chain)], self._free[len(chain) :]
        for slot, entry in zip(slots, self._table(chain, slots), strict=True):
            self.memory.write(self.descriptors + 16 * slot, entry)
        self.outstanding[slots[0]] = slots
        self.publish(slots[0])
        return slots[0]

    def publish(self, head, step=1):
        self.memory.store16(self.driver_area + 4 + 2 * (self.next_avail % self.size), head)
        self.next_avail = (self.next_avail + step) & 0xFFFF
        self.memory.store16(self.driver_area + 2, self.next_avail)

    def _wants_kick(self):
        old, self._notified = self._notified, self.next_avail
        if self.event_idx:
            event = self.memory.load16(self.device_area + 4 + 8 * self.size)
            return _passed(event, self.next_avail, old)
        return not self.memory.load16(self.device_area) & 1

    def reap(self):
        """Yield the id and the written length of each used buffer."""
        while self.next_used != self.memory.load16(self.device_area + 2):
            entry = self.memory.read(self.device_area + 4 + 8 * (self.next_used % self.size), 8)
            buffer_id, length = struct.unpack("<II", entry)
            self.next_used = (self.next_used + 1) & 0xFFFF
            self._free += self._retire(buffer_id)
            yield buffer_id, length

    def ask_interrupt(self, skip=0):
        """Ask for an interrupt; with EVENT_IDX, only after `skip` buffers have passed."""
        if self.event_idx:
            self.memory.store16(self.driver_area + 4 + 2 * self.size, self.next_used + skip)
        else:
            self.memory.store16(self.driver_area, 0)
        _fence()

    def refuse_interrupts(self):
        if self.event_idx:
            self.ask_interrupt(skip=0x7FFF)
        else:
            self.memory.store16(self.driver_area, 1)

    def position(self):
        """What GET_VRING_BASE must answer once all that was posted is used."""
        return self.next_avail

    def lose_back_end(self):
        """Do as QEMU does when GET_VRING_BASE cannot be asked: go back to the used index."""
        self.base = self.memory.load16(self.device_area + 2)


class PackedRing(Ring):
    """Positions count descriptors from the start of time; index and wrap counter follow."""

    def __init__(self, memory, size, event_idx, base=0):
        super().__init__(memory, size, event_idx)
        self.descriptors = self._alloc(16 * size)
        self.driver_area = self._alloc(4)
        self.device_area = self._alloc(4)
        self.next_avail = self.next_used = self._notified = base
        self.base = self.position() * 0x10001
        self._free = list(range(size))
        for past in range(max(base - size, 0), base):
            memory.store16(self._slot(past) + 14, AVAIL | USED if self._wrap(past) else 0)

    @property
    def room(self):
        return self.size - (self.next_avail - self.next_used)

    def _slot(self, position):
        return self.descriptors + 16 * (position % self.size)

    def _wrap(self, position):
        return position // self.size % 2 == 0

    def _encode(self, position):
        return position % self.size | self._wrap(position) << 15

    def _table(self, chain):
        return (DESCRIPTOR.pack(entry.address, entry.length, 0, entry.flags) for entry in chain)

    def post(self, chain):
        """Make a chain available, and return its id."""
        assert len(chain) <= self.room, "the test overfilled the ring"
        buffer_id = self._free.pop(0)
        # Backwards, because the first descriptor's flags hand the whole chain over.
        for offset, entry in reversed(list(enumerate(chain))):
            position, last = self.next_avail + offset, offset + 1 == len(chain)
            # Only the last descriptor's id counts.
            fields = DESCRIPTOR.pack(entry.address, entry.length, buffer_id if last else 0xFFFF, 0)
            flags = entry.flags | (0 if last else NEXT) | (AVAIL if self._wrap(position) else USED)
            self.memory.write(self._slot(position), fields[:14])
            self.memory.store16(self._slot(position) + 14, flags)
        self.next_avail += len(chain)
        self.outstanding[buffer_id] = len(chain)
        return buffer_id

    def _wants_kick(self):
        old, self._notified = self._notified, self.next_avail
        mode = self.memory.load16(self.device_area + 2)
        if mode != EVENTS_AT:
            return mode == EVENTS_ON
        assert self.event_idx, "the device named a descriptor to kick at, without EVENT_IDX"
        event = self.memory.load16(self.device_area)
        return any(self._encode(position) == event for position in range(old, self.next_avail))

    def reap(self):
        """Yield the id and the written length of each used buffer."""
        while True:
            slot = self._slot(self.next_used)
            marks = self.memory.load16(slot + 14) & (AVAIL | USED)
            if marks != (AVAIL | USED if self._wrap(self.next_used) else 0):
                return
            _, length, buffer_id, flags = DESCRIPTOR.unpack(self.memory.read(slot, 16))
            self.next_used += self._retire(buffer_id)
            self._free.append(buffer_id)
            # The length means nothing without WRITE (section 2.8.3).
            yield buffer_id, length if flags & WRITE else 0

    def ask_interrupt(self, skip=0):
        """Ask for an interrupt; with EVENT_IDX, only after `skip` descriptors have passed."""
        self.memory.store16(self.driver_area, self._encode(self.next_used + skip))
        self.memory.store16(self.driver_area + 2, EVENTS_AT if self.event_idx else EVENTS_ON)
        _fence()

    def refuse_interrupts(self):
        self.memory.store16(self.driver_area + 2, EVENTS_OFF)

    def position(self):
        """The low half of what GET_VRING_BASE must answer once all that was posted is used."""
        return self._encode(self.next_avail)

    def lose_back_end(self):
        """QEMU cannot tell where a packed ring stands, and repeats the last base that it knew."""
