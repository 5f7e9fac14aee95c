"""`ringway raid`: mirrors and stripes."""

from collections.abc import Callable
from typing import Any

import click

from ringway.client import Client
from ringway.commands import _changes, _jobs
from ringway.commands._arguments import (
    Value,
    check_free,
    completing,
    confirm_destruction,
    destroy_option,
    find,
    find_block,
    force_option,
    named,
    option_for,
    settings_from,
)
from ringway.commands._output import Column, echo, json_option, print_rows, report
from ringway.desired import actions, fields
from ringway.desired.backends import backends
from ringway.desired.host import Host, size_of
from ringway.desired.model import Item, Key
from ringway.errors import RefusedError, RpcError, in_verbs
from ringway.results import Raid
from ringway.units import format_size

COLUMNS = [
    Column("NAME", "name"),
    Column("LEVEL", "raid_level"),
    Column("STATE", "status"),
    Column("SIZE", "size", format_size),
    Column("LEGS", "legs"),
    Column("JOB", "job"),
]


@click.group()
def raid() -> None:
    """Mirror or stripe bdevs, and replace the drives of a mirror."""


def _row(host: Host, array: Raid) -> dict[str, Any]:
    legs = (leg for leg in array["base_bdevs_list"] if leg["name"])
    job = "paused" if array["paused"] else None
    if process := array.get("process"):
        job = f"{process['job']}: {process['type']}, {process['progress']['percent']}%"
    return {
        **array,
        "status": "degraded" if array["degraded"] else array["state"],
        "size": size_of(host.bdevs[array["name"]]) if array["name"] in host.bdevs else None,
        "legs": [f"{host.name_of(leg['name'] or '')} ({leg['state']})" for leg in legs],
        "job": job,
    }


@raid.command("list")
@json_option
@click.pass_obj
def list_arrays(client: Client, as_json: bool) -> None:
    """Show the arrays, their legs, and what is wrong with any."""
    host = Host(client)
    rows = [array if as_json else _row(host, array) for array in host.raids.values()]
    print_rows(COLUMNS, rows, as_json, "There are no arrays; `ringway raid create` makes one.")
    for name, array in ({} if as_json else host.raids).items():
        if error := array.get("error"):
            echo(f"{name} is not online: {in_verbs(error['message'])}", err=True)
        for leg in array["base_bdevs_list"]:
            if leg["cause"] and not error:
                echo(f"{name} does without {leg['name']}: {leg['cause']}", err=True)


def _array(client: Client, name: str) -> Raid:
    for array in client.bdev_raid_get_bdevs():
        if array["name"] == name:
            return array
    raise RefusedError(f"there is no array '{name}'; `ringway raid list` shows them")


def _overwriting(what: str, allowed: bool, call: Callable[[bool | None], None]) -> None:
    """Call without force, and again with it if that is needed and the user agrees."""
    try:
        call(None)
    except RpcError as error:
        if error.reason != "holds_data":
            raise
        echo(error.explained(), err=True)
        confirm_destruction(what, allowed)
        call(True)


def _report_online(client: Client, name: str, as_json: bool) -> None:
    array = _array(client, name)
    if error := array.get("error"):
        advice = Host(client).why_offline(name)
        raise RefusedError(f"{name} is not online: {in_verbs(error['message'])}; {advice}")
    (bdev,) = client.bdev_get_bdevs(name)
    process = array.get("process")
    job = f" Job {process['job']} brings its legs in sync." if process else ""
    report(f"{name} ({format_size(size_of(bdev))}) is online.{job}", as_json, array)


