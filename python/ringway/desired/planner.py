"""Works out the steps from what a daemon has to what is declared. It changes nothing itself."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from ringway.client import Client
from ringway.desired import actions, checks, guards, places, pruning, remedies, render
from ringway.desired.kinds import NAMES, Gap
from ringway.desired.model import (
    Item,
    Items,
    Key,
    Options,
    bases,
    disk_of,
    is_unseen_volume,
    needs,
    provider,
    store_of,
)
from ringway.desired.naming import RenamedHost
from ringway.desired.steps import AFTER_STORAGE, LAST_STAGE, Step, stages_of
from ringway.errors import RefusedError


class Plan:
    """`steps` are in order, and lead to `after`. Making a plan raises RefusedError if it is unsafe.

    `waiting` has the declared objects that are behind a missing device, each with the cause.
    `returning` has the UUIDs of the stores that are taken down, to be opened again and never made.
    A later plan of the same run is given them.
    """

    def __init__(
        self,
        declared: Items,
        host: RenamedHost,
        options: Options,
        returning: dict[Key, str] | None = None,
    ) -> None:
        self._host, self._options, self._found = host, options, host.items
        entries = [*map(host.normalised, declared.values())]
        self._lapsed = {i.key: i.problem(why) for i in entries if (why := i.rules.lapse(i, host))}
        self._wanted = {item.key: item for item in entries if item.key not in self._lapsed}
        self._all = self._found | self._wanted
        self._stages, self._old_stages = stages_of(self._all), stages_of(self._found)
        self._problems: list[str] = []
        self._gaps = {
            key: difference
            for key, item in self._wanted.items()
            if key in self._found
            and (difference := item.rules.gap(item, self._found[key], host)).keys
        }
        # A bdev that stays may be elsewhere than is declared, as a drive that the kernel renamed.
        self._final = self._all | {
            key: item
            for key, item in self._found.items()
            if key.kind == "bdev" and key not in self._gaps
        }
        self.waiting = self._find_waiting()
        self._refuse(*checks.lookalikes(self._wanted, self._found))
        self._refuse(*checks.references(self._wanted, host, set(self.waiting)))
        self._superseded = pruning.superseded(self._wanted, self._found, self.waiting)
        self.undeclared = pruning.undeclared(self._wanted, self._found, self._stages, self.waiting)
        self._going = self._find_going()
        self.returning = (returning or {}) | {
            key: self._found[key].facts["uuid"]
            for key in self._going
            if key.kind == "store" and key in self._wanted and self._survives(key)
        }
        self._going |= dict.fromkeys(self._find_orphans(), "its volume is given up")
        self.after = {key: item for key, item in self._found.items() if key not in self._going}
        self.steps = [*self._renames(), *self._removals(), *self._additions()]
        self.steps.sort(key=lambda step: (step.stage, NAMES.index(step.key.kind)))
        final = self.after | self._wanted
        self._refuse(*self._problems, *checks.claims(final, self._found), *checks.repeats(final))

    @staticmethod
    def _refuse(*problems: str) -> None:
        if problems:
            raise RefusedError(*problems)

    def _object(self, key: Key, reason: str) -> None:
        self._problems.append(self._all[key].problem(reason))

    def remarks(self) -> Iterator[str]:
        yield from self._lapsed.values()
        for key, item in self._wanted.items():
            is_unchanged = key.kind == "bdev" and key in self._found and key not in self._gaps
            if is_unchanged and (remark := item.backend.remark(item.own, self._found[key].own)):
                yield item.problem(remark)
            if trouble := remedies.source_trouble(item):
                yield item.problem("; ".join(trouble))

    def snapshots_left(self) -> list[Key]:
        """The read-only volumes that are not declared, and that even --prune leaves."""
        others = (item for key, item in self.after.items() if key not in self._wanted)
        return sorted(item.key for item in others if item.facts.get("is_read_only"))

    def _is_doomed(self, key: Key) -> bool:
        """Whether a store that is recorded, but is missing or damaged, may be made anew."""
        is_named = key.kind == "store" and key.name in self._options.overwrite
        return is_named and self._options.destroy_data and key in self._wanted

    def _find_waiting(self) -> dict[Key, str]:
        waiting: dict[Key, str] = {}
        renewed: set[Key] = set()
        for key in self._stages:
            below, found = bases(self._all[key], self._all), self._found.get(key)
            if not found:
                below = needs(self._all[key], self._all)
            elif found.kind == "bdev" and found.backend.is_redundant:
                # It gets by without a leg that it has, and says itself when it does not.
                below = [base for base in below if base not in bases(found, self._all)]
            if cause := next((waiting[base] for base in below if base in waiting), None):
                waiting[key] = cause
            elif (
                not found
                or key in self._gaps
                or renewed.intersection(below)
                or (found.missing and self._is_doomed(key))
            ):
                renewed.add(key)
            elif found.missing:
                waiting[key] = remedies.missing_problem(found, self._found)
        return waiting

    def _find_going(self) -> dict[Key, str]:
        """What has to be taken down, for good or to be made again, each with the reason."""
        going = dict.fromkeys(self.undeclared if self._options.prune else [], "it is not declared")
        going |= self._superseded
        for key in self._old_stages:
            found, difference = self._found[key], self._gaps.get(key)
            below = (base for base in bases(found, self._found) if base in going)
            base = next(below, None)
            if key in going:
                continue
            if difference and difference.remedy == "replace" and key not in self.waiting:
                going[key] = render.transitions(self._wanted[key], found, difference.keys)
            elif found.missing and self._is_doomed(key) and key not in self.waiting:
                going[key] = "it is missing or damaged"
            elif base and self._found[base].rules.is_joined:
                if base in bases(self._all[key], self._all) and base in self._superseded:
                    self._object(base, f"{going[base]}, but {key} has the old name; declare that")
            elif base:
                going[key] = f"it is on {base}"
                self._check_leg(found, base)
                if key not in self._wanted and not found.is_in_store and not found.missing:
                    self._object(base, f"{key} is on it, and is not declared; declare or remove it")
        self._check_sources(going)
        return going

    def _check_sources(self, going: dict[Key, str]) -> None:
        readers = {
            provider(item.source, self._found): item
            for item in self._found.values()
            if item.source and item.key not in going
        }
        for key, reason in going.items():
            if key in readers and not self._found[key].missing:
                advice = "inflate that first"
                if key.kind == "bdev":
                    advice += f", or run `ringway bdev delete --force {key.name}` and apply again"
                reader = readers[key].key
                self._object(key, f"it has to go ({reason}), but {reader} reads from it; {advice}")

    def _check_leg(self, array: Item, base: Key) -> None:
        """An array would not start again with other data in the place of a leg."""
        if array.kind != "bdev" or array.key not in self._wanted or array.missing:
            return
        for leg in array.children:
            if places.location(leg, self._found) != places.location(leg, self._final):
                advice = "declare the new drive under another name, and list that among its legs"
                advice = advice if array.backend.is_redundant else "delete that first"
                self._object(
                    base, f"'{leg}' would be other data, and is a leg of {array.key}; {advice}"
                )

    def _find_orphans(self) -> list[Key]:
        """Limits that wait for a volume, when all stores that could hold it are made anew."""
        missing = [item for item in self._found.values() if item.missing]
        stores = [item.key for item in missing if item.kind == "store"]
        if not stores or any(key not in self._going or key in self.returning for key in stores):
            return []
        return [
            item.key for item in missing if item.kind == "limit" and is_unseen_volume(item.name)
        ]

    def _survives(self, store: Key) -> bool:
        """Whether a store that is taken down will be found again where it is declared."""
        old, new = self._found[store].settings["bdev"], self._all[store].settings["bdev"]
        if self._found[store].missing:
            base = self._wanted.get(Key("bdev", new))
            if (
                base
                and "path" in base.settings
                and (new not in self._host.bdevs or base.key in self._going)
            ):
                return self._host.store_in(base.settings["path"]) == store.name
            return not self._is_doomed(store)
        pending = [key] if (key := provider(old, self._found)) else []
        while pending:
            key = pending.pop()
            if key.kind != "bdev" and key in self._gaps and self._gaps[key].reason:
                return False
            pending += bases(self._found[key], self._found)
        place = places.location(old, self._found)
        return bool(place) and place == places.location(new, self._final)

    def _renames(self) -> Iterator[Step]:
        """They come first, since all other steps use the new names."""
        for key, old in self._host.renames.items():
            item = self._wanted[key]
            if flaw := checks.unfit_name(item):
                self._object(key, flaw)
            run = partial(item.rules.rename, old=old, new=key.name)
            stage = -2 * LAST_STAGE + NAMES.index(key.kind)
            yield Step(stage, "rename", key, f"from '{old}'", run, item.where)

    def _removals(self) -> Iterator[Step]:
        for key, reason in self._going.items():
            found = self._found[key]
            is_base_going = any(base in self._going for base in bases(found, self._found))
            if found.is_in_store and is_base_going:
                continue
            if found.missing and key.kind == "limit" and provider(key.name, self._found):
                continue
            action, run, loss = self._removal(found, is_base_going)
            if loss and not self._options.destroy_data:
                self._object(key, f"{reason}, so {loss}; --destroy-data allows that")
            self._check_unplugging(found, reason)
            stage = LAST_STAGE if found.rules.is_joined else -self._old_stages[key]
            if found.missing and key in self._wanted and key.kind in ("disk", "lun"):
                # Its volume may yet turn up, and until then the saved call is worth keeping.
                stage = AFTER_STORAGE
            undo = None if loss or found.missing else partial(actions.restore, found=found)
            yield Step(stage, action, key, reason, run, destroys_data=bool(loss), undo=undo)

    def _removal(
        self, found: Item, is_base_going: bool
    ) -> tuple[str, Callable[[Client], None], str | None]:
        """The action, its calls, and what data it loses."""
        key = found.key
        loss = self._gaps[key].reason if key in self._gaps else None
        if found.missing and key.kind == "store" and key in self._wanted:
            loss = self._give_up(found)
        if found.missing:
            return "forget", partial(actions.forget, item=found), loss
        if key.kind == "store" and is_base_going:
            if key in self._wanted and key not in self.returning:
                loss = "its volumes would be left behind, and start empty"
            return "close", lambda client: client.bdev_lvol_close_lvstore(key.name), loss
        if key.kind == "store" and key in self._wanted:
            bdev = found.settings["bdev"]
            self._object(key, f"it is on '{bdev}', and cannot move; declare that, or delete it")
        elif found.rules.holds_data or (key.kind == "bdev" and found.backend.volatile):
            loss = loss or "its data would be deleted"
        return "remove", partial(actions.remove, item=found, unplug=self._options.unplug), loss

    def _give_up(self, store: Item) -> str | None:
        """What is lost with the record of a missing store that is still declared."""
        if store.key in self.returning:
            return None
        if self._is_doomed(store.key):
            return "it would start empty"
        self._object(
            store.key,
            f"it is missing, and is not whole where '{self._all[store.key].bdev}' is declared; "
            f"--overwrite {store.name} with --destroy-data makes an empty one",
        )
        return None

    def _check_unplugging(self, found: Item, reason: str) -> None:
        if found.kind not in ("disk", "lun"):
            return
        if found.kind == "lun" and (self._options.unplug or disk_of(found) in self._going):
            return
        if harm := guards.unplugging(found, self._host, self._wanted, self._options):
            self._object(found.key, f"it has to go ({reason}), but {harm}")

    def _check_repointing(self, item: Item, may_appear: bool) -> None:
        if disk_of(item).name in self._options.repoint:
            return
        if harm := guards.repointing(item, self._found, self._wanted, self._final, may_appear):
            self._object(item.key, harm)

    def _additions(self) -> Iterator[Step]:
        unexplored: set[Key] = set()
        for key, stage in self._stages.items():
            item, difference = self._all[key], self._gaps.get(key)
            below = bases(item, self._all)
            if item.is_in_store and key in self._going and store_of(key.name) in self.returning:
                self.after[key] = self._found[key]
            if key not in self._wanted:
                continue
            if key.kind == "bdev" and (preparation := item.backend.preparation(item.own)):
                run = partial(actions.prepare, item=item, is_missing=key in self.waiting)
                # Before anything is taken down, since it may well fail.
                yield Step(-LAST_STAGE, "prepare", key, preparation, run, item.where, reveals=True)
            if key in self.waiting:
                continue
            is_new = key not in self.after and not item.rules.is_void(item)
            may_appear = not unexplored.isdisjoint(below)
            if key.kind == "store" and key in self._going:
                may_appear = may_appear and key in self.returning
            if is_new and (may_appear or key in self.returning or self._may_hold_data(item)):
                unexplored.add(key)
            if is_new and key.kind in ("disk", "lun"):
                self._check_repointing(item, may_appear)
            if difference and difference.remedy == "refuse":
                self._object(key, str(difference.reason))
            elif is_new or difference:
                if obstacle := checks.obstacle(item, self._host, self._wanted, may_appear):
                    self._object(key, obstacle)
                if (
                    is_new
                    and not self._is_stored(key, may_appear)
                    and (flaw := checks.unfit_name(item))
                ):
                    self._object(key, flaw)
                if is_new:
                    yield self._creation(item, stage, may_appear)
                elif difference:
                    yield self._update(item, stage, difference)
            is_scsi = key.kind == "disk" and item.settings["type"] == "scsi"
            if is_scsi and (is_new or not self._found[key].facts.get("started")):
                start = partial(Client.vhost_start_scsi_controller, ctrlr=key.name)
                yield Step(LAST_STAGE, "start", key, "", start, item.where)

    def _is_stored(self, key: Key, may_appear: bool) -> bool:
        """Whether it may be found on its storage, and then need not be made."""
        return key in self.returning or (may_appear and self._all[key].rules.is_stored)

    def _may_hold_data(self, item: Item) -> bool:
        """Of an object that is new."""
        if item.kind == "bdev" and item.children:
            return any(child in self._host.bdevs for child in item.children)
        if item.kind == "bdev":
            return not item.backend.is_blank(item.own)
        return (
            item.kind == "split"
            and item.name in self._host.bdevs
            and bool(places.location(item.name, self._all))
        )

    def _creation(self, item: Item, stage: int, may_appear: bool) -> Step:
        key, action, detail = item.key, "create", render.summary(item)
        run: Callable[[Client], None] = partial(actions.create, item=item)
        overwrite = key.kind == "store" and key.name in self._options.overwrite
        self.after[key] = item
        undo = partial(actions.withdraw, item=item)
        if key in self.returning:
            run = partial(actions.create, item=replace(item, facts={"uuid": self.returning[key]}))
            return Step(stage, "open", key, detail, run, item.where, reveals=True, undo=undo)
        if key.kind == "store":
            flag = f"--overwrite {key.name}"
            run = partial(actions.create, item=replace(item, facts={"may_overwrite": overwrite}))
            if not (overwrite or may_appear or provider(item.bdev or "", self._all) in self._going):
                self._object_to_burial(item, flag)
            for other in [] if overwrite else self._going:
                if other.kind in ("disk", "lun", "split") and self._found[other].bdev == item.bdev:
                    self._object(key, f"{other} has its data there; {flag} destroys that")
        if may_appear and item.settings.get("readonly") and item.rules.is_stored:
            action, detail = "find", "it cannot be made"
        elif may_appear and item.rules.is_stored:
            detail += "; unless it is found there" if detail else "if it is found there"
        reveals = item.rules.is_storage and not item.rules.is_stored
        stays = item.rules.is_stored or item.rules.is_joined
        return Step(
            stage, action, key, detail, run, item.where, overwrite, reveals, None if stays else undo
        )

    def _object_to_burial(self, store: Item, flag: str) -> None:
        if problem := checks.buried_store(store, self._host, flag):
            self._problems.append(store.where + problem)

    def _update(self, item: Item, stage: int, difference: Gap) -> Step:
        found = self._found[item.key]
        changed = {key: item.settings[key] for key in difference.keys}
        self.after[item.key] = replace(found, settings=found.settings | changed)
        if item.rules.is_void(item):
            del self.after[item.key]
        action = "grow" if difference.keys == ["size"] and item.kind != "quota" else "change"
        detail = render.transitions(item, found, difference.keys)
        run = partial(actions.update, item=item, keys=difference.keys)
        return Step(stage, action, item.key, detail, run, item.where)
