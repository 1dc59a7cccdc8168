"""The first stage: walking the likely winners' rates downhill, before anything else.

Under a budget, it does so on short runs first, each with a whole schedule of its own. They find
the rate cheaply, but like it too high and can mislead. So only whole runs are ever ranked.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..records import RATE, Objective, Trial
from .allowance import Allowance, History, Length
from .sampler import Sampler

SEED = 0
_FEWEST_STEPS = 4
# A rate whose cost is within this share of the best may be on a plateau, such as that of chance.
_FLAT = 0.005
# A longer run likes a lower rate.
_CARRY = 0.6

Costs = dict[float | None, float]
"""By rate. A contender whose rate isn't tuned has just the one under None."""


class _Stage(NamedTuple):
    """Runs of one length.

    Attributes:
        fraction: Their length, as a share of a whole fit.
        until: It ends when this share of the budget is spent.
        breadth: How many of the leaders get a first run before any gets a second.
        most: How many contenders take part.
        stride: The least factor from one rate to the next.
    """

    fraction: float
    until: float
    breadth: int
    most: int
    stride: float


STAGES = [
    _Stage(1 / 16, 0.2, 1, 200, 2.5),
    _Stage(1 / 4, 0.45, 2, 4, 1.4),
    _Stage(1, 1.0, 2, 3, 1.4),
]


@dataclass(frozen=True)
class Scouting:
    """`samplers` has the likely winners first. `current` is the user's own contender."""

    samplers: Mapping[str, Sampler]
    objective: Objective
    lengths: Mapping[str, Length]
    allowance: Allowance
    current: str | None

    def next(self, history: History) -> list[tuple[str, Trial]]:
        """Under a budget the one most useful run, and otherwise all that can be told now.

        Empty once the leaders' best rates are found, or nothing more can be paid for.
        """
        starts = {k: x.start for k, x in self.samplers.items() if k != self.current}
        for stage in self._stages():
            costs = {name: self._costs(history, name, stage) for name in starts}
            wishes = dict.fromkeys(self._wishes(history, stage, starts, costs))
            if self.allowance.total == math.inf:
                return [(name, self._trial(name, rate, stage)) for name, rate in wishes]
            for name, rate in wishes:
                if self._can_pay(history, name, stage):
                    return [(name, self._trial(name, rate, stage))]
            starts = _carried(starts, costs)
        # An estimate may be too high, and without a whole run there is no answer.
        last_chance = [] if has_whole_run(history) else list(wishes)[:1]
        return [(name, self._trial(name, rate, STAGES[-1])) for name, rate in last_chance]

    def _stages(self) -> list[_Stage]:
        """Short runs save nothing in a study that will screen every rate anyway."""
        if self.allowance.total == math.inf:
            return STAGES[-1:]
        steps = min(x.steps for x in self.lengths.values())
        return [x for x in STAGES if x.fraction == 1 or x.fraction * steps >= _FEWEST_STEPS]

    def _steps(self, name: str, stage: _Stage) -> int:
        return round(stage.fraction * self.lengths[name].steps)

    def _trial(self, name: str, rate: float | None, stage: _Stage) -> Trial:
        sampler = self.samplers[name]
        tuned = (sampler.untuned or sampler.points)[0] if rate is None else sampler.at(rate)
        if stage.fraction < 1:
            return Trial("short", SEED, tuned, self._steps(name, stage))
        return Trial("tune" if tuned else "default", SEED, tuned)

    def _costs(self, history: History, name: str, stage: _Stage) -> Costs:
        costs: Costs = {}
        for run in history[name]:
            rate = run.trial.tuned.get(RATE)
            is_whole = run.trial.is_whole and run.trial.seed == SEED
            is_its = (
                is_whole if stage.fraction == 1 else run.trial == self._trial(name, rate, stage)
            )
            if is_its and (rate is None) == (not self.samplers[name].ladder):
                costs[rate] = min(costs.get(rate, math.inf), self.objective.cost(run.result))
        return costs

    def _wishes(
        self, history: History, stage: _Stage, starts: dict[str, float], costs: dict[str, Costs]
    ) -> Iterator[tuple[str, float | None]]:
        """The most useful run first."""
        names = list(starts)[: stage.most]
        for place, name in enumerate(names):
            if place >= stage.breadth:
                yield from self._walks(stage, costs)
            if not costs[name]:
                yield name, self._first_rate(name, stage, starts, costs)
            if stage.fraction == 1 and self.current and self._awaits_current(history):
                yield self.current, None
        yield from self._walks(stage, costs)

    def _awaits_current(self, history: History) -> bool:
        own = history[self.current] if self.current and self.current in self.samplers else None
        return own is not None and not any(run.trial.is_whole for run in own)

    def _rates(self, name: str) -> list[float]:
        """Without a budget, it keeps to those that would be screened anyway."""
        sampler = self.samplers[name]
        return sampler.screened if self.allowance.total == math.inf else sampler.ladder

    def _first_rate(
        self, name: str, stage: _Stage, starts: dict[str, float], costs: dict[str, Costs]
    ) -> float | None:
        """In the first stage, it lies as far from the middle as the leader's best rate does."""
        wanted = starts[name]
        if stage is self._stages()[0]:
            for leader in _ranked(costs)[:1]:
                if rate := _best(costs[leader]):
                    wanted = rate / self.samplers[leader].middle * self.samplers[name].middle
        return min(self._rates(name), key=lambda x: abs(math.log(x / wanted)), default=None)

    def _walks(self, stage: _Stage, costs: dict[str, Costs]) -> Iterator[tuple[str, float]]:
        for name in _ranked(costs):
            if (rate := _downhill(self._rates(name), costs[name], stage.stride)) is not None:
                yield name, rate

    def _can_pay(self, history: History, name: str, stage: _Stage) -> bool:
        """A short run must leave enough for a whole one, and any for the user's own."""

        def cost(name: str, stage: _Stage = STAGES[-1]) -> float:
            return self.allowance.cost(history, name, self._steps(name, stage), self.lengths[name])

        total, own = self.allowance.total, self.current
        kept = cost(own) if own and own != name and self._awaits_current(history) else 0.0
        if stage.fraction < 1:
            kept = max(kept + cost(name), (1 - stage.until) * total)
        return cost(name, stage) + kept <= self.allowance.left(history, self.lengths) + 1e-9


