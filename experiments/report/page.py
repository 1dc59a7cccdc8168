"""The report: one HTML file that needs nothing else."""

import base64
import hashlib
import importlib.util
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2
from markupsafe import Markup

from ..analysis import leaderboard, race, statistics
from . import charts, palette, tables, wording
from .comparison import Comparison, finite_or_none


def _plotly() -> str:
    """The script that Plotly's Python package ships. Importing the package would only take time."""
    spec = importlib.util.find_spec("plotly")
    assert spec and spec.origin
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text("utf-8")


def _own(name: str) -> str:
    return (resources.files(__package__) / name).read_text("utf-8")


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def render(comparisons: Sequence[Comparison]) -> str:
    template = jinja2.Template(
        _own("page.html"), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    scripts = [_plotly(), _own("page.js")]
    return template.render(
        comparisons=comparisons,
        style=Markup(_own("page.css")),
        scripts=[*map(Markup, scripts)],
        # The page runs these two scripts and no other, whatever a name in it may hold.
        allowed=Markup(" ".join(map(_hash, scripts))),
        charts=charts,
        palette=palette,
        tables=tables,
        wording=wording,
        strict=finite_or_none,
        statistics=statistics,
        race=race,
        good_within=leaderboard.GOOD_WITHIN,
    )
