"""`ringway dump`: what the daemon has, as a file for `ringway apply`."""

import click

from ringway.client import Client


@click.command()
@click.option("--uuids", is_flag=True, help="Declare the UUIDs of bdevs and volumes too.")
@click.pass_obj
def dump(client: Client, uuids: bool) -> None:
    """Print what the daemon has, as a file for `ringway apply`.

    Applying it here changes nothing. It holds no data and no secret, so on another host it makes
    empty volumes, and is refused while a snapshot or a frozen volume is absent.
    """
    from ringway import desired  # noqa: PLC0415

    # A document is UTF-8, whatever the locale.
    click.echo(desired.dump(client, uuids=uuids).encode(), nl=False)
