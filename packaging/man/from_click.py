"""Prints ringway(1), from the definitions of the command. The argument is the version."""

import inspect
import sys
from collections.abc import Iterator

import click

from ringway.cli import main

END = r""".SH FILES
.TP
.I /run/ringway/rpc.sock
The RPC socket of ringway.service.
.TP
.I /run/ringway/monitor.sock
Its read\-only socket, for a user who may use only that.
.SH SEE ALSO
.BR ringwayd (8),
.BR ringway\-perf (1),
and the guides in share/doc/ringway/docs under the installation's prefix."""


def roff(text: str) -> str:
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq").replace("`", r"\(ga")
    text = "".join(c if c.isascii() else rf"\[u{ord(c):04X}]" for c in text)
    return "\n".join(rf"\&{line}" if line.startswith(".") else line for line in text.splitlines())


def describe(ctx: click.Context) -> Iterator[str]:
    # As in --help: a form feed ends the text, and a paragraph that starts with \b keeps its lines.
    text = inspect.cleandoc(ctx.command.help or "").partition("\f")[0]
    for paragraph in f"{text}\n\n{inspect.cleandoc(ctx.command.epilog or '')}".split("\n\n"):
        if paragraph.startswith("\b"):
            yield from (".PP", ".nf", roff(paragraph[1:].strip("\n")), ".fi")
        elif paragraph.strip():
            yield from (".PP", roff(" ".join(paragraph.split())))
    for parameter in ctx.command.params:
        if record := parameter.get_help_record(ctx):
            yield from (".TP", rf"\fB{roff(record[0])}\fR", roff(record[1]))


def usage(ctx: click.Context) -> str:
    arguments = " ".join(ctx.command.collect_usage_pieces(ctx))
    return rf"\fB{roff(ctx.command_path)}\fR {roff(arguments)}"


def verbs(parent: click.Context) -> Iterator[str]:
    if not isinstance(group := parent.command, click.Group):
        return
    for name in group.list_commands(parent):
        verb = group.get_command(parent, name)
        if verb and not verb.hidden:
            ctx = click.Context(verb, parent, name)
            yield from (f".SS {roff(ctx.command_path)}", usage(ctx), *describe(ctx), *verbs(ctx))


def page(version: str) -> Iterator[str]:
    ctx = click.Context(main, info_name="ringway")
    yield f'.TH RINGWAY 1 "" "Ringway {version}" "User Commands"'
    yield from (".SH NAME", r"ringway \- control ringwayd, the vhost\-user storage target")
    yield from (".SH SYNOPSIS", usage(ctx), ".SH DESCRIPTION", *describe(ctx))
    yield from (".SH COMMANDS", *verbs(ctx), END)


if __name__ == "__main__":
    print("\n".join(page(sys.argv[1])))
