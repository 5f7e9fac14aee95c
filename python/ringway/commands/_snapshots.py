"""`ringway volume snapshot`, `rollback`, `flatten` and `inflate`."""

import os
import shlex
from collections.abc import Sequence
from typing import Any

import click

from ringway import inventory
from ringway.client import Client
from ringway.commands import _jobs, _vm
from ringway.commands._arguments import (
    Value,
    completing,
    confirm_destruction,
    destroy_option,
    find,
    named,
    sibling,
    snapshot_name,
)
from ringway.commands._labels import label_option
from ringway.commands._output import json_option, report
from ringway.desired import fields
from ringway.desired.host import Host
from ringway.desired.model import Item, Key, disk_of, store_of
from ringway.errors import RefusedError, RpcError
from ringway.units import format_size
from ringway.vm.definition import Definition

_volume = named("name", "volume", "STORE/VOLUME")
uuid_option = click.option(
    "--uuid", type=Value(fields.uuid, "uuid"), help="Its UUID.  [default: a random one]"
)


def _volumes_of(definition: Definition, host: Host) -> list[Item]:
    """All that a domain can write to. A snapshot of only a part of that would mislead."""
    disks = (item for item in host.items.values() if item.kind == "disk")
    served = {os.path.realpath(d.facts["socket"]): d.key for d in disks if d.facts.get("socket")}
    sockets = sorted(map(os.path.realpath, definition.storage_sockets()))
    others = [*definition.other_writable_disks(), *(s for s in sockets if s not in served)]
    own, volumes = {served[socket] for socket in sockets if socket in served}, {}
    for item in host.items.values():
        if "readonly" not in item.settings or item.kind not in ("disk", "lun"):
            continue
        if disk_of(item) not in own or item.settings["readonly"]:
            continue
        if not (volume := host.items.get(Key("volume", item.bdev or ""))):
            others.append(str(item.key))
        elif not volume.facts["is_read_only"]:
            volumes[volume.name] = volume
    if others:
        raise RefusedError(
            f"domain '{definition.name()}' also writes to {', '.join(others)}, and only this "
            "daemon's volumes have snapshots; to go without, name the volumes before NAME"
        )
    if not volumes:
        raise RefusedError(f"domain '{definition.name()}' has no writable volume")
    return [volumes[name] for name in sorted(volumes)]


def _take(client: Client, snapshots: dict[str, str], given: dict[str, Any]) -> list[str]:
    thin, labels = given["thin"], given["labels"] or None
    try:
        if len(snapshots) > 1:
            return client.bdev_lvol_snapshot_group(snapshots, thin_provision=thin, labels=labels)
        ((volume, name),) = snapshots.items()
        options = {"thin_provision": thin or None, "labels": labels, "lvol_uuid": given["uuid"]}
        return [client.bdev_lvol_snapshot(volume, name, **options)]
    except RpcError as error:
        error.message = error.message.replace("with thin_provision", "with --thin")
        raise


def _take_frozen(
    client: Client, snapshots: dict[str, str], given: dict[str, Any], uri: str | None, domain: str
) -> None:
    from ringway.vm import freezing  # noqa: PLC0415

    try:
        with freezing.frozen(uri, domain):
            taken = _take(client, snapshots, given)
    except freezing.ThawedEarlyError as error:
        for uuid in taken:
            client.bdev_lvol_delete(uuid)
        raise RefusedError(f"{error}; the snapshots were deleted again") from error


def _check_not_anothers(host: Host, volume: Item, name: str) -> None:
    """It is not named VOLUME@NAME unasked: a script would go on to use the other's STORE/NAME."""
    other = host.items.get(Key("volume", f"{store_of(volume.name).name}/{name}"))
    if other and other.facts.get("taken_of") not in (None, volume.name):
        command = shlex.join(["ringway", "snapshot", "create", volume.name, name])
        raise RefusedError(
            f"there is already a {other.key}, a snapshot of {other.facts['taken_of']}; "
            f"`{command}` calls this one {volume.name}@{name}"
        )


