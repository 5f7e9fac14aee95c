"""`ringway snapshot`: snapshots that are named after their volumes, and taken by policy."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click

from ringway import inventory, retention
from ringway.client import Client
from ringway.commands import _snapshots
from ringway.commands._arguments import completing, confirm_destruction, destroy_option, find
from ringway.commands._labels import selector_option
from ringway.commands._output import Column, echo, json_option, local_time, print_rows
from ringway.desired.host import Host
from ringway.desired.model import store_of
from ringway.errors import RefusedError, RpcError
from ringway.inventory import Row
from ringway.labels import Selector
from ringway.retention import POLICY_LABEL, Policy
from ringway.units import format_size

GROUP_MAX = 256
NAME_BYTES_MAX = 63
COLUMNS = [
    Column("NAME", "name"),
    Column("SNAPSHOT OF", "snapshot_of"),
    Column("CREATED", "created", local_time),
]

_volumes_argument = click.argument(
    "names", metavar="[STORE/VOLUME]...", nargs=-1, shell_complete=completing("volume")
)


def _count_options(verb: Callable[..., None]) -> Callable[..., None]:
    for kind, period in (("weekly", "weeks"), ("daily", "days"), ("hourly", "hours")):
        text = f"Keep the newest snapshot of each of so many {period}."
        count = click.IntRange(0, retention.COUNT_MAX)
        verb = click.option(f"--{kind}", type=count, metavar="COUNT", help=text)(verb)
    return verb


def _given_policy(options: dict[str, Any]) -> Policy | None:
    counts = [options[kind] for kind in Policy._fields]
    if all(count is None for count in counts):
        return None
    if not any(counts):
        raise click.UsageError("keep at least one; `ringway volume delete` deletes any snapshot")
    return Policy(*(count or 0 for count in counts))


class _Survey:
    """The volumes and snapshots that a verb is about, and the failures that it has gone past."""

    def __init__(self, client: Client, names: Sequence[str], selector: Selector) -> None:
        self.client, self.host, self.has_failed = client, Host(client), False
        self.now = time.time()
        self.rows = {row["uuid"]: row for row in inventory.volumes(self.host)}
        named = {find(self.host, "volume", name).facts["uuid"] for name in names}
        if frozen := [self.rows[u]["name"] for u in named if self.rows[u]["type"] == "snapshot"]:
            raise RefusedError(f"{frozen[0]} is read-only; name the volume that has the snapshots")
        self.volumes = [
            row
            for row in self.rows.values()
            if row["type"] in ("thin", "thick")
            and (not names or row["uuid"] in named)
            and selector.matches(row["labels"])
        ]
        #: By the UUIDs of their volumes, which may have gone. The oldest comes first.
        self.snapshots: dict[str, list[Row]] = defaultdict(list)
        chosen = {row["uuid"] for row in self.volumes}
        # A store lists snapshots in the order of their taking, which decides within a second.
        in_order = (
            item.facts["uuid"] for item in self.host.items.values() if item.kind == "volume"
        )
        for row in sorted(map(self.rows.__getitem__, in_order), key=lambda r: r["created"] or 0):
            volume = row["snapshot_of_uuid"]
            is_orphan = volume and volume not in self.rows
            if volume in chosen or (is_orphan and not names and selector.matches(row["labels"])):
                self.snapshots[volume].append(row)

    def fail(self, name: str, cause: object) -> None:
        echo(f"Error: {name}: {cause}", err=True)
        self.has_failed = True

    def policy_of(self, uuid: str) -> Policy | None:
        if uuid not in self.rows or not (text := self.rows[uuid]["labels"].get(POLICY_LABEL)):
            return None
        try:
            return Policy.parse(text)
        except ValueError as error:
            self.fail(self.rows[uuid]["name"], error)
            return None


@click.group(commands=[_snapshots.create])
def snapshot() -> None:
    """Take, list and prune the snapshots of volumes, by hand or by policy."""


@snapshot.command("list")
@_volumes_argument
@selector_option
@json_option
@click.pass_obj
def list_snapshots(client: Client, names: Sequence[str], selector: Selector, as_json: bool) -> None:
    """Show the snapshots of these volumes, or of all, oldest first."""
    survey = _Survey(client, names, selector)
    bases = retention.backup_bases(survey.rows.values())
    rows = [
        row
        | {"taken_by": "policy" if retention.is_by_policy(row["labels"]) else "hand"}
        | {"backup_base": row["uuid"] in bases}
        for series in survey.snapshots.values()
        for row in series
    ]
    more = [Column("ALLOCATED", "allocated", format_size), Column("TAKEN BY", "taken_by")]
    more.append(Column("BACKUP BASE", "backup_base", lambda is_base: "yes" if is_base else "-"))
    print_rows(COLUMNS + more, rows, as_json, "There are no such snapshots.")


@snapshot.command("policy")
@_volumes_argument
@selector_option
@_count_options
@click.option("--none", "ends", is_flag=True, help="Take and prune no more. The snapshots stay.")
@json_option
@click.pass_obj
def set_policy(
    client: Client, /, names: Sequence[str], selector: Selector, ends: bool, **options: Any
) -> None:
    """Say how many snapshots of these volumes the timer keeps. With no counts, show that.

    \b
      ringway snapshot policy pool/vm1 --hourly 24 --daily 7 --weekly 4
      ringway snapshot policy --selector tenant=acme --daily 14
    """
    policy = _given_policy(options)
    if policy and ends:
        raise click.UsageError("give either counts or --none")
    if (policy or ends) and not names and not selector:
        raise click.UsageError("name the volumes, or give --selector")
    survey = _Survey(client, names, selector)
    if policy or ends:
        if not survey.volumes:
            raise RefusedError(f"no volume matches {selector}")
        for row in survey.volumes:
            client.bdev_lvol_set_labels(row["uuid"], {POLICY_LABEL: policy and str(policy)})
        survey = _Survey(client, [row["uuid"] for row in survey.volumes], Selector())
    rows = [
        {"name": row["name"], **(survey.policy_of(row["uuid"]) or Policy())._asdict()}
        for row in survey.volumes
    ]
    columns = [Column("NAME", "name"), *(Column(k.upper(), k, str) for k in Policy._fields)]
    print_rows(columns, rows, options["as_json"], "There are no such volumes.")
    sys.exit(int(survey.has_failed))


def _dated_name(volume: Row, now: float) -> str:
    """A long name is cut, and told from others by the start of the volume's UUID."""
    stem = str(volume["name"]).partition("/")[2].encode()
    date = time.strftime("@auto-%Y%m%d-%H%M", time.gmtime(now))
    if len(stem) + len(date) > NAME_BYTES_MAX:
        date = f"~{volume['uuid'][:4]}{volume['uuid'][-4:]}{date}"
    return stem[: NAME_BYTES_MAX - len(date)].decode(errors="ignore") + date


