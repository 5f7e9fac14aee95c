"""The options that name a key, and those of `ringway volume create --encrypt`."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ringway.commands._arguments import KEY_FILE, options_for
from ringway.desired.fields import Settings
from ringway.desired.kinds._encrypted import FIELDS

_F = TypeVar("_F", bound=Callable[..., Any])


def key_option(description: str, required: bool = True) -> Callable[[_F], _F]:
    return click.option("--key-file", type=KEY_FILE, required=required, help=description)


def create_options() -> list[click.Parameter]:
    return [
        click.Option(["--encrypt"], is_flag=True, help="Make it a LUKS device. Needs --key-file."),
        *options_for(FIELDS),
    ]


def create_settings(given: dict[str, Any]) -> Settings:
    if given["encrypt"] and not given["key_file"]:
        raise click.UsageError(
            "--encrypt needs --key-file: a file that only the daemon's user can read, such as one "
            "from `openssl rand -hex 32`, or the name of a systemd credential"
        )
    return {key: given[key] for key in FIELDS}
