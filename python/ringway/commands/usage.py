"""`ringway usage`: what each VM or tenant has read and written, for billing."""

import time
from typing import BinaryIO

import click

from ringway.client import Client
from ringway.commands._arguments import Value
from ringway.commands._labels import selector_option
from ringway.commands._output import Column, echo, json_option, print_json, print_rows
from ringway.desired.host import Host
from ringway.errors import RefusedError
from ringway.labels import Selector, parse_key
from ringway.monitoring import usage as billing
from ringway.results import Account
from ringway.units import format_size

REPORT_BYTES_MAX = 64 << 20
COLUMNS = [
    Column("DISKS", "disks"),
    Column("READS", "reads", str),
    Column("WRITES", "writes", str),
    Column("READ", "bytes_read", format_size),
    Column("WRITTEN", "bytes_written", format_size),
    Column("SIZE", "size", format_size),
    Column("ALLOCATED", "allocated", format_size),
]


def _domains(host: Host, accounts: list[Account], key: str) -> dict[str, str]:
    if key != billing.VM_LABEL or all(key in each["labels"] or each["closed"] for each in accounts):
        return {}
    try:
        return billing.domains(host)
    except RefusedError as error:
        echo(f"Warning: disks without the label '{key}' are listed one by one: {error}", err=True)
        return {}


@click.command()
@click.option(
    "--by",
    "key",
    type=Value(parse_key),
    default=billing.VM_LABEL,
    show_default=True,
    metavar="KEY",
    help="Sum the disks that have one value of this label.",
)
@selector_option
@click.option(
    "--since",
    type=click.File("rb"),
    metavar="FILE",
    help="Count only what came after this earlier output of --json.",
)
@click.option("--forget", is_flag=True, help="Then drop the accounts of disks that are gone.")
@json_option
@click.pass_obj
def usage(
    client: Client,
    key: str,
    selector: Selector,
    since: BinaryIO | None,
    forget: bool,
    as_json: bool,
) -> None:
    """Show requests, bytes and space by VM, through all restarts, for billing.

    A VM is a disk's label `vm`, or else the libvirt domain that has the disk.
    """
    baseline: billing.Baseline = {}
    if since:
        baseline = billing.read_baseline(
            "the file of --since", since.read(REPORT_BYTES_MAX), selector
        )
    accounts, host = billing.accounts(client, selector), Host(client)
    domains = _domains(host, accounts, key)

    def name_of(account: Account) -> str | None:
        # A disk's name may have gone to another VM since its account was closed.
        domain = None if account["closed"] else domains.get(account["ctrlr"])
        return account["labels"].get(key, domain)

    rows = billing.summed(host, accounts, name_of, baseline)
    if as_json:
        report = {"time": int(time.time()), "by": key, "selector": str(selector), "rows": rows}
        print_json(report | {"accounts": accounts})
    else:
        print_rows([Column(key.upper(), "name"), *COLUMNS], rows, False, "There is no usage.")
    if forget:
        client.vhost_forget_usage([each["id"] for each in accounts if each["closed"]])
