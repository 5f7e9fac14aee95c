"""Reads the metadata of SPDK's blobstore, versions 1 to 3. None of it is trusted.

A superblock is followed by three bitmaps and by an area of 4 KiB pages, each with a CRC-32C. A blob
is a chain of pages, and the first is the one that its id names. They hold descriptors: flags,
attributes, and which cluster of the device has each of the blob's. That map is either in the chain,
as runs, or in extent pages of 512 entries that the chain lists.

Only a clean stop writes the bitmaps, and they have no checksum. So the blobs are found by a scan of
all pages, as SPDK does after a crash, and a clean store's bitmap must agree with that.
"""

import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from crc32c import crc32c

from ringway.errors import RefusedError
from ringway.images.ranges import PIECE_BYTES, runs_of_data
from ringway.spdk.sources import Source
from ringway.units import GIB

PAGE = 4096
ENTRIES = 512
STORE_CLUSTERS_MAX = 1 << 28
BLOB_CLUSTERS_MAX = 1 << 26
BLOBS_MAX = 1 << 16

_SUPER = struct.Struct("<8sIIIQI4xI4xIII16sIIQII")
_PAGE_HEAD = struct.Struct("<QI4x")
_PAGE_TAIL = struct.Struct("<II")
_DESCRIPTOR = struct.Struct("<BI")
_NO_PAGE = 0xFFFFFFFF
_ID_BIT = 1 << 32
_THIN, _EXTERNAL, _KNOWN_FLAGS = 1, 8, 15
_BITMAP_OF_IDS = 2


class _Type(IntEnum):
    RUNS = 1
    ATTRIBUTE = 2
    FLAGS = 3
    OWN_ATTRIBUTE = 4
    TABLE = 5
    EXTENT_PAGE = 6


class StoreError(RefusedError):
    """The source is no store, is damaged, or has what this reader does not know."""


class _Super(NamedTuple):
    signature: bytes
    version: int
    length: int
    is_clean: int
    super_blob: int
    cluster_bytes: int
    page_bitmap_pages: int
    cluster_bitmap_pages: int
    first_page: int
    page_count: int
    type: bytes
    id_bitmap_start: int
    id_bitmap_pages: int
    size: int
    block_size: int
    page_stride: int


