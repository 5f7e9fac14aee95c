"""Sizes, counts and rates as people write them. A parser raises ValueError with advice."""

import math
import re
from fractions import Fraction

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
SIZE_MAX = 1 << 60
SECTOR_BYTES = 512

_PREFIXES = "KMGTPE"
_NUMBER = r"([0-9]{1,3}(?:[,_ ][0-9]{3}){1,6}|[0-9]{1,20})(\.[0-9]{1,9})?"
_SIZE = re.compile(_NUMBER + r" ?(?:([KMGTPE])(i?B|i)?|(B))?", re.IGNORECASE | re.ASCII)
_COUNT = re.compile(_NUMBER + r" ?([KM])?", re.IGNORECASE | re.ASCII)


def _match(pattern: re.Pattern[str], value: object, advice: str) -> tuple[Fraction, re.Match[str]]:
    found = None
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        # split() also takes the no-break spaces that come with text from a web page.
        found = pattern.fullmatch(" ".join(str(value).split()))
    if not found:
        raise ValueError(advice)
    if "," in found[1] and found[3]:
        raise ValueError("a comma before a unit is ambiguous; write 1.5 or 1500")
    return Fraction(re.sub("[,_ ]", "", found[1]) + (found[2] or "")), found


def _bytes(value: object, advice: str) -> tuple[Fraction, bool]:
    """The number of bytes, and whether a unit was given."""
    number, found = _match(_SIZE, value, advice)
    if found[4] == "b":
        unit = found[3].upper()
        raise ValueError(
            f"'{found[3]}b' is ambiguous; write {unit} or {unit}iB for powers of 1,024, "
            f"or {unit}B for powers of 1,000"
        )
    if found[3]:
        base = 1000 if (found[4] or "").upper() == "B" else 1024
        number *= base ** (_PREFIXES.index(found[3].upper()) + 1)
    return number, bool(found[3] or found[5])


def parse_size(value: object) -> int:
    """Bytes. 20G and 20 GiB are powers of 1,024, and 20 GB is a power of 1,000."""
    size, has_unit = _bytes(value, "write a size such as 20G, 512 MiB or 1.5T")
    if not has_unit and size % SECTOR_BYTES:
        raise ValueError("give a unit, as in 20G; a bare number is bytes, and a multiple of 512")
    if not 0 < size <= SIZE_MAX:
        raise ValueError("a size is more than 0, and at most 1 EiB")
    return math.ceil(size)


def parse_ratio(value: object) -> float:
    """So many times, such as 2, 1.5x or 150%, to a hundredth."""
    text = str(value).strip()
    advice = "write how many times, such as 2, 1.5x or 150%, from 0.01 to a million"
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([xX%]?)", text)
    percent = found and round(float(found[1]) * (1 if found[2] == "%" else 100))
    if not percent or percent > 100_000_000:
        raise ValueError(advice)
    return percent / 100


def parse_count(value: object) -> int:
    """A whole number, where k is a thousand and M a million."""
    number, found = _match(_COUNT, value, "write a whole number such as 500, 25k or 1.5M")
    if found[2] and len(found[2]) == 4 and not found[3]:
        raise ValueError("write a whole number, with no dot between the thousands")
    number *= {"": 1, "K": 1000, "M": 1_000_000}[(found[3] or "").upper()]
    if number.denominator != 1:
        raise ValueError("write a whole number")
    return int(number)


def parse_mebibytes(value: object) -> int:
    """Bytes, or bytes a second, to the nearest MiB, which is the daemon's step. 0 is allowed."""
    if isinstance(value, str):
        if re.search(r"[KMGTkmgt]i?(b|[Bb]its?)(/s|ps)?\s*$", value):
            raise ValueError("that reads as bits; write bytes, such as 200M or 200 MiB/s")
        value = value.strip().removesuffix("/s")
    size, _ = _bytes(value, "write an amount such as 200M or 1.5 GiB/s")
    if 0 < size < 1_000_000:
        raise ValueError("the least is 1M; give a unit, as in 200M")
    return round(size / MIB) * MIB


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


def exact_size(size: int) -> str:
    """The shortest text that parse_size reads as this very size."""
    for power in range(len(_PREFIXES), 0, -1):
        if size and size % 1024**power == 0:
            return f"{size // 1024**power}{_PREFIXES[power - 1]}"
    return f"{size}B" if size % SECTOR_BYTES else str(size)


def _scaled(number: float, base: int, units: list[str]) -> str:
    while round(number) >= base and len(units) > 1:
        number, units = number / base, units[1:]
    return f"{number:.0f}{units[0]}" if number >= 100 else f"{number:.3g}{units[0]}"


def format_size(size: float) -> str:
    """For people, to three digits."""
    return _scaled(size, 1024, [" B", *(f" {prefix}iB" for prefix in _PREFIXES)])


def format_count(count: float) -> str:
    """For people, to three digits."""
    return _scaled(round(count, 1), 1000, ["", "k", "M", "G"])


def format_seconds(seconds: float) -> str:
    """For people, to three digits."""
    return _scaled(seconds * 1e6, 1000, [" us", " ms", " s"])
