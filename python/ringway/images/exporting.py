"""Writes a volume, or what has changed in it since a snapshot, to a file or a pipe."""

import errno
import os
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

from ringway import retention
from ringway.client import Client
from ringway.errors import RefusedError
from ringway.images import backup, libnbd, sinks
from ringway.images.formats import ImageError
from ringway.images.libnbd import Handle, NbdError
from ringway.images.ranges import Range, merged, pieces, total, without, zeros
from ringway.images.transfer import OnStart, Pump, Transfer, transferring
from ringway.labels import format_labels, inherited
from ringway.results import Volume

FORMATS = ("raw", "qcow2")
_ALLOCATION, _LOST = "base:allocation", "x-ringway:lost"
# What is given up round a block that cannot be read.
_RETRY_BYTES = 64 << 10

Sink = sinks.File | sinks.Pipe


class _Export:
    """`lost` is what could not be read. It is left as zeros."""

    def __init__(self, transfer: Transfer, sink: Sink, keep_going: bool) -> None:
        self._transfer, self._sink, self._keep_going = transfer, sink, keep_going
        self.lost = self._ranges(_LOST, 1)
        if self.lost and not keep_going:
            raise RefusedError(
                "the store is damaged, and parts of this volume are in doubt; "
                "--keep-going exports the rest"
            )
        self._data = without(self._ranges(_ALLOCATION, 0), self.lost)

    def _ranges(self, context: str, state: int) -> list[Range]:
        return merged(self._transfer.handle.ranges(self._transfer.size, context, state))

    def _read(self, handle: Handle, view: memoryview, offset: int) -> None:
        try:
            handle.read(view, offset)
        except NbdError as error:
            if not self._keep_going or error.code != errno.EIO:
                raise
            if len(view) > _RETRY_BYTES:
                for at in range(0, len(view), _RETRY_BYTES):
                    self._read(handle, view[at : at + _RETRY_BYTES], offset + at)
            else:
                view[:] = zeros(_RETRY_BYTES)[: len(view)]
                self.lost.append((offset, offset + len(view)))

    def write_raw(self) -> None:
        def copy(start: int, end: int, handle: Handle, buffer: memoryview) -> None:
            self._read(handle, buffer[: end - start], start)
            self._sink.put(buffer[: end - start], start)

        self._transfer.set_total(total(self._data))
        self._sink.expect(self._transfer.size)
        with Pump(self._transfer, self._sink.threads) as pump:
            for start, end in pieces(self._data):
                pump.run(pump.take(), partial(copy, start, end))
        self._sink.put(memoryview(b""), self._transfer.size)

    def write_qcow2(self, manifest: backup.Manifest, changed_context: str | None) -> None:
        data, cleared = self._data, []
        if changed_context:
            cleared = without(changed := self._ranges(changed_context, 1), data)
            data = without(changed, cleared)
        layout = backup.Layout(manifest, data, cleared)
        checksums = [backup.checksum_of(layout.manifest.encoded(), 0)]

        def put(view: memoryview, position: int) -> None:
            checksums.append(backup.checksum_of(view, position))
            self._sink.put(view, position)

        def copy(start: int, end: int, position: int, handle: Handle, buffer: memoryview) -> None:
            view, length = buffer[: end - start], min(end, manifest.size) - start
            view[length:] = bytes(len(view) - length)
            self._read(handle, view[:length], start)
            put(view, position)

        self._transfer.set_total(total(layout.data))
        self._sink.expect(layout.end + backup.CHECKSUM.size)
        self._sink.put(memoryview(header := layout.header()), 0)
        position = len(header)
        for cluster in layout.metadata():
            put(memoryview(cluster), position)
            position += len(cluster)
        with Pump(self._transfer, self._sink.threads) as pump:
            for start, end in pieces(layout.data):
                pump.run(pump.take(), partial(copy, start, end, position))
                position += end - start
        trailer = backup.CHECKSUM.pack(backup.CHECKSUM_MAGIC, sum(checksums))
        self._sink.put(memoryview(trailer), position)


def _describe(client: Client, volume: str) -> Volume:
    (bdev,) = client.bdev_get_bdevs(volume)
    for each in client.bdev_lvol_get_lvols():
        if each["uuid"] == bdev["uuid"]:
            return each
    raise RefusedError(f"bdev '{volume}' is not a volume")


def _opened(image: str | os.PathLike[str] | int, force: bool) -> AbstractContextManager[Sink]:
    if isinstance(image, int):
        return nullcontext(sinks.Pipe(image))
    return sinks.appearing_whole(Path(image), force)


def export_image(
    client: Client,
    volume: str,
    image: str | os.PathLike[str] | int,
    *,
    image_format: str | None = None,
    since: str | None = None,
    force: bool = False,
    keep_going: bool = False,
    rate: int | None = None,
    on_start: OnStart | None = None,
) -> list[Range]:
    """Export a snapshot, or a volume that nobody writes, to a new file or to a descriptor.

    The format is raw, or qcow2 for a delta `since` an earlier snapshot. `force` replaces the file.
    With `keep_going`, what cannot be read is left as zeros, and returned. Raises a RingwayError.
    """
    image_format = image_format or ("qcow2" if since else "raw")
    if image_format not in FORMATS:
        raise RefusedError(f"an export's format is one of {', '.join(FORMATS)}")
    if since and image_format != "qcow2":
        raise RefusedError("a raw file cannot tell what is unchanged; a delta needs --format qcow2")
    if since and keep_going:
        raise RefusedError(
            "a delta with gaps would spoil its chain; --keep-going needs a full export"
        )
    libnbd.library()
    source, base = _describe(client, volume), _describe(client, since) if since else None
    changed = f"qemu:dirty-bitmap:{base['name']}" if base else None
    is_backup = image_format == "qcow2" and not keep_going
    contexts = (_ALLOCATION, _LOST, *([changed] if changed else []))
    marked = retention.backing_up(client, source, base) if is_backup else nullcontext()
    try:
        with marked, _opened(image, force) as sink:
            started = client.bdev_lvol_export(volume, since=since, bytes_per_sec=rate)
            with transferring(client, started, on_start, contexts) as transfer:
                if since and not (started["image_id"] and started["base_id"]):
                    raise RefusedError(f"{volume} can still change; a delta is of a snapshot")
                export = _Export(transfer, sink, keep_going)
                if image_format == "raw":
                    export.write_raw()
                else:
                    # What may have gaps is no base for a delta.
                    ids = None if keep_going else started["image_id"], started["base_id"]
                    manifest = backup.Manifest(
                        source["name"],
                        *ids,
                        transfer.size,
                        transfer.block_size,
                        labels=format_labels(inherited(source["labels"])),
                    )
                    manifest = manifest._replace(encrypted=int(started.get("encrypted", False)))
                    export.write_qcow2(manifest, changed)
    except ImageError as error:
        raise RefusedError(f"{volume} {error}") from error
    except OSError as error:
        where = "the output" if isinstance(image, int) else os.fspath(image)
        raise RefusedError(f"{where}: {error.strerror or error}") from error
    return merged(export.lost)
