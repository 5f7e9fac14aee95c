"""`ringway store import-spdk`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ringway.client import Client
from ringway.commands import _images, _jobs
from ringway.commands._arguments import completing, find, find_block
from ringway.commands._output import Column, echo, json_option, print_rows, printable
from ringway.desired.host import Host
from ringway.images.ranges import total
from ringway.units import format_size

if TYPE_CHECKING:
    from ringway.spdk.importing import Step
    from ringway.spdk.volumes import Store

COLUMNS = [
    Column("NAME", "name"),
    Column("TYPE", "type"),
    Column("SIZE", "size", format_size),
    Column("ALLOCATED", "allocated", format_size),
    Column("CLONE OF", "clone_of"),
    Column("UUID", "uuid"),
]


def _row(store: "Store", step: "Step") -> dict[str, Any]:
    volume, base = step
    return {
        "name": volume.name,
        "type": "snapshot" if volume.is_read_only else "thick" if volume.is_thick else "thin",
        "size": volume.size,
        "allocated": total(store.changes(volume, base)),
        "clone_of": base and base.name,
        "uuid": volume.uuid,
    }


def _tell_of(store: "Store", steps: list["Step"]) -> None:
    if not store.is_clean:
        echo(
            "SPDK did not close this store cleanly. It is read as SPDK would recover it.", err=True
        )
    planned = {step.volume for step in steps}
    for volume in store.volumes:
        if volume not in planned:
            echo(f"{volume.name!r} is left out.", err=True)
    for volume, base in steps:
        if volume.parent and base is not volume.parent:
            echo(
                f"{volume.name!r} is smaller than its snapshot {volume.parent.name!r}, so it gets "
                "a copy of what they shared.",
                err=True,
            )


def _done(step: "Step", was_there: bool) -> None:
    outcome = "was here already, and is the same" if was_there else "is copied"
    click.echo(printable(f"{step.volume.name} {outcome}."), err=True)


@click.command("import-spdk")
@click.argument("source")
@click.argument("target", metavar="[STORE]", required=False, shell_complete=completing("store"))
@click.option("--bdev", "is_bdev", is_flag=True, help="SOURCE is a bdev of the daemon, not a path.")
@click.option(
    "--skip", metavar="NAME", multiple=True, help="Leave out a volume, and any clones of it."
)
@click.option("--dry-run", is_flag=True, help="Only check the source, and list its volumes.")
@_jobs.rate_option
@json_option
@click.pass_obj
def import_spdk(
    client: Client, /, source: str, target: str | None, is_bdev: bool, **options: Any
) -> None:
    """Copy the volumes, snapshots and clones of SPDK's store on SOURCE, with their names and UUIDs.

    SOURCE is a file or a block device, and is only read. Stop SPDK first. STORE is by default the
    one with the name that it had in SPDK. After an interruption, run the same command again.
    """
    from ringway.spdk import importing, sources, volumes  # noqa: PLC0415

    opened = (
        sources.from_bdev(client, find_block(Host(client), source))
        if is_bdev
        else sources.from_path(Path(source))
    )
    with _images.in_foreground(client) as on_start, opened as reader:
        store = volumes.Store(reader)
        steps = importing.plan(store, options["skip"])
        _tell_of(store, steps)
        if not options["dry_run"]:
            if (item := find(Host(client), "store", target or store.name)).missing:
                raise click.ClickException(f"{item.key} is missing: {item.missing}")
            importing.import_store(
                client,
                store,
                steps,
                item.name,
                rate=options["rate"],
                on_start=on_start,
                on_done=_done,
            )
    rows = [_row(store, step) for step in steps]
    print_rows(COLUMNS, rows, options["as_json"], "There is no volume to copy.")
