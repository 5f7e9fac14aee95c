"""`ringway store check`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from ringway.client import Client
from ringway.commands import _jobs
from ringway.commands._arguments import confirm_destruction, destroy_option, find_block, named
from ringway.commands._images import EXIT_DAMAGE
from ringway.commands._output import echo, json_option, print_json
from ringway.desired.host import Host
from ringway.desired.model import Key
from ringway.errors import RefusedError, TransportError
from ringway.results import Findings


@contextmanager
def _own_daemon() -> Iterator[Client]:
    """It has no state, and opens only what it is told to."""
    from ringway.bench import daemons, host  # noqa: PLC0415

    with daemons.Ringway(host.ringway_program("ringwayd"), host.cores()[:1]) as daemon:
        daemon.start()
        yield daemon.client


def _locate(ctx: click.Context, where: str) -> tuple[Client, dict[str, Any]]:
    """The daemon that checks, and the parameter that names the store."""
    client: Client = ctx.obj
    path = {"filename": os.path.abspath(where)}
    try:
        client.peer()
    except TransportError as error:
        if "/" not in where:
            raise RefusedError(f"{error}. A path, such as ./{where}, needs no daemon") from error
        return ctx.with_resource(_own_daemon()), path
    host = Host(client)
    if "/" in where and where not in host.bdevs:
        user = host.bdevs_by_location.get(os.path.realpath(where))
        return client, {"bdev_name": user.name} if user and not user.missing else path
    if store := host.items.get(Key("store", where)):
        return client, {"bdev_name": find_block(host, store.settings["bdev"])}
    for bdev, found in host.unopened.items():
        if found["name"] == where and where not in host.bdevs:
            return client, {"bdev_name": bdev}
    return client, {"bdev_name": find_block(host, where)}


def _is_whole(found: Findings) -> bool:
    return not found["damage_count"] and not found.get("leaked_clusters")


def _lines(found: Findings) -> Iterator[str]:
    yield from (f"damage: {line}" for line in found["damage"])
    if unlisted := found["damage_count"] - len(found["damage"]):
        yield f"damage: {unlisted} more"
    if leaked := found.get("leaked_clusters"):
        yield f"leaked clusters, which no volume owns and which are not free: {leaked}"
    yield from (f"note: {line}" for line in found["notes"])


def _conclusion(now: Findings, was_repaired: bool) -> str:
    name = f"store '{now['name']}'" if now["name"] else "the store"
    if _is_whole(now):
        return f"{name} {'was repaired, and ' * was_repaired}is whole; volumes: {now['volumes']}"
    if not was_repaired:
        return f"{name} is not whole; --repair fixes what can be known"
    return (
        f"{name} was repaired, but these may have lost data: {', '.join(now['damaged_volumes'])}. "
        "Roll them back, restore or delete them, or accept the loss with --repair --guess"
    )


@click.command()
@named("where", "store", "STORE|BDEV|PATH")
@click.option("--repair", is_flag=True, help="Fix what can be known, and free leaked clusters.")
@click.option(
    "--guess",
    is_flag=True,
    help="With --repair: let damaged volumes show zeros or older data for what is lost, for good.",
)
@destroy_option
@_jobs.rate_option
@json_option
@click.pass_context
def check(ctx: click.Context, /, where: str, rate: int | None, **flags: bool) -> None:
    """Look for damage and leaked clusters in a store, whether it is in use or not.

    A PATH has a slash in it, and needs no running daemon. The exit status is 0 if the store is
    whole at the end, 3 if it is not, and 1 if it could not be checked or repaired.
    """
    if flags["guess"] and not flags["repair"]:
        raise click.UsageError("--guess goes with --repair")
    client, params = _locate(ctx, where)
    if flags["guess"]:
        confirm_destruction("the record of which data may be lost", flags["destroy_data"])
    # A check may be long. The daemon itself gives up on storage that hangs.
    client.timeout = None
    params["bytes_per_sec"] = rate
    repairs: dict[str, Any] = {key: flags[key] or None for key in ("repair", "guess")}
    now = found = client.bdev_lvol_check_lvstore(**params, **repairs)
    if was_repaired := found.get("repaired", False):
        now = client.bdev_lvol_check_lvstore(**params)
    if flags["as_json"]:
        print_json({**found, "whole": _is_whole(now)})
    else:
        for line in (*_lines(found), _conclusion(now, was_repaired)):
            echo(line)
    if not _is_whole(now):
        sys.exit(EXIT_DAMAGE)