def _take_together(survey: _Survey, volumes: list[Row]) -> list[Row]:
    """At one instant if that works. Otherwise one volume's trouble must not cost all theirs."""
    names = {row["uuid"]: _dated_name(row, survey.now) for row in volumes}
    try:
        survey.client.bdev_lvol_snapshot_group(
            names, labels=retention.TAKEN_BY_POLICY, exist_ok=True
        )
    except RpcError as error:
        if len(volumes) > 1 and not error.may_take_effect and error.reason != "busy":
            return [taken for row in volumes for taken in _take_together(survey, [row])]
        for row in volumes:
            survey.fail(row["name"], error.explained())
        return []
    return [
        {
            "name": f"{store_of(row['name']).name}/{names[row['uuid']]}",
            "snapshot_of": row["name"],
            "created": int(survey.now),
            "action": "take",
            "reasons": [],
        }
        for row in volumes
    ]


def _prune(survey: _Survey, given: Policy | None, every: bool) -> list[Row]:
    """Says what becomes of each snapshot, and changes nothing."""
    bases, rows = retention.backup_bases(survey.rows.values()), []
    for volume, series in survey.snapshots.items():
        if not (policy := given or survey.policy_of(volume)):
            continue
        own = [row for row in series if every or retention.is_by_policy(row["labels"])]
        kept = policy.reasons([row["created"] for row in own], survey.now)
        by_uuid = {row["uuid"]: reasons for row, reasons in zip(own, kept, strict=True)}
        for row in series:
            reasons = by_uuid.get(row["uuid"], ["taken by hand"])
            reasons += ["base of a backup"] * (row["uuid"] in bases)
            reasons += ["in use"] * bool(
                (bdev := survey.host.bdevs.get(row["name"])) and bdev["claimed_by"]
            )
            rows.append(row | {"action": "keep" if reasons else "delete", "reasons": reasons})
    return rows


