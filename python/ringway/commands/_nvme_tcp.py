"""The verbs of `ringway nvme` for subsystems on NVMe/TCP."""

import re
from typing import Any

import click

from ringway.client import Client
from ringway.commands._output import Column, echo, json_option, print_rows

_ADDRESS, _NQN = Column("ADDRESS", "address"), Column("NQN", "subnqn")
_host_nqn = click.option(
    "--host-nqn", metavar="NQN", help="Who this host says it is. By default /etc/nvme/hostnqn."
)


def _path(text: str) -> dict[str, str]:
    found = re.fullmatch(r"(?:\[(.+)\]|([^:\[\]]+))(?::(\d+))?|([^\[\]]*:.*:[^\[\]]*)", text)
    if not found:
        raise ValueError("write 192.0.2.1, 192.0.2.1:4420 or [2001:db8::1]:4420")
    port = {"trsvcid": found[3]} if found[3] else {}
    return {"traddr": found[1] or found[2] or found[4]} | port


def _row(path: dict[str, Any]) -> dict[str, Any]:
    host = f"[{path['traddr']}]" if ":" in path["traddr"] else path["traddr"]
    return path | {"address": f"{host}:{path['trsvcid']}"}


def _client() -> Client:
    client: Client = click.get_current_context().find_root().obj
    return client


@click.command()
@click.argument("address", type=_path)
@_host_nqn
@json_option
def discover(address: dict[str, str], host_nqn: str | None, as_json: bool) -> None:
    """List the subsystems that an NVMe/TCP target offers. The port is 8009 unless given."""
    offers = _client().call("bdev_nvme_discover", **address, hostnqn=host_nqn)
    columns = _ADDRESS, Column("NEEDS TLS", "needs_tls"), _NQN
    print_rows(
        columns, list(map(_row, offers)), as_json, "The target offers this host no subsystem."
    )


@click.command()
@click.argument("name")
@click.argument("addresses", metavar="ADDRESS...", type=_path, nargs=-1, required=True)
@click.option("--nqn", required=True, metavar="NQN", help="The subsystem.")
@_host_nqn
@click.option("--digests", is_flag=True, help="Check headers and data with CRC-32C.")
@click.option(
    "--fail-after",
    type=click.IntRange(1),
    metavar="SECONDS",
    help="Fail requests when the target has been away for so long. By default they wait.",
)
def connect(
    name: str,
    addresses: tuple[dict[str, str], ...],
    nqn: str,
    host_nqn: str | None,
    digests: bool,
    fail_after: int | None,
) -> None:
    """Attach an NVMe/TCP subsystem as NAME, or add a path to it.

    Its namespaces become the bdevs NAMEn1, NAMEn2 and so on. Further addresses are paths to fail
    over to. The port is 4420 unless given.
    """
    bdevs = _client().call(
        "bdev_nvme_attach_controller",
        name=name,
        trtype="TCP",
        **addresses[0],
        other_paths=list(addresses[1:]) or None,
        subnqn=nqn,
        hostnqn=host_nqn,
        hdgst=digests,
        ddgst=digests,
        fast_io_fail_timeout_sec=fail_after,
    )
    click.echo("\n".join(bdevs) or "The subsystem has no namespace yet.")


@click.command()
@click.argument("name")
@click.argument("address", type=_path, required=False)
@click.option("--force", is_flag=True, help="Even under a connected VM.")
def disconnect(name: str, address: dict[str, str] | None, force: bool) -> None:
    """Detach an NVMe/TCP subsystem, or with ADDRESS one of its paths. Its data stays."""
    _client().call(
        "bdev_nvme_detach_controller", name=name, trtype="TCP", force=force, **address or {}
    )


@click.command()
@json_option
def paths(as_json: bool) -> None:
    """Show each path of the attached NVMe/TCP subsystems, and why one is not connected."""
    found = []
    for drive in _client().bdev_nvme_get_controllers():
        (used,) = drive["ctrlrs"]
        if used["trid"]["trtype"] == "TCP":
            about = {"name": drive["name"], "state": "standby", "failure": None}
            found.append(
                about | used["trid"] | {"state": used["state"], "failure": drive["failure"]}
            )
            found += [about | trid for trid in used["alternate_trids"]]
    columns = Column("NAME", "name"), _ADDRESS, Column("STATE", "state"), _NQN
    print_rows(columns, list(map(_row, found)), as_json, "No NVMe/TCP subsystem is attached.")
    for each in found:
        if each["failure"] and not as_json:
            echo(f"{each['name']}: {each['failure']}.")


COMMANDS = [discover, connect, disconnect, paths]
