"""The verbs that move volumes between the stores of one daemon."""

import click

from ringway.client import Client
from ringway.commands import _jobs
from ringway.commands._arguments import (
    completing,
    confirm_destruction,
    destroy_option,
    find,
    force_option,
    named,
)
from ringway.commands._output import Column, json_option, print_rows, report
from ringway.desired.host import Host
from ringway.errors import RefusedError

COLUMNS = [
    Column("NAME", "alias"),
    Column("STATE", "state"),
    Column("WITH", "peer"),
    Column("JOB", "job", str),
]

_destination = click.argument("destination", shell_complete=completing("store"))


@click.command()
@named("name", "volume", "STORE/VOLUME")
@_destination
@_jobs.rate_option
@_jobs.background_option
@json_option
@click.pass_obj
def move(client: Client, /, name: str, destination: str, rate: int | None, **flags: bool) -> None:
    """Move a volume to the store DESTINATION, or to STORE/NAME, while it is in use.

    It keeps its UUID, its limits and its disk. It gets all the data that it shows, and its
    snapshots stay behind; `ringway store evacuate` takes those along.
    """
    host = Host(client)
    name = find(host, "volume", name).name
    store, _, new_name = destination.partition("/")
    store = find(host, "store", store).name
    job = client.bdev_lvol_move(name, store, lvol_name=new_name or None, bytes_per_sec=rate)
    _jobs.conclude(client, job, f"Moved {name} to {store}/{new_name or name.split('/')[1]}.", flags)


@click.command()
@named("name", "store", "STORE")
@_destination
@_jobs.rate_option
@_jobs.background_option
@json_option
@click.pass_obj
def evacuate(
    client: Client, /, name: str, destination: str, rate: int | None, **flags: bool
) -> None:
    """Move all volumes and snapshots of a store to DESTINATION, while they are in use.

    Clones go on sharing their snapshots' space. After an interruption, run it again.
    """
    host = Host(client)
    name, destination = (find(host, "store", each).name for each in (name, destination))
    job = client.bdev_lvol_evacuate(name, destination, bytes_per_sec=rate)
    _jobs.conclude(client, job, f"Store {name} is empty; its volumes are in {destination}.", flags)


@click.command()
@json_option
@click.pass_obj
def transits(client: Client, as_json: bool) -> None:
    """Show the volumes that are on their way to or from another store or host."""
    stores = {store["uuid"]: store["name"] for store in client.bdev_lvol_get_lvstores()}
    rows = [
        {**each, "peer": stores.get(peer, peer) if peer else "another host"}
        for each in client.bdev_lvol_get_transits()
        for peer in [each["peer_lvs_uuid"]]
    ]
    print_rows(COLUMNS, rows, as_json, "No volume is in transit.")


@click.command()
@click.argument("name", metavar="STORE/VOLUME")
@click.option("--keep", is_flag=True, help="Make this side the volume.")
@click.option("--discard", is_flag=True, help="Delete this side.")
@destroy_option
@force_option
@click.pass_obj
def resolve(client: Client, /, name: str, keep: bool, discard: bool, **flags: bool) -> None:
    """Decide a move whose other side is lost for good.

    A move resolves by itself once both stores are open, and a migration with
    `ringway migrate --resolve`. Use this only where that cannot be done: the other side may have
    newer data, and must never be used again after --keep.
    """
    if keep == discard:
        raise click.UsageError("give --keep or --discard")
    transit = next((t for t in client.bdev_lvol_get_transits() if t["alias"] == name), None)
    if not transit:
        raise RefusedError(f"'{name}' is not in transit; `ringway volume transits` lists what is")
    loss = f"whatever only the other side of {name} has" if keep else f"this side of {name}"
    confirm_destruction(loss, flags["destroy_data"])
    client.bdev_lvol_resolve_transit(transit, keep=keep, force=flags["force"] or None)
    report(f"{name} is an ordinary volume." if keep else f"Deleted {name}.")
