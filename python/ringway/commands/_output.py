"""Tables for people, and JSON for scripts."""

import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from ringway.text import printable as printable  # noqa: PLC0414
from ringway.text import printable_lines

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

Row = Mapping[str, Any]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Column(NamedTuple):
    """Shows `key` of each row. A column with a `show` holds numbers."""

    title: str
    key: str
    show: Callable[[Any], str] | None = None


def local_time(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M", time.localtime(seconds))


def echo(text: str, err: bool = False) -> None:
    """Prints lines that may have names in them."""
    click.echo(printable_lines(text), err=err)


def _cell(column: Column, value: Any) -> str:
    if value is None or value in ("", []):
        return "-"
    if column.show:
        return column.show(value)
    return printable(", ".join(map(str, value)) if isinstance(value, list) else str(value))


def console() -> "Console":
    """In a pipe, a row stays on one line however long it is."""
    from rich.console import Console  # noqa: PLC0415

    return Console(width=None if sys.stdout.isatty() else 100_000, highlight=False)


def table(columns: Sequence[Column], rows: Sequence[Row], gap: int = 2) -> "Table":
    from rich.table import Table  # noqa: PLC0415
    from rich.text import Text  # noqa: PLC0415

    result = Table(box=None, pad_edge=False, padding=(0, gap, 0, 0), header_style="bold")
    for column in columns:
        result.add_column(column.title, justify="right" if column.show else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text(_cell(column, row.get(column.key))) for column in columns))
    return result


def print_table(columns: Sequence[Column], rows: Sequence[Row]) -> None:
    screen = console()
    with screen.capture() as capture:
        screen.print(table(columns, rows))
    for line in capture.get().splitlines():
        click.echo(line.rstrip())


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def print_rows(columns: Sequence[Column], rows: Sequence[Row], as_json: bool, none: str) -> None:
    """`none` is what to say in place of an empty table."""
    if as_json:
        print_json(rows)
    elif rows:
        print_table(columns, rows)
    else:
        click.echo(none, err=True)


def report(text: str, as_json: bool = False, result: Any = None) -> None:
    """The outcome of a change."""
    if as_json:
        print_json(result)
    else:
        click.echo(printable(text))
