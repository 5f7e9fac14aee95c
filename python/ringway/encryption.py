"""Encrypted volumes and their keys. A key is only ever named: the daemon reads its file."""

import re
from typing import Any

from ringway.client import Client
from ringway.errors import RefusedError, RpcError
from ringway.results import Bdev

_MAGIC = b"LUKS\xba\xbe"
# How the UUID of a header that the daemon has made begins, and where both versions keep it.
_OWN_UUID, _UUID_OFFSET = b"72696e67-", 168


def describe(client: Client, name: str) -> dict[str, Any] | None:
    """The `key_file` and `allow_discards` of an encrypted volume or a LUKS bdev, or else None."""
    return in_description(client.bdev_get_bdevs(name)[0])


def in_description(bdev: Bdev) -> dict[str, Any] | None:
    """The same, from an entry of bdev_get_bdevs."""
    specific = bdev["driver_specific"]
    found: dict[str, Any] | None = specific.get("luks") or specific.get("lvol", {}).get(
        "encryption"
    )
    return found


def change_key(client: Client, name: str, key_file: str) -> None:
    """Have it opened with another key from now on, and destroy the slot of the old one.

    No data is rewritten. Wherever this is cut short, the key file that it then names opens it.
    """
    if not (found := describe(client, name)):
        raise RefusedError(f"'{name}' is neither an encrypted volume nor a LUKS bdev")
    if (old := found["key_file"]) == key_file:
        raise RefusedError(
            f"'{name}' is opened with {old} now. Leave the old key there, and put the new one into "
            "another file"
        )
    client.bdev_luks_add_key(name, key_file)
    client.bdev_luks_set_key(name, key_file=key_file)
    try:
        client.bdev_luks_remove_key(name, old)
    except RpcError as error:
        raise RefusedError(
            f"'{name}' is opened with {key_file} now, but {old} still opens it too: "
            f"{error.explained()}"
        ) from error


def copy_in(client: Client, source: str, volume: str, key_file: str) -> None:
    """Copy a plain bdev or snapshot into an encrypted volume that nothing uses."""
    # After a crash this bdev comes back, and keeps disks off the half-filled volume.
    name = f"unfinished-copy-{client.bdev_get_bdevs(volume)[0]['uuid']}"
    client.bdev_luks_create(name, volume, key_file)
    try:
        client.job_wait(client.bdev_copy(source, name, force=True)["id"])
    finally:
        client.bdev_luks_delete(name)


def is_own_image(head: bytes) -> bool:
    """Whether a raw image that starts so is the export of an encrypted volume."""
    return head.startswith(_MAGIC) and head.startswith(_OWN_UUID, _UUID_OFFSET)


def sector_size(head: bytes) -> int | None:
    """That of the LUKS image which starts so. It is a hint: the daemon checks it."""
    if not head.startswith(_MAGIC):
        return None
    found = re.search(rb'"sector_size" *: *(512|1024|2048|4096)\b', head)
    return int(found[1]) if found and head[7] == 2 else 512
