"""Which settings to try: a ladder of rates or quasi-random points, and the rates beside one."""

import bisect
import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ..records import RATE, Range, Span

WIDE_SEARCH_FROM = 25
_RUNGS_BEYOND = 8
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
    users: Mapping[str, Span],
    fixed: Collection[str],
) -> dict[str, Span]:
    """The ranges to tune, the rate first."""
    space: dict[str, Span] = {RATE: rates}
    if trials >= WIDE_SEARCH_FROM:
        space |= {name: ends for name, ends in _MOMENTUM_TERMS.items() if defaults.get(name)}
        # Decay acts through the rate, so a rule with large rates needs smaller decays.
        scale = min(1.0, 0.1 / rates[1])
        space["weight_decay"] = (_WEIGHT_DECAY[0] * scale, _WEIGHT_DECAY[1] * scale)
    space |= {name: ends for name, ends in users.items() if name in defaults}
    return {name: x for name, x in space.items() if name not in fixed}


def _place(name: str, ends: Span, u: float, is_whole: bool) -> float:
    """The value at u in [0, 1): on a log scale, which for a momentum is that of 1 - β."""
    if isinstance(ends, list):
        return ends[int(u * len(ends))]
    low, high = ends
    if name.endswith(tuple(_MOMENTUM_TERMS)) and high < 1:
        return round(1 - _tidy((1 - low) * ((1 - high) / (1 - low)) ** u), 12)
    value = low * (high / low) ** u if low > 0 else high * u
    return round(value) if is_whole else min(high, max(low, _tidy(value)))


def _tidy(x: float) -> float:
    return float(f"{x:.3g}")


@functools.cache
def _sobol(dimensions: int, power: int) -> np.ndarray:
    from scipy.stats import qmc

    # Unscrambled, so that equal spaces get equal points. The first point is a corner.
    return qmc.Sobol(dimensions, scramble=False).random_base2(power)[1:]


def _coarse_to_fine(count: int) -> list[int]:
    """The numbers below `count`, so that the first few already span them."""
    fractions = _sobol(1, (2 * count).bit_length())[:, 0]
    return list(dict.fromkeys(int(u * count) for u in fractions))


def _holds(span: Span, value: Any) -> bool:
    return value in span if isinstance(span, list) else span[0] <= (value or 0) <= span[1]


class Sampler:
    """One contender's settings.

    Args:
        bounded: The names whose span the user gave. No setting leaves those.
        start: The rate to try first. By default, the middle of the span.

    Attributes:
        points: The settings to screen: evenly spaced rates, or Sobol points in a wider space.
        untuned: The defaults as a setting, unless they are out of bounds or among the points.
        ladder: The points' rates in order, and further ones beyond. Empty if the rate is given.
    """

    def __init__(
        self,
        space: Mapping[str, Span],
        trials: int,
        defaults: Mapping[str, Any],
        bounded: Collection[str] = (),
        start: float | None = None,
    ) -> None:
        self.space, self.only_rate = dict(space), list(space) == [RATE]
        self._bounded = [name for name in space if name in bounded]
        self.points = self._points(trials, {x for x in space if type(defaults.get(x)) is int})
        is_within = all(_holds(space[name], defaults.get(name)) for name in self._bounded)
        is_point = {name: defaults.get(name) for name in space} in self.points
        self.untuned: list[Point] = [{}] if is_within and not (is_point and bounded) else []
        self.screened = sorted({point[RATE] for point in self.points if RATE in point})
        self.ladder = self._ladder(trials) if self.screened else []
        self.middle = math.sqrt(min(space[RATE]) * max(space[RATE])) if self.ladder else 1.0
        self.start = start or self.middle

    def _points(self, trials: int, whole: Collection[str]) -> list[Point]:
        space, spans = self.space, self.space.values()
        are_lists = space and all(isinstance(x, list) for x in spans)
        if are_lists and (len(space) == 1 or math.prod(map(len, spans)) <= trials):
            return [dict(zip(space, x, strict=True)) for x in itertools.product(*spans)]
        if self.only_rate:
            units = [[(i + 0.5) / trials] for i in _coarse_to_fine(trials)]
        else:
            units = _sobol(len(space), trials.bit_length())[:trials].tolist() if space else []
        rows = (zip(space, row, strict=True) for row in units)
        drawn = [{k: _place(k, space[k], u, k in whole) for k, u in row} for row in rows]
        return list({tuple(x.values()): x for x in drawn}.values())

    def _ladder(self, trials: int) -> list[float]:
        if RATE in self._bounded:
            return sorted({*self.screened, *self.space[RATE]})
        low, high = self.space[RATE]
        stride = min(4.0, max(1.4, (high / low) ** (1 / min(trials, 12))))
        factors = [stride**rung for rung in range(1, _RUNGS_BEYOND + 1)]
        below = [_tidy(self.screened[0] / x) for x in factors]
        above = [_tidy(self.screened[-1] * x) for x in factors]
        return sorted([*below, *self.screened, *above])

    def at(self, rate: float) -> Point:
        """The defaults at this rate, and one value for whatever else the user has bounded."""
        return {name: self.points[0][name] for name in self._bounded} | {RATE: rate}

    def promising(self, screened: Sequence[tuple[Mapping[str, Any], float]]) -> list[Point]:
        """The three to race, from each point's cost in one run."""
        ordered = sorted(screened, key=lambda x: sorted(x[0].items()))
        points, costs = [dict(x) for x, _ in ordered], np.array([cost for _, cost in ordered])
        if not (self.only_rate and points):
            return [points[i] for i in np.argsort(costs, kind="stable")[:3]]
        # One run is noisy, so smooth over neighbours. Use ranks, or a blow-up would dominate.
        ranks = np.pad((costs[:, None] > costs).sum(1), 1, mode="edge")
        smoothed = np.where(costs < math.inf, ranks[:-2] + 2 * ranks[1:-1] + ranks[2:], math.inf)
        best = int(smoothed.argmin())
        return points[max(0, best - 1) : best + 2]

    def beside(
        self,
        tuned: Mapping[str, Any],
        rate: float,
        downward_only: bool = False,
    ) -> list[Point]:
        """The setting at the next rate down and up. A wide search only goes beyond its edges."""
        if not self.ladder:
            return []
        below = self.ladder[: bisect.bisect_left(self.ladder, rate)][-1:]
        above = [] if downward_only else self.ladder[bisect.bisect_right(self.ladder, rate) :][:1]
        if not (self.only_rate or downward_only):
            below = [x for x in below if x < self.screened[0]]
            above = [x for x in above if x > self.screened[-1]]
        return [{**tuned, RATE: x} for x in below + above]
