"""`ringway nvme`: prepares and tests drives for the user-space driver, and has the TCP verbs."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from ringway.client import Client
from ringway.commands._nvme_tcp import COMMANDS
from ringway.pci import Drive, Host
from ringway.results import QUIRKS, NvmeCheck

# A drive that hangs costs several of the driver's time-outs.
SELFTEST_TIMEOUT_S = 900

_addresses = click.argument("addresses", metavar="ADDRESS...", nargs=-1, required=True)


@click.group(commands=COMMANDS)
@click.option("--root", type=click.Path(path_type=Path), default="/", hidden=True)
@click.pass_context
def nvme(ctx: click.Context, root: Path) -> None:
    """Bind and test NVMe drives, and connect to NVMe/TCP subsystems."""
    ctx.obj = Host(root)


@nvme.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.pass_obj
def list_drives(host: Host, as_json: bool) -> None:
    """Show each drive, and what keeps it from being bound."""
    drives = host.drives()
    if as_json:
        click.echo(json.dumps([asdict(drive) for drive in drives], indent=2))
        return
    if not drives:
        click.echo("This host has no NVMe drive.")
        return
    rows = [("ADDRESS", "DRIVER", "NODE", "GROUP", "DISKS", "SERIAL", "MODEL"), *map(_row, drives)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    for drive in drives:
        for obstacle in drive.obstacles:
            click.echo(f"{drive.address}: {obstacle}.")


def _row(drive: Drive) -> tuple[str, ...]:
    disks = ",".join(drive.block_devices) or None
    cells = (drive.address, drive.driver, drive.numa_node, drive.iommu_group, disks)
    return tuple("-" if cell is None else str(cell) for cell in (*cells, drive.serial, drive.model))


@nvme.command()
@_addresses
@click.option("--user", metavar="NAME", help="Let this user's ringwayd open the drives.")
@click.pass_obj
def bind(host: Host, addresses: tuple[str, ...], user: str | None) -> None:
    """Give drives to vfio-pci, until the next boot. Their data is not touched.

    A drive that is mounted, is swap, has holders or is in use is refused.
    """
    _report(host.bind(list(addresses), user))
    if advice := host.locked_memory_advice(user):
        click.echo(advice, err=True)


@nvme.command()
@_addresses
@click.pass_obj
def unbind(host: Host, addresses: tuple[str, ...]) -> None:
    """Give drives back to the kernel's driver. A drive that is attached is refused."""
    _report(host.unbind(list(addresses)))


def _report(drives: list[Drive]) -> None:
    for drive in drives:
        click.echo(f"{drive.address} is bound to {drive.driver}.")


@nvme.command()
@click.argument("address")
@click.option(
    "--destroy",
    metavar="SERIAL",
    required=True,
    help="The drive's serial number, to confirm that its data may be destroyed.",
)
@click.option(
    "--namespace", type=click.IntRange(1), metavar="ID", help="By default, the first usable one."
)
@click.option(
    "--quirk",
    "quirks",
    type=click.Choice(QUIRKS),
    multiple=True,
    metavar="NAME",
    help=f"Test with a workaround: {', '.join(QUIRKS)}.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.pass_context
def selftest(
    ctx: click.Context,
    address: str,
    destroy: str,
    namespace: int | None,
    quirks: tuple[str, ...],
    as_json: bool,
) -> None:
    """Verify every command that the driver uses. This DESTROYS a namespace's data.

    The daemon runs the test, on a drive that is bound to vfio-pci and not attached.
    """
    client: Client = ctx.find_root().obj
    client.timeout = max(client.timeout or 0, SELFTEST_TIMEOUT_S)
    checks = client.bdev_nvme_selftest(address, destroy=destroy, nsid=namespace, quirks=quirks)
    click.echo(json.dumps(checks, indent=2) if as_json else "\n".join(map(_check_line, checks)))
    if failed := [check for check in checks if check["result"] == "failed"]:
        raise click.ClickException(_advice(failed, quirks))


def _check_line(check: NvmeCheck) -> str:
    return f"{check['result']:8} {check['check']}" + (
        f": {check['detail']}" if check["detail"] else ""
    )


def _advice(failed: list[NvmeCheck], tried: tuple[str, ...]) -> str:
    cures = {check["quirk"] for check in failed}
    verdict = f"the drive has failed {len(failed)} of the checks"
    if None in cures:
        return f"{verdict}; do not use it with the user-space driver"
    flags = " ".join(f"--quirk {quirk}" for quirk in QUIRKS if quirk in cures.union(tried))
    return f"{verdict}; test it again with {flags}, and if it passes, attach it with those quirks"
