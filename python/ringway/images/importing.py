"""Makes a volume of a disk image or a backup, or applies a delta to one."""

import errno
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from ringway import encryption, locks
from ringway.client import Client
from ringway.errors import RefusedError
from ringway.images import backup, formats, libnbd, streams
from ringway.images.formats import HEAD_BYTES, TAIL_BYTES, Format, ImageError
from ringway.images.libnbd import Handle
from ringway.images.ranges import (
    PIECE_BYTES,
    Range,
    pieces,
    runs_of_data,
    total,
    widened,
    without,
)
from ringway.images.streams import Stream
from ringway.images.transfer import OnStart, Pump, Transfer, transferring
from ringway.labels import inherited, parse_labels
from ringway.units import GIB, KIB, round_up

LAYERS_MAX = 4
#: The default limit of what an image unpacks to, unless the store is larger.
UNPACKED_BYTES = 64 * GIB
_HOLE_BYTES_MAX = 64 * KIB
# A volume of unknown size grows once for so many pieces.
_BATCH_PIECES = 16
_NAME_BYTES_MAX = 63
_QEMU_BLOCK_BYTES = 512


class Imported(NamedTuple):
    """`snapshot` is the STORE/NAME of that which a backup has left under the volume."""

    uuid: str
    snapshot: str | None


class _Source(NamedTuple):
    """`fd` and `tail` are set where all of the stream can also be read at any offset."""

    stream: Stream
    fd: int | None = None
    tail: bytes = b""


def _file_source(fd: int) -> _Source:
    tail = os.pread(fd, TAIL_BYTES, max(os.lseek(fd, 0, os.SEEK_END) - TAIL_BYTES, 0))
    os.lseek(fd, 0, os.SEEK_SET)
    return _Source(Stream(streams.reader_of(fd)), fd, tail)


def _data_ranges(fd: int, size: int) -> Iterator[Range]:
    """What is not a hole in a file."""
    end = 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
            end = os.lseek(fd, start, os.SEEK_HOLE)
        except OSError as error:
            if error.errno == errno.ENXIO:
                break
            if error.errno != errno.EINVAL:
                raise
            start, end = end, size
        yield start, end


def _recognise(source: _Source) -> Format | None:
    kind = formats.recognise(source.stream.peek(HEAD_BYTES))
    # A DMG file begins with its first chunk, which may be packed or plain.
    may_be_dmg = not kind or kind.kind == "packed"
    return formats.DMG if may_be_dmg and formats.is_dmg_trailer(source.tail) else kind


def needs_raw(image: str | os.PathLike[str]) -> bool:
    """Whether an import would take this raw disk for something else, unless it is told."""
    with open(image, "rb", buffering=0) as file:
        footer = os.fstat(file.fileno()).st_size - TAIL_BYTES
        source = _file_source(file.fileno())
        return bool(_recognise(source)) or formats.is_vhd_footer(source.tail, footer)


