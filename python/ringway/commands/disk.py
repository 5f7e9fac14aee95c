"""`ringway disk`: the sockets that VMs connect to."""

from typing import Any

import click

from ringway import access, inventory
from ringway.client import Client
from ringway.commands import _changes
from ringway.commands._arguments import (
    Value,
    check_free,
    completing,
    find,
    find_block,
    named,
    options_for,
    settings_from,
)
from ringway.commands._labels import label_option, selector_option, to_labels
from ringway.commands._output import Column, json_option, print_rows, printable, report
from ringway.desired import actions, fields, holders, remedies
from ringway.desired.host import Host
from ringway.desired.kinds import disk as disks
from ringway.desired.kinds.disk import DISK_TYPES
from ringway.desired.kinds.lun import LUN_ADDRESS
from ringway.desired.model import Item, Key, lun_address, lun_key, provider
from ringway.desired.sections import ACCESS, fields_of
from ringway.errors import RefusedError
from ringway.labels import Labels, Selector, format_labels, parse_key
from ringway.monitoring.selection import Selection
from ringway.units import format_size

COLUMNS = [
    Column("NAME", "name"),
    Column("TYPE", "type"),
    Column("STATE", "state"),
    Column("BDEV", "bdev"),
    Column("SIZE", "size", format_size),
    Column("OPTIONS", "options"),
    Column("SOCKET", "socket"),
    Column("VMS", "vms"),
]
WIDE_COLUMNS = [Column("SERIAL", "serial"), Column("LABELS", "shown_labels")]
FLAGS = ("readonly", "write_through", "shared", "packed_ring", "migratable")
LUN_FIELDS = fields_of("lun", {})


@click.group()
def disk() -> None:
    """Serve bdevs and volumes to VMs, each disk on a vhost-user socket."""


def _options(row: inventory.Row) -> list[str]:
    flags = [flag.replace("_", "-") for flag in FLAGS if row.get(flag)]
    flags += ["client"] * bool(row.get("connect_to"))
    return flags + [f"{key}={row[key]}" for key in ACCESS if row.get(key)]


def _vms(row: inventory.Row) -> list[str]:
    """Their processes."""
    sessions = row.get("sessions", [])
    absent = [holder["pid"] for holder in row.get("absent_holders", [])]
    present = [session for session in sessions if session.get("pid") not in absent]
    words = [f"{s.get('pid') or '?'}{' (waits)' * s.get('waiting', False)}" for s in present]
    return words + [f"{pid} (absent)" for pid in absent]


def _with_luns(rows: list[inventory.Row]) -> list[inventory.Row]:
    lines = []
    for row in rows:
        lines.append(row)
        for lun in row.get("luns", []):
            name = lun_key(row["name"], lun["target"], lun["lun"]).name
            lines.append(lun | {"name": name, "type": "lun", "state": lun["missing"] and "missing"})
    return [
        line
        | {
            "options": _options(line),
            "vms": _vms(line),
            "shown_labels": format_labels(line.get("labels") or {}),
        }
        for line in lines
    ]


@disk.command("list")
@selector_option
@click.option("--wide", is_flag=True, help="Also show serials and labels.")
@json_option
@click.pass_obj
def list_disks(client: Client, selector: Selector, wide: bool, as_json: bool) -> None:
    """Show the disks, and each SCSI controller's LUNs as DISK/TARGET:LUN."""
    chosen = Selection.of(host := Host(client), selector).disks
    rows = [row for row in inventory.disks(host) if row["name"] in chosen]
    lines = rows if as_json else _with_luns(rows)
    none = "There are no disks; `ringway disk create` makes one."
    print_rows(
        COLUMNS + WIDE_COLUMNS * wide, lines, as_json, "No disk matches." if selector else none
    )
    for line in lines:
        if line["missing"] and not as_json:
            item = host.items[Key("lun" if line["type"] == "lun" else "disk", line["name"])]
            cause = remedies.missing_problem(item, host.items) if item.cause else item.missing
            click.echo(printable(f"{item.name} is missing: {cause}"), err=True)


@disk.command(params=options_for(DISK_TYPES["blk"], "bdev", "labels"))
@click.argument("name", type=Value(fields.name))
@click.argument("bdevs", metavar="[BDEV]...", nargs=-1, shell_complete=completing("block"))
@click.option("--scsi", is_flag=True, help="A SCSI controller, with a target for each BDEV.")
@label_option
@json_option
@click.pass_obj
def create(
    client: Client, /, name: str, bdevs: tuple[str, ...], scsi: bool, as_json: bool, **given: Any
) -> None:
    """Serve BDEV, which may be STORE/VOLUME, on a socket called NAME."""
    if not scsi and len(bdevs) != 1:
        raise click.UsageError("give one BDEV; none or several need --scsi")
    if given["serial"] and len(bdevs) != 1:
        raise click.UsageError("--serial is for one BDEV; give each its own with `disk add-lun`")
    host, kind = Host(client), "scsi" if scsi else "blk"
    served = [given | {"bdev": find_block(host, bdev)} for bdev in bdevs]
    settings = settings_from(given if scsi else served[0], DISK_TYPES[kind])
    item = Item(Key("disk", name), {"type": kind, **settings})
    luns = [
        Item(lun_key(name, target, 0), settings_from(lun | {"shared": False}, LUN_FIELDS))
        for target, lun in enumerate(served if scsi else [])
    ]
    check_free(host, item.key)
    for part in (item, *luns):
        _changes.check(host, part)
    with _changes.all_or_nothing(client) as make:
        for part in (item, *luns):
            make(part)
        if scsi:
            client.vhost_start_scsi_controller(name)
    row = inventory.only(inventory.disks(Host(client)), name)
    way = "to the QEMU that listens on" if row["connect_to"] else "on"
    report(f"Serving {name} {way} {row['socket']}.", as_json, row)


