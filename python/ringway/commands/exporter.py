"""`ringway exporter`: metrics for Prometheus."""

import logging
import re
import signal
from contextlib import suppress

import click

from ringway.commands._arguments import Value, impatient
from ringway.commands._labels import selector_option
from ringway.labels import Selector

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 9742
PORT_MAX = 65535
# Prometheus waits 10 s for a scrape, and should be told that the daemon is down before then.
CALL_TIMEOUT = 5.0


def _address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:(?:\[([^\]]+)\]|([^:\[\]]+)):)?([0-9]{1,5})", text)
    if not found or int(found[3]) > PORT_MAX:
        raise ValueError("write PORT or ADDRESS:PORT, such as 0.0.0.0:9742 or [::1]:9742")
    return found[1] or found[2] or LOOPBACK, int(found[3])


@click.command()
@click.option(
    "--listen",
    type=Value(_address),
    metavar="[ADDRESS:]PORT",
    default=f"{LOOPBACK}:{DEFAULT_PORT}",
    show_default=True,
    help="Where to serve. Anyone who reaches it can read the metrics.",
)
@selector_option
@click.option("--once", is_flag=True, help="Print the metrics, and exit.")
@click.pass_context
def exporter(ctx: click.Context, listen: tuple[str, int], selector: Selector, once: bool) -> None:
    """Serve the daemon's metrics to Prometheus, at /metrics."""
    from prometheus_client import CollectorRegistry, generate_latest  # noqa: PLC0415

    from ringway.monitoring.metrics import DaemonCollector  # noqa: PLC0415
    from ringway.monitoring.server import MetricsServer  # noqa: PLC0415

    registry = CollectorRegistry()
    registry.register(DaemonCollector(impatient(ctx, CALL_TIMEOUT), selector))
    if once:
        click.echo(generate_latest(registry), nl=False)
        return
    logging.basicConfig(format="%(message)s")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), MetricsServer(*listen, registry) as server:
        click.echo(f"Serving {server.url}", err=True)
        server.serve_forever()
