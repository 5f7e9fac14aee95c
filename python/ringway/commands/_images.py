"""`ringway volume import` and `export`."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from ringway.client import Client
from ringway.commands import _jobs, _keys
from ringway.commands._arguments import SIZE, completing, find, named, snapshot_name
from ringway.commands._labels import label_option
from ringway.commands._output import echo
from ringway.desired.host import Host
from ringway.errors import RingwayError, RpcError

EXIT_DAMAGE = 3


@contextmanager
def in_foreground(client: Client) -> Iterator[Callable[[int], None]]:
    """Gives what to call with a job's id, for a progress bar. SIGTERM cleans up as Ctrl-C does."""
    watchers: list[threading.Thread] = []

    def watch(job: int) -> None:
        with Client(client.path, client.timeout) as own, suppress(RingwayError):
            _jobs.watch(own, job)

    def on_start(job: int) -> None:
        if sys.stderr.isatty():
            watchers.append(threading.Thread(target=watch, args=(job,), daemon=True))
            watchers[-1].start()

    is_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        yield on_start
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)
        for watcher in watchers:
            watcher.join(timeout=1)


def _path_or_descriptor(image: str, standard: int) -> str | int:
    if image == "-" and os.isatty(standard):
        raise click.UsageError("- is for a pipe or a redirection, and this is a terminal")
    return standard if image == "-" else image


@click.command("import")
@click.argument("image", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.argument("target", metavar="STORE/VOLUME", shell_complete=completing("store/"))
@click.option("--raw", is_flag=True, help="Take the image as raw, whatever it looks like.")
@click.option(
    "--block-size",
    type=SIZE,
    help="The volume's, from 512 to 4K.  [default: what the image was made for, or the store's]",
)
@click.option(
    "--max-size",
    type=SIZE,
    help="The most that it may unpack to.  [default: the store's size, or 64G if that is more]",
)
@_keys.key_option("It is a LUKS image: make an encrypted volume of it.", required=False)
@_jobs.rate_option
@label_option
@click.pass_obj
def import_image(client: Client, /, image: str, target: str, raw: bool, **options: Any) -> None:
    """Make a thin volume of IMAGE, and print its UUID. Zeros take no space.

    IMAGE is known by its content: raw, qcow2, VMDK, VDI, VHD or VHDX, also packed or in an archive.
    A delta from `export --since` is applied to the volume. Give - to read a pipe.

    A full backup brings its labels, unless --label is given. A delta changes none.
    """
    from ringway.images import importing  # noqa: PLC0415

    store_name, _, name = target.partition("/")
    if not store_name or not name:
        raise click.BadParameter("give both names, as in pool/golden", param_hint="STORE/VOLUME")
    if (store := find(Host(client), "store", store_name)).missing:
        raise click.ClickException(f"{store.key} is missing: {store.missing}")
    with in_foreground(client) as on_start:
        imported = importing.import_image(
            client, _path_or_descriptor(image, 0), target, raw=raw, on_start=on_start, **options
        )
    if imported.snapshot and options["key_file"]:
        try:
            client.bdev_luks_set_key(imported.uuid, key_file=options["key_file"])
        except RpcError as error:
            echo(f"{target} is restored, but cannot be unlocked yet: {error.explained()}", err=True)
    if imported.snapshot:
        echo(f"{target} is a clone of {imported.snapshot}, which the next delta needs.", err=True)
    click.echo(imported.uuid)


@click.command("export")
@named("source", "volume", "STORE/VOLUME")
@click.argument("image", type=click.Path(dir_okay=False, readable=False, allow_dash=True))
@click.option(
    "--format",
    "image_format",
    type=click.Choice(["raw", "qcow2"]),
    help="Only qcow2 can start a chain of deltas.  [default: qcow2 with --since or for a name that "
    "ends in .qcow2, and otherwise raw]",
)
@click.option(
    "--since",
    metavar="SNAPSHOT",
    shell_complete=completing("volume"),
    help="Write only what has changed since this earlier snapshot.",
)
@click.option("--force", is_flag=True, help="Replace IMAGE if it exists, and is not in use.")
@click.option("--keep-going", is_flag=True, help="Leave holes for what cannot be read.")
@_jobs.rate_option
@click.pass_obj
def export_image(
    client: Client, /, source: str, image: str, since: str | None, **options: Any
) -> None:
    """Copy a snapshot, or a volume that nobody is writing, to a sparse IMAGE, or - for a pipe."""
    from ringway.images import exporting, importing  # noqa: PLC0415

    output = _path_or_descriptor(image, 1)
    item = find(host := Host(client), "volume", source)
    source, volume = item.name, item.facts["taken_of"] or item.name
    since = since and find(host, "volume", snapshot_name(host, volume, since, source)).name
    if not options["image_format"] and image.lower().endswith(".qcow2"):
        options["image_format"] = "qcow2"
    with in_foreground(client) as on_start:
        lost = exporting.export_image(
            client, source, output, since=since, on_start=on_start, **options
        )
    is_raw = not since and options["image_format"] != "qcow2"
    if is_raw and image != "-" and importing.needs_raw(image):
        echo(
            f"{image} is a raw disk that looks like another format: import it with --raw", err=True
        )
    for start, end in lost:
        echo(f"bytes {start} to {end - 1} are lost or in doubt: left as zeros", err=True)
    if lost:
        sys.exit(EXIT_DAMAGE)
