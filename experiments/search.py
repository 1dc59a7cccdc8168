"""Which settings to try: quasi-random points, and a look beyond an edge that wins."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from .recipes import Range, Recipe
from .trials import edge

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
    recipe: Recipe, defaults: Mapping[str, Any], trials: int, users: Mapping[str, Range]
) -> dict[str, Range]:
    """The ranges to tune, the rate first."""
    space = {RATE: recipe.rate_range}
    if trials >= WIDE_SEARCH_FROM:
        space |= {name: ends for name, ends in _MOMENTUM_TERMS.items() if defaults.get(name)}
        # Decay acts through the rate, so a rule with large rates needs smaller decays.
        scale = min(1.0, 0.1 / recipe.rate_range[1])
        space["weight_decay"] = (_WEIGHT_DECAY[0] * scale, _WEIGHT_DECAY[1] * scale)
    space |= {name: ends for name, ends in users.items() if name in defaults}
    return {name: x for name, x in space.items() if name not in recipe.fixed} | dict(recipe.ranges)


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


class Search:
    """Proposes `trials` points, one at a time. The last quarter may go beyond an edge."""

    def __init__(
        self, space: Mapping[str, Range], trials: int, defaults: Mapping[str, Any]
    ) -> None:
        self.space, self.trials = dict(space), trials if space else 0
        self._whole = {name for name in space if type(defaults.get(name)) is int}
        self.points: list[Point] = []
        self.scores: list[float] = []
        self._drawn = 0

    def propose(self) -> Point:
        spare = len(self.points) >= self.trials - self.trials // 4
        rates = [point[RATE] for point in self.points] if RATE in self.space else []
        if spare and (side := edge(rates, self.scores)):
            low, high = self.space[RATE]
            stride = max(2.0, (high / low) ** 0.2)
            beyond = min(rates) / stride if side == "low" else max(rates) * stride
            return self.best() | {RATE: _tidy(beyond)}
        units = _sobol(len(self.space), self.trials.bit_length())[self._drawn]
        self._drawn += 1
        return {
            name: _place(name, ends, float(u), name in self._whole)
            for (name, ends), u in zip(self.space.items(), units, strict=True)
        }

    def record(self, point: Point, score: float) -> None:
        self.points.append(point)
        self.scores.append(score)

    def best(self) -> Point:
        """The point with the lowest score; of equals, the one with the lowest rate."""
        ranked = zip(self.scores, self.points, strict=True)
        return min(ranked, key=lambda x: (x[0], x[1].get(RATE, 0)), default=(0, {}))[1]
