"""Reads YAML or JSON into lists, dicts and text, and remembers the line of each.

YAML's guessing of types is left out: `no` and `010` stay text until a field says what they are.
No message quotes a value, since it could be a secret.
"""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from ringway.errors import RefusedError

BYTES_MAX = 1 << 20
VALUES_MAX = 200_000
DEPTH_MAX = 16

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


class Bare(str):
    """Text that had no quotes around it."""

    __slots__ = ()


class Entries(dict[str, Any]):
    """A mapping that knows its line, and the lines of its keys."""

    def __init__(self, line: int) -> None:
        super().__init__()
        self.line = line
        self.lines: dict[str, int] = {}


def quote_key(key: object) -> str:
    """`key:value` without a space is one key, so only what looks like a key is repeated."""
    word = re.match(r"[\w -]{0,24}", str(key))
    return f"'{key}'" if word and word[0] == str(key) else f"'{word[0][:8] if word else ''}...'"


def _decode(data: bytes, origin: str) -> str:
    if len(data) > BYTES_MAX:
        raise RefusedError(f"{origin} is larger than the limit of 1 MiB")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and data[:2].count(0) == 1:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        return re.sub("\r\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise RefusedError(f"{origin}: line {line}: this is not UTF-8; save it as UTF-8") from None


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


@dataclass
class _Builder:
    origin: str
    stream: Iterator[Any]
    is_json: bool
    values: int = 0
    anchors: dict[str, tuple[Any, int]] = field(default_factory=dict)

    def refuse(self, event: Any, problem: str) -> NoReturn:
        raise RefusedError(f"{self.origin}: line {event.start_mark.line + 1}: {problem}")

    def document(self) -> Any:
        found = []
        for event in self.stream:
            if isinstance(event, events.NodeEvent) and (value := self.value(event, 0)) is not None:
                found.append(value)
                if len(found) > 1:
                    self.refuse(event, "a second document starts here; join it to the first")
        return found[0] if found else None

    def value(self, event: Any, depth: int) -> Any:
        before = self.values
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self.anchors:
                self.refuse(event, "this alias has no anchor before it; quote text with a *")
            value, weight = self.anchors[event.anchor]
            self.count(event, weight)
            return value
        self.count(event, 1)
        if depth > DEPTH_MAX:
            self.refuse(event, f"this is nested deeper than the limit of {DEPTH_MAX}")
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            self.refuse(event, "tags are not supported; quote text that starts with a !")
        if isinstance(event, events.ScalarEvent):
            value = self.scalar(event)
        elif isinstance(event, events.SequenceStartEvent):
            value = [self.value(member, depth + 1) for member in self.members()]
        else:
            value = self.mapping(event, depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = value, self.values - before
        return value

    def count(self, event: Any, values: int) -> None:
        self.values += values
        if self.values > VALUES_MAX:
            self.refuse(event, f"there are over {VALUES_MAX:,} values, with aliases written out")

    def members(self) -> Iterator[Any]:
        while not isinstance(event := next(self.stream), events.CollectionEndEvent):
            yield event

    def scalar(self, event: Any) -> Any:
        if event.style or event.tag:
            try:
                # JSON writes some characters as two escapes.
                return event.value.encode("utf-16", "surrogatepass").decode("utf-16")
            except UnicodeError:
                self.refuse(event, "an escape here is half of a character")
        if self.is_json:
            return json.loads(event.value)
        return Bare(event.value) if event.value else None

    def mapping(self, start: Any, depth: int) -> Entries:
        entries = Entries(start.start_mark.line + 1)
        for event in self.members():
            key = self.value(event, depth)
            if not isinstance(key, str):
                self.refuse(event, "a key must be a word; is this a template that was not filled?")
            if key in entries:
                self.refuse(event, f"{quote_key(key)} is also on line {entries.lines[key]}")
            entries.lines[key] = event.start_mark.line + 1
            entries[key] = self.value(next(self.stream), depth)
        merged = entries.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, Entries):
                self.refuse(start, "<< takes the alias of a mapping, or a list of them")
            for key in [key for key in other if key not in entries]:
                entries[key], entries.lines[key] = other[key], other.lines[key]
        return entries


def parse(data: bytes, origin: str) -> Any:
    """The one document in `data`, or None. `origin` starts each message."""
    text = _decode(data, origin)
    is_json = _is_json(text)
    # No-break spaces come with text from a web page. In a name, YAML can write one as "\_".
    text = text.replace("\t" if is_json else "\N{NO-BREAK SPACE}", " ")
    text = re.sub(r"(?m)(?<![ \t])[ \t]+$", "", text)
    try:
        return _Builder(origin, YAML(typ="safe", pure=True).parse(text), is_json).document()
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise RefusedError(f"{origin}: line {line}: there is a control character") from None
    except MarkedYAMLError as error:
        raise RefusedError(f"{origin}: {_syntax_error(error, text)}") from None
    except (AssertionError, ValueError, OverflowError):
        # The parser lets these out for an unknown %YAML version, and for \U past Unicode.
        raise RefusedError(f"{origin}: a % directive or a \\ escape is not valid YAML") from None


def _syntax_error(error: MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark or error.context_mark
    read = "\n".join(text.split("\n")[: mark.line + 1])
    if foreign := re.search(r"(?m)^[ \t]*(```|//|/\*)", read):
        line = read.count("\n", 0, foreign.start()) + 1
        what = "a fence from Markdown" if foreign[1] == "```" else "a comment that JSON forbids"
        return f"line {line}: this is {what}; delete it, or start it with #"
    problem = re.sub(r"'[^'<]{4,}'", "some text", str(error.problem))
    if text[mark.index : mark.index + 1] == "\t":
        problem = "YAML does not allow a tab here; use spaces"
    elif error.context_mark and error.context_mark.line != mark.line:
        problem += f", {error.context} from line {error.context_mark.line + 1}"
    return f"line {mark.line + 1}, column {mark.column + 1}: {problem}"
