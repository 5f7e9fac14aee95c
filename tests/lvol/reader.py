"""Reads a store with nothing but docs/volume-format.md to go by."""

import ctypes
import struct
from collections import namedtuple

Layer = namedtuple("Layer", "id parent size flags name")
HIDDEN = 8
PARTIAL, ALL = 1 << 31, (1 << 256) - 1
OWNERS_COPY, SLOTS, SLOTS_COPY, LOG = 1, 2, 3, 4
LABELS, QUOTA = 4, 5


def _remainder(value):
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


REMAINDERS = [_remainder(byte) for byte in range(256)]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ REMAINDERS[(crc ^ byte) & 0xFF]
    return crc ^ 0xFFFFFFFF


def signed(sector):
    """A superblock or table sector, with its checksum made right."""
    return bytes(sector[:508]) + struct.pack("<I", crc32c(sector[:508]))


def xxh3(data, seed):
    function = ctypes.CDLL("libxxhash.so.0").XXH3_64bits_withSeed
    function.restype = ctypes.c_uint64
    return function(data, ctypes.c_size_t(len(data)), ctypes.c_uint64(seed))


class Reader:
    def __init__(self, path):
        self.image = image = path.read_bytes()
        first = next(s for s in (image[:512], image[4096:4608]) if s == signed(s))
        magic, version, self.block, self.uuid, self.cluster, catalog_bytes, table_bytes = (
            struct.unpack_from("<8sII16sIII", first)
        )
        assert (magic, version) == (b"RINGWAYV", 1)
        self.catalog_offsets = [8192, 8192 + catalog_bytes]
        copies = filter(None, map(self.catalog, self.catalog_offsets))
        catalog = max(copies, key=lambda copy: struct.unpack_from("<Q", copy, 32))
        self.features, self.cluster_count = struct.unpack_from("<Q8xI", catalog, 40)
        self.layers = {}
        for at in range(256, len(catalog), 128):
            *fields, name = struct.unpack_from("<IIQI44x64s", catalog, at)
            self.layers[fields[0]] = Layer(*fields, name.rstrip(b"\0").decode())

        self.part = 1 << catalog[145] if self.features else self.cluster
        self.places, self.parts, self.marks = {}, {}, set()
        self.attributes, self.quotas = {}, {}
        self._read_owners(catalog_bytes, table_bytes)
        if self.features:
            run_count, slot_sectors = struct.unpack_from("<II", catalog, 148)
            tail = self.catalog_offsets[0] + len(catalog)
            runs = catalog[176:256] + image[tail : tail + 16 * run_count]
            self.runs = list(struct.iter_unpack("<QII", runs))[:run_count]
            tail_bytes, self.max_overcommit = struct.unpack_from("<I4xI", catalog, 156)
            self._read_attributes(image[tail + 16 * max(run_count - 5, 0) : tail + tail_bytes])
            self._read_slots(slot_sectors)
            self._read_log()

    def catalog(self, offset):
        """Its head and records, without the tail."""
        magic, crc, count, uuid = struct.unpack_from("<8sII16s", self.image, offset)
        copy = self.image[offset : offset + 256 + 128 * count]
        return copy if (magic, crc, uuid) == (b"RINGWAYC", crc32c(copy[12:]), self.uuid) else None

    def _read_attributes(self, rest):
        while rest:
            layer, kind, length = struct.unpack_from("<IHH", rest)
            value, rest = rest[8 : 8 + length], rest[8 + length + -length % 8 :]
            if kind == QUOTA:
                self.quotas[value[8:].decode()] = int.from_bytes(value[:8], "little")
            else:
                self.attributes[layer, kind] = value

    def labels(self):
        """Those of each volume, by its name."""
        texts = {
            layer.name: self.attributes.get((layer.id, LABELS), b"").decode()
            for layer in self.layers.values()
        }
        return {
            name: dict(label.split("=") for label in text.split(",") if label)
            for name, text in texts.items()
        }

    def area(self, number):
        """The offset of each of its sectors."""
        runs = [(at, at + 4096 * pages) for at, pages, area in self.runs if area == number]
        return [offset for run in runs for offset in range(*run, 512)]

    def _sector(self, offset, number):
        sector = self.image[offset : offset + 512]
        assert sector == signed(sector)
        assert struct.unpack_from("<8sI", sector, 496) == (self.uuid[:8], number)
        return sector

    def _read_owners(self, catalog_bytes, table_bytes):
        header = -(-(8192 + 2 * catalog_bytes) // self.cluster)
        table, sectors = -(-table_bytes // self.cluster), table_bytes // 512
        self.table_offset = header * self.cluster
        for group, start in enumerate(range(header, self.cluster_count, table + 62 * sectors)):
            for n, first in enumerate(range(start + table, self.cluster_count, 62)[:sectors]):
                sector = self._sector(start * self.cluster + 512 * n, group * sectors + n)
                for place, (layer, index) in enumerate(struct.iter_unpack("<II", sector[:496])):
                    if layer in self.layers:
                        assert (layer, index & ~PARTIAL) not in self.places
                        self.places[layer, index & ~PARTIAL] = first + place
                        self.parts[first + place] = 0 if index & PARTIAL else ALL

    def _read_slots(self, sectors):
        for number, offset in enumerate(self.area(SLOTS)[:sectors]):
            sector = self._sector(offset, 1 << 30 | number)
            for layer, key, stored in struct.iter_unpack("<II32s", sector[:480]):
                bits = int.from_bytes(stored, "little")
                if layer:
                    self.marks |= {(layer, 256 * key + n) for n in range(256) if bits >> n & 1}
                elif key in self.parts:
                    self.parts[key] |= bits

    def _read_log(self):
        for number, offset in enumerate(self.area(LOG)):
            if not any(self.image[offset : offset + 512]):
                continue
            intents = struct.iter_unpack("<III4xQ32s", self._sector(offset, 2 << 30 | number)[:448])
            for layer, index, cluster, expected, stored in intents:
                bits, found = int.from_bytes(stored, "little"), 0
                for part in (n for n in range(256) if bits >> n & 1):
                    found = xxh3(self._part_of(cluster, part), found)
                if layer in self.layers and bits and found == expected:
                    assert self.places.setdefault((layer, index), cluster) == cluster
                    self.parts[cluster] = self.parts.get(cluster, 0) | bits

    def _part_of(self, cluster, part):
        start = cluster * self.cluster + part * self.part
        return self.image[start : start + self.part]

    def _part(self, layer, index, part):
        while layer:
            cluster = self.places.get((layer, index))
            if cluster and self.parts[cluster] >> part & 1:
                return self._part_of(cluster, part)
            layer = 0 if (layer, index) in self.marks else self.layers[layer].parent
        return bytes(self.part)

    def contents(self):
        """The bytes of each volume, by its name."""
        each = self.cluster // self.part
        return {
            layer.name: b"".join(
                self._part(layer.id, *divmod(part, each))
                for part in range(-(-layer.size // self.part))
            )[: layer.size]
            for layer in self.layers.values()
            if not layer.flags & HIDDEN
        }
