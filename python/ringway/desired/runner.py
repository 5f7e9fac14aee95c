"""Carries plans out, until the daemon has what is declared."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ringway.client import Client
from ringway.desired.document import Document
from ringway.desired.model import Items, Options
from ringway.desired.naming import RenamedHost, old_key, survey
from ringway.desired.planner import Plan
from ringway.desired.render import render
from ringway.desired.steps import Step
from ringway.errors import RefusedError, RingwayError, TransportError, if_offered
from ringway.text import printable, printable_lines

Report = Callable[[Step], None]


@dataclass
class Outcome:
    """What was done, or in a dry run would be. With an `error`, it is what was done until then."""

    changes: list[Step] = field(default_factory=list)
    before: str = ""
    after: str = ""
    waiting: list[str] = field(default_factory=list)
    undeclared: list[str] = field(default_factory=list)
    snapshots_left: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    #: The step that failed has taken effect in part, or may yet do so.
    is_uncertain: bool = False

    @property
    def changed(self) -> bool:
        return bool(self.changes) or self.is_uncertain

    def as_json(self) -> dict[str, Any]:
        changes = [
            {
                "action": step.action,
                "kind": step.key.kind,
                "name": step.key.name,
                "destroys_data": step.destroys_data,
                "text": printable(str(step)),
            }
            for step in self.changes
        ]
        return {
            "changed": self.changed,
            "changes": changes,
            "diff": {"before": self.before, "after": self.after},
            "waiting": self.waiting,
            "undeclared": self.undeclared,
            "snapshots_left": self.snapshots_left,
            "notes": self.notes,
            "error": self.error,
        }


def _completed(declared: Items, host: RenamedHost) -> Items:
    """This is done once, since a later plan no longer sees what has been taken down."""
    wanted = {item.key: item for item in map(host.normalised, declared.values())}
    found, final = host.items, host.items | wanted
    return {
        key: item.rules.completed(item, found.get(key) or found.get(old_key(item)), host, final)
        for key, item in wanted.items()
    }


def _run_round(client: Client, plan: Plan, report: Report) -> None:
    """Run steps up to the end of the first stage that reveals something."""
    last_stage = None
    for step in plan.steps:
        if last_stage not in (None, step.stage):
            return
        try:
            step.run(client)
        except RingwayError as error:
            failure = f"cannot {step.action} {step.key}: {error.explained()}"
            raise RefusedError(step.where + failure) from error
        report(step)
        if step.reveals:
            last_stage = step.stage


def _check_sequel(plan: Plan, first: Plan, done: list[Step]) -> None:
    """A later plan may neither go round in circles, nor destroy what no dry run could show."""
    foreseen = {step.key for step in first.steps if step.destroys_data}

    def mark(step: Step) -> tuple[object, ...]:
        """A bdev's change can take several steps, each from where the last one led."""
        is_gradual = step.action == "change" and step.key.kind == "bdev"
        return step.action, step.key, step.detail if is_gradual else None

    taken = set(map(mark, done))
    for step in plan.steps:
        if mark(step) in taken:
            raise RefusedError(
                f"{step.where}'{step}' was done, and is due again; is another program at work?"
            )
        if step.destroys_data and step.key not in foreseen:
            raise RefusedError(
                f"{step.key} was found only now, and would be destroyed; "
                "look at a dry run, and apply again"
            )


def _converge(
    client: Client, declared: Items, first: Plan, options: Options, done: list[Step], report: Report
) -> Plan:
    """Run and plan in turn. Returns the plan that has nothing left to do."""
    plan = first
    while plan.steps:
        _run_round(client, plan, report)
        plan = Plan(declared, survey(client, declared)[1], options, plan.returning)
        _check_sequel(plan, first, done)
    return plan


def _put_back(client: Client, before: Items, first: Plan, done: list[Step], report: Report) -> str:
    """After a failure, leave nothing down that was only to be made anew. Says how that went."""
    now = RenamedHost(client, {}, {}).items
    taken_down = {step.key for step in done if step.undo and step.action in ("remove", "close")}
    if not any(key in first.after and key not in now for key in taken_down):
        return ""
    steps = [
        Step(0, "undo", step.key, step.action, step.undo) for step in reversed(done) if step.undo
    ]
    steps += [
        Step(0, "start", key, "", partial(Client.vhost_start_scsi_controller, ctrlr=key.name))
        for key in sorted(taken_down & before.keys())
        if key.kind == "disk" and before[key].settings["type"] == "scsi"
    ]
    for step in steps:
        try:
            step.run(client)
        except RingwayError as error:
            return f"\nUndoing failed too, at {step.key}: {error.explained()}"
        report(step)
    return "\nWhat had been taken down was put back."


def _check_saved(client: Client) -> list[str]:
    """What the daemon has is not what is declared, if a restart would lose it. Returns warnings."""
    status = if_offered(client.state_get_status)
    if status and status["folder"] and not status["saved"] and status["error"]:
        raise RefusedError(
            f"the daemon has changes that are not saved, and a restart would lose them: "
            f"{status['error']}"
        )
    return [f"the last change was refused: {status['error']}"] if status and status["error"] else []


def apply(
    client: Client,
    document: Document,
    options: Options | None = None,
    *,
    dry_run: bool = False,
    progress: Callable[[Step], None] | None = None,
) -> Outcome:
    """Bring the daemon to what `document` declares. `progress` is told each step that is done."""
    options, outcome = options or Options(), Outcome()

    def report(step: Step) -> None:
        outcome.changes.append(step)
        if progress:
            progress(step)

    def shown(text: str) -> str:
        return printable_lines(document.without_secrets(text))

    try:
        now, host = survey(client, document.items)
        outcome.before = outcome.after = render(now)
        declared = _completed(document.items, host)
        plan = first = Plan(declared, host, options)
        if dry_run:
            for step in plan.steps:
                report(step)
            outcome.after = render(plan.after)
        elif plan.steps:
            try:
                plan = _converge(client, declared, first, options, outcome.changes, report)
            except RefusedError as error:
                outcome.error = shown(error.explained())
                cause = error.__cause__
                outcome.is_uncertain = isinstance(cause, RingwayError) and cause.may_take_effect
                if isinstance(cause, TransportError):
                    raise
                if not outcome.is_uncertain:
                    outcome.error += shown(
                        _put_back(client, host.items, first, outcome.changes, report)
                    )
            outcome.after = render(RenamedHost(client, declared, {}).items)
            # A step of several calls can fail after its first.
            outcome.is_uncertain |= not outcome.changes and outcome.after != outcome.before
        remarks = [] if outcome.error else _check_saved(client)
    except RingwayError as error:
        outcome.error = outcome.error or shown(error.explained())
    if outcome.error:
        return outcome
    outcome.waiting = [
        shown(cause if cause.startswith(str(key)) else f"{key} waits: {cause}")
        for key, cause in plan.waiting.items()
    ]
    outcome.undeclared = [] if options.prune else [printable(str(key)) for key in plan.undeclared]
    left = plan.snapshots_left() if options.prune else []
    outcome.snapshots_left = [printable(key.name) for key in left]
    outcome.notes = [shown(remark) for remark in (*plan.remarks(), *remarks)]
    return outcome


def dump(client: Client, *, uuids: bool = False) -> str:
    """The text of a document that declares what the daemon has, and so changes nothing there."""
    return render(RenamedHost(client, {}, {}).items, uuids) or "{}\n"
