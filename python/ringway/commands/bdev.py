"""`ringway bdev`: files, drives and RAM disks, and their parts."""

import inspect
import os
from typing import Any

import click

from ringway import inventory
from ringway.client import Client
from ringway.commands import _changes, _jobs
from ringway.commands._arguments import (
    SIZE,
    Value,
    check_free,
    confirm_destruction,
    destroy_option,
    find,
    find_block,
    force_option,
    named,
    options_for,
    settings_from,
)
from ringway.commands._growth import report_untold
from ringway.commands._output import Column, json_option, print_rows, printable, report
from ringway.desired import actions, fields
from ringway.desired.backends import Backend, backends
from ringway.desired.host import Host, size_of
from ringway.desired.model import Item, Key, provider
from ringway.desired.sections import fields_of
from ringway.errors import RefusedError, RpcError
from ringway.units import format_size

COLUMNS = [
    Column("NAME", "name"),
    Column("TYPE", "type"),
    Column("SIZE", "size", format_size),
    Column("BLOCK", "block_size", str),
    Column("SOURCE", "source"),
    Column("USED BY", "used_by"),
]


@click.group()
def bdev() -> None:
    """Open files, drives and RAM disks as bdevs."""


@bdev.command("list")
@json_option
@click.pass_obj
def list_bdevs(client: Client, as_json: bool) -> None:
    """Show the bdevs. `ringway volume list` shows the volumes."""
    rows = inventory.bdevs(Host(client))
    print_rows(COLUMNS, rows, as_json, "There are no bdevs; `ringway bdev create` makes one.")
    for row in rows:
        if row["missing"] and not as_json:
            click.echo(printable(f"{row['name']} is missing: {row['missing']}"), err=True)


def _report_made(client: Client, item: Item, as_json: bool) -> None:
    host = Host(client, {item.key: item})
    rows = [row for row in inventory.bdevs(host) if provider(row["name"], host.items) == item.key]
    made = ", ".join(f"{row['name']} ({format_size(row['size'])})" for row in rows)
    names = {row["name"] for row in rows}
    found = [row["name"] for row in inventory.stores(host) if row["bdev"] in names]
    stores = "".join(f" Found the store {name}." for name in found)
    report(f"Created {made or item.name}.{stores}", as_json, rows)


@bdev.group()
def create() -> None:
    """Make a bdev of one of these types."""


def _create_command(type_name: str, backend: Backend) -> click.Command:
    # Any user can read a command line, and a mapping does not fit on one: those need `apply`.
    hidden = [key for key, field in backend.fields.items() if field.secret or field.shape]

    @click.command(
        type_name,
        help=inspect.getdoc(backend),
        params=[
            click.Argument(["name"], type=Value(fields.name)),
            *options_for(backend.fields, *hidden),
        ],
    )
    @json_option
    @click.pass_obj
    def command(client: Client, /, name: str, as_json: bool, **given: Any) -> None:
        for key, field in backend.fields.items():
            if field.parse is fields.path and given.get(key):
                given[key] = os.path.abspath(given[key])
        item = Item(Key("bdev", name), {"type": type_name, **settings_from(given, backend.fields)})
        check_free(host := Host(client), item.key)
        _changes.check(host, item)
        if backend.preparation(item.own):
            backend.prepare(item.own)
        actions.create(client, item)
        _report_made(client, item, as_json)

    return command


for _name, _backend in backends().items():
    if _backend.children_key in (None, "bdev"):
        create.add_command(_create_command(_name, _backend))


def _find_whole(host: Host, name: str, verb: str) -> Item:
    key = provider(host.name_of(name), host.items) if host.name_of(name) in host.bdevs else None
    if key and key.kind == "volume":
        raise RefusedError(f"{key.name} is a volume; use `ringway volume {verb}`")
    if key and key.name != host.name_of(name):
        advice = "; `ringway bdev unsplit` removes all its parts" if key.kind == "split" else ""
        raise RefusedError(f"{name} is only a part of {key.name}{advice}")
    return find(host, "bdev", name)


