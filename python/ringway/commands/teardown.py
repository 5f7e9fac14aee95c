"""`ringway teardown`: removes a tenant."""

import shlex

import click

from ringway.client import Client
from ringway.commands._arguments import destroy_option
from ringway.commands._labels import selector_option
from ringway.commands._output import echo, json_option
from ringway.commands._removal import Removal, dry_run_option
from ringway.labels import Selector
from ringway.monitoring import usage


@click.command()
@selector_option
@click.option("--keep-groups", is_flag=True, help="Leave limit groups, even with no members.")
@click.option(
    "--force",
    is_flag=True,
    help="Even if a domain names a disk, a VM has yet to reconnect, or a store is not open.",
)
@dry_run_option
@destroy_option
@json_option
@click.pass_obj
def teardown(client: Client, /, selector: Selector, **flags: bool) -> None:
    """Show, and then destroy, all that has some labels.

    That is their volumes, snapshots, disks and quotas, the disks and LUNs that serve those volumes,
    and the limit groups that have no other members. No VM may be connected.

    \b
      ringway teardown --selector tenant=acme
    """
    removal = Removal(client, selector, flags["force"])
    removal.add_disks()
    if not flags["keep_groups"]:
        removal.add_groups()
    removal.add_quotas()
    removal.carry_out(True, flags["dry_run"], flags["destroy_data"], flags["as_json"])
    # Its last traffic may not have been billed yet.
    if not flags["dry_run"] and usage.accounts(client, selector):
        command = shlex.join(["ringway", "usage", "--selector", str(selector), "--forget"])
        echo(f"Its accounts of usage stay. `{command}` prints and drops them.", err=True)
