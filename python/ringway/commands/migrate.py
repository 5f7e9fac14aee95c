"""`ringway migrate`: moves a running VM to another host, with its local volumes."""

import os
import shlex
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import click

from ringway.client import Client
from ringway.commands import _jobs
from ringway.commands._output import echo
from ringway.connection import SERVICE_SOCKET
from ringway.errors import RingwayError
from ringway.migration.link import Peer
from ringway.migration.qmp import Qemu
from ringway.migration.steps import Migration
from ringway.migration.virsh import Domain

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _say(text: str, err: bool = True) -> None:
    """The terminal may be gone, and the work must go on."""
    with suppress(OSError):
        echo(text, err=err)


def _work(work: Callable[[threading.Event], None], pipe: int) -> int:
    cancelled = threading.Event()

    def watch() -> None:
        os.read(pipe, 1)
        cancelled.set()

    os.setsid()
    for number in _SIGNALS:
        signal.signal(number, lambda *_: cancelled.set())
    threading.Thread(target=watch, daemon=True).start()
    try:
        work(cancelled)
    except RingwayError as error:
        _say(f"Error: {error.explained()}")
        return 1
    return 0


def _detached(work: Callable[[threading.Event], None]) -> int:
    """Run `work` in a process that outlives this one. A signal, or our death, sets its event."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        status = 1
        try:
            os.close(writer)
            status = _work(work, reader)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)
    for number in _SIGNALS:
        signal.signal(number, lambda *_: os.write(writer, b"!"))
    return 1 if os.waitpid(child, 0)[1] else 0


@click.command()
@click.argument("domain")
@click.argument("host")
@click.argument("virsh_options", metavar="[-- VIRSH OPTIONS]", nargs=-1, type=click.UNPROCESSED)
@click.option("--store", help="The store on HOST.  [default: that with the same name]")
@_jobs.rate_option
@click.option("--resolve", is_flag=True, help="Only finish or undo a migration that was cut short.")
@click.option(
    "--incoming",
    metavar="URI",
    help="Without libvirt: where the QEMU on HOST listens. DOMAIN is then a QMP socket.",
)
@click.option("-c", "--connect", metavar="URI", help="This host's libvirt.")
@click.option(
    "--remote-connect", metavar="URI", help="HOST's libvirt.  [default: qemu+ssh://HOST/system]"
)
@click.option(
    "--remote-socket",
    default=SERVICE_SOCKET,
    show_default=True,
    metavar="PATH",
    help="The RPC socket of HOST's daemon.",
)
@click.option("--ssh", default="ssh", metavar="COMMAND", help='Such as "ssh -p 2222".')
@click.option(
    "--wait",
    type=click.IntRange(0, 86400),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for a daemon or a link that goes away.",
)
@click.pass_context
def migrate(ctx: click.Context, /, domain: str, host: str, **given: Any) -> None:
    """Move a running VM to HOST, with its volumes, their limits and their disks.

    HOST is as ssh takes it, and must need no password. The volumes are copied first, and the VM
    goes last. Ctrl-C, or any failure, leaves it on one host with all its data.
    """
    client: Client = ctx.obj
    options = given["virsh_options"]
    if given["incoming"] and (options or given["connect"] or given["remote_connect"]):
        raise click.UsageError(
            "--incoming is for a QEMU without libvirt, and takes no libvirt options"
        )
    if not given["remote_socket"].startswith("/") or ":" in given["remote_socket"]:
        raise click.BadParameter("give a whole path, with no colon", param_hint="--remote-socket")
    try:
        (program, *arguments) = shlex.split(given["ssh"])
    except ValueError as error:
        raise click.BadParameter("give a command line", param_hint="--ssh") from error
    destination = given["remote_connect"] or f"qemu+ssh://{host}/system"
    vm = (
        Qemu(domain, given["incoming"])
        if given["incoming"]
        else Domain(domain, given["connect"], destination, options)
    )

    def work(cancelled: threading.Event) -> None:
        with (
            closing(Peer([program, *arguments], host, given["remote_socket"])) as peer,
            closing(vm),
        ):
            migration = Migration(
                vm, client, peer, cancelled, _say, given["store"], given["rate"], given["wait"]
            )
            if not given["resolve"]:
                migration.migrate()
                _say(f"{domain} runs on {host}.", err=False)
                _say(f"If you use `ringway apply`, declare its volumes and disks on {host} now.")
                return
            places = {True: f"is on {host}", False: "stays here", None: "has nothing in transit"}
            _say(f"{domain} {places[migration.resolve()]}.", err=False)

    sys.stdout.flush()
    ctx.exit(_detached(work))
