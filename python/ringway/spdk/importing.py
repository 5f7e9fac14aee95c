"""Copies the volumes of an SPDK store into one of the daemon's.

Each volume is one import, which is whole or absent, and a snapshot goes before its clones. So a
second run has only to find out which are there. SPDK overwrites in place and keeps no count of its
writes, so one that is there is compared with its source: it may be from a trial of last week.
"""

import errno
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from ringway.client import Client
from ringway.errors import RefusedError, RpcError
from ringway.images import libnbd
from ringway.images.libnbd import Handle
from ringway.images.ranges import PIECE_BYTES, Range, merged, pieces, runs_of_data, total, without
from ringway.images.transfer import OnStart, Pump, transferring
from ringway.spdk.volumes import Store, Volume
from ringway.units import KIB, format_size

_HOLE_BYTES_MAX = 64 * KIB
_PROBLEMS_SHOWN = 20


class Step(NamedTuple):
    """`base` is the snapshot that the copy is a clone of."""

    volume: Volume
    base: Volume | None


def _obstacle(volume: Volume) -> str | None:
    if volume.external is not None:
        return (
            f"is a clone of the external snapshot {volume.external!r}, whose data is not in this "
            "store; copy that in with SPDK's bdev_lvol_inflate"
        )
    if not volume.size:
        return "has no size; resize or delete it in SPDK"
    has_odd_character = any(
        c == "/" or unicodedata.category(c) in ("Cc", "Cs") for c in volume.name
    )
    if has_odd_character or volume.name in (".", ".."):
        return "has a name that Ringway cannot have; change it with SPDK's bdev_lvol_rename"
    return None


def _refuse(problems: list[str]) -> None:
    if problems:
        more = len(problems) - _PROBLEMS_SHOWN
        lines = [*problems[:_PROBLEMS_SHOWN], *([f"and {more} more"] if more > 0 else [])]
        raise RefusedError(
            "nothing was copied; --skip NAME leaves out a volume and its clones:\n  "
            + "\n  ".join(lines)
        )


def plan(store: Store, skip: Collection[str] = ()) -> list[Step]:
    """What is to be copied, in order. Refuses what cannot be, unless it is in `skip`."""
    if unknown := sorted(set(skip) - {volume.name for volume in store.volumes}):
        raise RefusedError(f"SPDK's store {store.name!r} has no volume {unknown[0]!r} to skip")
    steps: dict[Volume, Step] = {}
    for volume in store.volumes:
        if volume.name not in skip and (not volume.parent or volume.parent in steps):
            # SPDK can shrink a clone. Here a clone is never smaller than its snapshot.
            bases = (each for each in volume.lineage() if each is not volume)
            steps[volume] = Step(volume, next((b for b in bases if b.size <= volume.size), None))
    _refuse([f"{each.name!r} {why}" for each in steps if (why := _obstacle(each))])
    return list(steps.values())


