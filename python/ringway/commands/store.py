"""`ringway store`: the pools that volumes are made in."""

import click

from ringway import inventory
from ringway.client import Client
from ringway.commands import _changes, _check, _moves, _spdk
from ringway.commands._arguments import (
    Value,
    check_free,
    confirm_destruction,
    destroy_option,
    find,
    find_block,
    force_option,
    named,
)
from ringway.commands._output import Column, json_option, print_rows, printable, report
from ringway.desired import actions, checks, fields
from ringway.desired.host import Host
from ringway.desired.kinds.store import ON_FULL, create_store
from ringway.desired.model import Item, Key, store_of
from ringway.desired.sections import fields_of
from ringway.errors import RefusedError
from ringway.units import format_size, parse_ratio

COLUMNS = [
    Column("NAME", "name"),
    Column("BDEV", "bdev"),
    Column("STATE", "state"),
    Column("SIZE", "size", format_size),
    Column("FREE", "free", format_size),
    Column("PROVISIONED", "provisioned", format_size),
    Column("OVERCOMMIT", "overcommit", "{:.2f}".format),
    Column("ON FULL", "on_full"),
    Column("MAX OVERCOMMIT", "max_overcommit", "{:.2f}".format),
]
_ON_FULL = click.Choice(ON_FULL, case_sensitive=False)


@click.group(commands=[_check.check, _moves.evacuate, _spdk.import_spdk])
def store() -> None:
    """Make, open and close the stores that hold volumes."""


@store.command("list")
@click.option("--all", "every", is_flag=True, help="Give those that are not open a row too.")
@json_option
@click.pass_obj
def list_stores(client: Client, every: bool, as_json: bool) -> None:
    """Show the open stores, and why others are not open.

    PROVISIONED is the sizes of all writable volumes, and OVERCOMMIT is that divided by SIZE.
    """
    host = Host(client)
    absent = inventory.absent_stores(host)
    none = "No store is open." if absent else "No store is open; `ringway store create` makes one."
    print_rows(COLUMNS, inventory.stores(host) + (absent if every else []), as_json, none)
    for row in absent:
        click.echo(printable(f"{row['problem']}; {row['remedy']}"), err=True)


def _report_space(client: Client, name: str, as_json: bool) -> None:
    row = inventory.only(inventory.stores(Host(client)), name)
    space = f"{format_size(row['free'])} of {format_size(row['size'])}"
    report(f"The store {name} has {space} free.", as_json, row)


@store.command()
@click.argument("name", type=Value(fields.store_name))
@named("bdev", "block", "BDEV")
@click.option(
    "--cluster-size",
    type=Value(fields_of("store", {})["cluster_size"].parse, "size"),
    help="The unit of allocation.  [default: 1M]",
)
@click.option(
    "--on-full", type=_ON_FULL, help="What a write does that finds no room.  [default: wait]"
)
@click.option("--overwrite", is_flag=True, help="Even over a file system or another store.")
@json_option
@click.pass_obj
def create(
    client: Client, /, name: str, bdev: str, overwrite: bool, as_json: bool, **settings: object
) -> None:
    """Format BDEV as a store."""
    host = Host(client)
    item = Item(Key("store", name), {"bdev": find_block(host, bdev), **settings})
    check_free(host, item.key)
    _changes.check(host, item)
    if not overwrite and (problem := checks.buried_store(item, host, "--overwrite")):
        raise RefusedError(problem)
    create_store(client, item, overwrite, "--overwrite")
    _report_space(client, name, as_json)


@store.command("open")
@named("bdev", "block", "BDEV")
@click.option("--salvage", is_flag=True, help="Open a damaged store, read-only.")
@click.option(
    "--copy-as",
    type=Value(fields.store_name, "name"),
    help="Make a copy of a store a store of its own, with this name and new UUIDs.",
)
@json_option
@click.pass_obj
def open_store(
    client: Client, bdev: str, salvage: bool, copy_as: str | None, as_json: bool
) -> None:
    """Open the store on BDEV, also one from another host.

    Never do this with a bdev that a guest has had as its disk: the store could be forged.
    """
    bdev = find_block(Host(client), bdev)
    client.bdev_examine(bdev, salvage=salvage, copy_as=copy_as)
    names = [row["name"] for row in inventory.stores(Host(client)) if row["bdev"] == bdev]
    if not names:
        raise RefusedError(f"{bdev} holds no store; `ringway store create` makes one")
    _report_space(client, names[0], as_json)


@store.command()
@named("name", "store", "NAME")
@force_option
@click.pass_obj
def close(client: Client, name: str, force: bool) -> None:
    """Stop using a store, until the daemon next opens its bdev. Its data stays."""
    client.bdev_lvol_close_lvstore(find(Host(client), "store", name).name, force=force or None)
    report(f"Closed {name}.")


@store.command()
@named("name", "store", "NAME")
@json_option
@click.pass_obj
def grow(client: Client, name: str, as_json: bool) -> None:
    """Grow a store to the size that its bdev has now."""
    client.bdev_lvol_grow_lvstore(find(Host(client), "store", name).name)
    _report_space(client, name, as_json)


@store.command("set-on-full")
@named("name", "store", "NAME")
@click.argument("policy", type=_ON_FULL)
@json_option
@click.pass_obj
def set_on_full(client: Client, name: str, policy: str, as_json: bool) -> None:
    """Let a write that finds no room wait for some, or fail. `error` fails those that wait, too."""
    client.bdev_lvol_set_on_full(find(Host(client), "store", name).name, policy)
    outcome = "waits" if policy == "wait" else "fails"
    row = inventory.only(inventory.stores(Host(client)), name)
    report(f"A write that finds no room in {name} {outcome}.", as_json, row)


@store.command("set-max-overcommit")
@named("name", "store", "NAME")
@click.argument(
    "times",
    metavar="TIMES|none",
    type=Value(lambda text: 0 if text == "none" else parse_ratio(text)),
)
@json_option
@click.pass_obj
def set_max_overcommit(client: Client, name: str, times: float, as_json: bool) -> None:
    """Refuse new or larger volumes once their sizes are so many TIMES the store's, such as 2.5."""
    client.bdev_lvol_set_max_overcommit(find(Host(client), "store", name).name, round(times * 100))
    row = inventory.only(inventory.stores(Host(client)), name)
    cap = f"a cap of {times:g}" if times else "no cap"
    report(f"The overcommit of {name} is {row['overcommit']:.2f}, with {cap}.", as_json, row)


@store.command()
@named("name", "store", "NAME")
@destroy_option
@force_option
@click.pass_obj
def delete(client: Client, name: str, destroy_data: bool, force: bool) -> None:
    """Destroy a store with all its volumes, if none is in use."""
    host = Host(client)
    item = find(host, "store", name)
    count = sum(key.kind == "volume" and store_of(key.name) == item.key for key in host.items)
    confirm_destruction(f"the store {name}, and its volumes ({count})", destroy_data)
    actions.remove(client, item, force=force)
    report(f"Deleted {name}.")