@bdev.command()
@named("name", "bdev", "NAME")
@destroy_option
@force_option
@click.pass_obj
def delete(client: Client, name: str, destroy_data: bool, force: bool) -> None:
    """Close a bdev that is not in use. Its file or drive keeps its data.

    A bdev that is missing is given up, with the disks that wait for it.
    """
    item = _find_whole(host := Host(client), name, "delete")
    if item.missing:
        _changes.give_up(client, host, item, force)
        report(f"Gave up {item.name}.")
        return
    if item.backend.volatile:
        actions.check_unused(client, item, force)
        confirm_destruction(f"the data of the RAM disk {item.name}", destroy_data)
    actions.remove(client, item, force=force)
    report(f"Deleted {item.name}.")


@bdev.command()
@named("name", "bdev", "NAME")
@click.argument("size", type=SIZE, required=False)
@json_option
@click.pass_obj
def grow(client: Client, name: str, size: int | None, as_json: bool) -> None:
    """Grow a file or a null bdev to SIZE, or take up the growth of a file or a drive.

    A store on it grows too, and running guests are told.
    """
    host = Host(client)
    found = _find_whole(host, name, "grow")
    settings = dict.fromkeys(found.backend.fields) | found.settings | {"size": size}
    item = Item(found.key, settings)
    if not item.backend.can_grow(item.own):
        way = "to that size" if size else "by itself"
        raise RefusedError(f"a bdev of type {settings['type']} cannot grow {way}")
    if size and size < (now := size_of(host.bdevs[find_block(host, name)])):
        raise RefusedError(f"{item.name} has {format_size(now)}, and is never shrunk")
    if size:
        _changes.check(host, item)
    actions.grow(client, item)
    row = inventory.only(inventory.bdevs(Host(client)), item.name)
    row["not_told"] = report_untold(client, item.name) if row["size"] else []
    report(f"{item.name} has {format_size(row['size'])}.", as_json, row)


@bdev.command()
@named("source", "block", "SOURCE")
@named("target", "block", "TARGET")
@_jobs.rate_option
@_jobs.background_option
@destroy_option
@json_option
@click.pass_obj
def copy(client: Client, /, source: str, target: str, rate: int | None, **flags: bool) -> None:
    """Copy a bdev or a volume that nothing writes to onto another, as a job."""
    source, target = (find_block(Host(client), name) for name in (source, target))
    try:
        job = client.bdev_copy(source, target, bytes_per_sec=rate)
    except RpcError as error:
        if error.reason != "holds_data":
            raise
        confirm_destruction(f"what {target} holds", flags["destroy_data"])
        job = client.bdev_copy(source, target, bytes_per_sec=rate, force=True)
    _jobs.conclude(client, job, f"Copied {source} to {target}.", flags)


@bdev.command()
@named("name", "block", "BDEV")
@click.argument("count", type=Value(fields_of("split", {})["count"].parse))
@click.option("--size", type=SIZE, help="Of each part. By default they share the whole bdev.")
@json_option
@click.pass_obj
def split(client: Client, name: str, count: int, size: int | None, as_json: bool) -> None:
    """Cut a bdev into COUNT equal parts: BDEVp0, BDEVp1 and so on."""
    host = Host(client)
    item = Item(Key("split", find_block(host, name)), {"count": count, "size": size})
    _changes.check(host, item)
    actions.create(client, item)
    _report_made(client, item, as_json)


@bdev.command()
@named("name", "split", "BDEV")
@force_option
@click.pass_obj
def unsplit(client: Client, name: str, force: bool) -> None:
    """Remove a bdev's parts, if none is in use. The same split finds their data again."""
    item = find(host := Host(client), "split", name)
    if item.missing:
        _changes.give_up(client, host, item, force)
    else:
        actions.remove(client, item, force=force)
    report(f"Removed the parts of {item.name}.")
