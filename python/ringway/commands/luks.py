"""`ringway luks`: LUKS headers, and the keys of encrypted volumes and LUKS bdevs."""

from typing import Any

import click

from ringway import encryption
from ringway.client import Client
from ringway.commands._arguments import SIZE, confirm_destruction, destroy_option, find_block, named
from ringway.commands._keys import key_option
from ringway.commands._output import Column, echo, json_option, print_rows, report
from ringway.desired.host import Host
from ringway.errors import RpcError

COLUMNS = [
    Column("NAME", "name"),
    Column("KEY FILE", "key_file"),
    Column("DISCARDS", "allow_discards", lambda allowed: "passed on" if allowed else "ignored"),
    Column("HEADER", "uuid"),
]
OTHERS_NAMED = 5

_name = named("name", "block", "NAME")


@click.group()
def luks() -> None:
    """Format LUKS devices, and change their keys.

    NAME is an encrypted volume or a LUKS bdev. A key file is a path, or a systemd credential.
    """


def _rows(host: Host) -> list[dict[str, Any]]:
    found = {name: encryption.in_description(bdev) for name, bdev in sorted(host.bdevs.items())}
    return [{"name": name, **each} for name, each in found.items() if each]


@luks.command("list")
@json_option
@click.pass_obj
def list_devices(client: Client, as_json: bool) -> None:
    """Show what is encrypted, and with which key file. Equal headers share their volume key."""
    empty = "Nothing is encrypted; `ringway volume create --encrypt` makes a volume that is."
    print_rows(COLUMNS, _rows(Host(client)), as_json, empty)


@luks.command("format")
@named("name", "block", "BDEV")
@key_option("The key of its first slot.")
@click.option("--luks-version", type=click.IntRange(1, 2), help="QEMU reads only 1.")
@click.option("--sector-size", type=SIZE, help="From 512 to 4K.  [default: the bdev's block size]")
@destroy_option
@click.pass_obj
def format_device(
    client: Client, /, name: str, key_file: str, destroy_data: bool, **given: int | None
) -> None:
    """Write a LUKS header to a bdev, for `ringway bdev create luks` to open."""
    name = find_block(Host(client), name)
    version, sector = given["luks_version"], given["sector_size"]
    try:
        client.bdev_luks_format(name, key_file, version=version, sector_size=sector)
    except RpcError as error:
        if error.reason != "holds_data":
            raise
        confirm_destruction(f"what {name} holds", destroy_data)
        client.bdev_luks_format(name, key_file, version=version, sector_size=sector, force=True)
    report(f"Formatted {name}.")


@luks.command("change-key")
@_name
@key_option("The new key.")
@click.pass_obj
def change_key(client: Client, name: str, key_file: str) -> None:
    """Replace the key, also under a running guest. No data is rewritten."""
    rows = _rows(host := Host(client))
    encryption.change_key(client, name := find_block(host, name), key_file)
    report(f"{name} is opened with {key_file} now.")
    (old,) = (row for row in rows if row["name"] == name)
    if others := [
        row["name"]
        for row in rows
        if row is not old and (row["uuid"], row["key_file"]) == (old["uuid"], old["key_file"])
    ]:
        more = f" and {len(others) - OTHERS_NAMED} more" * (len(others) > OTHERS_NAMED)
        names = ", ".join(others[:OTHERS_NAMED]) + more
        echo(f"These have their own header, and still need {old['key_file']}: {names}", err=True)


@luks.command("add-key")
@_name
@key_option("The further key.")
@click.pass_obj
def add_key(client: Client, name: str, key_file: str) -> None:
    """Let a further key open it, such as one for recovery."""
    client.bdev_luks_add_key(name := find_block(Host(client), name), key_file)
    report(f"{key_file} opens {name}.")


@luks.command("remove-key")
@_name
@key_option("The key that is to open it no longer.")
@click.pass_obj
def remove_key(client: Client, name: str, key_file: str) -> None:
    """Destroy the slot of a key, other than the one that the daemon opens it with."""
    client.bdev_luks_remove_key(name := find_block(Host(client), name), key_file)
    report(f"{key_file} no longer opens {name}.")


@luks.command("set")
@_name
@key_option("Open it with this file from now on. Its key must have a slot.", required=False)
@click.option("--allow-discards/--no-allow-discards", default=None, help="Pass discards on.")
@click.pass_obj
def set_options(
    client: Client, name: str, key_file: str | None, allow_discards: bool | None
) -> None:
    """Say where its key is, or whether discards are passed on. No header is changed."""
    if key_file is None and allow_discards is None:
        raise click.UsageError("give --key-file, --allow-discards or --no-allow-discards")
    name = find_block(Host(client), name)
    client.bdev_luks_set_key(name, key_file=key_file, allow_discards=allow_discards)
    report(f"Changed {name}.")
