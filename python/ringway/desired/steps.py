"""The steps of a plan, and the order in which objects are made."""

from collections.abc import Callable
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from ringway.client import Client
from ringway.desired.kinds import NAMES
from ringway.desired.model import Items, Key, needs
from ringway.errors import RefusedError

# Storage is staged by its depth, and the other kinds follow it.
AFTER_STORAGE = 1_000_000
LAST_STAGE = 2_000_000


@dataclass(frozen=True)
class Step:
    """Steps of one `stage` do not depend on each other.

    After one that `reveals`, stores and volumes may have been found, so the rest is planned again.
    `undo` takes it back, where that loses nothing.
    """

    stage: int
    action: str
    key: Key
    detail: str
    run: Callable[[Client], None]
    where: str = ""
    destroys_data: bool = False
    reveals: bool = False
    undo: Callable[[Client], None] | None = None

    def __str__(self) -> str:
        return f"{self.action} {self.key}" + (f" ({self.detail})" if self.detail else "")


def stages_of(items: Items) -> dict[Key, int]:
    """Each object's stage, with bases before what is on them."""
    graph = {key: needs(item, items) for key, item in items.items()}
    stages: dict[Key, int] = {}
    try:
        for key in TopologicalSorter(graph).static_order():
            depth = max((stages[base] for base in graph[key]), default=0) + 1
            late = AFTER_STORAGE + 1 + NAMES.index(key.kind)
            stages[key] = depth if items[key].rules.is_storage else late
    except CycleError as error:
        loop = [items[key] for key in error.args[1]]
        first = next((item for item in loop if item.where), loop[0])
        path = ", ".join(str(item.key) for item in loop[1:])
        raise RefusedError(first.problem(f"these are built on each other: {path}")) from None
    return stages
