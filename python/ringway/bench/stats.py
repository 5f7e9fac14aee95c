"""The arithmetic of turns."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

Histogram = dict[float, int]
"""Counts of requests, by the microseconds at which their bucket starts."""
PERCENTILES = (50, 90, 99, 99.99)


@dataclass
class Sample:
    """What one turn gave. docs/bench.md lists the figures."""

    figures: dict[str, float]
    histogram: Histogram = field(default_factory=dict)


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))


def spread(values: Sequence[float], digits: int) -> str:
    found = Spread.of(values)
    middle, low, high = (f"{value:,.{digits}f}" for value in (found.median, found.low, found.high))
    return f"median {middle}, from {low} to {high}"


def neighbour_ratios(
    ours: Sequence[float], theirs: Sequence[float], *, ours_first: bool = True
) -> list[float]:
    """Each of our turns against the other's turn after it, and against the one before it."""
    across = (ours[1:], theirs) if ours_first else (ours, theirs[1:])
    pairs = itertools.chain(zip(ours, theirs, strict=True), zip(*across, strict=False))
    return [our / their for our, their in pairs if their]


def merge(histograms: Sequence[Histogram]) -> Histogram:
    """Runs differ slightly in their buckets' edges, so three digits of those are kept."""
    merged: Histogram = {}
    for start, count in sorted(item for each in histograms for item in each.items()):
        edge = float(f"{start:.3g}")
        merged[edge] = merged.get(edge, 0) + count
    return merged


def percentile(histogram: Histogram, percent: float) -> float:
    wanted, seen = sum(histogram.values()) * percent / 100, 0
    for start, count in sorted(histogram.items()):
        seen += count
        if seen >= wanted:
            return start
    return 0


def combine(parts: Sequence[Sample]) -> Sample:
    """The sample of loads that ran side by side."""
    if len(parts) == 1:
        return parts[0]
    names = ("ios", "iops", "mib_per_second")
    figures: dict[str, float] = {name: sum(p.figures[name] for p in parts) for name in names}
    waited = sum(part.figures["mean_us"] * part.figures["ios"] for part in parts)
    histogram = merge([part.histogram for part in parts])
    figures["mean_us"] = waited / max(figures["ios"], 1)
    figures["least_vm_iops"] = min(part.figures["least_vm_iops"] for part in parts)
    figures |= {f"p{percent}_us": percentile(histogram, percent) for percent in PERCENTILES}
    return Sample(figures, histogram)


def search_most(passes: Callable[[int], bool], good: int, bad: int, tolerance: float) -> int:
    """Bisect between a count that passes, or 0, and a larger one that is taken not to."""
    while bad - good > max(1, good * tolerance):
        # Small counts are cheap to try, so it doubles while it is far from the end.
        count = min((good + bad) // 2, 2 * good) if good else bad // 2
        good, bad = (count, bad) if passes(count) else (good, count)
    return good
