"""Brings a daemon to a declared state. docs/apply.md describes the document.

    outcome = apply(client, from_mapping({"disks": [...]}), Options(prune=True), dry_run=True)

A document with mistakes raises RefusedError as it is read. What goes wrong later is in
`outcome.error`, beside the changes that were made until then.
"""

from ringway.desired.document import Document, from_mapping, load
from ringway.desired.model import Options
from ringway.desired.runner import Outcome, apply

__all__ = ["Document", "Options", "Outcome", "apply", "from_mapping", "load"]
