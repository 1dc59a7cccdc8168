"""Which settings to try: quasi-random points, and a look beyond an edge that wins."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ..analysis.statistics import edge
from ..records import Range, Run

RATE = "learning_rate"
WIDE_SEARCH_FROM = 25
_MOMENTUM_TERMS = {
    "beta_1": (0.7, 0.99),
    "momentum": (0.7, 0.99),
    "rho": (0.8, 0.999),
    "beta_2": (0.9, 0.9995),
}
_WEIGHT_DECAY = (1e-4, 1.0)

Point = dict[str, Any]


def space_of(
    rates: Range,
    defaults: Mapping[str, Any],
    trials: int,
    users: Mapping[str, Range],
    fixed: Collection[str],
) -> dict[str, Range]:
    """The ranges to tune, the rate first."""
    space = {RATE: rates}
    if trials >= WIDE_SEARCH_FROM:
        space |= {name: ends for name, ends in _MOMENTUM_TERMS.items() if defaults.get(name)}
        # Decay acts through the rate, so a rule with large rates needs smaller decays.
        scale = min(1.0, 0.1 / rates[1])
        space["weight_decay"] = (_WEIGHT_DECAY[0] * scale, _WEIGHT_DECAY[1] * scale)
    space |= {name: ends for name, ends in users.items() if name in defaults}
    return {name: x for name, x in space.items() if name not in fixed}


def _place(name: str, ends: Range, u: float, is_whole: bool) -> float:
    """The value at u in [0, 1): on a log scale, which for a momentum is that of 1 - β."""
    low, high = ends
    if name.endswith(tuple(_MOMENTUM_TERMS)) and high < 1:
        return round(1 - _tidy((1 - low) * ((1 - high) / (1 - low)) ** u), 12)
    value = low * (high / low) ** u if low > 0 else high * u
    return round(value) if is_whole else _tidy(value)


def _tidy(x: float) -> float:
    return float(f"{x:.3g}")


@functools.cache
def _sobol(dimensions: int, power: int) -> np.ndarray:
    from scipy.stats import qmc

    # Unscrambled, so that equal spaces get equal points. The first point is a corner.
    return qmc.Sobol(dimensions, scramble=False).random_base2(power)[1:]


class Sampler:
    """Proposes `trials` points, one at a time. The last quarter may go beyond an edge."""

    def __init__(
        self, space: Mapping[str, Range], trials: int, defaults: Mapping[str, Any]
    ) -> None:
        self.space, self.trials = dict(space), trials if space else 0
        whole = {name for name in space if type(defaults.get(name)) is int}
        units = _sobol(len(space), trials.bit_length())[:trials].tolist() if space else []
        rows = (zip(space, row, strict=True) for row in units)
        self._points = [{k: _place(k, space[k], u, k in whole) for k, u in row} for row in rows]

    def propose(self, tried: Sequence[Run]) -> Point:
        if RATE in self.space and len(tried) >= self.trials - self.trials // 4:
            rates = [run.trial.tuned[RATE] for run in tried]
            if side := edge(rates, [run.result.score for run in tried]):
                low, high = self.space[RATE]
                stride = max(2.0, (high / low) ** 0.2)
                beyond = min(rates) / stride if side == "low" else max(rates) * stride
                return best(tried) | {RATE: _tidy(beyond)}
        drawn = 0
        for run in tried:
            drawn += run.trial.tuned == self._points[drawn]
        return self._points[drawn]


def best(tried: Sequence[Run]) -> Point:
    """The point with the lowest score; of equals, the one with the lowest rate."""
    ranked = sorted(tried, key=lambda run: (run.result.score, run.trial.tuned.get(RATE, 0)))
    return dict(ranked[0].trial.tuned) if ranked else {}
