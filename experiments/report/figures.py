"""The still pictures of `--picture`."""

import math
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from ..files import replacing
from . import charts, palette
from .comparison import Comparison

_BANDED, _WIDTH, _LEGEND_COLUMNS = 3, 11.0, 4

style = matplotlib.rc_context(
    {
        # Labels are the user's text, so a $ must not start a formula.
        "text.parse_math": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "kopt",
        "font.size": 9,
        "axes.titlesize": 9,
        "axes.titley": 1.0,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
    }
)


def short(name: str, width: int = 34) -> str:
    # A legend would drop a label that starts with an underscore.
    return re.sub("^_", " ", textwrap.fill(name, width, max_lines=2, placeholder="…"))


def plain_log_ticks(axis: Any) -> None:
    """Label a log axis with numbers such as 0.05, once its limits are set."""
    low, high = axis.get_view_interval()
    # Labels along the x axis need more room.
    is_dense = high < (30 if axis.axis_name == "x" else 300) * low
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if is_dense else (1,), numticks=6))
    axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axis.set_minor_locator(ticker.NullLocator())


@style
def curves(comparison: Comparison) -> Figure:
    """The validation loss by epoch, updates and seconds, from the numbers that the page draws."""
    data = charts.of_comparison(comparison)
    contenders, limits = data["contenders"], data["limits"]["val_loss"]
    legend_rows = max(2, math.ceil(len(contenders) / _LEGEND_COLUMNS))
    figure = Figure((_WIDTH, 3.7 + 0.3 * legend_rows), layout="constrained")
    units = {"epoch": "epoch", "update": "updates", "second": "training seconds"}
    for axes, (unit, label) in zip(figure.subplots(1, 3), units.items(), strict=True):
        for rank, own in enumerate(contenders):
            x, name = own["x"][unit], short(own["name"])
            mean, low, high = (own[part]["val_loss"] for part in ("mean", "low", "high"))
            axes.plot(x, mean, label=name, zorder=300 - rank, **palette.line_style(rank))
            if rank < _BANDED:
                axes.fill_between(x, low, high, color=own["colour"], alpha=0.15, lw=0)
        axes.set(xlabel=label, yscale="log" if limits[0] > 0 else "linear", ylim=limits)
        axes.grid(axis="y", color="#EEEEEE")
        if limits[0] > 0:
            plain_log_ticks(axes.yaxis)
        firsts, ends = ([own["x"][unit][i] for own in contenders] for i in (1, -1))
        if unit != "epoch" and max(ends) > 8 * min(ends) > 0:
            axes.set_xscale("log", nonpositive="mask")
            axes.set_xlim(min(firsts), max(ends))
            plain_log_ticks(axes.xaxis)
        else:
            axes.locator_params("x", nbins=5, integer=unit != "second")
    figure.axes[0].set_ylabel(data["labels"]["val_loss"])
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=_LEGEND_COLUMNS, handlelength=3)
    return figure


@style
def profile(comparisons: Sequence[Comparison]) -> Figure | None:
    """A performance profile (Dolan and Moré, 2002) of the contenders that met every problem."""
    if not (ratios := charts.loss_ratios(comparisons)):
        return None
    figure = Figure((_WIDTH, max(4.2, 0.2 * len(ratios))), layout="constrained")
    axes = figure.subplots()
    end = min(
        10, 1.1 * max([1.1, *(x for found in ratios.values() for x in found if math.isfinite(x))])
    )
    factors = np.geomspace(1, end, 400)
    for rank, (name, found) in enumerate(ratios.items()):
        share = (np.array(found)[:, None] <= factors).mean(0)
        # A small offset, so that equal lines don't hide each other.
        share -= 0.04 * rank / len(ratios)
        axes.step(factors, share, where="post", label=short(name), **palette.line_style(rank))
    axes.set(
        xscale="log",
        xlim=(1, end),
        xlabel="validation score within this factor of the best",
        ylabel="share of problems",
    )
    plain_log_ticks(axes.xaxis)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(8))
    figure.legend(loc="outside right upper", handlelength=3)
    return figure


@style
def save(figure: Figure, path: Path) -> None:
    with replacing(path) as partial:
        figure.savefig(partial, dpi=100)
