"""Labels, and the selectors that choose objects by them. A parser raises ValueError with advice."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

Labels = dict[str, str]

#: Keys that start like this are Ringway's marks on one object. They are not inherited.
OWN_PREFIX = "ringway/"
#: For an object's other labels together, each counted as "KEY=VALUE,".
BYTES_MAX = 512

_KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,62}")
_VALUE = re.compile(r"[A-Za-z0-9._:/@+-]{1,128}")
_TERM = re.compile(r"(!?)\s*([^\s=!]*)\s*(?:(==?|!=)\s*(.*))?", re.DOTALL)


def parse_key(key: object) -> str:
    if not isinstance(key, str) or not _KEY.fullmatch(key):
        raise ValueError(
            "a label's key has 1 to 63 of the characters A-Z a-z 0-9 . _ / - "
            "and starts with a letter or a digit"
        )
    return key


def parse_value(value: object) -> str:
    if not isinstance(value, str) or not _VALUE.fullmatch(value):
        raise ValueError("a label's value has 1 to 128 of the characters A-Z a-z 0-9 . _ : / @ + -")
    return value


def parse_label(text: str) -> tuple[str, str]:
    """One KEY=VALUE."""
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError("write a label as KEY=VALUE, such as tenant=acme")
    return parse_key(key.strip()), parse_value(value.strip())


def checked(labels: object) -> Labels:
    """A mapping from a file, if the daemon would take it."""
    if not isinstance(labels, Mapping):
        raise ValueError("labels are a mapping, such as {tenant: acme}")
    result = {parse_key(key): parse_value(value) for key, value in labels.items()}
    if sum(len(f"{key}={value},") for key, value in inherited(result).items()) > BYTES_MAX:
        raise ValueError(f"labels have at most {BYTES_MAX} bytes, with 2 more counted for each")
    return result


def parse_labels(texts: Iterable[str]) -> Labels:
    """Each text is a label, or several with commas between them."""
    labels: Labels = {}
    for key, value in (parse_label(part) for text in texts for part in text.split(",")):
        if labels.setdefault(key, value) != value:
            raise ValueError(f"the label '{key}' is given two values")
    return checked(labels)


def format_labels(labels: Mapping[str, str]) -> str:
    """As parse_labels reads them."""
    return ",".join(f"{key}={value}" for key, value in sorted(labels.items()))


def inherited(labels: Mapping[str, str]) -> Labels:
    """All but Ringway's own marks."""
    return {key: value for key, value in labels.items() if not key.startswith(OWN_PREFIX)}


class _Term(NamedTuple):
    """Without a `value`, any will do."""

    key: str
    value: str | None
    is_negated: bool

    def holds(self, labels: Mapping[str, str]) -> bool:
        is_there = self.key in labels and self.value in (None, labels[self.key])
        return is_there != self.is_negated

    def __str__(self) -> str:
        sign = "!" * self.is_negated
        return f"{self.key}{sign}={self.value}" if self.value else f"{sign}{self.key}"


class Selector(NamedTuple):
    """Terms that must all hold: KEY=VALUE, KEY!=VALUE, KEY or !KEY.

    One with no terms matches everything, and is false.
    """

    terms: tuple[_Term, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Selector":
        """Refuses an empty text, which an unset variable in a script would give."""
        terms = []
        for part in text.split(","):
            found = _TERM.fullmatch(part.strip())
            if not found or not found[2] or (found[1] and found[3]):
                raise ValueError(
                    "write KEY=VALUE, KEY!=VALUE, KEY or !KEY, with commas between several"
                )
            value = parse_value(found[4]) if found[3] else None
            terms.append(_Term(parse_key(found[2]), value, bool(found[1]) or found[3] == "!="))
        return cls(tuple(terms))

    def matches(self, labels: Mapping[str, str] | None) -> bool:
        return all(term.holds(labels or {}) for term in self.terms)

    @property
    def names_a_value(self) -> bool:
        """Whether a term is KEY=VALUE. Without one, it may match what is anybody's."""
        return any(term.value and not term.is_negated for term in self.terms)

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __str__(self) -> str:
        return ",".join(map(str, self.terms))