@raid.command(
    params=[
        option_for("strip_size", backends()["raid0"].fields["strip_size"]),
        option_for("timeout_ms", backends()["raid1"].fields["timeout_ms"]),
    ]
)
@click.argument("name", type=Value(fields.name))
@click.argument("legs", nargs=-1, required=True, shell_complete=completing("block"))
@click.option(
    "--level",
    type=click.Choice(["0", "1"]),
    default="1",
    show_default=True,
    help="1 for a mirror, 0 for a stripe.",
)
@destroy_option
@json_option
@click.pass_obj
def create(client: Client, /, name: str, legs: tuple[str, ...], level: str, **given: Any) -> None:
    """Make a mirror or a stripe of LEGS, or assemble the array that they hold."""
    host, backend = Host(client), backends()[f"raid{level}"]
    for key in ("strip_size", "timeout_ms"):
        if given[key] and key not in backend.fields:
            raise click.UsageError(f"raid{level} has no --{key.replace('_', '-')}")
    given["legs"] = tuple(find_block(host, leg) for leg in legs)
    item = Item(Key("bdev", name), {"type": f"raid{level}", **settings_from(given, backend.fields)})
    check_free(host, item.key)
    _changes.check(host, item)
    _overwriting(
        f"what {' and '.join(legs)} hold",
        given["destroy_data"],
        lambda force: client.bdev_raid_create(name, force=force, **backend.params(item.own)),
    )
    _report_online(client, name, given["as_json"])


def _await_rebuild(client: Client, name: str, rate: int | None, flags: dict[str, bool]) -> None:
    if not (process := _array(client, name).get("process")):
        _report_online(client, name, flags["as_json"])
        return
    try:
        if rate is not None:
            client.job_set_rate(process["job"], rate)
    except RpcError as error:
        if error.reason != "invalid":  # It has ended already.
            raise
    (job,) = client.job_get_jobs(process["job"])
    _jobs.conclude(client, job, f"The legs of {name} are in sync.", flags)


@raid.command()
@named("name", "bdev", "MIRROR")
@named("leg", "block", "BDEV")
@_jobs.rate_option
@_jobs.background_option
@destroy_option
@json_option
@click.pass_obj
def add(client: Client, /, name: str, leg: str, rate: int | None, **flags: bool) -> None:
    """Rebuild a mirror onto BDEV, which takes the place of a lost leg if there is one.

    A leg that had failed, and is added again, gets only what it has missed.
    """
    leg = find_block(Host(client), leg)
    _overwriting(
        f"what {leg} holds",
        flags["destroy_data"],
        lambda force: client.bdev_raid_add_base_bdev(leg, name, force=force),
    )
    _await_rebuild(client, name, rate, flags)


@raid.command()
@named("leg", "block", "BDEV")
@click.pass_obj
def remove(client: Client, leg: str) -> None:
    """Take a leg out of its mirror for good. The last one in sync is refused."""
    client.bdev_raid_remove_base_bdev(leg)
    report(f"Removed {leg} from its mirror.")


@raid.command()
@named("name", "bdev", "NAME")
@click.option("--from", "source", metavar="LEG", help="Take this leg's data as the mirror's.")
@click.option("--adopt", is_flag=True, help="Believe superblocks that another host wrote.")
@destroy_option
@json_option
@click.pass_obj
def start(client: Client, /, name: str, source: str | None, adopt: bool, **flags: bool) -> None:
    """Start an array that cannot decide to by itself, or resume a rebuild that has stopped."""
    _array(client, name)
    if source:
        confirm_destruction(f"any writes to {name} that {source} lacks", flags["destroy_data"])
    client.bdev_raid_start(name, from_base_bdev=source, adopt=adopt or None)
    _report_online(client, name, flags["as_json"])


@raid.command()
@named("name", "bdev", "NAME")
@click.option("--erase", is_flag=True, help="Erase the superblocks, which frees the legs.")
@destroy_option
@force_option
@click.pass_obj
def delete(client: Client, name: str, erase: bool, destroy_data: bool, force: bool) -> None:
    """Stop an array that is not in use. Its legs keep the data, for `ringway raid create`."""
    _array(client, name)
    item = find(host := Host(client), "bdev", name)
    if not item.missing:
        actions.check_unused(client, item, force)
    elif not force:
        _changes.check_none_waits(host, item)
    if erase:
        confirm_destruction(f"the data of {name}", destroy_data)
    client.bdev_raid_delete(name, clear_sb=erase or None, force=force or None)
    report(f"Deleted {name}.")
