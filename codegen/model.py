"""Joins each method's table of parameters, which the daemon gives, with the comment above it."""

import json
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

# Each type of the reference, with its annotation and the type in the table that it may refine.
TYPES = {
    "string": ("str", "any"),
    "boolean": ("bool", "any"),
    "integer": ("int", "any"),
    "any": ("object", "any"),
    "path": ("str | os.PathLike[str]", "string"),
    "absolute path": ("str | os.PathLike[str]", "string"),
    "list": ("Sequence[object]", "any"),
    "list of strings": ("Sequence[str]", "any"),
    "object": ("Mapping[str, object]", "any"),
    "object of strings": ("Mapping[str, str]", "any"),
}

_COMMENT = r"^/\*\*((?:(?!\*/).)*)\*/\n"
_DEFINITION = re.compile(_COMMENT + r"RPC_METHOD\w*\((?:\w+,\s*)?(\w+)\)", re.DOTALL | re.MULTILINE)
_SECTION = re.compile(r"^/\*\* @section ([^(\n]+?)(?: \((\S+)\))? \*/$", re.MULTILINE)


class DescriptionError(Exception):
    """A comment is missing or malformed, or disagrees with its method's table."""


@dataclass
class Param:
    name: str
    type: str
    required: bool
    text: str = ""


@dataclass
class Method:
    """`off` and `ignored` name SPDK's parameters that Ringway takes, but has no use for."""

    name: str
    params: dict[str, Param]
    off: list[str]
    ignored: list[str]
    section: str = ""
    guide: str | None = None
    paragraphs: list[str] = field(default_factory=list)
    result_type: str = "None"
    result_text: str = "true"
    signature: str | None = None


def _from_table(name: str, table: list[dict[str, Any]]) -> Method:
    return Method(
        name,
        params={row["name"]: Param(**row) for row in table if row["type"] in TYPES},
        off=[row["name"] for row in table if row["type"] == "off"],
        ignored=[row["name"] for row in table if row["type"] == "ignored"],
    )


def _describe_params(method: Method, line: str) -> None:
    match = re.fullmatch(r"((?:\w+, )*\w+)(?: \(([^)]*)\))?(?:: (.+))?", line)
    if not match:
        raise DescriptionError(f"'@param {line}' is not like '@param NAME (TYPE): TEXT'")
    names, refined, text = match.groups()
    for name in names.split(", "):
        if not (param := method.params.get(name)):
            raise DescriptionError(f"its table has no parameter '{name}'")
        if refined:
            fitting = [kind for kind, (_, base) in TYPES.items() if base == param.type]
            if refined not in fitting:
                choices = ", ".join(fitting) or f"no other, since it is parsed as {param.type}"
                raise DescriptionError(f"'{name}' cannot have type '{refined}'; it takes {choices}")
            param.type = refined
        param.text = text or param.text


def describe(method: Method, comment: str) -> None:
    """Fill in a method from the text between `/**` and `*/`."""
    prose, *tags = re.split(
        r"^@", re.sub(r"^ *\*? *", "", comment, flags=re.MULTILINE), flags=re.MULTILINE
    )
    method.paragraphs = [" ".join(part.split()) for part in prose.split("\n\n") if part.strip()]
    if not method.paragraphs:
        raise DescriptionError("its comment must start by saying what it does")
    for tag in tags:
        word, _, rest = " ".join(tag.split()).partition(" ")
        if word == "param":
            _describe_params(method, rest)
        elif word == "returns" and ": " in rest:
            method.result_type, method.result_text = rest.split(": ", 1)
        elif word == "python":
            method.signature = rest
        else:
            raise DescriptionError(
                f"'@{word} {rest}' is none of '@param', '@returns TYPE: TEXT' and '@python'"
            )


def _read_comments(path: Path, methods: dict[str, Method]) -> list[Method]:
    text = path.read_text()
    found = []
    for definition in _DEFINITION.finditer(text):
        comment, name = definition.groups()
        try:
            if not (sections := _SECTION.findall(text, 0, definition.start())):
                raise DescriptionError("no '/** @section TITLE */' comes before it")
            if name not in methods:
                raise DescriptionError("the daemon has no such method")
            method = methods.pop(name)
            method.section, method.guide = sections[-1]
            describe(method, comment)
        except DescriptionError as error:
            raise DescriptionError(f"{path}: {name}: {error}") from None
        found.append(method)
    return found


def load(dump_tables: Path, sources: Path = ROOT / "target") -> tuple[list[Method], list[str]]:
    """Return the methods in the order of their sources, and the names of those with no effect."""
    dump = subprocess.run([dump_tables], check=True, stdout=subprocess.PIPE, timeout=120).stdout
    tables = {row["name"]: row["params"] for row in map(json.loads, dump.splitlines())}
    left = {name: _from_table(name, rows) for name, rows in tables.items() if rows is not None}
    methods = [m for path in sorted(sources.rglob("*.c")) for m in _read_comments(path, left)]
    if left:
        raise DescriptionError(
            f"{', '.join(left)}: a /** comment */ must stand right above RPC_METHOD; "
            "see target/rpc/method.h"
        )
    return methods, [name for name, rows in tables.items() if rows is None]