@click.command()
@click.argument(
    "volumes", metavar="[STORE/VOLUME]...", nargs=-1, shell_complete=completing("volume")
)
@click.argument("name")
@click.option("--domain", help="Freeze this libvirt domain's file systems for the moment.")
@click.option("--no-freeze", is_flag=True, help="Only take the volumes of --domain.")
@_vm.connect_option
@click.option(
    "--thin", is_flag=True, help="Let thick volumes turn thin, so that it needs no space."
)
@label_option
@uuid_option
@json_option
@click.pass_context
def snapshot(
    ctx: click.Context,
    /,
    volumes: Sequence[str],
    name: str,
    domain: str | None,
    uri: str | None,
    **flags: Any,
) -> None:
    """Keep the present data of volumes, at one instant, also under a running guest.

    One volume's snapshot is called NAME. With several, or with --domain, each is VOLUME@NAME.
    With --domain and no volumes, it takes all of that domain's. `ringway snapshot create` always
    calls them VOLUME@NAME, so that each volume can have one of that NAME.

    \b
      ringway volume snapshot pool/vm1 monday
      ringway volume snapshot pool/db-data fast/db-log monday
      ringway volume snapshot --domain db monday
    """
    if domain is None:
        _vm.refuse_options(ctx, ["no_freeze", "uri"], "goes with --domain")
        if not volumes:
            raise click.UsageError("give a STORE/VOLUME and the snapshot's NAME, or --domain")
    host, freezes = Host(client := ctx.obj), False
    items = [find(host, "volume", each) for each in volumes]
    if len({item.key for item in items}) < len(items):
        raise click.UsageError("a volume is named twice")
    if domain is not None:
        from ringway.vm.domains import open_domain  # noqa: PLC0415

        with open_domain(uri, domain, live=False, config=False) as found:
            items = items or _volumes_of(found.definition(), host)
            freezes = found.is_running() and not flags["no_freeze"]
    is_group = len(items) > 1 or domain is not None
    if is_group and flags["uuid"]:
        raise click.UsageError("--uuid is for the snapshot of one volume")
    if (is_prefixed := is_group or ctx.command is create) and "/" in name:
        raise click.BadParameter("it comes last, and has no slash", param_hint="NAME")
    if not is_prefixed:
        _check_not_anothers(host, items[0], name)
    snapshots = {
        item.name: sibling(host, item, f"{item.name}@{name}" if is_prefixed else name)
        for item in items
    }
    if domain is not None and freezes:
        _take_frozen(client, snapshots, flags, uri, domain)
    else:
        _take(client, snapshots, flags)
    every = inventory.volumes(Host(client))
    rows = [inventory.only(every, f"{store_of(v).name}/{s}") for v, s in snapshots.items()]
    made = ", ".join(f"{row['name']} ({format_size(row['size'])})" for row in rows)
    how = ", with the guest's file systems frozen" * freezes
    report(f"Created {made}{how}.", flags["as_json"], rows if is_group else rows[0])


create = click.Command(
    "create",
    callback=snapshot.callback,
    params=snapshot.params,
    help="""Take a snapshot VOLUME@NAME of each volume, at one instant, also under a running guest.

    With --domain and no volumes, it takes all of that domain's.

    \b
      ringway snapshot create pool/vm1 nightly
      ringway snapshot create pool/vm2 nightly
    """,
)


@click.command()
@_volume
@named("origin", "volume", "SNAPSHOT")
@destroy_option
@json_option
@click.pass_obj
def rollback(client: Client, name: str, origin: str, destroy_data: bool, as_json: bool) -> None:
    """Give a volume the data of one of its snapshots again. No VM may be connected.

    The volume keeps its UUID, size, limits and disks, and all snapshots stay.
    """
    item = find(host := Host(client), "volume", name)
    origin = find(host, "volume", snapshot_name(host, item.name, origin)).name
    confirm_destruction(f"what {item.name} has that is in no snapshot", destroy_data)
    client.bdev_lvol_rollback(item.name, origin)
    row = inventory.only(inventory.volumes(Host(client)), item.name)
    report(f"Rolled {item.name} back to {origin}.", as_json, row)


@click.command()
@_volume
@_jobs.rate_option
@_jobs.background_option
@json_option
@click.pass_obj
def flatten(client: Client, /, name: str, rate: int | None, **flags: bool) -> None:
    """Copy in what a clone reads from its nearest snapshot, as a job, and part it from that one.

    A lazy volume with no snapshot copies in its source, and stays thin.
    """
    item = find(Host(client), "volume", name)
    job = client.bdev_lvol_decouple_parent(item.name, bytes_per_sec=rate, background=True)
    assert job
    parent = item.source if item.facts["is_esnap_clone"] else "its nearest snapshot"
    _jobs.conclude(client, job, f"{item.name} no longer needs {parent}.", flags)


@click.command()
@_volume
@_jobs.rate_option
@_jobs.background_option
@json_option
@click.pass_obj
def inflate(client: Client, /, name: str, rate: int | None, **flags: bool) -> None:
    """Make a volume thick, and independent of all snapshots and of its source, as a job."""
    item = find(Host(client), "volume", name)
    job = client.bdev_lvol_inflate(item.name, bytes_per_sec=rate, background=True)
    assert job
    needs = f"neither {item.source} nor a snapshot" if item.source else "no snapshot"
    _jobs.conclude(client, job, f"{item.name} is thick, and needs {needs}.", flags)
