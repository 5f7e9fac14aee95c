"""What a blk disk and a LUN share: each serves one bdev, under a serial.

The setting `serial` of one that is found is None if it has the default. The fact is what its guest
sees, where that is known.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ringway.desired import fields, places
from ringway.desired.fields import BDEV_FIELD, READONLY_FIELD, Field, Settings, flag_field
from ringway.desired.host import Host
from ringway.desired.model import Item, Items, is_unseen_volume

_SERIAL = re.compile("[!-~]([ -~]*[!-~])?")


def fields_with(serial_bytes_max: int) -> dict[str, Field]:
    def serial(value: Any) -> str:
        if len(fields.text(value)) > serial_bytes_max or not _SERIAL.fullmatch(value):
            raise ValueError(
                f"write up to {serial_bytes_max} ASCII characters, with no space at either end"
            )
        return str(value)

    return {
        "bdev": BDEV_FIELD,
        "readonly": READONLY_FIELD,
        "write_through": flag_field("Make each write durable before it completes."),
        "serial": Field(serial, "The serial number that the guest sees."),
        "keep_serial": flag_field("Use the serial even if another disk has it."),
    }


def flags(params: Mapping[str, Any], *keys: str) -> Settings:
    return {key: bool(params.get(key)) for key in keys}


def read(host: Host, bdev: str | None, params: Mapping[str, Any]) -> Settings:
    settings = {"bdev": bdev and host.name_of(bdev), "serial": params.get("serial")}
    return settings | flags(params, "readonly", "write_through")


def mark_shared_serials(host: Host) -> None:
    """Those that have one serial for different bdevs could be made again only with keep_serial."""
    groups = defaultdict(list)
    for item in host.items.values():
        if item.kind in ("disk", "lun") and item.facts.get("serial"):
            groups[item.facts["serial"]].append(item)
    for group in groups.values():
        for item in group if len({item.bdev for item in group}) > 1 else ():
            item.settings["keep_serial"] = True


def completed(item: Item, found: Item | None, host: Host, final: Items, *kept: str) -> Item:
    """While it has the same data, it keeps its serial and these settings, unless it declares them.

    A guest finds its disk by them.
    """
    if not found or not found.bdev or not item.bdev:
        return item
    place = places.location(found.bdev, host.items)
    is_renamed = found.bdev != item.bdev and not is_unseen_volume(found.bdev)
    if is_renamed and (not place or place != places.location(item.bdev, final)):
        return item
    inherited = {key: found.settings.get(key) for key in ("serial", *kept)}
    shown = found.facts.get("serial")
    if is_renamed and shown and _SERIAL.fullmatch(shown):
        inherited["serial"] = shown
    if item.settings["serial"] in (None, shown):
        inherited["keep_serial"] = True
    return replace(item, facts={"inherited": inherited})


def params(item: Item, *kept: str) -> Settings:
    """For the call that makes it, or that puts back one which was found."""
    inherited = item.facts.get("inherited", {"keep_serial": "serial" in item.facts})
    keys = ("serial", "keep_serial", *kept)
    result = {key: item.settings.get(key) or inherited.get(key) or None for key in keys}
    return result | flags(item.settings, "readonly", "write_through")


def that_count(keys: list[str], wanted: Item, found: Item, host: Host) -> list[str]:
    """Those of the differing keys that a guest would notice."""
    ignored = {"keep_serial"}
    if (bdev := host.bdevs.get(wanted.bdev or "")) and not bdev["supported_io_types"]["write"]:
        ignored.add("readonly")
    # The default of one that is missing is not known.
    if found.facts.get("serial") in (None, wanted.settings.get("serial")):
        ignored.add("serial")
    return [key for key in keys if key not in ignored]
