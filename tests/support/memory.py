"""Guest memory that a back end can map."""

import mmap
import os

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
# Rings are named by the front end's own addresses. These differ from guest addresses, so that a
# back end that mixes the two up fails.
USER_BASE = 0x7000_0000_0000


class Region:
    """`size` bytes at guest address `start`, kept `offset` bytes into a memory file."""

    def __init__(self, start, size, offset=0, huge=False):
        self.start, self.size, self.offset = start, size, offset
        self.end = start + size
        self.free = start
        self.fd = os.memfd_create("guest", os.MFD_CLOEXEC | (os.MFD_HUGETLB if huge else 0))
        os.ftruncate(self.fd, offset + size)
        self.bytes = mmap.mmap(self.fd, size, offset=offset)
        self.words = memoryview(self.bytes).cast("H")

    def close(self):
        self.words.release()
        self.bytes.close()
        os.close(self.fd)


class GuestMemory:
    """Regions, addressed as the guest does. Pages cost nothing until they are touched."""

    def __init__(self, *regions):
        self.regions = list(regions) or [Region(0, 16 * MIB), Region(4 * GIB, 256 * MIB, 2 * MIB)]

    def alloc(self, size, align=16, region=-1):
        """Reserve bytes, for good, and return their address."""
        home = self.regions[region]
        address = -(-home.free // align) * align
        home.free = address + size
        assert home.free <= home.end, "the test ran out of guest memory"
        return address

    def _find(self, address):
        (region,) = (r for r in self.regions if r.start <= address < r.end)
        return region, address - region.start

    def _pieces(self, address, size):
        done = 0
        while done < size:
            region, at = self._find(address + done)
            length = min(size - done, region.size - at)
            yield region.bytes, slice(at, at + length), slice(done, done + length)
            done += length

    def read(self, address, size):
        return b"".join(mapping[there] for mapping, there, _ in self._pieces(address, size))

    def write(self, address, data):
        for mapping, there, here in self._pieces(address, len(data)):
            mapping[there] = data[here]

    def load16(self, address):
        """Read an index or flags in one access, since the back end may be writing it."""
        region, at = self._find(address)
        return region.words[at // 2]

    def store16(self, address, value):
        region, at = self._find(address)
        region.words[at // 2] = value & 0xFFFF

    def close(self):
        for region in self.regions:
            region.close()
