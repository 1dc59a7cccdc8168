"""Where a race stands: each contender's best setting, the leader, and who is shown to be behind.

It is worked out anew from the runs each time. So a setting that was dropped against one leader
comes back if it isn't behind the next.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..records import RATE, Objective, Run
from . import statistics
from .statistics import Gap

MARGIN = 0.03
LOOKS = (4, 8, 16, 32, 64)
_WORTH_FINDING = 0.01

Verdict = Literal["best", "tied", "undecided", "worse", "diverged"]


@dataclass(eq=False)
class Setting:
    """One choice of a contender's hyperparameters, with its runs on the replicates from 1 on."""

    tuned: Mapping[str, Any]
    runs: list[Run]
    costs: list[float]

    @property
    def replicates(self) -> int:
        return len(self.runs)

    @property
    def has_diverged(self) -> bool:
        return math.inf in self.costs

    @property
    def rate(self) -> Any:
        return self.tuned.get(RATE, self.runs[0].result.hyperparameters.get(RATE))

    def is_ahead_of(self, other: "Setting") -> bool:
        shared = min(self.replicates, other.replicates)
        return math.fsum(self.costs[:shared]) < math.fsum(other.costs[:shared])


def settings_of(
    runs: Iterable[Run], objective: Objective, up_to: float = math.inf
) -> list[Setting]:
    """One contender's settings, in a fixed order, with its defaults first."""
    by_seed: dict[Any, dict[int, Run]] = {}
    for run in runs:
        if 0 < run.trial.seed <= up_to:
            by_seed.setdefault(tuple(sorted(run.trial.tuned.items())), {})[run.trial.seed] = run
    settings = []
    for tuned, found in sorted(by_seed.items()):
        own: list[Run] = []
        while len(own) + 1 in found:
            own.append(found[len(own) + 1])
        if own:
            settings.append(Setting(dict(tuned), own, [objective.cost(x.result) for x in own]))
    return settings


def _first(settings: Iterable[Setting]) -> Setting:
    """Of those with the most replicates, since only they have met the same splits."""
    return min(settings, key=lambda x: (x.has_diverged, -x.replicates, math.fsum(x.costs)))


class Race:
    """The contenders' best settings, and the verdict on each.

    Args:
        settings: The settings of each contender that has any.
        looks: How often the contenders are compared. The error rate is divided among the looks, and
            among the leader's rivals.
    """

    def __init__(self, settings: Mapping[str, Sequence[Setting]], looks: int) -> None:
        self.settings = settings
        self.best = {name: _first(own) for name, own in settings.items()}
        finite = [x for x in self.best.values() if not x.has_diverged]
        self.leader = _first(finite) if finite else None
        # A verdict rests on one end of an interval, so each end has the whole error rate.
        self._error_rate = 2 * statistics.ERROR_RATE / looks / max(1, len(settings) - 1)

    def gap(self, setting: Setting, other: Setting) -> Gap:
        shared = min(setting.replicates, other.replicates)
        reach = statistics.quantile(shared, self._error_rate)
        return statistics.gap(setting.costs, other.costs, reach)

    def contending(self, name: str) -> list[Setting]:
        """A contender's best setting, and any other that may be better in a way that matters."""
        best, leader = self.best[name], self.leader
        if best.has_diverged or leader is None:
            return [best]
        behind = self.gap(best, leader)

        def matters(setting: Setting) -> bool:
            if setting.is_ahead_of(best) or setting.is_ahead_of(leader):
                return True
            if behind.low > MARGIN:
                # The contender is about to be called worse, and tuning luck must not be the cause.
                at_best = self.gap(setting, best).low
                return (1 + behind.estimate) * (1 + at_best) < 1 + MARGIN
            return statistics.gap(setting.costs, best.costs, 1).low < -_WORTH_FINDING

        others = (x for x in self.settings[name] if x is not best and not x.has_diverged)
        return [best, *filter(matters, others)]

    def may_be_decided(self, name: str) -> bool:
        """Whether a gap that stays as it is would be decided after twice as many replicates."""
        gap = self.gap(self.best[name], self.leader or self.best[name])
        low, high = (
            gap.estimate + (end - gap.estimate) / math.sqrt(2) for end in (gap.low, gap.high)
        )
        return low > MARGIN or high < MARGIN

    def verdict(self, name: str) -> Verdict:
        best, leader = self.best[name], self.leader
        if best.has_diverged or leader is None:
            return "diverged"
        if best is leader:
            return "best"
        own = self.contending(name)
        if any(x.is_ahead_of(leader) for x in own):
            return "undecided"
        if self.gap(best, leader).high < MARGIN:
            return "tied"
        # Every setting must be behind, which keeps the luck of tuning out of the verdict.
        return "worse" if all(self.gap(x, leader).low > MARGIN for x in own) else "undecided"
