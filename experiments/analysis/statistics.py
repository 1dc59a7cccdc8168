"""Whether one contender is worse than another, from losses on shared seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

ERROR_RATE = 0.05
SMALLEST_GAP = 0.01
ENOUGH_SEEDS = 3


@dataclass(frozen=True)
class Gap:
    """How much higher a loss is than the best's, as a fraction of it, with its interval."""

    estimate: float
    low: float
    high: float

    @property
    def is_worse(self) -> bool:
        return self.low > 0 and self.estimate > SMALLEST_GAP


def gap(losses: Sequence[float], best: Sequence[float], contenders: int) -> Gap:
    """A paired t interval, on log losses where all are positive.

    The best is picked after seeing the data, so any pair could have been the one tested. The error
    rate is therefore divided among all pairs (Bonferroni), not only among those that are shown.
    """
    ours, theirs = np.asarray(losses), np.asarray(best)
    on_logs = bool(np.all(ours > 0) and np.all(theirs > 0))
    if on_logs:
        differences = np.log(ours) - np.log(theirs)
    else:
        differences = (ours - theirs) / (abs(theirs.mean()) or np.abs(ours).mean() or 1.0)
    seeds, pairs = len(differences), max(1, math.comb(contenders, 2))
    margin = math.inf
    if seeds > 1:
        quantile = stdtrit(seeds - 1, 1 - ERROR_RATE / pairs / 2)
        margin = quantile * differences.std(ddof=1) / math.sqrt(seeds)
    ends = differences.mean() + np.array([0, -margin, margin])
    with np.errstate(over="ignore"):
        return Gap(*map(float, np.expm1(ends) if on_logs else ends))


def judge(losses: Sequence[Sequence[float]]) -> list[tuple[str, Gap | None]]:
    """Each contender's verdict and gap. A seed that diverged has an infinite loss."""
    means = [float(np.mean(x)) for x in losses]
    best = int(np.argmin(means)) if means else 0
    verdicts: list[tuple[str, Gap | None]] = []
    for i, mean in enumerate(means):
        if not math.isfinite(mean):
            verdicts.append(("diverged", None))
        elif i == best:
            verdicts.append(("best", None))
        else:
            found = gap(losses[i], losses[best], len(losses))
            verdicts.append(("worse" if found.is_worse else "tied", found))
    return verdicts


def edge(rates: Sequence[float], scores: Sequence[float]) -> str | None:
    """Which end of the rates that were tried the best lies within 5% of, if either."""
    if len(set(rates)) < 2:
        return None
    if min(scores) == math.inf:
        return "low"
    logs = np.log(rates)
    position = (logs[np.argmin(scores)] - logs.min()) / np.ptp(logs)
    return "low" if position < 0.05 else "high" if position > 0.95 else None