def has_whole_run(history: History) -> bool:
    return any(run.trial.is_whole for runs in history.values() for run in runs)


def _best(costs: Costs) -> float | None:
    return min(costs, key=lambda rate: (costs[rate], rate or 0))


def _ranked(costs: Mapping[str, Costs]) -> list[str]:
    """Those that have run, best first."""
    return sorted(filter(costs.get, costs), key=lambda name: min(costs[name].values()))


def _carried(starts: dict[str, float], costs: dict[str, Costs]) -> dict[str, float]:
    """The next stage's first rates, in the order in which to try the contenders."""
    found = {name: (_best(costs[name]) or 1.0) * _CARRY for name in _ranked(costs)}
    return found | {name: rate for name, rate in starts.items() if name not in found}


def _downhill(ladder: Sequence[float], costs: Costs, stride: float) -> float | None:
    """The next rate to try, or None if the best has a worse one on either side."""
    if (best := _best(costs)) is None:
        return None
    lowest, highest = min(filter(None, costs)), max(filter(None, costs))
    if not costs[lowest] > costs[best] + _FLAT * abs(costs[best]):
        below = [x for x in ladder if x < lowest]
        if below:
            return max((x for x in below if x <= lowest / stride), default=below[0])
    above = [x for x in ladder if x > best]
    if best == highest and above and costs[best] < math.inf:
        return min((x for x in above if x >= best * stride), default=above[-1])
    return None
