"""The layout of a qcow2 export, which is written and read from front to back.

qemu-img can do neither through a pipe. A file has, each from the start of a cluster:

1. The qcow2 header. An extension holds the manifest, as JSON.
2. The index: for each run, its start and its end, with the start's lowest bit set if it is zeros.
3. The L1 table, the refcount table and blocks, and the L2 tables.
4. The data of the runs, in order.
5. The checksum of all but the header's cluster.

To QEMU, 2 and 5 are free space. An import reads only the manifest, the index and the data, and the
checksum tells it that the tables still agree with them. docs/backup.md has the fields.
"""

import json
import struct
import sys
import uuid
import zlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from ringway.images.formats import ImageError
from ringway.images.ranges import Range, merged, narrowed, total, widened, without
from ringway.images.streams import Stream
from ringway.labels import parse_labels
from ringway.units import MIB, round_up

VERSION = 1
RUNS_MAX = 1 << 22
FULL_CLUSTER_BITS, DELTA_CLUSTER_BITS, CLUSTER_BITS_MAX = 16, 14, 21
CHECKSUM = struct.Struct(">8sQ")
CHECKSUM_MAGIC = b"RINGWAYB"

_HEADER = struct.Struct(">4sIQIIQIIQQIIQQQQII")
_AUTOCLEAR_OFFSET = 88
_EXTENSION = struct.Struct(">II")
_RUN = struct.Struct(">QQ")
_MANIFEST_EXTENSION, _BACKING_FORMAT_EXTENSION = 0x52574159, 0xE2792ACA
# An "autoclear" feature: a program that does not know it clears it before it writes to the image.
_UNTOUCHED = 1 << 63
_COPIED, _ZEROS = 1 << 63, 1
_REFCOUNT_ORDER = 4
# What QEMU opens, of the L1 table and of the refcount table.
_TABLE_BYTES_MAX = 8 * MIB


class Manifest(NamedTuple):
    """`image_id` is None unless it is a snapshot's, and `base_id` unless it is a delta."""

    name: str
    image_id: str | None
    base_id: str | None
    size: int
    block_size: int
    cluster_bits: int = 0
    run_count: int = 0
    data_offset: int = 0
    version: int = VERSION
    #: 1 if it is of an encrypted volume. It is written only then.
    encrypted: int = 0
    #: As format_labels writes them, if there are any.
    labels: str = ""

    @property
    def cluster(self) -> int:
        return 1 << self.cluster_bits

    def encoded(self) -> bytes:
        optional = ("encrypted", "labels")
        fields = {
            key: value for key, value in self._asdict().items() if value or key not in optional
        }
        return json.dumps(fields).encode()


