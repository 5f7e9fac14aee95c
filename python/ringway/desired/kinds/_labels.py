"""Labels as a setting. Left out, they stay as they are. Ringway's own marks always stay."""

from collections.abc import Mapping
from typing import Any

from ringway import labels
from ringway.desired.fields import Field, text


def _parse(value: Any) -> labels.Labels:
    if own := [key for key in value if str(key).startswith(labels.OWN_PREFIX)]:
        raise ValueError(f"'{own[0]}' would be one of Ringway's own marks; choose another key")
    return labels.checked({key: text(member) for key, member in value.items()})


FIELD = Field(_parse, "Its labels, such as {tenant: acme}.", shape="object")


def read(reported: Mapping[str, Any]) -> labels.Labels:
    return dict(sorted(labels.inherited(reported.get("labels") or {}).items()))


def changes(wanted: labels.Labels, reported: Mapping[str, Any]) -> dict[str, str | None]:
    """What the daemon, which merges labels, must be sent so that only `wanted` remain."""
    now = read(reported)
    return {key: wanted.get(key) for key in now | wanted if wanted.get(key) != now.get(key)}