@disk.command()
@named("name", "disk", "NAME")
@click.option(
    "--force", is_flag=True, help="Even if a domain names it, or a VM has yet to reconnect."
)
@click.option("--missing-ok", is_flag=True, help="Succeed if there is no such disk.")
@click.pass_obj
def delete(client: Client, name: str, force: bool, missing_ok: bool) -> None:
    """Remove a socket that no VM has, and no libvirt domain names. Its bdevs keep their data."""
    host = Host(client)
    if missing_ok and Key("disk", name) not in host.items:
        report(f"There is no disk {name}.")
        return
    item = find(host, "disk", name)
    if not force and not item.facts.get("sessions"):
        if vm := holders.running_vm(item.facts):
            raise RefusedError(f"{vm} to {item.key}; end that process, or give --force")
        _changes.check_no_domain(host, [item], "--force")
    if item.missing:
        actions.forget(client, item)
    else:
        actions.remove(client, item, force=force)
    report(f"Deleted {name}.")


@disk.command("set-access", params=options_for(ACCESS))
@named("name", "disk", "NAME")
@json_option
@click.pass_obj
def set_access(client: Client, /, name: str, as_json: bool, **given: Any) -> None:
    """Say anew who may connect to a disk. What is not given goes back to the daemon's default."""
    item = find(host := Host(client), "disk", name)
    if obstacle := access.obstacle(given, item.facts.get("sessions", []), host.user()):
        raise RefusedError(item.problem(obstacle))
    disks.set_access(client, item.name, given)
    row = inventory.only(inventory.disks(Host(client)), name)
    shown = ", ".join(f"{key}={row[key]}" for key in ACCESS if row[key])
    report(f"{name} has {shown or 'the default access'}.", as_json, row)


@disk.command()
@named("name", "disk", "NAME")
@click.argument("labels", metavar="[KEY=VALUE]...", nargs=-1, callback=to_labels)
@click.option(
    "--remove", metavar="KEY", type=Value(parse_key), multiple=True, help="Remove this one."
)
@json_option
@click.pass_obj
def label(
    client: Client, name: str, labels: Labels, remove: tuple[str, ...], as_json: bool
) -> None:
    """Add, change or remove a disk's labels, also under a running VM, and show them."""
    find(Host(client), "disk", name)
    if changes := {**dict.fromkeys(remove), **labels}:
        client.vhost_controller_set_labels(name, changes)
    now = client.vhost_get_controllers(name)[0]["labels"]
    report(f"{name} has {format_labels(now) or 'no labels'}.", as_json, now)


@disk.command("add-lun", params=options_for(LUN_FIELDS, "bdev"))
@named("name", "disk", "DISK")
@named("bdev", "block", "BDEV")
@click.option("--target", type=Value(LUN_ADDRESS["target"].parse), help="By default, a free one.")
@click.option(
    "--lun",
    type=Value(LUN_ADDRESS["lun"].parse),
    default="0",
    show_default=True,
    help="Its number within the target.",
)
@json_option
@click.pass_obj
def add_lun(
    client: Client, /, name: str, target: int | None, lun: int, as_json: bool, **given: Any
) -> None:
    """Add BDEV to a SCSI controller. A running guest is told."""
    host = Host(client)
    given["bdev"] = find_block(host, given["bdev"])
    key = _changes.free_lun(host, find(host, "disk", name), target, lun)
    _changes.check(host, item := Item(key, settings_from(given, LUN_FIELDS)))
    actions.create(client, item)
    _, target, _ = lun_address(item)
    result = {"disk": name, "target": target, "lun": lun, **item.settings}
    report(f"Serving {item.bdev} as target {target}, LUN {lun} of {name}.", as_json, result)


@disk.command("remove-lun")
@named("name", "disk", "DISK")
@named("bdev", "block", "BDEV")
@click.option("--unplug", is_flag=True, help="Even if a VM or a domain has the disk.")
@click.pass_obj
def remove_lun(client: Client, name: str, bdev: str, unplug: bool) -> None:
    """Take BDEV out of a SCSI controller. It keeps its data."""
    host = Host(client)
    controller = find(host, "disk", name)
    every = [i for i in host.items.values() if i.kind == "lun" and lun_address(i)[0] == name]
    luns = [item for item in every if item.bdev == host.name_of(bdev)]
    if not luns:
        raise RefusedError(f"{controller.key} has no LUN with {bdev}; see `ringway disk list`")
    if not unplug and not holders.running_vm(controller.facts):
        _changes.check_no_domain(host, [controller], "--unplug")
    for item in luns:
        if not item.missing:
            actions.remove(client, item, unplug)
        elif not provider(bdev, host.items):
            client.state_forget(bdev)
        elif any(other.missing and other not in luns for other in every):
            raise RefusedError(f"several LUNs are missing; `ringway bdev delete` gives up {bdev}")
        else:
            actions.forget(client, item)
        report(f"Removed {item.key}.")
