"""Reads a store with nothing but docs/volume-format.md to go by."""

import struct
from collections import namedtuple

Layer = namedtuple("Layer", "id parent size flags name")
HIDDEN = 8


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
        (self.cluster_count,) = struct.unpack_from("<I", catalog, 56)
        self.layers = {}
        for at in range(256, len(catalog), 128):
            *fields, name = struct.unpack_from("<IIQI44x64s", catalog, at)
            self.layers[fields[0]] = Layer(*fields, name.rstrip(b"\0").decode())

        header = -(-(8192 + 2 * catalog_bytes) // self.cluster)
        table, sectors = -(-table_bytes // self.cluster), table_bytes // 512
        self.table_offset = header * self.cluster
        self.places = {}
        for group, start in enumerate(range(header, self.cluster_count, table + 62 * sectors)):
            for n, cluster in enumerate(range(start + table, self.cluster_count, 62)[:sectors]):
                self._read_sector(start * self.cluster + 512 * n, group * sectors + n, cluster)

    def catalog(self, offset):
        magic, crc, count, uuid = struct.unpack_from("<8sII16s", self.image, offset)
        copy = self.image[offset : offset + 256 + 128 * count]
        return copy if (magic, crc, uuid) == (b"RINGWAYC", crc32c(copy[12:]), self.uuid) else None

    def _read_sector(self, offset, number, first_cluster):
        sector = self.image[offset : offset + 512]
        assert sector == signed(sector)
        assert struct.unpack_from("<8sI", sector, 496) == (self.uuid[:8], number)
        for place, owner in enumerate(struct.iter_unpack("<II", sector[:496])):
            if owner[0] in self.layers:
                assert owner not in self.places
                self.places[owner] = first_cluster + place

    def _cluster(self, layer, index):
        while layer and (layer, index) not in self.places:
            layer = self.layers[layer].parent
        if not layer:
            return bytes(self.cluster)
        start = self.places[layer, index] * self.cluster
        return self.image[start : start + self.cluster]

    def contents(self):
        """The bytes of each volume, by its name."""
        return {
            layer.name: b"".join(
                self._cluster(layer.id, index) for index in range(-(-layer.size // self.cluster))
            )[: layer.size]
            for layer in self.layers.values()
            if not layer.flags & HIDDEN
        }
