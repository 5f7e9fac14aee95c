"""What a blk disk and a LUN share: each serves one bdev."""

from collections.abc import Mapping
from typing import Any

from ringway.desired.fields import BDEV_FIELD, READONLY_FIELD, Settings, flag_field
from ringway.desired.host import Host
from ringway.desired.model import Item

FIELDS = {
    "bdev": BDEV_FIELD,
    "readonly": READONLY_FIELD,
    "write_through": flag_field("Make each write durable before it completes."),
}


def flags(params: Mapping[str, Any], *keys: str) -> Settings:
    return {key: bool(params.get(key)) for key in keys}


def read(host: Host, bdev: str | None, params: Mapping[str, Any]) -> Settings:
    return {"bdev": bdev and host.name_of(bdev), **flags(params, "readonly", "write_through")}


def that_count(keys: list[str], wanted: Item, host: Host) -> list[str]:
    """On a read-only bdev it is read-only, whatever it declares."""
    bdev = host.bdevs.get(wanted.bdev or "")
    is_writable = not bdev or bdev["supported_io_types"]["write"]
    return [key for key in keys if is_writable or key != "readonly"]
