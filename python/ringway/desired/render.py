"""Writes objects as a document does, one a line, and without their secrets."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ringway.desired.model import Item, Items, lun_address
from ringway.desired.sections import SECTIONS, fields_of

# What any YAML parser reads as text: a size, or a word that is no boolean.
_BARE = re.compile(r"[0-9]+[BKMGTP]|(?!(?i:y|n|yes|no|on|off|true|false|null)$)[A-Za-z/][\w./-]*")


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{_value(key)}: {_value(member)}" for key, member in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, str) and _BARE.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())


def shown(item: Item) -> dict[str, Any]:
    """The settings that are not at their defaults."""
    result = {"type": item.settings["type"]} if "type" in item.settings else {}
    for key, field in fields_of(item.kind, item.settings).items():
        if (value := item.settings.get(key)) not in (None, field.default):
            result[key] = field.shown(value)
    return result


def summary(item: Item) -> str:
    return _value(shown(item))[1:-1]


def transitions(wanted: Item, found: Item, keys: Iterable[str]) -> str:
    def side(item: Item, key: str) -> str:
        if key == "type":
            return str(item.settings[key])
        field, value = fields_of(item.kind, item.settings)[key], item.settings.get(key)
        return _value(field.shown(value)) if value or value is False else "none"

    return ", ".join(f"{key}: {side(found, key)} -> {side(wanted, key)}" for key in keys)


def _line(head: dict[str, Any], item: Item) -> str:
    settings = shown(item)
    if item.kind == "bdev":
        # Most follow from the name, and would only be noise in a diff.
        settings.pop("uuid", None)
    return _value(head | settings)


def render(items: Items) -> str:
    luns: dict[str, list[str]] = {}
    for item in sorted((item for item in items.values() if item.kind == "lun"), key=lun_address):
        disk, target, lun = lun_address(item)
        luns.setdefault(disk, []).append(f"      {_line({'target': target, 'lun': lun}, item)},")
    lines = []
    for title, section in SECTIONS.items():
        keys = sorted(key for key in items if key.kind == section.kind)
        lines += [f"{title}:"] * bool(keys)
        for key in keys:
            line = f"  - {_line({section.key: key.name}, items[key])}"
            if key.kind == "disk" and key.name in luns:
                lines += [f"{line[:-1]}, luns: [", *luns[key.name], "    ]}"]
            else:
                lines.append(line)
    return "".join(f"{line}\n" for line in lines)
