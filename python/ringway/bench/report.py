"""The HTML report: one file, which loads nothing."""

import base64
from pathlib import Path

import jinja2

from ringway.bench import plots, progress
from ringway.bench.results import METRICS, Chart, Results


def _image(chart: Chart) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(plots.svg(chart)).decode()


def render(results: Results) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": progress.number, "needed": progress.needed, "image": _image}
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(results=results, metrics=METRICS)
