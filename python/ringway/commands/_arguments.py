"""Arguments and options that several verbs have: values, and names that the shell completes."""

import os
import shlex
import sys
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any, TypeVar

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from ringway.client import Client
from ringway.desired import remedies
from ringway.desired.fields import (
    Field,
    Fields,
    Parser,
    Settings,
    account,
    flag,
    key_file,
    path,
    store_name,
)
from ringway.desired.host import Host
from ringway.desired.model import Item, Key, store_of
from ringway.errors import RefusedError, RingwayError
from ringway.text import printable
from ringway.units import parse_size

COMPLETION_TIMEOUT = 2.0

_F = TypeVar("_F", bound=Callable[..., Any])
_LISTS = {"group": "limit", "limit": "limit", "split": "bdev", "lun": "disk"}


class Value(click.ParamType):  # type: ignore[type-arg]
    """Text that one of a document's parsers reads."""

    def __init__(self, parse: Parser, name: str = "value") -> None:
        self.parse, self.name = parse, name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.parse(value)
        except ValueError as error:
            self.fail(f"{value!r}: {error}", param, ctx)


def _key_file(word: str) -> str:
    """A bare name is a credential's, unless there is a file of that name here."""
    return key_file(os.path.abspath(word) if "/" in word or os.path.lexists(word) else word)


SIZE = Value(parse_size, "size")
KEY_FILE = Value(_key_file, "file")


def _names(host: Host, kind: str) -> Iterable[str]:
    if kind == "block":
        return host.bdevs
    if kind == "store/":
        return (f"{name}/" for name in _names(host, "store"))
    return (key.name for key in host.items if key.kind == kind)


def completing(kind: str) -> Callable[[click.Context, Any, str], list[CompletionItem]]:
    """Offers the daemon's objects of a kind. "block" is all that can be served."""

    def complete(ctx: click.Context, param: Any, start: str) -> list[CompletionItem]:
        try:
            with Client(ctx.find_root().params.get("socket"), COMPLETION_TIMEOUT) as client:
                names = sorted(_names(Host(client), kind))
        except RingwayError:
            return []
        # bash would put a name on the command line without its quotes.
        plain = (name for name in names if shlex.quote(name) == name)
        return [CompletionItem(name) for name in plain if name.startswith(start)]

    return complete


def named(variable: str, kind: str, metavar: str, required: bool = True) -> Callable[[_F], _F]:
    """An argument that names an existing object."""
    return click.argument(
        variable, metavar=metavar, required=required, shell_complete=completing(kind)
    )


def _absent(kind: str, name: str, names: Iterable[str]) -> RefusedError:
    near = get_close_matches(name, list(names), n=1)
    guess = f"did you mean '{near[0]}'? " if near else ""
    listing = f"`ringway {_LISTS.get(kind, kind)} list` shows them"
    return RefusedError(f"there is no {Key(kind, name)}; {guess}{listing}")


def _check_store_is_open(host: Host, name: str) -> None:
    """`name` is that of a store, or of a volume in it."""
    if name and (reason := host.why_not_open(store_of(name).name)):
        raise RefusedError(reason)


def _own_snapshot(host: Host, volume: str, name: str) -> Key | None:
    """VOLUME@NAME is also a snapshot that is called only NAME, or has the volume's old name."""
    found = [
        item.key
        for item in host.items.values()
        if item.facts.get("taken_of") == volume
        and item.name.partition("/")[2].rpartition("@")[2] == name
    ]
    return found[0] if len(found) == 1 else None


def snapshot_name(host: Host, volume: str, name: str, near: str | None = None) -> str:
    """The whole name of a volume's snapshot, which may be given by NAME alone.

    It is in the store of `near`, or else in the volume's.
    """
    if "/" in (name := host.name_of(name)):
        return name
    beside, own = f"{store_of(near or volume).name}/{name}", f"{volume}@{name}"
    exact = Key("volume", own)
    found = exact if exact in host.items else _own_snapshot(host, volume, name)
    if not found or found.name == beside:
        return beside
    other = host.items.get(Key("volume", beside))
    if other and other.facts.get("taken_of") in (None, volume):
        raise RefusedError(f"'{name}' could be {beside} or {found.name}; give the whole name")
    return found.name


