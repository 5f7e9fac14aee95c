"""`ringway quota`: how much of a store the volumes and snapshots with one label may take."""

import click

from ringway import inventory
from ringway.client import Client
from ringway.commands._arguments import SIZE, Value, find, named
from ringway.commands._labels import selector_option
from ringway.commands._output import Column, echo, json_option, print_rows, report
from ringway.desired.host import Host
from ringway.errors import RefusedError
from ringway.labels import Selector, parse_label
from ringway.units import MIB, format_size, round_up

COLUMNS = [
    Column("STORE", "store"),
    Column("LABEL", "label"),
    Column("SIZE", "size", format_size),
    Column("USED", "used", format_size),
    Column("FREE", "free", format_size),
    Column("VOLUMES", "volumes", str),
    Column("SNAPSHOTS", "snapshots", str),
    Column("HELD WRITES", "held_writes", str),
]

_label = click.argument(
    "label", metavar="KEY=VALUE", type=Value(lambda text: "=".join(parse_label(text)))
)


@click.group()
def quota() -> None:
    """Bound the space that a tenant takes of a store."""


@quota.command("list")
@named("store", "store", "[STORE]", required=False)
@selector_option
@json_option
@click.pass_obj
def list_quotas(client: Client, store: str | None, selector: Selector, as_json: bool) -> None:
    """Show the quotas. USED has snapshots, and all that thick volumes have reserved."""
    only = store and find(Host(client), "store", store).name
    rows = [
        row
        for row in inventory.quotas(client)
        if only in (None, row["store"]) and selector.matches(row["labels"])
    ]
    print_rows(COLUMNS, rows, as_json, "There are no such quotas; `ringway quota set` makes one.")


def _find(client: Client, store: str, label: str) -> inventory.Row:
    for row in inventory.quotas(client):
        if (row["store"], row["label"]) == (store, label):
            return row
    raise RefusedError(f"{label} has no quota in {store}; `ringway quota list` shows them")


@quota.command("set")
@named("store", "store", "STORE")
@_label
@click.argument("size", type=SIZE)
@json_option
@click.pass_obj
def set_quota(client: Client, store: str, label: str, size: int, as_json: bool) -> None:
    """Let the volumes and snapshots with this label take SIZE together.

    Beyond that, their writes that need space wait or fail, as they do in a full store.

    \b
      ringway quota set pool tenant=acme 200G
    """
    store = find(Host(client), "store", store).name
    client.bdev_lvol_set_quota(store, label, round_up(size, MIB) // MIB)
    row = _find(client, store, label)
    usage = f"{format_size(row['used'])} of {format_size(row['size'])}"
    report(f"{label} uses {usage} in {store}.", as_json, row)
    if not row["free"]:
        echo("It is used up: no write of its thin volumes gets new space.", err=True)


@quota.command()
@named("store", "store", "STORE")
@_label
@click.pass_obj
def delete(client: Client, store: str, label: str) -> None:
    """Remove a quota. Its volumes stay."""
    _find(client, store := find(Host(client), "store", store).name, label)
    client.bdev_lvol_set_quota(store, label, 0)
    report(f"{label} has no quota in {store}.")
