"""The numbers behind the report's charts, as plain values for its script."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..analysis.leaderboard import Standing
from ..analysis.race import MARGIN
from . import palette
from .comparison import Comparison

_UNITS = {"updates": "update", "train_seconds": "second"}
_DASHES = dict(zip(palette.DASHES, ("solid", "dash", "dashdot", "dot"), strict=True))
_WIDEST_GAP = 3.0


def _loss_limits(comparison: Comparison, name: str) -> tuple[float, float]:
    """From the lowest loss to the untrained one, so that a blow-up can't flatten the rest."""
    curves = [x.curves(name) for x in comparison.standings]
    low, high = min(np.nanmin(x) for x in curves), max(x[:, 0].max() for x in curves)
    if low > 0:
        low = max(low, high * 1e-12)
        margin = max(high / low, 1.1) ** 0.05
        return low / margin, high * margin
    margin = (high - low) * 0.05 or 1
    return low - margin, high + margin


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


def _style(rank: int) -> dict[str, str]:
    style = palette.line_style(rank)
    return {"colour": style["color"], "dash": _DASHES[style["linestyle"]]}


def _rounded(values: Any) -> list[float]:
    return [float(f"{x:.5g}") for x in values]


def _contender(standing: Standing, rank: int, names: Sequence[str]) -> dict[str, Any]:
    curves = {name: standing.curves(name) for name in names}
    x = {label: _rounded(np.nanmedian(standing.curves(k), axis=0)) for k, label in _UNITS.items()}
    rates, losses = standing.rates
    low, high = standing.good_rates or (math.inf, 0)
    return {
        "name": standing.entry.name,
        **_style(rank),
        "x": {"epoch": list(range(len(x["update"]))), **x},
        "mean": {name: _rounded(own.mean(0)) for name, own in curves.items()},
        "low": {name: _rounded(own.min(0)) for name, own in curves.items()},
        "high": {name: _rounded(own.max(0)) for name, own in curves.items()},
        "rates": rates,
        "losses": _rounded(losses),
        "isGood": [low <= rate <= high for rate in rates],
        "chosen": standing.setting.rate if rates else None,
        "isRateAlone": all(len(run.trial.tuned) <= 1 for run in standing.runs),
    }


def label(curve: str) -> str:
    prefix, _, metric = curve.partition("_")
    return f"{'validation' if prefix == 'val' else 'training'} {metric.replace('_', ' ')}"


def of_comparison(comparison: Comparison) -> dict[str, Any]:
    names = comparison.curve_names
    losses = [name for name in names if name in ("val_loss", "train_loss")]
    return {
        "labels": {name: label(name) for name in names},
        "limits": {name: [*map(float, _loss_limits(comparison, name))] for name in losses},
        "contenders": [_contender(x, rank, names) for rank, x in enumerate(comparison.standings)],
    }


def of_suite(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    ratios = loss_ratios(comparisons).items()
    return {
        "contenders": [{"name": k, **_style(i), "ratios": x} for i, (k, x) in enumerate(ratios)]
    }


def gaps(comparison: Comparison) -> dict[str, Any]:
    """The axis that the gaps are drawn along. `place` gives a gap in percent of its length."""
    measured = [row for row in comparison.rows if math.isfinite(row["gap"])]
    # One contender that is far behind, or one wide interval, mustn't squeeze the others.
    reach = min(_WIDEST_GAP, 2 * max([2 * MARGIN, *(abs(row["gap"]) for row in measured)]))
    high = min(reach, max([2 * MARGIN, *(row["gap_high"] for row in measured)]))
    low = max(-reach / 2, -1, min([-high / 20, *(row["gap_low"] for row in measured)]))

    def place(gap: float) -> float:
        return round(100 * (min(max(np.nan_to_num(gap), low), high) - low) / (high - low), 2)

    steps = (m * 10.0**power for power in range(-2, 2) for m in (1, 2, 5))
    step = next(x for x in steps if (high - low) / x <= 5)
    ticks = [step * i for i in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return {"low": low, "high": high, "ticks": ticks, "place": place}