class _Import:
    def __init__(self, client: Client, volume: str, rate: int | None, on_start: OnStart | None):
        self._client, self._rate, self._on_start = client, rate, on_start
        self._store, _, self._name = volume.partition("/")
        (store,) = client.bdev_lvol_get_lvstores(self._store)
        self._block = store["block_size"]
        self.block_size: int | None = None
        self._hole = min(store["cluster_size"], _HOLE_BYTES_MAX)
        self.limit = max(store["total_data_clusters"] * store["cluster_size"], UNPACKED_BYTES)
        self.snapshot: str | None = None
        self.labels: Mapping[str, str] | None = None
        self.key_file: str | None = None

    @contextmanager
    def _transferring(
        self, manifest: backup.Manifest | None, block_size: int | None
    ) -> Iterator[Transfer]:
        """Without a manifest, the volume starts with one block, and is grown."""
        self._block = block_size or self._block
        name = self._snapshot_name(manifest.name) if manifest and manifest.image_id else None
        brought = (
            inherited(parse_labels([manifest.labels])) if manifest and manifest.labels else None
        )
        started = self._client.bdev_lvol_import(
            self._store,
            self._name,
            round_up(manifest.size, self._block) if manifest else self._block,
            image_id=manifest.image_id if manifest else None,
            base_id=manifest.base_id if manifest else None,
            snapshot_name=name,
            block_size=block_size,
            bytes_per_sec=self._rate,
            labels=self.labels or brought,
        )
        self.snapshot = name and f"{self._store}/{name}"
        with transferring(self._client, started, self._on_start) as transfer:
            yield transfer

    def _snapshot_name(self, original: str) -> str:
        """VOLUME@SNAPSHOT, or something like it that is free and fits."""
        volumes = self._client.bdev_lvol_get_lvols(self._store)
        taken = {self._name, *(each["name"] for each in volumes if not each["is_importing"])}
        own = "".join(c for c in original.rpartition("@")[2] if c.isprintable() and c != "/")
        stem = f"{self._name}@{own}".encode()
        suffixes = (f".{number}" if number > 1 else "" for number in count(1))
        names = (stem[: _NAME_BYTES_MAX - len(s)].decode(errors="ignore") + s for s in suffixes)
        return next(name for name in names if name not in taken)

    def run(self, source: _Source, is_raw: bool) -> None:
        with ExitStack() as stack:
            for _ in range(LAYERS_MAX + 1):
                kind = None if is_raw else _recognise(source)
                if not kind or kind.kind == "disk":
                    self._copy(source, kind, is_raw)
                    return
                source = _Source(self._open_layer(source, kind, stack))
        raise ImageError(f"is packed more than {LAYERS_MAX} times over")

    def _open_layer(self, source: _Source, kind: Format, stack: ExitStack) -> Stream:
        if kind.kind == "refused":
            raise ImageError(f"is {kind.name}. --raw copies its bytes as they are")
        if kind.kind == "packed":
            return stack.enter_context(streams.unpacked(source.stream, kind, self.limit))
        from ringway.images import archives  # noqa: PLC0415

        if kind.kind == "tar":
            return stack.enter_context(archives.in_tar(source.stream, self.limit))
        fd = self._seekable(source, stack, None)
        return stack.enter_context(archives.in_zip(fd, self.limit))

    @staticmethod
    def _seekable(source: _Source, stack: ExitStack, transfer: Transfer | None) -> int:
        if source.fd is not None:
            return source.fd
        check = transfer.check if transfer else lambda: None
        return stack.enter_context(streams.spooled(source.stream, check))

    def _choose_block_size(
        self, head: bytes, kind: Format | None, manifest: backup.Manifest | None
    ) -> int | None:
        """A partition table counts in blocks, so a disk boots only with those it was made for."""
        if not manifest:
            sector = encryption.sector_size(head) if self.key_file else None
            return (
                self.block_size
                or sector
                or (_QEMU_BLOCK_BYTES if kind else formats.gpt_block_size(head))
            )
        if self.block_size not in (None, manifest.block_size):
            raise ImageError(f"is a backup, which keeps its blocks of {manifest.block_size} bytes")
        return manifest.block_size if manifest.block_size in formats.BLOCK_SIZES else None

    def _copy(self, source: _Source, kind: Format | None, is_raw: bool) -> None:
        if not (head := source.stream.peek(HEAD_BYTES)):
            raise ImageError("is empty")
        manifest = backup.manifest_in(head) if kind and kind.tool == "qcow2" else None
        block_size = self._choose_block_size(head, kind, manifest)
        self._check_key(head, kind, manifest, is_raw)
        with self._transferring(manifest, block_size) as transfer, ExitStack() as stack:
            if manifest:
                self._copy_backup(transfer, source.stream, manifest)
            elif kind:
                from ringway.images import foreign  # noqa: PLC0415

                foreign.copy_in(transfer, self._seekable(source, stack, transfer), kind, self.limit)
            elif source.fd is not None:
                self._copy_file(transfer, source.fd, is_raw)
            else:
                self._copy_stream(transfer, source.stream, is_raw)
            if self.key_file and not (manifest and manifest.base_id):
                # A chain's later deltas may bring the header that has this key.
                self._client.bdev_lvol_encrypt(
                    transfer.uuid, self.key_file, existing=True, check_key=not manifest
                )

    def _check_key(
        self, head: bytes, kind: Format | None, manifest: backup.Manifest | None, is_raw: bool
    ) -> None:
        """An image never names its key file, or one tenant's could ask for another's."""
        if manifest and manifest.base_id:
            volumes = self._client.bdev_lvol_get_lvols(self._store)
            for volume in (each for each in volumes if each["name"] == self._name):
                if bool(volume.get("encryption")) != bool(manifest.encrypted):
                    raise ImageError("is a delta, and only one of it and the volume is encrypted")
        is_ours = manifest.encrypted if manifest else encryption.is_own_image(head) and not is_raw
        if is_ours and not self.key_file and not (manifest and manifest.base_id):
            unless = "" if manifest else ". If a guest wrote that header itself, give --raw"
            raise ImageError(f"is of an encrypted volume; name its key with --key-file{unless}")
        if self.key_file and not (
            manifest.encrypted if manifest else kind or encryption.sector_size(head)
        ):
            raise ImageError(
                "is not encrypted. Import it without a key, and copy it with `ringway volume "
                "create --encrypt --clone-of`; or convert it with `qemu-img convert -O luks`"
            )

    def _write(self, piece: Range, is_blank: bool, handle: Handle, buffer: memoryview) -> None:
        """Write a piece from the start of the buffer. Unless `is_blank`, zeros must be set too."""
        offset, length = piece[0], piece[1] - piece[0]
        view = buffer[: round_up(length, self._block)]
        view[length:] = bytes(len(view) - length)
        data = runs_of_data(view, self._hole)
        for start, end in data:
            handle.write(view[start:end], offset + start)
        for start, end in [] if is_blank else without([(0, len(view))], data):
            handle.zero(offset + start, offset + end)

    def _copy_file(self, transfer: Transfer, fd: int, is_raw: bool) -> None:
        size = os.lseek(fd, 0, os.SEEK_END)
        footer = max(size - TAIL_BYTES, 0)
        if not is_raw and formats.is_vhd_footer(os.pread(fd, TAIL_BYTES, footer), footer):
            size = footer
        wide = widened(_data_ranges(fd, size), self._hole)
        data = [(start, min(end, size)) for start, end in wide if start < size]
        transfer.grow(round_up(size, self._block))
        transfer.set_total(total(data))

        def copy(piece: Range, handle: Handle, buffer: memoryview) -> None:
            length = piece[1] - piece[0]
            if os.preadv(fd, [buffer[:length]], piece[0]) < length:
                raise ImageError("shrank while it was being read")
            self._write(piece, True, handle, buffer)

        with Pump(transfer) as pump:
            for piece in pieces(data):
                pump.run(pump.take(), partial(copy, piece))

    def _copy_stream(self, transfer: Transfer, stream: Stream, is_raw: bool) -> None:
        size, has_ended = 0, False
        with Pump(transfer, spare_buffers=2 * _BATCH_PIECES) as pump:
            while not has_ended:
                batch: list[tuple[memoryview, Range]] = []
                while not has_ended and len(batch) < _BATCH_PIECES:
                    transfer.check()
                    length = stream.readinto(buffer := pump.take())
                    has_ended = not stream.peek(1)
                    if has_ended and not is_raw:
                        length -= _trailer_bytes(buffer[:length], size)
                    batch.append((buffer, (size, size + length)))
                    size += length
                transfer.grow(round_up(size, self._block))
                for buffer, piece in batch:
                    pump.run(buffer, partial(self._write, piece, True))

    def _copy_backup(self, transfer: Transfer, stream: Stream, manifest: backup.Manifest) -> None:
        data, zeros, checksum = backup.read_metadata(stream, manifest)
        checksums = [checksum]
        transfer.set_total(total(data))

        def copy(piece: Range, position: int, handle: Handle, buffer: memoryview) -> None:
            start, end = piece
            checksums.append(backup.checksum_of(buffer[: end - start], position))
            self._write((start, min(end, manifest.size)), not manifest.base_id, handle, buffer)

        for start, end in zeros:
            transfer.handle.zero(start, min(end, transfer.size))
        with Pump(transfer) as pump:
            position = manifest.data_offset
            for start, end in pieces(data):
                buffer = pump.take()
                backup.read_exactly(stream, buffer[: end - start])
                pump.run(buffer, partial(copy, (start, end), position))
                position += end - start
        backup.read_exactly(stream, trailer := memoryview(bytearray(backup.CHECKSUM.size)))
        if backup.CHECKSUM.unpack(trailer) != (backup.CHECKSUM_MAGIC, sum(checksums)):
            raise backup.damaged()
        # A tape or a block device pads it with zeros. Anything else may be a second backup.
        if any(runs_of_data(chunk, PIECE_BYTES) for chunk in stream.chunks()):
            raise ImageError("has more data after the end of a backup; import one at a time")