class _Import:
    def __init__(
        self, client: Client, source: Store, target: str, rate: int | None, on_start: OnStart | None
    ) -> None:
        self._client, self._source, self._rate, self._on_start = client, source, rate, on_start
        (self._target,) = client.bdev_lvol_get_lvstores(target)
        self._hole = min(self._target["cluster_size"], _HOLE_BYTES_MAX)
        whole = [each for each in client.bdev_lvol_get_lvols() if not each["is_importing"]]
        self.present = {each["uuid"]: each for each in whole}
        self._aliases = {each["alias"] for each in whole}

    def _alias(self, volume: Volume) -> str:
        return f"{self._target['name']}/{volume.name}"

    def _differences(self, step: Step, found: Mapping[str, Any]) -> Iterator[str]:
        for what, there, here in [
            ("name or store", self._alias(step.volume), found["alias"]),
            ("size", step.volume.size, found["size"]),
            ("block size", self._source.block_size, found["block_size"]),
            ("snapshot", step.base and step.base.name, found["base_snapshot"]),
            ("type", step.volume.is_read_only, found["is_read_only"]),
        ]:
            if there != here:
                yield what

    def check(self, steps: list[Step]) -> None:
        problems = []
        for step in steps:
            name, found = step.volume.name, self.present.get(step.volume.uuid)
            if found and (what := next(self._differences(step, found), None)):
                problems.append(
                    f"{name!r} is here as {found['alias']}, with another {what}; delete that"
                )
            elif not found and self._alias(step.volume) in self._aliases:
                problems.append(f"{name!r} is the name of another volume here; rename that")
        _refuse(problems)

        cluster = self._target["cluster_size"]
        thick = [v for v, _ in steps if v.is_thick and v.uuid not in self.present]
        needed = sum(-(-volume.size // cluster) * cluster for volume in thick)
        if needed > (free := self._target["free_clusters"] * cluster):
            raise RefusedError(
                f"nothing was copied: the thick volumes alone need {format_size(needed)}, and "
                f"store '{self._target['name']}' has {format_size(free)} free"
            )

    def _copy_piece(self, step: Step, piece: Range, handle: Handle, buffer: memoryview) -> None:
        offset, view = piece[0], buffer[: piece[1] - piece[0]]
        self._source.read(step.volume, view, offset)
        data = runs_of_data(view, self._hole)
        for start, end in data:
            handle.write(view[start:end], offset + start)
        for start, end in without([(0, len(view))], data) if step.base else []:
            handle.zero(offset + start, offset + end)

    def copy(self, step: Step) -> None:
        volume, changes = step.volume, self._source.changes(*step)
        started = self._client.bdev_lvol_import_spdk(
            self._target["name"],
            volume.name,
            volume.uuid,
            volume.size,
            self._source.block_size,
            snapshot_name=step.base.uuid if step.base else None,
            thin_provision=not volume.is_thick,
            read_only=volume.is_read_only,
            bytes_per_sec=self._rate,
        )
        with transferring(self._client, started, self._on_start) as transfer:
            transfer.set_total(total(changes))
            with Pump(transfer) as pump:
                for piece in pieces(changes):
                    pump.run(pump.take(), partial(self._copy_piece, step, piece))
            self._source.source.check_still()

    def _compare_piece(self, step: Step, piece: Range, handle: Handle, buffer: memoryview) -> None:
        here, there = buffer[: piece[1] - piece[0]], bytearray(piece[1] - piece[0])
        handle.read(here, piece[0])
        self._source.read(step.volume, memoryview(there), piece[0])
        if not there.startswith(here):
            raise RefusedError(
                f"{self._alias(step.volume)} was imported before, and it or its source has been "
                f"written since, within {format_size(PIECE_BYTES)} of byte {piece[0]}; delete it "
                "to copy it anew, or keep it with --skip"
            )

    def compare(self, step: Step) -> None:
        """Its base has been compared, so only what differs from that on either side is read."""
        volume, base = step
        context, state = (f"qemu:dirty-bitmap:{base.name}", 1) if base else ("base:allocation", 0)
        try:
            started = self._client.bdev_lvol_export(
                volume.uuid, since=base.uuid if base else None, bytes_per_sec=self._rate
            )
        except RpcError as error:
            if error.code != -errno.EBUSY:
                raise
            raise RefusedError(
                f"{self._alias(volume)} was imported before, and is in use, so it cannot be "
                "compared with its source; keep it with --skip"
            ) from error
        with transferring(self._client, started, self._on_start, (context,)) as transfer:
            own = transfer.handle.ranges(transfer.size, context, state)
            either = merged([*own, *self._source.changes(volume, base)])
            transfer.set_total(total(either))
            with Pump(transfer) as pump:
                for piece in pieces(either):
                    pump.run(pump.take(), partial(self._compare_piece, step, piece))
            self._source.source.check_still()


def import_store(
    client: Client,
    source: Store,
    steps: list[Step],
    target: str,
    *,
    rate: int | None = None,
    on_start: OnStart | None = None,
    on_done: Callable[[Step, bool], object] = lambda step, was_there: None,
) -> None:
    """Carry out a plan in the store `target`. After a failure, each volume is whole or absent.

    `rate` is in bytes a second. Raises a RingwayError.
    """
    libnbd.library()
    work = _Import(client, source, target, rate, on_start)
    work.check(steps)
    for step in steps:
        was_there = step.volume.uuid in work.present
        (work.compare if was_there else work.copy)(step)
        on_done(step, was_there)
