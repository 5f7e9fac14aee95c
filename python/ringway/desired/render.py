"""Writes objects as a document does, one a line, and without their secrets."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ringway.desired.fields import Settings
from ringway.desired.kinds import kinds
from ringway.desired.model import Item, Items, Key, bases, lun_address, provider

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
    for key, field in item.fields.items():
        if (value := item.settings.get(key)) not in (None, field.default, {}):
            result[key] = field.shown(value)
    return result


def summary(item: Item) -> str:
    return _value(shown(item))[1:-1]


def transitions(wanted: Item, found: Item, keys: Iterable[str]) -> str:
    def side(item: Item, key: str) -> str:
        if key == "type":
            return str(item.settings[key])
        field, value = item.fields[key], item.settings.get(key)
        return _value(field.shown(value)) if value or value is False else "none"

    return ", ".join(f"{key}: {side(found, key)} -> {side(wanted, key)}" for key in keys)


def _sources(items: Items) -> set[Key]:
    """What lazy volumes read from, with all that that is on."""
    pending = [provider(item.source, items) for item in items.values() if item.source]
    found: set[Key] = set()
    while pending:
        if (key := pending.pop()) and key not in found:
            found.add(key)
            pending += bases(items[key], items)
    return {key for key in found if key.kind != "split"}


def _declaration(item: Item, settings: Settings, is_source: bool, uuids: bool) -> Settings:
    result = shown(replace(item, settings=settings))
    if not uuids:
        # Most follow from the name or from chance, and would only be noise in a diff.
        result.pop("uuid", None)
    if is_source and item.facts and "size" in result and not item.fields["size"].required:
        # With a size it would be made where it is absent, and lazy volumes would read zeros.
        del result["size"]
    return result


def render(items: Items, uuids: bool = False) -> str:
    """A document that declares these objects. One that none can declare becomes a comment."""
    luns: dict[str, list[str]] = {}
    for item in sorted((item for item in items.values() if item.kind == "lun"), key=lun_address):
        disk, target, lun = lun_address(item)
        entry = {"target": target, "lun": lun} | shown(item)
        luns.setdefault(disk, []).append(f"      {_value(entry)},")
    lines, sources = [], _sources(items)
    for kind, rules in kinds().items():
        keys = sorted(key for key in items if key.kind == kind and rules.section)
        lines += [f"{rules.section}:"] * bool(keys)
        naming = rules.name_fields()
        for key in keys:
            if isinstance(settings := rules.described(items[key], items), str):
                lines.append(f"  # {_value(key.name)} is left out: {settings}")
                continue
            entry = _declaration(items[key], settings, key in sources, uuids)
            head = dict(zip(naming, key.name.split("/", len(naming) - 1), strict=True))
            line = f"  - {_value(head | entry)}"
            if kind == "store" and items[key].missing:
                lines.append(f"{line}  # It is missing, so its volumes are not listed.")
            elif kind == "disk" and key.name in luns:
                lines += [f"{line[:-1]}, luns: [", *luns[key.name], "    ]}"]
            else:
                lines.append(line)
    return "".join(f"{line}\n" for line in lines)
