"""Checks a document by itself, with no daemon, and turns it into items."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any

from jsonschema import Draft7Validator

from ringway.desired import naming, source
from ringway.desired.fields import HIDDEN, Field, Fields, Settings, choice, texts_in
from ringway.desired.kinds import kinds
from ringway.desired.kinds.lun import LUN_ADDRESS
from ringway.desired.model import Item, Items, Key, lun_key, validate
from ringway.errors import RefusedError

ENTRIES_MAX = 20_000
DEFAULT_TYPES = {"disk": "blk"}

_SECTIONS = {rules.section: name for name, rules in kinds().items() if rules.section}
_SHAPES = {"array": "a list, with a - before each entry", "object": "a mapping of keys to values"}


@dataclass(frozen=True)
class Document:
    """What a host should have."""

    items: Items

    def __repr__(self) -> str:
        return f"<Document of {len(self.items)} objects>"

    def without_secrets(self, text: str) -> str:
        """For messages from the daemon or a program, which may repeat what they were given."""
        secrets = {
            secret
            for item in self.items.values()
            for key, field in item.fields.items()
            if field.secret
            for secret in texts_in(item.settings[key])
        }
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, HIDDEN)
        return text


@cache
def _entry_fields(kind: str, type_name: str | None) -> Fields:
    """All that an entry may say, with what names it."""
    rules = kinds()[kind]
    own = rules.fields_for({"type": type_name})
    if kind == "lun":
        return {**LUN_ADDRESS, **own}
    known = dict(rules.name_fields())
    if rules.renaming:
        known["renamed_from"] = Field(rules.parse_name)
    if type_name:
        known["type"] = Field(choice(type_name), default=type_name)
    if (kind, type_name) == ("disk", "scsi"):
        known["luns"] = Field(list, default=(), shape="array")
    return {**known, **own}


@cache
def _validator(kind: str, type_name: str | None) -> Draft7Validator:
    known = _entry_fields(kind, type_name)
    return Draft7Validator(
        {
            "properties": {key: {"type": f.shape} if f.shape else {} for key, f in known.items()},
            "propertyNames": {"enum": list(known)},
            "allOf": [{"required": [key]} for key, field in known.items() if field.required],
        }
    )


def _unknown(key: object, known: Iterable[str]) -> str:
    near = get_close_matches(str(key).lower(), known, n=1)
    advice = f"did you mean '{near[0]}'?" if near else f"there are {', '.join(known)}"
    return f"{source.quote_key(key)} is not known here; {advice}"


def _is_nothing(value: Any) -> bool:
    words = ("~", "null", "Null", "NULL")
    return value is None or (isinstance(value, source.Bare) and value in words)


class _Reader:
    """Goes on after a mistake, so that all are reported at once."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.items: Items = {}
        self.problems: list[str] = []
        self.entries = 0

    def where(self, entry: Any, trail: str, key: Any = None) -> str:
        if isinstance(entry, source.Entries):
            return f"{self.origin}: line {entry.lines.get(key, entry.line)}: "
        return f"{self.origin}: {trail}: " if trail else f"{self.origin}: "

    def read(self, data: Any) -> None:
        if not isinstance(data, Mapping):
            found = "it is empty" if data is None else "line 1: it is not a mapping"
            raise RefusedError(f"{self.origin}: {found}; write sections such as bdevs: and disks:")
        for name, entries in data.items():
            where = self.where(data, "", name)
            if name in _SECTIONS:
                for entry, trail in self.listed(entries, where, name, name):
                    self.entry(_SECTIONS[name], entry, trail)
            elif not str(name).startswith("x-"):
                self.problems.append(where + _unknown(name, _SECTIONS))

    def listed(self, entries: Any, where: str, name: str, trail: str) -> Iterator[tuple[Any, str]]:
        if _is_nothing(entries):
            return
        if not isinstance(entries, list | tuple):
            self.problems.append(f"{where}{name} must be {_SHAPES['array']}")
            return
        self.entries += len(entries)
        if self.entries > ENTRIES_MAX:
            raise RefusedError(f"{where}there are more entries than the limit of {ENTRIES_MAX:,}")
        for index, entry in enumerate(entries):
            if isinstance(entry, Mapping):
                yield entry, f"{trail}[{index}]"
            else:
                self.problems.append(
                    f"{where}entry {index + 1} of {name} must be {_SHAPES['object']}"
                )

    def type_of(self, kind: str, entry: Any, trail: str) -> str | None:
        types = kinds()[kind].types()
        given = entry.get("type", DEFAULT_TYPES.get(kind))
        if isinstance(given, str) and given.lower() in types:
            return given.lower()
        is_null = "type" in entry and given is None and "null" in types
        quoting = ', with "null" in quotes' if is_null else ""
        where = self.where(entry, trail, "type")
        self.problems.append(f"{where}type must be one of {', '.join(types)}{quoting}")
        return None

    def settings(self, kind: str, type_name: str | None, entry: Any, trail: str) -> Settings | None:
        known = _entry_fields(kind, type_name)
        # A list, like a section, may come from a template's loop that had nothing to go through.
        given = {k: value for k, value in entry.items() if k != "luns" or not _is_nothing(value)}
        problems = {
            key: f"{key} has no value, as from a template's variable that is not set; "
            + ("give one" if known[key].required else "give one, or leave the key out")
            for key, value in given.items()
            if key in known
            and key != "type"
            and (value in (None, "") or (_is_nothing(value) and not known[key].required))
        }
        for error in _validator(kind, type_name).iter_errors(given):
            wanted: Any = error.validator_value
            if error.validator == "required":
                problems[wanted[0]] = f"a {type_name or kind} entry needs '{wanted[0]}'"
            elif error.validator == "type":
                problems.setdefault(error.path[0], f"{error.path[0]} must be {_SHAPES[wanted]}")
            else:
                problems[error.instance] = _unknown(error.instance, known)
        settings = {key: field.default for key, field in known.items()}
        for key in [key for key in given if key not in problems]:
            try:
                settings[key] = known[key].parse(given[key])
            except ValueError as error:  # noqa: PERF203
                problems[key] = f"{key}: {error}"
        self.problems += [self.where(entry, trail, key) + text for key, text in problems.items()]
        return None if problems else settings

    def entry(self, kind: str, entry: Any, trail: str) -> None:
        type_name = None
        if kinds()[kind].types() and not (type_name := self.type_of(kind, entry, trail)):
            return
        if (settings := self.settings(kind, type_name, entry, trail)) is None:
            return
        name = "/".join(map(settings.pop, kinds()[kind].name_fields()))
        luns, old = settings.pop("luns", ()), settings.pop("renamed_from", None)
        self.add(Item(Key(kind, name), settings, self.where(entry, trail), renamed_from=old))
        for lun, place in self.listed(luns, self.where(entry, trail), "luns", f"{trail}.luns"):
            if (settings := self.settings("lun", None, lun, place)) is not None:
                key = lun_key(name, settings.pop("target"), settings.pop("lun"))
                self.add(Item(key, settings, self.where(lun, place)))

    def add(self, item: Item) -> None:
        try:
            if other := self.items.get(item.key):
                first = other.where.removeprefix(f"{self.origin}: ").removesuffix(": ")
                raise ValueError(f"it is declared twice; see also {first}")
            validate(item)
        except ValueError as error:
            self.problems.append(item.problem(str(error)))
        self.items.setdefault(item.key, item)


def from_mapping(data: Any, origin: str = "the document") -> Document:
    """Check what a YAML or JSON parser gave. Raise RefusedError with all its mistakes."""
    reader = _Reader(origin)
    reader.read(data)
    reader.problems += naming.mistakes(reader.items)
    if reader.problems:
        raise RefusedError(*reader.problems)
    return Document(reader.items)


def load(data: bytes, origin: str = "the document") -> Document:
    """Like from_mapping, from the bytes of a file. Messages start with `origin` and the line."""
    return from_mapping(source.parse(data, origin), origin)
