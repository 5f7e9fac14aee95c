"""Options that the verbs for QEMU and libvirt share."""

import json
import shlex
import sys
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, TypeVar

import click

from ringway.commands._arguments import completing, named
from ringway.qemu import SCSI_RECONNECT_SINCE, Qemu, QemuError, find_qemu, parse_version
from ringway.text import printable
from ringway.units import MIB, parse_size
from ringway.vm.device import MAX_BLK_QUEUES, QUEUE_SIZES, Device

MIN_MEMORY_BYTES = 16 * MIB
MAX_MEMORY_BYTES = 16 << 40

_Verb = TypeVar("_Verb", bound=Callable[..., Any])


def _all(*options: Callable[[Any], Any]) -> Callable[[_Verb], _Verb]:
    def decorate(verb: _Verb) -> _Verb:
        for option in reversed(options):
            verb = option(verb)
        return verb

    return decorate


def _memory(ctx: click.Context, param: click.Parameter, text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error
    if size % MIB or not MIN_MEMORY_BYTES <= size <= MAX_MEMORY_BYTES:
        raise click.BadParameter("give whole MiB from 16M to 16T, with a unit, such as 4G")
    return size


controllers_argument = click.argument(
    "controllers", metavar="CTRLR...", nargs=-1, required=True, shell_complete=completing("disk")
)

queue_size_option = click.option(
    "--queue-size",
    type=click.Choice([str(size) for size in QUEUE_SIZES]),
    callback=lambda ctx, param, text: text and int(text),
    help="Entries in each queue.  [default: 128]",
)

queue_options = _all(
    click.option(
        "--queues",
        type=click.IntRange(1, MAX_BLK_QUEUES),
        metavar="N",
        help="Queues of each device.  [default: one for each vCPU]",
    ),
    queue_size_option,
)

memory_options = _all(
    click.option(
        "--memory",
        default="2G",
        show_default=True,
        metavar="SIZE",
        callback=_memory,
        help="The guest's memory.",
    ),
    click.option("--hugepages", is_flag=True, help="Take it from the host's reserved hugepages."),
)

no_memory_option = click.option(
    "--no-memory", is_flag=True, help="Leave memory out: you give the guest shared memory."
)

form_options = _all(
    click.option("--lines", is_flag=True, help="Print an argument a line, with no quotes."),
    click.option("--json", "as_json", is_flag=True, help="Print a JSON list."),
)

qemu_options = _all(
    click.option("--qemu", "program", metavar="PROGRAM", help="The QEMU that will run the guest."),
    click.option("--qemu-version", metavar="X.Y", help="Write for this version, and run no QEMU."),
)

connect_option = click.option(
    "-c",
    "--connect",
    "uri",
    metavar="URI",
    help="libvirt's address, such as qemu:///system.  [default: the same as for virsh]",
)

libvirt_options = _all(
    click.argument("domain"),
    named("controller", "disk", "CTRLR"),
    connect_option,
    click.option("--live", is_flag=True, help="Change only the running guest."),
    click.option("--config", is_flag=True, help="Change only the definition, for the next start."),
)


def choose_qemu(program: str | None, version: str | None) -> Qemu:
    if program is not None and version is not None:
        raise click.UsageError("give --qemu or --qemu-version, not both")
    if version is not None:
        return Qemu(parse_version(version))
    try:
        return find_qemu(program)
    except QemuError as error:
        raise QemuError(f"{error}; give --qemu PROGRAM, or --qemu-version X.Y") from error


def refuse_options(ctx: click.Context, names: Sequence[str], reason: str) -> None:
    """Fail if the user gave one of these options, which would have no effect."""
    for param in ctx.command.params:
        source = ctx.get_parameter_source(param.name or "")
        if param.name in names and source is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{param.opts[-1]} {reason}")


def _quoted(word: str) -> str:
    """For any POSIX shell, in characters that all show."""
    parts = []
    for shows, characters in groupby(word, str.isprintable):
        text = "".join(characters)
        octal = "".join(f"\\{byte:03o}" for byte in text.encode())
        parts.append(shlex.quote(text) if shows else f"\"$(printf '{octal}')\"")
    return "".join(parts)


def print_words(words: list[str], lines: bool, as_json: bool) -> None:
    """A command line, in the form that `form_options` ask for."""
    if lines and as_json:
        raise click.UsageError("give --lines or --json, not both")
    if as_json:
        click.echo(json.dumps(words))
    elif lines:
        # A program that reads these needs each character as it is.
        click.echo("\n".join(map(printable, words) if sys.stdout.isatty() else words))
    else:
        click.echo(" ".join(map(_quoted, words)))


def warn_of_scsi(devices: Sequence[Device], qemu: Qemu) -> None:
    if any(device.scsi for device in devices) and not qemu.reconnects_scsi:
        click.echo(
            f"Warning: {qemu} cannot reconnect a SCSI controller, so the guest loses those disks "
            f"if the daemon restarts. {Qemu(SCSI_RECONNECT_SINCE)} can.",
            err=True,
        )