@dataclass
class Blob:
    """`own_attributes` are the blobstore's, and `attributes` its user's."""

    id: int
    cluster_count: int = 0
    is_thin: bool = False
    is_read_only: bool = False
    is_external_clone: bool = False
    attributes: dict[bytes, bytes] = field(default_factory=dict)
    own_attributes: dict[bytes, bytes] = field(default_factory=dict)
    #: The device's clusters, or 0 for none, in stretches of ENTRIES. Empty ones are left out.
    stretches: dict[int, "array[int]"] = field(default_factory=dict)

    def cluster(self, index: int) -> int:
        stretch = self.stretches.get(index // ENTRIES)
        return stretch[index % ENTRIES] if stretch else 0

    def clusters(self) -> Iterator[tuple[int, int]]:
        """Each index that it has a cluster for, with that cluster, in order."""
        for number, stretch in sorted(self.stretches.items()):
            for index, cluster in enumerate(stretch, number * ENTRIES):
                if cluster:
                    yield index, cluster


def _is_whole(page: bytes) -> bool:
    return bool(crc32c(page[:-4]) == int.from_bytes(page[-4:], "little"))


class Blobstore:
    """Raises StoreError. `blobs` are by their ids."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._super = head = self._read_super()
        self.cluster_bytes, self.block_size = head.cluster_bytes, head.block_size
        self.is_clean = bool(head.is_clean and head.id_bitmap_pages)
        self.type, self.super_blob = head.type.rstrip(b"\0"), head.super_blob
        self.cluster_count = head.size // head.cluster_bytes
        metadata_bytes = (head.first_page + head.page_count) * head.page_stride
        self._first_cluster = -(-metadata_bytes // head.cluster_bytes)
        # What bounds the work on a hostile store: pages and clusters are hardly ever shared.
        self._pages_left, self._runs_left = 2 * head.page_count, 2 * self.cluster_count
        self.blobs = {_ID_BIT | page: self._read_blob(page) for page in self._first_pages()}

    def damaged(self, what: str) -> StoreError:
        return StoreError(f"{self._source.name} has a damaged SPDK store: {what}")

    def _unknown(self, what: str) -> StoreError:
        return StoreError(f"{self._source.name} has an SPDK store that Ringway cannot read: {what}")

    def _read(self, offset: int, count: int) -> bytes:
        self._source.read(view := memoryview(bytearray(count)), offset)
        return bytes(view)

    def _read_super(self) -> _Super:
        page = self._read(0, PAGE) if self._source.size >= PAGE else b""
        if not page.startswith(b"SPDKBLOB"):
            raise StoreError(
                f"{self._source.name} does not begin with an SPDK volume store; for one on a part "
                "of a split or on a stripe, make that bdev and give --bdev"
            )
        if not _is_whole(page):
            raise self.damaged("its superblock has a wrong checksum")
        head = _Super._make(_SUPER.unpack_from(page))
        if not 1 <= head.version <= 3:
            raise self._unknown(f"its version is {head.version}, and 3 is the newest known")
        # Older versions of SPDK left these as zeros.
        head = head._replace(
            size=head.size or self._source.size,
            block_size=head.block_size or PAGE,
            page_stride=head.page_stride or PAGE,
        )
        if head.size > self._source.size:
            raise self.damaged(f"it had {head.size} bytes, and {self._source.size} are there")
        if head.block_size not in (512, 1024, 2048, 4096):
            raise self._unknown(
                f"its blocks have {head.block_size} bytes; 512 to 4096 can be served"
            )
        if (
            head.page_stride % PAGE
            or head.page_stride > PIECE_BYTES
            or head.cluster_bytes % PAGE
            or not head.page_stride <= head.cluster_bytes <= 2 * GIB
            or not head.first_page
            or (head.first_page + head.page_count) * head.page_stride > head.size
            or head.id_bitmap_start + head.id_bitmap_pages > head.first_page
        ):
            raise self.damaged("its superblock gives an impossible layout")
        if head.size // head.cluster_bytes > STORE_CLUSTERS_MAX:
            raise self._unknown(f"it has over {STORE_CLUSTERS_MAX} clusters, which is the limit")
        return head

    def _written_pages(self) -> Iterator[tuple[int, bytes]]:
        """Those that are not all zeros, with their numbers."""
        stride, count = self._super.page_stride, self._super.page_count
        buffer = memoryview(bytearray(PIECE_BYTES))
        for first in range(0, count, PIECE_BYTES // stride):
            view = buffer[: min(PIECE_BYTES // stride, count - first) * stride]
            self._source.read(view, (self._super.first_page + first) * stride)
            for start, end in runs_of_data(view, stride):
                for at in range(start, end, stride):
                    if any(page := bytes(view[at : at + PAGE])):
                        yield first + at // stride, page

    def _first_pages(self) -> list[int]:
        found = []
        for number, page in self._written_pages():
            if _is_whole(page):
                found += [number] if _PAGE_HEAD.unpack_from(page) == (_ID_BIT | number, 0) else []
            elif not self.is_clean:
                raise self.damaged(
                    f"metadata page {number} has a wrong checksum, and may have been a volume's; "
                    "SPDK gives such a page up, so start it, check its volumes, and stop it cleanly"
                )
            if len(found) > BLOBS_MAX:
                raise self._unknown(f"it has over {BLOBS_MAX} volumes, which is the limit")
        if self.is_clean:
            self._check_bitmap(found)
        return found

    def _check_bitmap(self, found: list[int]) -> None:
        head = self._super
        length = -(-head.page_count // 8)
        if _DESCRIPTOR.size + length > head.id_bitmap_pages * head.page_stride:
            raise self.damaged("its list of volumes is too short")
        data = self._read(head.id_bitmap_start * head.page_stride, _DESCRIPTOR.size + length)
        if data[0] != _BITMAP_OF_IDS:
            raise self.damaged("its list of volumes is missing")
        difference = bytearray(data[_DESCRIPTOR.size :])
        for number in found:
            difference[number // 8] ^= 1 << number % 8
        if bits := int.from_bytes(difference, "little") & ((1 << head.page_count) - 1):
            raise self.damaged(
                f"metadata page {bits.bit_length() - 1} is unreadable, or is not what the list of "
                "volumes says"
            )

    def _page(self, number: int) -> bytes:
        self._pages_left -= 1
        if number >= self._super.page_count or self._pages_left < 0:
            raise self.damaged(f"it refers to metadata page {number}, which cannot be")
        page = self._read((self._super.first_page + number) * self._super.page_stride, PAGE)
        if not _is_whole(page):
            raise self.damaged(f"metadata page {number} has a wrong checksum")
        return page

    def _descriptors(self, number: int, page: bytes) -> Iterator[tuple[int, bytes]]:
        at, end = _PAGE_HEAD.size, PAGE - _PAGE_TAIL.size
        while at + _DESCRIPTOR.size <= end:
            kind, length = _DESCRIPTOR.unpack_from(page, at)
            if not kind and not length:
                return
            at += _DESCRIPTOR.size + length
            if at > end:
                raise self.damaged(f"a descriptor overruns metadata page {number}")
            yield kind, page[at - length : at]

    def _chain(self, first: int) -> Iterator[tuple[int, bytes]]:
        number, sequence = first, 0
        while number != _NO_PAGE:
            page = self._page(number)
            if _PAGE_HEAD.unpack_from(page) != (_ID_BIT | first, sequence):
                raise self.damaged(f"metadata page {number} does not continue page {first}")
            yield from self._descriptors(number, page)
            number, sequence = _PAGE_TAIL.unpack_from(page, PAGE - _PAGE_TAIL.size)[0], sequence + 1

    def _read_blob(self, first: int) -> Blob:
        blob = Blob(_ID_BIT | first)
        table: list[tuple[int, ...]] = []
        sizes, has_runs = set(), False
        try:
            # SPDK skips a descriptor that it does not know. One that matters comes with a flag.
            for kind, body in self._chain(first):
                if kind == _Type.FLAGS:
                    self._take_flags(blob, body)
                elif kind in (_Type.ATTRIBUTE, _Type.OWN_ATTRIBUTE):
                    lengths = struct.unpack_from("<HH", body)
                    name, value = struct.unpack("4x{}s{}s".format(*lengths), body)
                    (blob.attributes if kind == _Type.ATTRIBUTE else blob.own_attributes)[name] = (
                        value
                    )
                elif kind == _Type.RUNS:
                    has_runs = True
                    self._take_runs(blob, body)
                elif kind == _Type.TABLE:
                    sizes.add(struct.unpack_from("<Q", body)[0])
                    table += struct.iter_unpack("<II", body[8:])
            if len(sizes) + has_runs > 1:
                raise self.damaged(f"the blob at metadata page {first} has two sizes")
            if sizes:
                self._resize(blob, sizes.pop())
                self._take_table(blob, table)
        except struct.error as error:
            raise self.damaged(
                f"the blob at metadata page {first} has a descriptor of a wrong length"
            ) from error
        return blob

    def _take_flags(self, blob: Blob, body: bytes) -> None:
        needed, read_only, _ = struct.unpack("<QQQ", body)
        if needed & ~_KNOWN_FLAGS:
            raise self._unknown(f"a volume needs the features {needed & ~_KNOWN_FLAGS:#x}")
        blob.is_thin, blob.is_external_clone = bool(needed & _THIN), bool(needed & _EXTERNAL)
        blob.is_read_only = bool(read_only)

    def _resize(self, blob: Blob, count: int) -> None:
        if count > BLOB_CLUSTERS_MAX:
            raise self._unknown(f"a volume has {count} clusters; the limit is {BLOB_CLUSTERS_MAX}")
        blob.cluster_count = count

    def _check_cluster(self, blob: Blob, cluster: int) -> None:
        if not self._first_cluster <= cluster < self.cluster_count:
            raise self.damaged(
                f"the blob at metadata page {blob.id - _ID_BIT} has cluster {cluster}, which is "
                "outside the store's data"
            )

    def _take_runs(self, blob: Blob, body: bytes) -> None:
        for first, count in struct.iter_unpack("<II", body):
            start = blob.cluster_count
            self._resize(blob, start + count)
            if not first or not count:
                continue
            self._check_cluster(blob, first)
            self._check_cluster(blob, first + count - 1)
            self._runs_left -= count
            if self._runs_left < 0:
                raise self.damaged("its volumes have more clusters than it has")
            for index, cluster in enumerate(range(first, first + count), start):
                if index // ENTRIES not in blob.stretches:
                    blob.stretches[index // ENTRIES] = array("I", [0] * ENTRIES)
                blob.stretches[index // ENTRIES][index % ENTRIES] = cluster

    def _take_table(self, blob: Blob, table: list[tuple[int, ...]]) -> None:
        start = 0
        for number, count in table:
            if number and count != 1:
                raise self.damaged(f"metadata page {number} is listed as {count} pages")
            if number and start < blob.cluster_count:
                clusters = self._extent_page(blob, number, start)
                blob.stretches[start // ENTRIES] = array(
                    "I", clusters + (0,) * (ENTRIES - len(clusters))
                )
                # A resize writes the last page first, and after a crash SPDK goes by that.
                if start + ENTRIES >= blob.cluster_count:
                    self._resize(blob, start + len(clusters))
            start += count * ENTRIES
        if start < blob.cluster_count:
            raise self.damaged(f"the map at metadata page {blob.id - _ID_BIT} ends early")

    def _extent_page(self, blob: Blob, number: int, start: int) -> tuple[int, ...]:
        kind, body = next(self._descriptors(number, self._page(number)), (0, b""))
        words = struct.unpack(f"<{len(body) // 4}I", body)
        if kind != _Type.EXTENT_PAGE or not 1 < len(words) <= 1 + ENTRIES or words[0] != start:
            raise self.damaged(f"metadata page {number} is not the map that it should be")
        for cluster in filter(None, words[1:]):
            self._check_cluster(blob, cluster)
        return words[1:]
