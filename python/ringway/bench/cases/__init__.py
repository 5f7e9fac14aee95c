"""The cases. The docstring of each is its title and its text in the report."""

from collections.abc import Callable

from ringway.bench.cases import bdev, density, engines, fabric, luks, scaling, simple, targets, thin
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
    "fabric": fabric.fabric,
    "custom": simple.custom,
}
ROWS = {
    row: case
    for case, rows in (("targets", targets.ROWS), ("thin", thin.ROWS), ("fabric", fabric.ROWS))
    for row in rows
}
"""The case that each row belongs to."""
DEFAULT_CASES = tuple(name for name in CASES if name != "custom")