def find(host: Host, kind: str, name: str) -> Item:
    key = Key(kind, host.name_of(name) if kind in ("bdev", "volume", "split") else name)
    if key not in host.items and kind == "volume" and "@" in name:
        key = _own_snapshot(host, *name.rsplit("@", 1)) or key
    if key not in host.items:
        _check_store_is_open(host, name if kind == "store" or "/" in name else "")
        raise _absent(kind, name, _names(host, kind))
    return host.items[key]


def find_block(host: Host, name: str) -> str:
    """The plain name of a bdev or a volume that is there."""
    if host.name_of(name) in host.bdevs:
        return host.name_of(name)
    if name.startswith(("/", "./")):
        example = f"ringway bdev create uring NAME --path {shlex.quote(name)}"
        raise RefusedError(f"{name} is a path; make a bdev of it first, with `{example}`")
    if (item := host.items.get(Key("bdev", name))) and item.missing:
        raise RefusedError(remedies.missing_problem(item, host.items))
    _check_store_is_open(host, name if "/" in name else "")
    raise _absent("volume" if "/" in name else "bdev", name, host.bdevs)


def check_free(host: Host, key: Key) -> None:
    # Whether a store may take the place of a missing one is for create_store to say.
    if (item := host.items.get(key)) and not (item.missing and key.kind == "store"):
        state = ", which waits for a missing device" if item.missing else ""
        raise RefusedError(f"there is already a {key}{state}; choose another name, or delete it")


def sibling(host: Host, volume: Item, name: str) -> str:
    """A new name in a volume's store, which may be given with that store's or without."""
    store = store_of(volume.name).name
    try:
        short = store_name(name.removeprefix(f"{store}/"))
    except ValueError as error:
        raise click.BadParameter(f"it stays in {store}; {error}", param_hint="NAME") from None
    check_free(host, Key("volume", f"{store}/{short}"))
    return short


def option_for(key: str, field: Field) -> click.Option:
    """Its value is None if it is not given."""
    name = "--" + key.replace("_", "-")
    if field.parse is flag:
        name += f"/--no-{name[2:]}" if field.default is not False else ""
        return click.Option([name, key], is_flag=True, default=None, help=field.help)
    kind: Any = Value(field.parse, "size" if field.parse is parse_size else "value")
    if field.parse is key_file:
        kind = KEY_FILE
    if field.parse is path:
        kind = click.Path(readable=False)
    return click.Option(
        [name, key],
        type=kind,
        required=field.required,
        help=field.help,
        shell_complete=completing("group")
        if key == "group" and field.parse is not account
        else None,
    )


def options_for(fields: Fields, *left_out: str) -> list[click.Parameter]:
    return [option_for(key, field) for key, field in fields.items() if key not in left_out]


def settings_from(given: dict[str, Any], fields: Fields) -> Settings:
    return {key: f.default if given.get(key) is None else given[key] for key, f in fields.items()}


destroy_option = click.option("--destroy-data", is_flag=True, help="Do not ask first.")
force_option = click.option(
    "--force", is_flag=True, help="Even under a disk, whose VM then gets I/O errors."
)


def impatient(ctx: click.Context, seconds: float) -> Client:
    """The client of a verb that reports a daemon's silence. --timeout still counts."""
    client: Client = ctx.obj
    if ctx.find_root().get_parameter_source("timeout") is ParameterSource.DEFAULT:
        client.timeout = seconds
    return client


def confirm_destruction(what: str, allowed: bool) -> None:
    if allowed:
        return
    if not sys.stdin.isatty():
        raise RefusedError(f"this destroys {what}; give --destroy-data to go ahead")
    click.confirm(f"Destroy {printable(what)}?", abort=True, err=True)
