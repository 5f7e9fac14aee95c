"""`ringway rpc`: any method, with JSON in and out."""

import json
import math
import sys
from difflib import get_close_matches
from typing import Any, NoReturn

import click

from ringway.client import Client
from ringway.errors import METHOD_NOT_FOUND, RpcError

EXAMPLE = """'{"name": "disk0"}'"""


@click.command()
@click.argument("method")
@click.argument("params", metavar="[JSON]", default="{}")
@click.pass_obj
def rpc(client: Client, method: str, params: str) -> None:
    """Call METHOD, and print its result as JSON.

    JSON is an object of parameters, or - to read one from standard input. For example:

    \b
      ringway rpc rpc_get_methods
      ringway rpc bdev_get_bdevs '{"name": "disk0"}'
    """
    try:
        result = client.call(method, **_parse_params(params))
    except RpcError as error:
        if error.code != METHOD_NOT_FOUND:
            raise click.ClickException(str(error)) from error
        raise click.ClickException(f"{error}\n{_method_advice(client, method)}") from error
    click.echo(json.dumps(result, indent=2))


def _parse_params(argument: str) -> dict[str, Any]:
    try:
        params = json.loads(
            sys.stdin.buffer.read() if argument == "-" else argument,
            object_pairs_hook=_without_repeats,
            parse_constant=_finite,
            parse_float=_finite,
        )
    except (ValueError, RecursionError) as error:
        _refuse_params(str(error))
    if not isinstance(params, dict):
        _refuse_params("it is not an object")
    return params


def _refuse_params(cause: str) -> NoReturn:
    raise click.BadParameter(
        f"{cause}. Give one object, quoted for the shell: {EXAMPLE}", param_hint="JSON"
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f'"{name}" is given twice')
        members[name] = value
    return members


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _method_advice(client: Client, method: str) -> str:
    advice = "`ringway rpc rpc_get_methods` lists the methods."
    near = get_close_matches(method, client.rpc_get_methods(), n=1)
    return f"Did you mean {near[0]}? {advice}" if near and near[0] != method else advice
