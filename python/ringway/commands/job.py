"""`ringway job`: the daemon's long work."""

import click

from ringway.client import Client
from ringway.commands import _jobs
from ringway.commands._output import Column, json_option, print_rows, report
from ringway.errors import RpcError
from ringway.results import has_ended
from ringway.units import format_size

_ID = click.IntRange(1, 2**63 - 1)


@click.group()
def job() -> None:
    """Follow, slow down and cancel long work, such as copies, moves and rebuilds."""


@job.command("list")
@click.option("--running", is_flag=True, help="Leave out those that have ended.")
@json_option
@click.pass_obj
def list_jobs(client: Client, running: bool, as_json: bool) -> None:
    """Show the jobs that run, and the last 256 that have ended."""
    jobs = [each for each in client.job_get_jobs() if not (running and has_ended(each))]
    rows = [{**_jobs.row(each), "why": each.get("error", {}).get("message")} for each in jobs]
    columns = _jobs.COLUMNS + [Column("ERROR", "why")] * any(row["why"] for row in rows)
    print_rows(columns, jobs if as_json else rows, as_json, "There are no jobs.")


@job.command()
@click.argument("job_id", metavar="[ID]", type=_ID, required=False)
@json_option
@click.pass_obj
def watch(client: Client, job_id: int | None, as_json: bool) -> None:
    """Wait for a job, or for all that run now, and fail if one does. Ctrl-C leaves them running."""
    ids = [job_id] if job_id else [j["id"] for j in client.job_get_jobs() if not has_ended(j)]
    if not ids:
        click.echo("No job is running.", err=True)
    for each in ids:
        ended = _jobs.watch(client, each)
        report(f"Done: {_jobs.title(ended)}.", as_json, ended)


@job.command()
@click.argument("job_id", metavar="ID", type=_ID)
@json_option
@click.pass_obj
def cancel(client: Client, job_id: int, as_json: bool) -> None:
    """Cancel a job, and wait until it has ended."""
    client.job_cancel(job_id)
    try:
        client.job_wait(job_id)
    except RpcError as error:
        if error.reason != "cancelled":
            raise
    (ended,) = client.job_get_jobs(job_id)
    outcome = "Cancelled" if ended["state"] == "cancelled" else "Already done:"
    report(f"{outcome} {_jobs.title(ended)}.", as_json, ended)


@job.command("set-rate")
@click.argument("job_id", metavar="ID", type=_ID)
@click.argument("rate", type=_jobs.RATE)
@json_option
@click.pass_obj
def set_rate(client: Client, job_id: int, rate: int, as_json: bool) -> None:
    """Limit a job to RATE bytes a second, such as 200M. 0 removes the limit."""
    client.job_set_rate(job_id, rate)
    (changed,) = client.job_get_jobs(job_id)
    limit = f"at most {format_size(rate)}/s" if rate else "no limit"
    report(f"{_jobs.title(changed)}: {limit}", as_json, changed)
