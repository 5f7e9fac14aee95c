"""The options that give labels, and that select by them."""

from collections.abc import Sequence
from typing import Any

import click

from ringway.labels import Labels, Selector, parse_labels


def to_labels(ctx: click.Context, param: Any, texts: Sequence[str]) -> Labels:
    """The callback of a parameter that takes any number of labels."""
    try:
        return parse_labels(texts)
    except ValueError as error:
        raise click.BadParameter(f"{','.join(texts)!r}: {error}", ctx, param) from None


def _to_selector(ctx: click.Context, param: Any, texts: Sequence[str]) -> Selector:
    try:
        return Selector.parse(",".join(texts)) if texts else Selector()
    except ValueError as error:
        raise click.BadParameter(f"{','.join(texts)!r}: {error}", ctx, param) from None


#: Gives `labels`, a dict that may be empty.
label_option = click.option(
    "--label",
    "labels",
    metavar="KEY=VALUE",
    multiple=True,
    callback=to_labels,
    help="Give it this label. May be repeated.",
)
#: Gives `selector`. If the option is absent, that is false and matches everything.
selector_option = click.option(
    "-l",
    "--selector",
    metavar="SELECTOR",
    multiple=True,
    callback=_to_selector,
    help="Only what has these labels, as in tenant=acme,tier!=test.",
)


def check_narrow(selector: Selector) -> None:
    """For a verb that destroys all that the selector matches."""
    if not selector.names_a_value:
        raise click.UsageError("to destroy by labels, --selector needs a term KEY=VALUE")
