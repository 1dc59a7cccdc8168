"""The report: one HTML file that needs nothing else."""

import warnings
from collections.abc import Sequence
from importlib import resources

import jinja2
from markupsafe import Markup
from matplotlib.figure import Figure

from .. import leaderboard, statistics
from ..leaderboard import Comparison
from . import figures, tables


def _inline(figure: Figure | None) -> Markup:
    # Matplotlib has escaped the labels.
    return Markup(figures.svg(figure) if figure else "")


def render(comparisons: Sequence[Comparison]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    template = environment.from_string(
        (resources.files(__package__) / "page.html").read_text("utf-8")
    )
    with warnings.catch_warnings():
        # The browser draws the text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return template.render(
            comparisons=comparisons,
            figures=figures,
            tables=tables,
            inline=_inline,
            statistics=statistics,
            good_within=leaderboard.GOOD_WITHIN,
        )
