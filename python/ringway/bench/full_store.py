"""Fills a store's tables, without the terabytes of writes. See docs/volume-format.md."""

import os
import struct
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from crc32c import crc32c

from ringway.bench.errors import CannotRunError
from ringway.bench.work import MIB

# The default geometry, in clusters of 1 MiB.
HEADER, TABLE_SECTORS, SECTOR_OWNERS, SECTOR_SLOTS = 3, 2048, 62, 12
GROUP = 1 + TABLE_SECTORS * SECTOR_OWNERS
SECTOR, PAGE, WORDS = 512, 4096, 128
CATALOGS = (2 * PAGE, 2 * PAGE + MIB)
OWNERS_COPY, SLOTS, SLOTS_COPY = 1, 2, 3
PARTIAL = 1 << 31
# The volumes take turns at getting this many clusters.
RUN_CLUSTERS = 4


def _first_cluster(sector: int) -> int:
    group, within = divmod(sector, TABLE_SECTORS)
    return HEADER + group * GROUP + 1 + within * SECTOR_OWNERS


def _columns(sectors: "array[int]", first: int, step: int, each: int, values: "array[int]") -> None:
    """Deal the values out, `each` to a sector, as its words `first`, `first + step` and so on."""
    for place in range(each):
        column, start = values[place::each], first + place * step
        sectors[start : start + len(column) * WORDS : WORDS] = column


class _Image:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        file.seek(CATALOGS[0])
        catalog = file.read(MIB)
        records, self._store, features = struct.unpack_from("<I8s16xQ", catalog, 12)
        self._catalog = bytearray(catalog[: 256 + 128 * records])
        count = struct.unpack_from("<I", catalog, 148)[0] if features else 0
        runs = catalog[176:256] + catalog[len(self._catalog) :][: 16 * count]
        self.runs = list(struct.iter_unpack("<QII", runs))[:count]

    def signed(self, sectors: "array[int]", first_number: int) -> memoryview:
        view = memoryview(sectors).cast("B")
        for number, at in enumerate(range(0, len(view), SECTOR), first_number):
            struct.pack_into("<8sI", view, at + 496, self._store, number)
            struct.pack_into("<I", view, at + 508, crc32c(view[at : at + 508]))
        return view

    def write(self, stretches: Iterator[tuple[int, int]], skip: int, data: memoryview) -> None:
        """Into an area, which lies in stretches of an offset and a length."""
        for offset, length in stretches:
            if not data:
                return
            if skip < length:
                self._file.seek(offset + skip)
                data = data[self._file.write(data[: length - skip]) :]
            skip = max(skip - length, 0)

    def area(self, number: int) -> Iterator[tuple[int, int]]:
        return ((at, pages * PAGE) for at, pages, area in self.runs if area == number)

    def use_slot_sectors(self, count: int) -> None:
        struct.pack_into("<I", self._catalog, 152, count)
        struct.pack_into("<I", self._catalog, 8, crc32c(self._catalog[12:]))
        for offset in CATALOGS:
            self._file.seek(offset)
            self._file.write(self._catalog)


def _fill_owners(image: _Image, first: int, volumes: int, each: int, flag: int) -> None:
    one_round = array("I", (1 + n // RUN_CLUSTERS for n in range(volumes * RUN_CLUSTERS)))
    indexes = array("I")
    for start in range(flag, flag + each, RUN_CLUSTERS):
        indexes += array("I", range(start, start + RUN_CLUSTERS)) * volumes
    sectors = array("I", bytes(SECTOR)) * -(-len(indexes) // SECTOR_OWNERS)
    _columns(sectors, 0, 2, SECTOR_OWNERS, one_round * (each // RUN_CLUSTERS))
    _columns(sectors, 1, 2, SECTOR_OWNERS, indexes)
    data = image.signed(sectors, first)
    groups = range((first + len(data) // SECTOR) // TABLE_SECTORS + 1)
    image.write((((HEADER + n * GROUP) * MIB, MIB) for n in groups), first * SECTOR, data)
    image.write(image.area(OWNERS_COPY), first * SECTOR, data)


def _fill_slots(image: _Image, first: int, clusters: int) -> None:
    keys = array("I")
    for start in map(_first_cluster, range(first, first - (-clusters // SECTOR_OWNERS))):
        keys.extend(range(start, start + SECTOR_OWNERS))
    # As many again as the log can list stay free, as in a store that is in use.
    count = (clusters + 8192) // SECTOR_SLOTS // 8 * 8
    sectors = array("I", bytes(SECTOR)) * count
    _columns(sectors, 1, 10, SECTOR_SLOTS, keys[:clusters])
    _columns(sectors, 2, 10, SECTOR_SLOTS, array("I", [1]) * clusters)
    data = image.signed(sectors, 1 << 30)
    for area in (SLOTS, SLOTS_COPY):
        image.write(image.area(area), 0, data)
    image.use_slot_sectors(count)


def fill(path: Path, volumes: int, clusters_each: int, *, partly: bool) -> None:
    """Give a new store's first volumes all their clusters, a multiple of RUN_CLUSTERS.

    With `partly`, only the first part of each cluster is valid.
    """
    with path.open("r+b") as file:
        image = _Image(file)
        if partly and not image.runs:
            raise CannotRunError("its format has no clusters that are partly written")
        taken = max((at + pages * PAGE for at, pages, _ in image.runs), default=0)
        first = taken // MIB // SECTOR_OWNERS + 1
        _fill_owners(image, first, volumes, clusters_each, PARTIAL * partly)
        if partly:
            _fill_slots(image, first, volumes * clusters_each)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
