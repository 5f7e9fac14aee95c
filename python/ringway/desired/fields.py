"""The settings that an entry can have. A parser raises ValueError with advice."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from ringway.units import exact_size, parse_count, parse_size

Settings = dict[str, Any]
Parser = Callable[[Any], Any]

HIDDEN = "(hidden)"
NAME_BYTES_MAX = 127
VOLUME_NAME_BYTES_MAX = 63
NQN_BYTES_MAX = 223
CPUS_MAX = 1024

SOCKET_PATH_BYTES_MAX = 107
KEY_FILE_BYTES_MAX = 199
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Field:
    """One setting. Left out, it is `default`; a default of None accepts whatever the daemon has.

    The value of a `secret` one is in no diff and no message. `show` gives a value as it is written.
    `shape` is its JSON type, where that is "array" or "object".
    """

    parse: Parser
    help: str = ""
    required: bool = False
    default: Any = None
    secret: bool = False
    show: Callable[[Any], Any] = field(default=lambda value: value)
    shape: str | None = None

    def shown(self, value: Any) -> Any:
        return HIDDEN if self.secret else self.show(value)


Fields = Mapping[str, Field]


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from texts_in(member)
    elif isinstance(value, str) and value:
        yield value


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("it must be text; put it in quotes where it was first written")
    if not value or re.search("[\x00-\x1f\x7f\ud800-\udfff]", value):
        raise ValueError("it must not be empty, or have a control character")
    return str(value)


def name(value: Any, bytes_max: int = NAME_BYTES_MAX) -> str:
    word = text(value)
    if "/" in word or word in (".", "..") or len(word.encode()) > bytes_max:
        raise ValueError(f"a name has at most {bytes_max} bytes and no slash, and is not . or ..")
    return word


def store_name(value: Any) -> str:
    return name(value, VOLUME_NAME_BYTES_MAX)


def volume_name(value: Any) -> str:
    store, _, volume = text(value).partition("/")
    if not store or not volume:
        raise ValueError("write STORE/VOLUME, as in pool/vm1")
    return f"{store_name(store)}/{store_name(volume)}"


def bdev_name(value: Any) -> str:
    """A bdev that is used: its name, or STORE/VOLUME."""
    if text(value).startswith("/"):
        raise ValueError("this takes a bdev's name, not a path; make a bdev of the path first")
    return volume_name(value) if "/" in value else name(value)


def path(value: Any) -> str:
    if not text(value).startswith("/"):
        raise ValueError("write the whole path, from /")
    return str(value)


def key_file(value: Any) -> str:
    word = text(value)
    if word.startswith(".") or ("/" in word and not word.startswith("/")):
        raise ValueError("write the whole path, from /, or the name of a systemd credential")
    if len(word.encode()) > KEY_FILE_BYTES_MAX:
        raise ValueError(f"a key file's path has at most {KEY_FILE_BYTES_MAX} bytes")
    return word


def socket_path(value: Any) -> str:
    if len(path(value).encode()) > SOCKET_PATH_BYTES_MAX:
        raise ValueError(f"a socket's path has at most {SOCKET_PATH_BYTES_MAX} bytes")
    return str(value)


def nqn(value: Any) -> str:
    # The kernel takes all of a connection's options as one line with commas.
    if re.search(r"[,\s]", text(value)) or len(value.encode()) > NQN_BYTES_MAX:
        raise ValueError(f"it has at most {NQN_BYTES_MAX} bytes, and no comma or space")
    return str(value)


def flag(value: Any) -> bool:
    if (word := str(value).lower()) not in _FLAGS:
        raise ValueError("write true or false")
    return _FLAGS[word]


def uuid(value: Any) -> str:
    try:
        return str(UUID(text(value)))
    except ValueError:
        raise ValueError("write a UUID, as 8-4-4-4-12 hexadecimal digits") from None


def account(value: Any) -> str:
    """A user or a group, by name or by number."""
    return str(value) if type(value) is int and value >= 0 else text(value)


def mode(value: Any) -> str:
    # YAML 1.1 reads 0660 as the number 432.
    if not isinstance(value, str) or not re.fullmatch("0?[0-7]{3}", value):
        raise ValueError('write three octal digits in quotes, such as "0660"')
    return value.zfill(4)


def choice(*words: str) -> Parser:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in words:
            raise ValueError(f"write one of {', '.join(words)}")
        return value.lower()

    return parse


def integer(least: int, most: int) -> Parser:
    def parse(value: Any) -> int:
        if not least <= (number := parse_count(value)) <= most:
            raise ValueError(f"it must be from {least:,} to {most:,}")
        return number

    return parse


def power_of_two(least: int, most: int) -> Parser:
    def parse(value: Any) -> int:
        size = parse_size(value)
        if size & (size - 1) or not least <= size <= most:
            raise ValueError(f"write a power of two from {exact_size(least)} to {exact_size(most)}")
        return size

    return parse


def cpus(value: Any) -> tuple[int, ...]:
    """A list such as 2-5,8, with or without brackets."""
    words = value if isinstance(value, list | tuple) else str(value).strip("[]").split(",")
    found: set[int] = set()
    for word in words:
        span = re.fullmatch(r" *([0-9]{1,4})(?:-([0-9]{1,4}))? *", str(word))
        if not span or not int(span[1]) <= int(span[2] or span[1]) < CPUS_MAX:
            raise ValueError("write CPUs' numbers, such as 2 or 2-5,8")
        found.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return tuple(sorted(found))


def size_field(description: str, *, required: bool = False) -> Field:
    return Field(parse_size, description, required=required, show=exact_size)


def flag_field(description: str, *, default: bool | None = False) -> Field:
    return Field(flag, description, default=default)


def block_size_field(default: int | None = None) -> Field:
    return Field(power_of_two(512, 65536), "The size of a block.", default=default)


UUID_FIELD = Field(uuid, "Its UUID. By default, one that follows from its type and name.")
READONLY_FIELD = flag_field("Refuse writes.")
BDEV_FIELD = Field(bdev_name, "A bdev, or STORE/VOLUME.", required=True)