def _delete_one(survey: _Survey, row: Row) -> list[str]:
    """Returns why it stays. A backup or a disk may have come to need it since the survey."""
    client = survey.client
    try:
        if row["uuid"] in retention.backup_bases(client.bdev_lvol_get_lvols()):
            return ["base of a backup"]
        if client.bdev_get_bdevs(row["uuid"])[0]["claimed_by"]:
            return ["in use"]
        client.bdev_lvol_delete(row["uuid"])
    except RpcError as error:
        if error.reason != "not_found":
            survey.fail(row["name"], error.explained())
            return ["failed"]
    return []


def _delete(survey: _Survey, rows: Iterable[Row]) -> None:
    for row in rows:
        if row["action"] == "delete" and (reasons := _delete_one(survey, row)):
            row.update(action="keep", reasons=reasons)


def _print(rows: list[Row], as_json: bool, none: str) -> None:
    columns = [*COLUMNS, Column("ACTION", "action"), Column("KEPT AS", "reasons")]
    print_rows(columns, rows, as_json, none)


@snapshot.command()
@_volumes_argument
@selector_option
@click.option("--prune", "prunes", is_flag=True, help="Then prune by the policies, in any case.")
@json_option
@click.pass_obj
def take(
    client: Client, names: Sequence[str], selector: Selector, prunes: bool, as_json: bool
) -> None:
    """Take the snapshots that the volumes' policies make due. The package's timer runs this."""
    survey, due = _Survey(client, names, selector), defaultdict(list)
    for row in survey.volumes:
        series = survey.snapshots[row["uuid"]]
        taken = (each["created"] for each in series if retention.is_by_policy(each["labels"]))
        if (policy := survey.policy_of(row["uuid"])) and policy.is_due(taken, survey.now):
            due[store_of(row["name"])].append(row)
    rows = [
        row
        for volumes in due.values()
        for at in range(0, len(volumes), GROUP_MAX)
        for row in _take_together(survey, volumes[at : at + GROUP_MAX])
    ]
    if prunes:
        later = _Survey(client, names, selector)
        _delete(later, pruned := _prune(later, None, every=False))
        rows += [row for row in pruned if row["action"] == "delete"]
        survey.has_failed |= later.has_failed
    _print(rows, as_json, "No snapshot is due.")
    sys.exit(int(survey.has_failed))


@snapshot.command()
@_volumes_argument
@selector_option
@_count_options
@click.option("--all", "every", is_flag=True, help="Also prune those that were taken by hand.")
@click.option("-n", "--dry-run", is_flag=True, help="Only show what would be deleted.")
@destroy_option
@json_option
@click.pass_obj
def prune(client: Client, /, names: Sequence[str], selector: Selector, **options: Any) -> None:
    """Delete the snapshots that were taken by policy, and that it no longer keeps.

    Counts take the place of each volume's policy. The base of the next incremental backup is never
    deleted, and nor is a snapshot that is in use.
    """
    survey = _Survey(client, names, selector)
    rows = _prune(survey, _given_policy(options), options["every"])
    by_hand = [
        row["name"]
        for row in rows
        if row["action"] == "delete" and not retention.is_by_policy(row["labels"])
    ]
    if not options["dry_run"]:
        if by_hand:
            confirm_destruction(", ".join(by_hand), options["destroy_data"])
        _delete(survey, rows)
    _print(rows, options["as_json"], "No snapshots have a policy; give counts, as in --daily 7.")
    sys.exit(int(survey.has_failed))
