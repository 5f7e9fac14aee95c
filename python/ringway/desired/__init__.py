"""Brings a daemon to a declared state. docs/apply.md describes the document.

    outcome = apply(client, from_mapping({"disks": [...]}), Options(prune=True), dry_run=True)

A document with mistakes raises RefusedError as it is read. What goes wrong later is in
`outcome.error`, beside the changes that were made until then.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ringway.desired.document import Document, from_mapping, load
    from ringway.desired.model import Options
    from ringway.desired.runner import Outcome, apply, dump

__all__ = ["Document", "Options", "Outcome", "apply", "dump", "from_mapping", "load"]

_MODULES = {"Options": "model", "Outcome": "runner", "apply": "runner", "dump": "runner"}


def __getattr__(name: str) -> Any:
    """The other verbs use parts of this package, and should not wait for the YAML libraries."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'document')}"), name)
