"""Which snapshots a policy takes and keeps. Hours, days and weeks are those of UTC."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ringway.client import Client
from ringway.errors import RingwayError, RpcError
from ringway.labels import OWN_PREFIX
from ringway.results import Volume

#: A volume's policy, as Policy.parse reads it.
POLICY_LABEL = "keep-snapshots"
#: The labels of a snapshot that a policy has taken.
TAKEN_BY_POLICY = {f"{OWN_PREFIX}taken-by": "policy"}
#: How many chains of backups end at this snapshot.
CHAINS_LABEL = f"{OWN_PREFIX}backup-chains"
#: The UUID of the snapshot from which this one's delta was made.
SINCE_LABEL = f"{OWN_PREFIX}backup-since"
COUNT_MAX = 999

_HOUR, _DAY = 3600, 86400
_SECONDS = {"hourly": _HOUR, "daily": _DAY, "weekly": 7 * _DAY}
_FIRST_MONDAY = 4 * _DAY
_POLICY = re.compile(r"(?:([0-9]{1,3})h)?(?:([0-9]{1,3})d)?(?:([0-9]{1,3})w)?")


def _period(kind: str, seconds: float) -> int:
    return int(seconds - _FIRST_MONDAY) // _SECONDS[kind]


class Policy(NamedTuple):
    """For how many hours, days and weeks the newest snapshot of each is kept.

    Periods without a snapshot do not count, so a host that was off loses none for it.
    """

    hourly: int = 0
    daily: int = 0
    weekly: int = 0

    @classmethod
    def parse(cls, text: str) -> "Policy":
        """Raises ValueError."""
        found = _POLICY.fullmatch(text)
        if not found or not any(policy := cls(*(int(count or 0) for count in found.groups()))):
            raise ValueError(
                f"{POLICY_LABEL}={text} is no policy; write how many hourly, daily and weekly "
                "snapshots to keep, as in 24h7d4w or 7d"
            )
        return policy

    def __str__(self) -> str:
        return "".join(f"{count}{kind[0]}" for kind, count in self._counts().items())

    def _counts(self) -> dict[str, int]:
        return {kind: count for kind, count in self._asdict().items() if count}

    def is_due(self, taken: Iterable[int], now: float) -> bool:
        """Whether the shortest of its periods has no snapshot yet."""
        shortest = next(iter(self._counts()))
        return all(_period(shortest, time) != _period(shortest, now) for time in taken)

    def reasons(self, taken: Sequence[int], now: float) -> list[list[str]]:
        """For each of these times, which rise: why its snapshot is kept. None, if it is not.

        One that a wrong clock has dated ahead is kept, and takes no other's place.
        """
        reasons = [["dated ahead"] * (time > now) for time in taken]
        for kind, count in self._counts().items():
            newest = {_period(kind, time): at for at, time in enumerate(taken) if time <= now}
            for at in list(newest.values())[-count:]:
                reasons[at].append(kind)
        return reasons


def is_by_policy(labels: Mapping[str, str]) -> bool:
    return TAKEN_BY_POLICY.items() <= labels.items()


def backup_bases(volumes: Iterable[Mapping[str, Any]]) -> set[str]:
    """The UUIDs of the snapshots that the next deltas may need, given all with their labels.

    That is the end of each chain, and the one before, in case the last delta was not stored.
    """
    ends = [volume for volume in volumes if CHAINS_LABEL in volume["labels"]]
    return {uuid for end in ends for uuid in (end["uuid"], end["labels"].get(SINCE_LABEL)) if uuid}


def _chains(snapshot: Volume, more: int) -> dict[str, str | None]:
    text = snapshot["labels"].get(CHAINS_LABEL, "0")
    count = (int(text) if text.isdecimal() else 1) + more
    return {CHAINS_LABEL: str(min(count, COUNT_MAX)) if count > 0 else None}


def _can_be_marked(client: Client, snapshot: Volume) -> bool:
    """Only what was taken of a volume is ever pruned. A store of format 1 has no such thing."""
    if not snapshot.get("snapshot_of"):
        return False
    return client.bdev_lvol_get_lvstores(snapshot["lvs"]["name"])[0]["state"] == "online"


@contextmanager
def backing_up(client: Client, snapshot: Volume, since: Volume | None) -> Iterator[None]:
    """Surrounds an export that a delta can follow, and moves its chain's mark to `snapshot`.

    The new mark comes first and the old one goes last, so an interruption only keeps too much.
    """
    if not _can_be_marked(client, snapshot):
        yield
        return
    marks = _chains(snapshot, 1) | ({SINCE_LABEL: since["uuid"]} if since else {})
    try:
        client.bdev_lvol_set_labels(snapshot["uuid"], marks)
    except RpcError as error:
        # A full catalog must not stop backups, unless the timer could then delete their base.
        if error.reason != "limit" or is_by_policy(snapshot["labels"]):
            raise
        since = None
    try:
        yield
    except BaseException:
        with suppress(RingwayError):
            client.bdev_lvol_set_labels(
                snapshot["uuid"], {k: snapshot["labels"].get(k) for k in marks}
            )
        raise
    if since:
        with suppress(RingwayError):
            client.bdev_lvol_set_labels(since["uuid"], _chains(since, -1))
