"""What to do about something that is missing, in the command's own verbs.

The daemon's `reason` chooses the words. docs/rpc.md lists the reasons.
"""

import shlex
from collections.abc import Mapping
from typing import Any

from ringway.desired.model import Item, Items

_ADVICE = {
    "raid_incomplete": "bring its legs back. If one is lost for good, start a mirror from another "
    "with `ringway raid start {bdev} --from LEG`",
    "raid_split_brain": "choose the leg to keep with `ringway raid start {bdev} --from LEG`",
    "raid_foreign": "if no guest has had those bdevs, as after a move or a change of the host's "
    "id, run `ringway raid start {bdev} --adopt`",
    "key_missing": "put the key file in its place, for the daemon's user alone; it is then "
    "unlocked by itself. For a volume, `ringway luks set` names another",
    "key_wrong": "put the right key into that file; it is then unlocked by itself. For a volume, "
    "`ringway luks set` names another",
    "store_damaged": "do not create it anew: `ringway store check {bdev}` shows the damage, its "
    "--repair fixes what can be known, and `ringway store open {bdev} --salvage` reads what "
    "is left",
    "store_absent": "do not create it anew: put the drive or file that held it back in its place; "
    "`ringway store check {bdev}` shows what is there now",
    "store_foreign": "if no guest has had that bdev, as after a move or a change of the host's id, "
    "run `ringway store open {bdev}`",
    "store_copy": "open the right copy with `ringway store open`, and any other with --copy-as",
    "store_closed": "run `ringway store open {bdev}`",
    "store_salvaged": "export its volumes, and run `ringway store close`",
}
_SOURCE_TROUBLES = {
    "missing": (
        "is not there or has a writer, so reads of what it has not written wait",
        "bring that bdev back, with its type and name and no writer, or name another: {repoint}",
    ),
    "unreadable": (
        "cannot be read, so reads of what it has not written wait",
        "look at that bdev's device, file or server",
    ),
    "changed": (
        "has changed, so reads of what it has not written fail",
        "put the old image back. If it has only moved, or has a new time or description: {repoint}",
    ),
}
_GIVING_UP = {"bdev": "bdev delete", "split": "bdev unsplit", "disk": "disk delete"}
_GONE = ("file_absent", "device_absent", "not_found", None)


def _advice(facts: Mapping[str, Any], bdev: str | None) -> str:
    if words := _ADVICE.get(facts["reason"]):
        return words.format(bdev=shlex.quote(bdev or ""))
    remedy: str = facts["remedy"] or "see the daemon's log"
    return remedy[0].lower() + remedy[1:]


def for_unopened(store: Mapping[str, Any]) -> str:
    """For an entry of Host.unopened."""
    return _advice(store, store["base_bdev"])


def unopened_problem(store: Mapping[str, Any]) -> str:
    name = f"store '{store['name']}'" if store["name"] else "a store"
    return f"{name} on bdev '{store['base_bdev']}' is not open: {store['error']}"


def root_of(item: Item, items: Items) -> Item:
    """The missing object at the bottom of what a missing one waits for, which may be itself."""
    return items.get(item.cause or item.key, item)


def for_missing(item: Item, items: Items) -> str:
    root = root_of(item, items)
    if root.facts.get("reason") not in _GONE:
        return _advice(root.facts, root.bdev or root.name)
    if root.kind == "bdev" and any(other.source == root.name for other in items.values()):
        return "bring it back, since volumes read from it"
    verb = "disk remove-lun" if root.kind == "lun" else _GIVING_UP.get(root.kind)
    if root.kind == "store" or not verb:
        return "bring its device back"
    name = "" if root.kind == "lun" else f" {shlex.quote(root.name)}"
    return f"bring its device back, or give it up with `ringway {verb}{name}`"


def source_trouble(volume: Item) -> tuple[str, str] | None:
    """What is wrong with a lazy volume's source, and what to do."""
    if not (source := volume.facts.get("source")) or source["state"] in ("ok", "checking"):
        return None
    problem, advice = _SOURCE_TROUBLES[source["state"]]
    repoint = f"`ringway volume set-source {shlex.quote(volume.name)} BDEV`"
    return f"its source '{source['name']}' {problem}", advice.format(repoint=repoint)


def missing_problem(item: Item, items: Items) -> str:
    """Why it is missing, and what to do."""
    root = root_of(item, items)
    return f"{root.key} is missing: {root.missing}; {for_missing(root, items)}"
