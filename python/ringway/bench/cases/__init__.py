"""The cases. The docstring of each is its title and its text in the report."""

from collections.abc import Callable

from ringway.bench.cases import bdev, density, engines, luks, scaling, simple, targets, thin
from ringway.bench.session import Session

CASES: dict[str, Callable[[Session], None]] = {
    "targets": targets.targets,
    "thin": thin.thin,
    "luks": luks.luks,
    "scaling": scaling.scaling,
    "density": density.density,
    "drive": simple.drive,
    "load": simple.load,
    "bdev": bdev.bdev,
    "engines": engines.engines,
    "sequential": simple.sequential,
    "placement": simple.placement,
    "custom": simple.custom,
}
ROWS = {
    row: case for case, rows in (("targets", targets.ROWS), ("thin", thin.ROWS)) for row in rows
}
"""The case that each row belongs to."""
DEFAULT_CASES = tuple(name for name in CASES if name != "custom")
