"""`ringway apply`: a host's desired state, from a file."""

import difflib
import json
import sys
from typing import TYPE_CHECKING, BinaryIO

import click

from ringway.client import Client
from ringway.commands._output import echo
from ringway.errors import RefusedError

if TYPE_CHECKING:
    from ringway.desired import Outcome

UNDECLARED_SHOWN = 5


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option("-n", "--dry-run", is_flag=True, help="Show the difference, and change nothing.")
@click.option("--prune", is_flag=True, help="Remove what FILE does not declare.")
@click.option(
    "--destroy-data", is_flag=True, help="Allow deleting volumes, stores and RAM disks' contents."
)
@click.option("--unplug", is_flag=True, help="Allow taking LUNs from VMs and domains.")
@click.option("--repoint", metavar="DISK", multiple=True, help="Allow other data behind DISK.")
@click.option(
    "--overwrite", metavar="STORE", multiple=True, help="Make STORE over what its bdev holds."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.pass_obj
def apply(
    client: Client,
    /,
    file: BinaryIO,
    dry_run: bool,
    overwrite: tuple[str, ...],
    repoint: tuple[str, ...],
    as_json: bool,
    **allowed: bool,
) -> None:
    """Give the daemon the bdevs, volumes, limits and disks that FILE declares.

    FILE is YAML or JSON, or - for standard input. Applying it again changes nothing.
    """
    from ringway import desired  # noqa: PLC0415
    from ringway.desired.source import BYTES_MAX  # noqa: PLC0415

    origin = click.format_filename(getattr(file, "name", "<stdin>"))
    try:
        document = desired.load(file.read(BYTES_MAX + 1), origin)
    except RefusedError as error:
        outcome = desired.Outcome(error=str(error))
    else:
        options = desired.Options(
            overwrite=frozenset(overwrite), repoint=frozenset(repoint), **allowed
        )
        progress = None if as_json else lambda step: echo(str(step))
        outcome = desired.apply(client, document, options, dry_run=dry_run, progress=progress)
    if as_json:
        click.echo(json.dumps(outcome.as_json(), indent=2))
    if outcome.error:
        done = "The changes above stay." if outcome.changes else "Nothing was changed."
        if outcome.is_uncertain:
            done = "The step that failed may have taken effect; a dry run shows what is left."
        echo(f"{outcome.error}\n{'' if as_json else done}".rstrip(), err=True)
        sys.exit(1)
    if not as_json:
        _conclude(outcome, dry_run)


def _conclude(outcome: "Outcome", dry_run: bool) -> None:
    if dry_run and outcome.changed:
        click.echo()
        before, after = outcome.before.splitlines(), outcome.after.splitlines()
        for line in difflib.unified_diff(before, after, "now", "then", lineterm=""):
            click.secho(line, fg={"+": "green", "-": "red"}.get(line[0]))
    for line in (*outcome.waiting, *outcome.notes):
        echo(f"warning: {line}", err=True)
    if names := outcome.undeclared:
        more = f" and {len(names) - UNDECLARED_SHOWN} more" * (len(names) > UNDECLARED_SHOWN)
        echo(f"Not declared, and left alone: {', '.join(names[:UNDECLARED_SHOWN])}{more}.")
    if outcome.snapshots_left:
        echo("These snapshots are not declared, and stay; `ringway volume delete` removes one:")
        for name in outcome.snapshots_left:
            echo(f"  {name}")
    if not outcome.changed:
        echo("Nothing to change.")
    elif dry_run:
        echo("This was a dry run: nothing was changed.")
