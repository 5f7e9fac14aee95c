"""Destroys what a selector matches. All is checked and shown before the first thing goes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import click

from ringway import inventory
from ringway.client import Client
from ringway.commands import _changes
from ringway.commands._arguments import confirm_destruction
from ringway.commands._labels import check_narrow
from ringway.commands._output import Column, echo, print_json, print_table
from ringway.desired import actions, holders
from ringway.desired.host import Host
from ringway.desired.model import Item, Key, disk_of, store_of
from ringway.errors import RefusedError, RingwayError
from ringway.inventory import Row
from ringway.labels import Selector
from ringway.units import format_size

COLUMNS = [Column("DESTROY", "kind"), Column("NAME", "name"), Column("NOTE", "note")]

dry_run_option = click.option("-n", "--dry-run", is_flag=True, help="Only show what would go.")


def _labels(item: Item) -> dict[str, str]:
    return dict(item.facts.get("labels") or item.settings.get("labels") or {})


@dataclass
class Removal:
    """Starts as the volumes and snapshots that match. `items` and then `quotas` go in order."""

    client: Client
    selector: Selector
    force: bool
    items: list[Item] = field(default_factory=list)
    quotas: list[Row] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_narrow(self.selector)
        self.host = Host(self.client)
        # Children go before their parents, so nothing is merged, and lazy clones before sources.
        matching = [i for i in reversed(self._of_kind("volume")) if self._matches(i)]
        self.volumes = {item.name: item for item in sorted(matching, key=lambda i: not i.source)}
        self.items += self.volumes.values()
        for store in [] if self.force else inventory.absent_stores(self.host):
            raise RefusedError(
                f"{store['problem']}, and may hold more with {self.selector}; open it, "
                "or give --force to go on without it"
            )

    def _of_kind(self, *kinds: str) -> list[Item]:
        return [item for item in self.host.items.values() if item.kind in kinds]

    def _matches(self, item: Item) -> bool:
        return self.selector.matches(_labels(item))

    def _is_own(self, disk: Item, served: Sequence[Item]) -> bool:
        """It has the labels, or serves only such volumes and is not labelled as another's."""
        volumes = [self.volumes.get(each.bdev or "") for each in served]
        return self._matches(disk) or (
            bool(volumes)
            and all(v and self.selector.matches(_labels(v) | _labels(disk)) for v in volumes)
        )

    def add_disks(self) -> None:
        luns = defaultdict(list)
        for lun in self._of_kind("lun"):
            luns[disk_of(lun)].append(lun)
        for disk in self._of_kind("disk"):
            served = luns[disk.key] if disk.settings["type"] == "scsi" else [disk]
            if self._is_own(disk, served):
                going = [*(lun for lun in luns[disk.key] if not lun.missing), disk]
            elif disk.bdev in self.volumes:
                raise RefusedError(
                    f"{disk.key} serves {disk.bdev}, but its labels do not match "
                    f"{self.selector}; delete that disk first"
                )
            elif not (going := [lun for lun in served if lun.bdev in self.volumes]):
                continue
            if (vm := holders.running_vm(disk.facts)) and (
                disk.facts["sessions"] or not self.force
            ):
                raise RefusedError(f"{vm} to {disk.key}; stop it, or detach the disk")
            if not self.force:
                _changes.check_no_domain(self.host, [disk], "--force")
            self.items[:0] = going

    def add_groups(self) -> None:
        """Those whose members all go. They go first, so that a second try still finds them."""
        members = defaultdict(list)
        for limit in self._of_kind("limit"):
            members[limit.settings["group"]].append(limit)
        at = len(self.items) - len(self.volumes)
        for group in self._of_kind("group"):
            if members[group.name] and all(m.name in self.volumes for m in members[group.name]):
                self.items[at:at] = [*members[group.name], group]

    def add_quotas(self) -> None:
        staying = [item for item in self._of_kind("volume") if item.name not in self.volumes]
        self.quotas = [
            quota
            for quota in inventory.quotas(self.client)
            if self.selector.matches(quota["labels"])
            and not any(
                store_of(item.name).name == quota["store"]
                and quota["labels"].items() <= _labels(item).items()
                for item in staying
            )
        ]

    def _check(self, overlooks_disks: bool) -> None:
        for transit in self.host.transits:
            if transit["alias"] in self.volumes:
                raise RefusedError(f"{transit['alias']} is being moved; wait for that")
        for item in self._of_kind("volume"):
            if item.source in self.volumes and item.name not in self.volumes:
                raise RefusedError(f"{item.name} reads from {item.source}; inflate it first")
        sources = {item.source for item in self.volumes.values()}
        for item in self.volumes.values():
            actions.check_unused(self.client, item, overlooks_disks or item.name in sources)

    def _rows(self) -> list[Row]:
        volumes, clones = {}, defaultdict(list)
        for row in inventory.volumes(self.host):
            volumes[row["name"]] = row
            if row["name"] not in self.volumes:
                clones[row["clone_of"]].append(row["name"])
        rows = []
        for item in (item for item in self.items if item.kind != "limit"):
            kind, note = item.kind, f"serves {item.bdev}" if item.bdev else None
            if kind == "volume":
                row = volumes[item.name]
                kind = "snapshot" if row["type"] == "snapshot" else kind
                note = f"{format_size(row['size'])}, with {format_size(row['allocated'])} allocated"
                if clones[item.name]:
                    note += f"; its data stays in {', '.join(clones[item.name])}"
            rows.append({"kind": kind, "name": item.name, "note": note})
        return rows + [
            {
                "kind": "quota",
                "name": q["label"],
                "note": f"{format_size(q['size'])} in {q['store']}",
            }
            for q in self.quotas
        ]

    def _remove(self, item: Item) -> None:
        if item.missing:
            actions.forget(self.client, item)
        elif item.kind == "volume":
            # By its UUID: while the question was open, another may have been given its name.
            by_uuid = Item(Key("volume", item.facts["uuid"]), item.settings, facts=item.facts)
            actions.remove(self.client, by_uuid, force=self.force)
        else:
            actions.remove(self.client, item, unplug=self.force, force=self.force)

    def carry_out(self, overlooks_disks: bool, dry_run: bool, allowed: bool, as_json: bool) -> None:
        self._check(overlooks_disks)
        if not (rows := self._rows()):
            echo(f"Nothing matches {self.selector}.", err=True)
        elif not as_json:
            print_table(COLUMNS, rows)
        if rows and not dry_run:
            confirm_destruction(f"all with {self.selector} ({len(rows)})", allowed)
            try:
                for item in self.items:
                    self._remove(item)
                for quota in self.quotas:
                    self.client.bdev_lvol_set_quota(quota["store"], quota["label"], 0)
            except RingwayError as error:
                rest = "Some of these are gone. The same command destroys the rest."
                raise RefusedError(f"{error.explained()}\n{rest}") from error
            echo(f"Destroyed all with {self.selector}.", err=True)
        if as_json:
            print_json(rows)