def _trailer_bytes(last: memoryview, offset: int) -> int:
    """How much at the end of a stream is not the disk's."""
    tail = bytes(last[-TAIL_BYTES:])
    if formats.is_dmg_trailer(tail):
        raise ImageError(
            "holds a DMG image, which shows only at its end; save that as a file first"
        )
    return TAIL_BYTES if formats.is_vhd_footer(tail, offset + len(last) - TAIL_BYTES) else 0


@contextmanager
def _opened(image: Path | int) -> Iterator[_Source]:
    if isinstance(image, int):
        streams.widen_pipe(image)
        yield _Source(Stream(streams.reader_of(image)))
        return
    with locks.reading(image) as fd:
        mode = os.fstat(fd).st_mode
        if not stat.S_ISREG(mode) and not stat.S_ISBLK(mode):
            raise ImageError("is neither a regular file nor a block device; give - to read a pipe")
        yield _file_source(fd)


def import_image(
    client: Client,
    image: str | os.PathLike[str] | int,
    volume: str,
    *,
    raw: bool = False,
    block_size: int | None = None,
    max_size: int | None = None,
    rate: int | None = None,
    on_start: OnStart | None = None,
    key_file: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> Imported:
    """Import a file, or what a descriptor gives, as STORE/VOLUME. A failure changes nothing.

    `raw` takes the bytes as the disk, whatever they look like. `block_size` overrides what the
    image suggests. `max_size` bounds what the image unpacks to, and `rate` is in bytes a second.
    With `key_file` it is a LUKS image, and becomes an encrypted volume. Any `labels` take the place
    of a backup's. Raises a RingwayError.
    """
    libnbd.library()
    work = _Import(client, volume, rate, on_start)
    work.limit, work.block_size, work.labels = max_size or work.limit, block_size, labels
    work.key_file = key_file
    name = "the input" if isinstance(image, int) else os.fspath(image)
    try:
        with _opened(image if isinstance(image, int) else Path(image)) as source:
            work.run(source, raw)
    except ImageError as error:
        raise RefusedError(f"{name} {error}") from error
    except libnbd.NbdError as error:
        if error.code != errno.ENOSPC:
            raise
        raise RefusedError(f"{error}; the store is full, or the volume's quota is") from error
    except OSError as error:
        raise RefusedError(f"{name}: {error.strerror or error}") from error
    return Imported(client.bdev_get_bdevs(volume)[0]["uuid"], work.snapshot)
