"""The logical volumes in an SPDK blobstore, as SPDK itself would show them after opening it."""

from collections.abc import Iterator
from dataclasses import dataclass
from uuid import UUID

from ringway.images.ranges import Range, merged
from ringway.spdk.blobstore import Blob, Blobstore, StoreError
from ringway.spdk.sources import Source

_NAME_BYTES_MAX = 63
# A snapshot has one of these while it is being taken or deleted. It names the volume concerned.
_UNFINISHED = (b"SNAPRM", b"SNAPTMP")


@dataclass(eq=False)
class Volume:
    """`parent` is its snapshot. `external` names the bdev that it is a clone of instead."""

    name: str
    uuid: str
    size: int
    blob: Blob
    external: str | None = None
    parent: "Volume | None" = None

    @property
    def is_read_only(self) -> bool:
        return self.blob.is_read_only

    @property
    def is_thick(self) -> bool:
        return not self.blob.is_thin and not self.is_read_only

    def lineage(self) -> Iterator["Volume"]:
        """Itself, and then its ancestors."""
        volume: Volume | None = self
        while volume:
            yield volume
            volume = volume.parent

    def cluster(self, index: int) -> int:
        """The device's cluster that a read goes to, or 0 for zeros."""
        for layer in self.lineage():
            if index >= layer.blob.cluster_count:
                break
            if cluster := layer.blob.cluster(index):
                return cluster
        return 0


class Store:
    """Raises StoreError. In `volumes`, a snapshot stands before its clones."""

    def __init__(self, source: Source) -> None:
        self.source, self._blobs = source, Blobstore(source)
        self.cluster_bytes, self.block_size = self._blobs.cluster_bytes, self._blobs.block_size
        self.is_clean = self._blobs.is_clean
        if self._blobs.type != b"LVOLSTORE":
            raise StoreError(f"{source.name} has an SPDK blobstore that is not a volume store")
        blobs = dict(self._blobs.blobs)
        if not (head := blobs.pop(self._blobs.super_blob, None)):
            raise self._blobs.damaged("the blob with its name is missing")
        self.name, self.uuid = self._name_of(head), self._uuid_of(head, "the store")
        for blob in list(blobs.values()):
            self._finish(blob, blobs)
        self.volumes = self._ordered({key: self._volume(blob) for key, blob in blobs.items()})
        self._check_distinct()
        self._check_clusters()

    def _name_of(self, blob: Blob) -> str:
        name = blob.attributes.get(b"name", b"").partition(b"\0")[0]
        if not 0 < len(name) <= _NAME_BYTES_MAX:
            raise self._blobs.damaged(f"blob {blob.id:#x} has no name, or too long a one")
        return name.decode(errors="surrogateescape")

    def _uuid_of(self, blob: Blob, owner: str) -> str:
        try:
            uuid = UUID(blob.attributes[b"uuid"].removesuffix(b"\0").decode())
        except (KeyError, ValueError):
            uuid = UUID(int=0)
        if not uuid.int:
            raise self._blobs.damaged(f"{owner} has no UUID")
        return str(uuid)

    def _link(self, blob: Blob, key: bytes) -> int | None:
        if (value := blob.own_attributes.get(key)) is not None and len(value) != 8:
            raise self._blobs.damaged(f"blob {blob.id:#x} has a link of {len(value)} bytes")
        return None if value is None else int.from_bytes(value, "little")

    def _parent_id(self, blob: Blob) -> int | None:
        return self._link(blob, b"SNAP") if blob.is_thin and not blob.is_external_clone else None

    def _finish(self, blob: Blob, blobs: dict[int, Blob]) -> None:
        """A crash has cut its creation or deletion short. It exists if its volume builds on it."""
        links = (self._link(blob, key) for key in _UNFINISHED)
        if (link := next((each for each in links if each is not None), None)) is None:
            return
        if link not in self._blobs.blobs:
            raise self._blobs.damaged(f"blob {blob.id:#x} is a snapshot of one that is missing")
        if self._parent_id(self._blobs.blobs[link]) == blob.id:
            blob.is_read_only = True
        else:
            del blobs[blob.id]

    def _volume(self, blob: Blob) -> Volume:
        name = self._name_of(blob)
        uuid = self._uuid_of(blob, f"volume {name!r}")
        volume = Volume(name, uuid, blob.cluster_count * self.cluster_bytes, blob)
        if blob.is_external_clone:
            origin = blob.own_attributes.get(b"EXTSNAP", b"").rstrip(b"\0")
            volume.external = origin[:64].decode(errors="replace")
        return volume

    def _ordered(self, volumes: dict[int, Volume]) -> list[Volume]:
        children: dict[Volume | None, list[Volume]] = {}
        for volume in volumes.values():
            if (link := self._parent_id(volume.blob)) is not None:
                volume.parent = volumes.get(link)
                if not volume.parent or not volume.parent.is_read_only:
                    raise self._blobs.damaged(
                        f"the snapshot of volume {volume.name!r} is missing or writable"
                    )
            children.setdefault(volume.parent, []).append(volume)
        ordered = children.get(None, [])
        for volume in ordered:
            ordered += children.get(volume, [])
        if len(ordered) < len(volumes):
            raise self._blobs.damaged("some snapshots descend from each other")
        return ordered

    def _check_distinct(self) -> None:
        seen = set()
        for volume in self.volumes:
            for key in (("name", volume.name), ("UUID", volume.uuid)):
                if key in seen:
                    raise self._blobs.damaged("two volumes have the {} {!r}".format(*key))
                seen.add(key)

    def _check_clusters(self) -> None:
        """No volume may get another's data. A deletion cut short leaves a clone its snapshot's."""
        taken = bytearray(self._blobs.cluster_count // 8 + 1)
        for volume in self.volumes:
            for index, cluster in volume.blob.clusters():
                is_taken = taken[cluster // 8] >> cluster % 8 & 1
                if is_taken and not (volume.parent and volume.parent.cluster(index) == cluster):
                    raise self._blobs.damaged(
                        f"volume {volume.name!r} has cluster {cluster}, which is used twice"
                    )
                taken[cluster // 8] |= 1 << cluster % 8

    def changes(self, volume: Volume, base: Volume | None) -> list[Range]:
        """Where it reads other clusters than `base`: an ancestor, or None for zeros."""
        layers = [volume] if base is volume.parent else volume.lineage()
        indexes = (index for layer in layers for index, _ in layer.blob.clusters())
        return merged(
            (index * self.cluster_bytes, (index + 1) * self.cluster_bytes)
            for index in indexes
            if index < volume.blob.cluster_count
            and volume.cluster(index) != (base.cluster(index) if base else 0)
        )

    def read(self, volume: Volume, view: memoryview, offset: int) -> None:
        """Any thread."""
        while view:
            index, skew = divmod(offset, self.cluster_bytes)
            part, view = view[: self.cluster_bytes - skew], view[self.cluster_bytes - skew :]
            if cluster := volume.cluster(index):
                self.source.read(part, cluster * self.cluster_bytes + skew)
            else:
                part[:] = bytes(len(part))
            offset += len(part)