def checksum_of(data: bytes | memoryview, position: int) -> int:
    """A file's checksum is the sum of its pieces', so threads can share the work."""
    return zlib.crc32(data, position // 512 % (1 << 32))


def _count(count: int, unit: int) -> int:
    return -(-count // unit)


def _big_endian(numbers: "array[int]") -> bytes:
    if sys.byteorder == "little":
        numbers.byteswap()
    return numbers.tobytes()


def _extension(kind: int, data: bytes) -> bytes:
    return _EXTENSION.pack(kind, len(data)) + data + bytes(-len(data) % 8)


class Layout:
    """Where everything goes, for these stretches of data and, in a delta, of zeros.

    `data` is those widened to whole clusters, so the last may end beyond the disk.
    """

    def __init__(self, manifest: Manifest, data: list[Range], zeros: list[Range]) -> None:
        first = DELTA_CLUSTER_BITS if manifest.base_id else FULL_CLUSTER_BITS
        for bits in range(first, CLUSTER_BITS_MAX + 1):
            if self._plan(manifest._replace(cluster_bits=bits), data, zeros):
                return
        raise ImageError("is too large or too scattered for qcow2; export it as raw")

    def _plan(self, manifest: Manifest, data: list[Range], zeros: list[Range]) -> bool:
        cluster = manifest.cluster
        whole = narrowed(zeros, cluster)
        self.data = widened([*data, *without(zeros, whole)], cluster)
        self._runs = sorted([*self.data, *((start | _ZEROS, end) for start, end in whole)])
        self._table_span = cluster // 8 * cluster
        spans = widened([*self.data, *whole], self._table_span)
        self._l1_size = _count(manifest.size, self._table_span)
        # From here on, in clusters.
        self._l1 = 1 + _count(len(self._runs) * _RUN.size, cluster)
        self._refcount_table = self._l1 + _count(self._l1_size * 8, cluster)
        rest = total(spans) // self._table_span + total(self.data) // cluster
        self._block_count = self._end = 0
        while not self._end or self._block_count * cluster // 2 < self._end:
            self._block_count = _count(self._end, cluster // 2)
            self._blocks = self._refcount_table + _count(self._block_count * 8, cluster)
            self._end = self._blocks + self._block_count + rest
        self._tables = [
            at // self._table_span
            for start, end in spans
            for at in range(start, end, self._table_span)
        ]
        self.end = self._end * cluster
        offset = self.end - total(self.data)
        self.manifest = manifest._replace(run_count=len(self._runs), data_offset=offset)
        largest = 8 * max(self._l1_size, self._block_count)
        return len(self._runs) <= RUNS_MAX and largest <= _TABLE_BYTES_MAX

    def header(self) -> bytes:
        manifest, cluster = self.manifest, self.manifest.cluster
        extensions = _extension(_MANIFEST_EXTENSION, manifest.encoded())
        # With this name, no program takes a delta for the whole disk, or finds a wrong base.
        backing = f"{manifest.base_id}.qcow2".encode() if manifest.base_id else b""
        if backing:
            extensions += _extension(_BACKING_FORMAT_EXTENSION, b"qcow2")
        extensions += _extension(0, b"")
        start = (b"QFI\xfb", 3, _HEADER.size + len(extensions) if backing else 0, len(backing))
        disk = (manifest.cluster_bits, manifest.size, 0, self._l1_size, self._l1 * cluster)
        refcounts = (self._refcount_table * cluster, self._blocks - self._refcount_table)
        rest = (0, 0, 0, 0, _UNTOUCHED, _REFCOUNT_ORDER, _HEADER.size)
        header = _HEADER.pack(*start, *disk, *refcounts, *rest)
        return (header + extensions + backing).ljust(cluster, b"\0")

    def metadata(self) -> Iterator[bytes]:
        """Each cluster between the header and the data."""
        cluster, first_table = self.manifest.cluster, self._blocks + self._block_count
        l1 = array("Q", bytes(8 * self._l1_size))
        for number, index in enumerate(self._tables):
            l1[index] = (first_table + number) * cluster | _COPIED
        blocks = array("Q", range(self._blocks * cluster, first_table * cluster, cluster))
        index_bytes = b"".join(_RUN.pack(*run) for run in self._runs)
        for part in (index_bytes, _big_endian(l1), _big_endian(blocks)):
            for at in range(0, len(part), cluster):
                yield part[at : at + cluster].ljust(cluster, b"\0")
        for first in range(0, self._block_count * cluster // 2, cluster // 2):
            header = b"\0\1" if first == 0 else b""
            start = min(max(first, self._l1), first + cluster // 2)
            used = b"\0\1" * (min(self._end, first + cluster // 2) - start)
            yield (header.ljust(2 * (start - first), b"\0") + used).ljust(cluster, b"\0")
        for _, parts in groupby(self._entries(), lambda part: part[0] // self._table_span):
            table = array("Q", bytes(cluster))
            for start, entries in parts:
                first = start % self._table_span // cluster
                table[first : first + len(entries)] = entries
            yield _big_endian(table)

    def _entries(self) -> Iterator[tuple[int, "array[int]"]]:
        """The runs, cut where an L2 table ends, each with its entries."""
        cluster, span = self.manifest.cluster, self._table_span
        position = self.manifest.data_offset | _COPIED
        for marked, end in self._runs:
            start = marked & ~_ZEROS
            while start < end:
                length = min(end, round_up(start + 1, span)) - start
                if marked & _ZEROS:
                    yield start, array("Q", [_ZEROS]) * (length // cluster)
                else:
                    yield start, array("Q", range(position, position + length, cluster))
                    position += length
                start += length


def _extensions(head: bytes) -> Iterator[tuple[int, bytes]]:
    at = _HEADER.unpack_from(head)[-1]
    while at + _EXTENSION.size <= len(head):
        kind, length = _EXTENSION.unpack_from(head, at)
        if not kind:
            return
        at += _EXTENSION.size
        yield kind, head[at : at + length]
        at += round_up(length, 8)


def damaged() -> ImageError:
    return ImageError("is a Ringway backup, but is damaged or was changed after its export")


def _is_sound(manifest: Manifest) -> bool:
    ids = [each for each in (manifest.image_id, manifest.base_id) if each is not None]
    return (
        isinstance(manifest.name, str)
        and all(type(number) is int and 0 <= number < 1 << 62 for number in manifest[3:-1])
        and isinstance(manifest.labels, str)
        and (not manifest.labels or bool(parse_labels([manifest.labels])))
        and all(isinstance(each, str) and uuid.UUID(each).int for each in ids)
        and DELTA_CLUSTER_BITS <= manifest.cluster_bits <= CLUSTER_BITS_MAX
        and manifest.run_count <= RUNS_MAX
        and manifest.data_offset % manifest.cluster == 0
    )


def manifest_in(head: bytes) -> Manifest | None:
    """None unless it is an export. A full one that QEMU has since written counts as none."""
    if len(head) < _HEADER.size or head[4:8] != b"\0\0\0\3":
        return None
    if (text := dict(_extensions(head)).get(_MANIFEST_EXTENSION)) is None:
        return None
    try:
        fields: Any = json.loads(text)
        if fields["version"] > VERSION:
            raise ImageError("is a backup from a newer Ringway; upgrade this one")
        if not _is_sound(manifest := Manifest(**fields)):
            raise damaged()
    except (ValueError, TypeError, KeyError, RecursionError):
        raise damaged() from None
    is_untouched = int.from_bytes(head[_AUTOCLEAR_OFFSET:][:8], "big") & _UNTOUCHED
    # `qemu-img rebase -u` clears the bit too, and leaves a delta as good as it was.
    return manifest if is_untouched or manifest.base_id else None


def read_exactly(source: Stream, view: memoryview) -> None:
    if source.readinto(view) < len(view):
        raise ImageError("is a Ringway backup, but is cut short")


def _split_runs(runs: Iterable[Range], manifest: Manifest) -> tuple[list[Range], list[Range]]:
    data: list[Range] = []
    zeros: list[Range] = []
    last, limit = 0, round_up(manifest.size, manifest.cluster)
    for marked, end in runs:
        start = marked & ~_ZEROS
        if not last <= start < end <= limit or (start | end) % manifest.cluster:
            raise damaged()
        (zeros if marked & _ZEROS else data).append((start, end))
        last = end
    return merged(data), zeros


def read_metadata(source: Stream, manifest: Manifest) -> tuple[list[Range], list[Range], int]:
    """Read all before the data. Returns the runs of data and of zeros, and the checksum so far."""
    view = memoryview(bytearray(manifest.cluster))
    index, index_bytes = bytearray(), manifest.run_count * _RUN.size
    checksum = checksum_of(manifest.encoded(), 0)
    read_exactly(source, view)
    for position in range(manifest.cluster, manifest.data_offset, manifest.cluster):
        read_exactly(source, view)
        checksum += checksum_of(view, position)
        index += view[: index_bytes - len(index)]
    return *_split_runs(_RUN.iter_unpack(index), manifest), checksum
