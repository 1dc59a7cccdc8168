"""The report: one HTML file that needs nothing else."""

import warnings
from collections.abc import Sequence
from importlib import resources

import jinja2
from markupsafe import Markup
from matplotlib.figure import Figure

from ..analysis import leaderboard, race, statistics
from . import figures, tables, wording
from .comparison import Comparison


def _inline(figure: Figure | None) -> Markup:
    # Matplotlib has escaped the labels.
    return Markup(figures.svg(figure) if figure else "")


def render(comparisons: Sequence[Comparison]) -> str:
    source = (resources.files(__package__) / "page.html").read_text("utf-8")
    template = jinja2.Template(
        source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    with warnings.catch_warnings():
        # The browser draws the text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        helpers = {"figures": figures, "tables": tables, "wording": wording, "inline": _inline}
        method = {"statistics": statistics, "race": race, "good_within": leaderboard.GOOD_WITHIN}
        return template.render(comparisons=comparisons, **helpers, **method)
