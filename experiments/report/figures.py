"""A comparison's figures. With many contenders, each gets a panel of its own."""

import io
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

from ..analysis.leaderboard import GOOD_WITHIN, Standing
from ..errors import KoptError
from . import palette
from .comparison import Comparison

HIGHLIGHTED, _BANDED = 7, 3
_WIDTH, _COLUMNS, _GREY = 11.0, 4, "#BBBBBB"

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


def _loss_limits(comparison: Comparison, name: str = "val_loss") -> tuple[float, float]:
    """From the lowest loss to the untrained one, so that a blow-up can't flatten the rest."""
    curves = [x.curves(name) for x in comparison.standings]
    low, high = min(np.nanmin(x) for x in curves), max(x[:, 0].max() for x in curves)
    if low > 0:
        low = max(low, high * 1e-12)
        margin = max(high / low, 1.1) ** 0.05
        return low / margin, high * margin
    margin = (high - low) * 0.05 or 1
    return low - margin, high + margin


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
    """Loss by epoch, updates and seconds. The leaders have colours, and the rest are grey."""
    figure = Figure((_WIDTH, 4.3))
    figure.subplots_adjust(0.065, 0.28, 0.975, 0.97, 0.16)
    units = {"epoch": None, "updates": "updates", "training seconds": "train_seconds"}
    standings, limits = comparison.standings, _loss_limits(comparison, name)
    for axes, (label, unit) in zip(figure.subplots(1, 3), units.items(), strict=True):
        for rank, standing in enumerate(standings):
            if rank < HIGHLIGHTED:
                title, line = short(standing.entry.name), palette.line_style(rank)
                _band(
                    axes,
                    standing,
                    unit,
                    name,
                    rank < _BANDED,
                    label=title,
                    zorder=30 - rank,
                    **line,
                )
            else:
                others = f"{len(standings) - HIGHLIGHTED} more" if rank == HIGHLIGHTED else None
                _band(axes, standing, unit, name, False, label=others, color=_GREY, linewidth=0.8)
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
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="lower center", ncols=4, handlelength=3
    )
    return figure


def _panels(standings: Sequence[Standing], x_label: str) -> tuple[Figure, list[Any]]:
    rows = math.ceil(len(standings) / _COLUMNS)
    height = 2.2 * rows + 0.25
    figure = Figure((_WIDTH, height))
    margins = {"left": 0.065, "right": 0.98, "bottom": 0.5 / height, "top": 1 - 0.42 / height}
    grid = figure.add_gridspec(rows, _COLUMNS, wspace=0.25, hspace=0.55, **margins)
    panels = [figure.add_subplot(grid[i]) for i in range(len(standings))]
    for i, (axes, standing) in enumerate(zip(panels, standings, strict=True)):
        axes.set_title(short(standing.entry.name), loc="left")
        if i % _COLUMNS == 0:
            axes.set_ylabel("validation loss")
        if i + _COLUMNS >= len(standings):
            axes.set_xlabel(x_label)
    return figure, panels


@style
def each_curve(comparison: Comparison) -> Figure:
    """Each contender's loss by epoch, against the leader's."""
    figure, panels = _panels(comparison.standings, "epoch")
    limits = _loss_limits(comparison)
    for axes, standing in zip(panels, comparison.standings, strict=True):
        _band(axes, comparison.standings[0], None, band=False, color="#555555", ls=":", lw=1)
        _band(axes, standing, None, color=palette.SAFE[0])
        _loss_axis(axes, limits)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(3, integer=True))
    return figure


@style
def rates(comparison: Comparison) -> Figure | None:
    """Each contender's screening loss against its learning rate."""
    tuned = [x for x in comparison.standings if x.rates[0]]
    if not tuned:
        return None
    figure, panels = _panels(tuned, "learning rate")
    low, high = _loss_limits(comparison)
    lowest = min(min(x.rates[1]) for x in tuned)
    low = min(
        low, lowest * (lowest / high) ** 0.06 if lowest > 0 else lowest - 0.06 * (high - lowest)
    )
    for axes, standing in zip(panels, tuned, strict=True):
        tried, losses = map(np.array, standing.rates)
        alone = all(len(run.trial.tuned) <= 1 for run in standing.runs)
        shown = np.minimum(losses, high)
        axes.plot(tried, shown, color=palette.SAFE[0], linestyle="-" if alone else "", linewidth=1)
        axes.plot(
            tried[losses <= high], shown[losses <= high], "o", color=palette.SAFE[0], markersize=3.5
        )
        axes.plot(tried[losses > high], shown[losses > high], "x", color="black", clip_on=False)
        if good := standing.good_rates:
            axes.axvspan(*good, color=palette.SAFE[0], alpha=GOOD_WITHIN / 2, linewidth=0)
        chosen = standing.setting.rate
        axes.axvline(chosen, color=palette.SAFE[1], linewidth=1.5)
        axes.set_xscale("log")
        axes.set_xlim(min(tried[0], chosen) / 1.5, max(tried[-1], chosen) * 1.5)
        _log_ticks(axes.xaxis, *axes.get_xlim())
        _loss_axis(axes, (low, high))
    return figure


def loss_ratios(comparisons: Sequence[Comparison]) -> dict[str, list[float]]:
    """Each contender's loss over the best's, for each problem; inf where it diverged or failed."""
    entrants = [[x.entry.name for x in c.standings] + list(c.errors) for c in comparisons]
    ratios: dict[str, list[float]] = {
        name: [] for name in entrants[0] if all(name in x for x in entrants)
    }
    for comparison in comparisons:
        sign, score = -1 if comparison.study.maximize else 1, comparison.score_name
        losses = {
            x.entry.name: sign * x.mean(score) for x in comparison.standings if not x.diverged
        }
        best = min((x for name, x in losses.items() if name in ratios), default=0.0)
        for name, found in ratios.items():
            found.append(
                1 + (losses[name] - best) / (abs(best) or 1) if name in losses else math.inf
            )
    return dict(sorted(ratios.items(), key=lambda x: np.mean(np.log(np.minimum(x[1], 1e3)))))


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
def svg(figure: Figure) -> str:
    buffer = io.StringIO()
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return buffer.getvalue()[buffer.getvalue().index("<svg") :]


def check_picture(path: Path, suffixes: Sequence[str] = (".png", ".svg", ".pdf")) -> None:
    if path.suffix.lower() not in suffixes or not path.parent.is_dir():
        raise KoptError(
            f"Can't write {path}: name a {', '.join(suffixes)} file in a folder that exists."
        )


@style
def save(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=100)


def save_picture(comparisons: Sequence[Comparison], path: Path) -> None:
    """One comparison's curves, or the profile of several."""
    if comparisons[0].standings:
        figure = profile(comparisons) if len(comparisons) > 1 else curves(comparisons[0])
        if figure:
            save(figure, path)
