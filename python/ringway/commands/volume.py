"""`ringway volume`: logical volumes, their snapshots and their clones."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from ringway import inventory
from ringway.client import Client
from ringway.commands import _changes, _check, _images, _keys, _moves, _snapshots, _tree
from ringway.commands._arguments import (
    SIZE,
    Value,
    check_free,
    completing,
    confirm_destruction,
    destroy_option,
    find,
    find_block,
    force_option,
    named,
    options_for,
    settings_from,
    sibling,
)
from ringway.commands._growth import report_untold
from ringway.commands._labels import label_option, selector_option, to_labels
from ringway.commands._output import Column, json_option, local_time, print_json, print_rows, report
from ringway.commands._removal import Removal, dry_run_option
from ringway.desired import actions, fields, remedies
from ringway.desired.host import Host
from ringway.desired.kinds.disk import DISK_TYPES
from ringway.desired.model import Item, Key, store_of
from ringway.desired.sections import ACCESS, fields_of
from ringway.errors import RefusedError
from ringway.labels import OWN_PREFIX, Labels, Selector, format_labels, inherited, parse_key
from ringway.units import format_size, parse_size

COLUMNS = [
    Column("NAME", "name"),
    Column("TYPE", "type"),
    Column("SIZE", "size", format_size),
    Column("ALLOCATED", "allocated", format_size),
    Column("CLONE OF", "clone_of"),
    Column("DISKS", "disks"),
    Column("ALONE", "exclusive", format_size),
    Column("CREATED", "created", local_time),
    Column("SNAPSHOT OF", "snapshot_of"),
]
SOURCE_COLUMNS = [Column("SOURCE", "source"), Column("SOURCE IS", "source_state")]
LIMIT_FIELDS = fields_of("limit", {})
# --group is that of the limits.
_DISK_FIELDS = {
    key: DISK_TYPES["blk"][key]
    for key in ("write_through", "packed_ring", "cpus", "migratable", "shared", "connect_to")
} | {f"disk_{key}": field for key, field in ACCESS.items()}

_volume = named("name", "volume", "STORE/VOLUME")


@click.group(commands=[_images.import_image, _images.export_image, _check.check])
def volume() -> None:
    """Make, snapshot, clone, import and export logical volumes."""


for _verb in (_snapshots.snapshot, _snapshots.rollback, _snapshots.flatten, _snapshots.inflate):
    volume.add_command(_verb)
for _verb in (_moves.move, _moves.transits, _moves.resolve):
    volume.add_command(_verb)


@volume.command("list")
@named("store", "store", "[STORE]", required=False)
@click.option("--tree/--no-tree", default=None, help="Draw the clones.  [default: on a terminal]")
@selector_option
@json_option
@click.pass_obj
def list_volumes(
    client: Client, store: str | None, tree: bool | None, selector: Selector, as_json: bool
) -> None:
    """Show the volumes and their snapshots.

    ALLOCATED leaves out what one reads from a snapshot. ALONE is what deleting it would free.
    SOURCE is the bdev that a lazy volume still reads from.
    """
    host = Host(client)
    only = find(host, "store", store).key if store else None
    rows = [row for row in inventory.volumes(host) if only in (None, store_of(row["name"]))]
    alone = host.exclusive_bytes(only and only.name)
    rows = [
        row | {"exclusive": alone.get(row["uuid"])}
        for row in rows
        if selector.matches(row["labels"])
    ]
    if not as_json and (sys.stdout.isatty() if tree is None else tree):
        rows = list(_tree.as_tree(rows))
    columns = COLUMNS + SOURCE_COLUMNS * any(row["source"] for row in rows)
    columns += [Column("KEY FILE", "key_file")] * any(row["key_file"] for row in rows)
    if not as_json and any(inherited(row["labels"]) for row in rows):
        rows = [row | {"labels": format_labels(inherited(row["labels"]))} for row in rows]
        columns.append(Column("LABELS", "labels"))
    none = "There are no volumes; `ringway volume create` makes one."
    print_rows(columns, rows, as_json, f"No volume matches {selector}." if selector else none)


def _report(client: Client, verb: str, name: str, as_json: bool, disk: str | None = None) -> None:
    host = Host(client)
    row = inventory.only(inventory.volumes(host), name)
    text = f"{verb} {name} ({format_size(row['size'])})"
    if disk:
        row["socket"] = host.items[Key("disk", disk)].facts["socket"]
        text += f", served as {row['disks'][0]} on {row['socket']}"
    report(f"{text}.", as_json, row)


def _serving(host: Host, volume: str, disk: str, given: dict[str, Any]) -> Item:
    """A LUN if `disk` is a SCSI controller, and else a new blk disk."""
    given = given | {"bdev": volume} | {key: given[f"disk_{key}"] for key in ACCESS}
    found = host.items.get(key := Key("disk", disk))
    if found and found.settings["type"] == "scsi":
        if options := _given(given, _DISK_FIELDS.keys() - {"write_through"}):
            raise click.UsageError(f"{disk} exists, and keeps its own {options}")
        return Item(_changes.free_lun(host, found), settings_from(given, fields_of("lun", {})))
    check_free(host, key)
    return Item(key, {"type": "blk", **settings_from(given, DISK_TYPES["blk"])})


def _given(given: dict[str, Any], keys: Iterable[str]) -> str:
    return ", ".join(f"--{key.replace('_', '-')}" for key in sorted(keys) if given[key])


@volume.command(
    params=[*_keys.create_options(), *options_for({**LIMIT_FIELDS, **_DISK_FIELDS}, "drive_depth")]
)
@click.argument(
    "name",
    metavar="STORE/VOLUME",
    type=Value(fields.volume_name),
    shell_complete=completing("store/"),
)
@click.argument("size", type=SIZE, required=False)
@click.option("--thick", is_flag=True, help="Reserve all of its space now.")
@click.option(
    "--block-size",
    type=Value(fields_of("volume", {})["block_size"].parse, "size"),
    help="From 512 to 4096. Most images need 512.  [default: the store's]",
)
@click.option(
    "--clone-of",
    metavar="STORE/SNAPSHOT",
    shell_complete=completing("volume"),
    help="Start with this snapshot's data, and by default its size.",
)
@click.option(
    "--from-bdev",
    metavar="BDEV",
    shell_complete=completing("block"),
    help="Read from this bdev wherever it is not written, until `volume inflate`.",
)
@click.option(
    "--disk",
    metavar="NAME",
    type=Value(fields.name),
    shell_complete=completing("disk"),
    help="Serve it as this new disk, or as a LUN of this SCSI controller.",
)
@label_option
@_snapshots.uuid_option
@json_option
@click.pass_obj
def create(
    client: Client, /, name: str, thick: bool, disk: str | None, as_json: bool, **given: Any
) -> None:
    """Make a thin volume, and limit it and serve it. If a step fails, all are undone.

    \b
      ringway volume create pool/vm1 20G --iops 25k --disk vm1
      ringway volume create pool/vm2 --clone-of pool/golden --disk vm2
      ringway volume create pool/vm3 --from-bdev debian --disk vm3
      ringway volume create pool/vm4 20G --encrypt --key-file /etc/keys/vm4 --disk vm4
    """
    size, origin, source = given["size"], given["clone_of"], given["from_bdev"]
    if not size and not origin and not source:
        raise click.UsageError("give a SIZE, such as 20G, or --clone-of, or --from-bdev")
    if not disk and (options := _given(given, _DISK_FIELDS)):
        raise click.UsageError(f"give --disk, for {options}")
    host = Host(client)
    if (store := find(host, "store", store_of(name).name)).missing:
        raise RefusedError(remedies.missing_problem(store, host.items))
    check_free(host, Key("volume", name))
    origin = origin and find(host, "volume", origin).name
    settings = {"size": size, "thin": not thick, "clone_of": origin}
    settings |= {"labels": given["labels"] or None, "uuid": given["uuid"]}
    settings["from_bdev"] = source and find_block(host, source)
    settings |= _keys.create_settings(given)
    items = [Item(Key("volume", name), settings | {"block_size": given["block_size"]})]
    if any((limits := settings_from(given, LIMIT_FIELDS)).values()):
        items.append(Item(Key("limit", name), limits))
    if limits["group"]:
        find(host, "group", limits["group"])
    if disk:
        items.append(_serving(host, name, disk, given))
    for item in items:
        _changes.check(host, item)
    with _changes.all_or_nothing(client) as make:
        for item in items:
            make(item)
    _report(client, "Created", name, as_json, disk)


@volume.command()
@_volume
@click.argument("new_name", metavar="NAME")
@json_option
@click.pass_obj
def rename(client: Client, name: str, new_name: str, as_json: bool) -> None:
    """Give a volume another name. Its disks go on."""
    item = find(host := Host(client), "volume", name)
    client.bdev_lvol_rename(item.name, short := sibling(host, item, new_name))
    _report(client, "Renamed it to", f"{store_of(item.name).name}/{short}", as_json)


@volume.command()
@click.argument("name", metavar="STORE/VOLUME", shell_complete=completing("volume"))
@click.argument("labels", metavar="[KEY=VALUE]...", nargs=-1, callback=to_labels)
@click.option(
    "--remove", metavar="KEY", multiple=True, type=Value(parse_key), help="May be repeated."
)
@click.option("--no-snapshots", is_flag=True, help="Leave the labels of its snapshots.")
@json_option
@click.pass_obj
def label(
    client: Client, /, name: str, labels: Labels, remove: Sequence[str], **flags: bool
) -> None:
    """Change labels of a volume and its snapshots, and show them. Other labels stay.

    \b
      ringway volume label pool/vm1 tenant=acme tier=gold
    """
    item = find(host := Host(client), "volume", name)
    if both := labels.keys() & remove:
        raise click.UsageError(f"the label '{min(both)}' is both given and removed")
    if changes := dict.fromkeys(remove) | labels:
        client.bdev_lvol_set_labels(item.name, changes)
    passed_on = {key: value for key, value in changes.items() if not key.startswith(OWN_PREFIX)}
    for row in inventory.volumes(host) if passed_on and not flags["no_snapshots"] else []:
        # What a restore leaves under a volume was not taken of it, and has only its name.
        is_restored = row["type"] == "snapshot" and row["name"].startswith(f"{item.name}@")
        if row["snapshot_of_uuid"] == item.facts["uuid"] or (
            is_restored and not row["snapshot_of_uuid"]
        ):
            client.bdev_lvol_set_labels(row["uuid"], passed_on)
    row = inventory.only(inventory.volumes(Host(client)), item.name)
    report(f"{item.name} has {format_labels(row['labels']) or 'no labels'}.", flags["as_json"], row)


def _growth(text: str) -> tuple[bool, int]:
    """Whether it is on top of the present size, and the bytes."""
    return text.strip().startswith("+"), parse_size(text.strip().removeprefix("+"))


@volume.command()
@_volume
@click.argument("growth", metavar="[+]SIZE", type=Value(_growth))
@json_option
@click.pass_obj
def grow(client: Client, name: str, growth: tuple[bool, int], as_json: bool) -> None:
    """Grow a volume to SIZE, or by +SIZE. It warns if a running guest could not be told."""
    item = find(Host(client), "volume", name)
    (is_added, size), now = growth, item.settings["size"]
    if (size := size + now * is_added) < now:
        raise RefusedError(f"{item.name} has {format_size(now)}, and is never shrunk")
    actions.grow(client, Item(item.key, {"size": size}))
    row = inventory.only(inventory.volumes(Host(client)), item.name)
    row["not_told"] = report_untold(client, item.name)
    report(f"Grew {item.name} ({format_size(row['size'])}).", as_json, row)


@volume.command()
@_volume
@json_option
@click.pass_obj
def freeze(client: Client, name: str, as_json: bool) -> None:
    """Make a volume read-only for good, so that it can be cloned."""
    item = find(Host(client), "volume", name)
    client.bdev_lvol_set_read_only(item.name)
    _report(client, "Froze", item.name, as_json)


@volume.command("set-source")
@click.argument(
    "names", metavar="STORE/VOLUME...", nargs=-1, required=True, shell_complete=completing("volume")
)
@named("source", "block", "BDEV")
@json_option
@click.pass_obj
def set_source(client: Client, names: tuple[str, ...], source: str, as_json: bool) -> None:
    """Have lazy volumes, with their snapshots and clones, find their image on this bdev.

    It is for an image that has moved, or whose time or description has changed. Only its size and
    samples are compared, so you vouch that the rest is the same.
    """
    host = Host(client)
    names = tuple(find(host, "volume", name).name for name in names)
    source = find_block(host, source)
    for name in names:
        client.bdev_lvol_set_parent_bdev(name, source, same_image=True)
        if not as_json:
            report(f"{name} reads from {source}.")
    if as_json:
        print_json([row for row in inventory.volumes(Host(client)) if row["name"] in names])


@volume.command()
@named("name", "volume", "[STORE/VOLUME]", required=False)
@selector_option
@dry_run_option
@destroy_option
@force_option
@click.pass_obj
def delete(client: Client, /, name: str | None, selector: Selector, **flags: bool) -> None:
    """Destroy a volume or a snapshot that no disk serves. Its clones keep their data.

    With --selector, it shows and then destroys all that match.
    """
    force, destroy_data = flags["force"], flags["destroy_data"]
    if (name is None) != bool(selector):
        raise click.UsageError("give either a STORE/VOLUME or --selector")
    if name is None:
        Removal(client, selector, force).carry_out(force, flags["dry_run"], destroy_data, False)
        return
    item = find(host := Host(client), "volume", name)
    # Or a repeated command could go on to a second snapshot that VOLUME@NAME can mean.
    if item.name != host.name_of(name):
        raise RefusedError(f"{name} is called {item.name}; give that name to delete it")
    actions.check_unused(client, item, force)
    if flags["dry_run"]:
        report(f"This would destroy {item.name}.")
        return
    confirm_destruction(f"{item.name} ({format_size(item.settings['size'])})", destroy_data)
    actions.remove(client, item, force=force)
    report(f"Deleted {item.name}.")
