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

from ..analysis.leaderboard import Standing
from ..files import replacing
from . import palette
from .charts import loss_limits, loss_ratios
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


def _log_ticks(axis: Any, low: float, high: float) -> None:
    """A few round ticks. Matplotlib's own for a log axis take most of the drawing time."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for multiples in ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 5, 7)):
        ticks = [x for p in powers for m in multiples if low <= (x := m * 10.0**p) <= high]
        # Labels along the x axis need more room.
        if len(ticks) >= (2 if axis.axis_name == "x" else 3):
            break
    else:
        ticks = [x for x in ticker.MaxNLocator(4).tick_values(low, high) if low <= x <= high]
    stride = math.ceil(len(ticks) / (4 if axis.axis_name == "x" else 5)) or 1
    axis.set_major_locator(ticker.FixedLocator(ticks[::stride]))
    axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axis.set_minor_locator(ticker.NullLocator())


def _loss_axis(axes: Any, limits: tuple[float, float]) -> None:
    if limits[0] > 0:
        axes.set_yscale("log")
        _log_ticks(axes.yaxis, *limits)
    axes.set_ylim(limits)
    axes.grid(axis="y", color="#EEEEEE")


def _band(
    axes: Any,
    standing: Standing,
    unit: str | None,
    name: str = "val_loss",
    band: bool = True,
    **line: Any,
) -> None:
    losses = standing.curves(name)
    x = np.arange(losses.shape[1]) if unit is None else np.nanmedian(standing.curves(unit), axis=0)
    axes.plot(x, losses.mean(0), **line)
    if band:
        axes.fill_between(x, losses.min(0), losses.max(0), color=line["color"], alpha=0.15, lw=0)


@style
def curves(comparison: Comparison, name: str = "val_loss") -> Figure:
    """Loss by epoch, updates and seconds."""
    standings, limits = comparison.standings, loss_limits(comparison, name)
    legend = 0.6 + 0.3 * max(2, math.ceil(len(standings) / _LEGEND_COLUMNS))
    figure = Figure((_WIDTH, 3.1 + legend))
    figure.subplots_adjust(0.065, legend / (3.1 + legend), 0.975, 0.97, 0.16)
    units = {"epoch": None, "updates": "updates", "training seconds": "train_seconds"}
    for axes, (label, unit) in zip(figure.subplots(1, 3), units.items(), strict=True):
        for rank, standing in enumerate(standings):
            line = palette.line_style(rank) | {
                "label": short(standing.entry.name),
                "zorder": 300 - rank,
            }
            _band(axes, standing, unit, name, rank < _BANDED, **line)
        _loss_axis(axes, limits)
        axes.set_xlabel(label)
        ends = [np.nanmax(x.curves(unit)) for x in standings] if unit else [1]
        if unit and max(ends) > 8 * min(ends) > 0:
            first = min(np.nanmin(x.curves(unit)[:, 1]) for x in standings)
            axes.set_xscale("log", nonpositive="mask")
            axes.set_xlim(first, max(ends))
            _log_ticks(axes.xaxis, first, max(ends))
        else:
            axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=unit != "train_seconds"))
    figure.axes[0].set_ylabel({"val_loss": "validation loss", "train_loss": "training loss"}[name])
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="lower center", ncols=_LEGEND_COLUMNS, handlelength=3)
    return figure


@style
def profile(comparisons: Sequence[Comparison]) -> Figure | None:
    """A performance profile (Dolan and Moré, 2002) of the contenders that met every problem."""
    if not (ratios := loss_ratios(comparisons)):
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
    axes.xaxis.set(major_locator=ticker.MaxNLocator(8), minor_locator=ticker.NullLocator())
    axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    figure.legend(loc="outside right upper", handlelength=3)
    return figure


@style
def save(figure: Figure, path: Path) -> None:
    with replacing(path) as partial:
        figure.savefig(partial, dpi=100)


def save_picture(comparisons: Sequence[Comparison], path: Path) -> bool:
    """One comparison's curves, or the profile of several."""
    if not comparisons[0].standings:
        return False
    figure = profile(comparisons) if len(comparisons) > 1 else curves(comparisons[0])
    if figure:
        save(figure, path)
    return bool(figure)
