"""The settings that several kinds and verbs share."""

from typing import Any

from ringway.desired import fields
from ringway.desired.fields import Field, Fields, Settings, integer
from ringway.desired.kinds import kinds
from ringway.units import MIB, exact_size, parse_mebibytes

IOPS_MAX = 1_000_000_000
MEBIBYTES_MAX = 1_000_000


def _mebibytes(value: Any) -> int:
    if (size := parse_mebibytes(value)) > MEBIBYTES_MAX * MIB:
        raise ValueError(f"the most is {MEBIBYTES_MAX:,} MiB")
    return size


def _requests(description: str) -> Field:
    return Field(integer(0, IOPS_MAX), description, default=0)


def _bytes(description: str) -> Field:
    return Field(_mebibytes, description, default=0, show=exact_size)


# Each setting with the daemon's name for it.
_RATES = {
    "iops": ("rw_ios_per_sec", _requests("Requests a second, such as 25k.")),
    "read_iops": ("r_ios_per_sec", _requests("Reads a second.")),
    "write_iops": ("w_ios_per_sec", _requests("Writes a second.")),
    "bandwidth": ("rw_mbytes_per_sec", _bytes("Bytes a second, such as 200M.")),
    "read_bandwidth": ("r_mbytes_per_sec", _bytes("Bytes read a second.")),
    "write_bandwidth": ("w_mbytes_per_sec", _bytes("Bytes written a second.")),
    "burst_ios": ("burst_ios", _requests("Unused requests that are saved up.")),
    "burst_bytes": ("burst_mbytes", _bytes("Unused bytes that are saved up.")),
}
RATES = {key: field for key, (_, field) in _RATES.items()}
# These are a bdev's only, and the daemon has the same names for them.
SHARES = {
    "weight": Field(integer(0, 10_000), "Its part of a busy drive. 0 means 100.", default=0),
    "drive_depth": Field(
        integer(0, 65_536), "Of a drive: the requests that its disks share. 0 means 256.", default=0
    ),
}


def _unit(param: str) -> int:
    return MIB if "mbytes" in param else 1


def rates_to_params(settings: Settings) -> dict[str, Any]:
    """Rates that are absent or None are left out, and so stay as they are."""
    given = {param: settings.get(key) for key, (param, _) in _RATES.items()}
    given |= {key: settings.get(key) for key in SHARES}
    return {param: value // _unit(param) for param, value in given.items() if value is not None}


def rates_from_params(params: dict[str, Any]) -> Settings:
    return {key: params.get(param, 0) * _unit(param) for key, (param, _) in _RATES.items()}


ACCESS = {
    "owner": Field(fields.account, "The user who may connect. With no group, only that user."),
    "group": Field(fields.account, "The group whose members may connect."),
    "mode": Field(fields.mode, "The socket's mode, such as 0660."),
}


def fields_of(kind: str, settings: Settings) -> Fields:
    """`settings` needs only the `type`, and that only for a kind that has types."""
    return kinds()[kind].fields_for(settings)
