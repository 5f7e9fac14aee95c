"""Carries plans out, until the daemon has what is declared."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ringway.client import Client
from ringway.desired.document import Document
from ringway.desired.host import Host
from ringway.desired.model import Options
from ringway.desired.planner import Plan, Step
from ringway.desired.render import render
from ringway.errors import RefusedError, RingwayError, TransportError


@dataclass
class Outcome:
    """What was done, or in a dry run would be. With an `error`, it is what was done until then."""

    changes: list[Step] = field(default_factory=list)
    before: str = ""
    after: str = ""
    waiting: list[str] = field(default_factory=list)
    undeclared: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None

    @property
    def changed(self) -> bool:
        return bool(self.changes)

    def as_json(self) -> dict[str, Any]:
        changes = [
            {
                "action": step.action,
                "kind": step.key.kind,
                "name": step.key.name,
                "destroys_data": step.destroys_data,
                "text": str(step),
            }
            for step in self.changes
        ]
        return {
            "changed": self.changed,
            "changes": changes,
            "diff": {"before": self.before, "after": self.after},
            "waiting": self.waiting,
            "undeclared": self.undeclared,
            "notes": self.notes,
            "error": self.error,
        }


def _run_round(client: Client, plan: Plan, report: Callable[[Step], None]) -> None:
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
    taken = {(step.action, step.key) for step in done}
    for step in plan.steps:
        if (step.action, step.key) in taken:
            raise RefusedError(
                f"{step.where}'{step}' was done, and is due again; is another program at work?"
            )
        if step.destroys_data and step.key not in foreseen:
            raise RefusedError(
                f"{step.key} was found only now, and would be destroyed; "
                "look at a dry run, and apply again"
            )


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

    try:
        host = Host(client, document.items)
        outcome.before = outcome.after = render(host.items)
        plan = first = Plan(document.items, host, options)
        if dry_run:
            for step in plan.steps:
                report(step)
            outcome.after = render(plan.after)
        while plan.steps and not dry_run:
            try:
                _run_round(client, plan, report)
            except RefusedError as error:
                if not isinstance(error.__cause__, TransportError):
                    outcome.after = render(Host(client, document.items).items)
                raise
            host = Host(client, document.items)
            outcome.after = render(host.items)
            plan = Plan(document.items, host, options)
            _check_sequel(plan, first, outcome.changes)
    except RingwayError as error:
        outcome.error = document.without_secrets(error.explained())
        return outcome
    outcome.waiting = [
        document.without_secrets(cause if cause.startswith(str(key)) else f"{key} waits: {cause}")
        for key, cause in plan.waiting.items()
    ]
    outcome.undeclared = [] if options.prune else [str(key) for key in plan.undeclared]
    outcome.notes = [document.without_secrets(remark) for remark in plan.remarks()]
    return outcome
