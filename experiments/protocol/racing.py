"""The protocol: screen each contender's settings once, then race the best on shared replicates.

After Birattari et al., "A racing algorithm for configuring metaheuristics" (2002).
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..analysis.race import LOOKS, Race, settings_of
from ..records import Objective, Run, Trial
from .sampler import Point, Sampler

SCREENING_SEED = 0
# About how many runs a contender's race takes, for a first guess at the time.
_USUAL_RUNS = 70

History = Mapping[str, Sequence[Run]]
Wave = list[tuple[str, Trial]]


class Round(NamedTuple):
    """What to run before asking again.

    Attributes:
        waves: Each must end before the next begins, so that a study can be cut short at any time
            and still be fair.
        later: A guess at how many runs will follow.
    """

    waves: list[Wave]
    later: int = 0
    leader: str | None = None


class _Wish(NamedTuple):
    """A setting, the replicates that it has, and those that it should have."""

    contender: str
    tuned: Point
    has: int
    needs: int


@dataclass(frozen=True)
class Racing:
    """The protocol. It keeps no state, so a study resumes from its stored runs alone.

    Attributes:
        samplers: By contender.
        seeds: The replicates for every contender. Without it, each gets as many as it needs.
        current: The user's own contender, which keeps up with the leader for a precise gain.
    """

    samplers: Mapping[str, Sampler]
    objective: Objective
    seeds: int | None = None
    current: str | None = None

    def ask(self, history: History) -> Round:
        """The next round, given all runs so far. A round without waves ends the study."""
        runs = {k: history[k] for k in self.samplers if not any(x.result.error for x in history[k])}
        if not all(runs.values()):
            return Round(
                self._screening(), len(runs) * (3 * self.seeds if self.seeds else _USUAL_RUNS)
            )
        settings = {name: settings_of(own, self.objective) for name, own in runs.items()}
        if not all(settings.values()):
            wishes = [self._new(k, x) for k, own in runs.items() for x in self._candidates(k, own)]
            return Round(_waves(wishes), len(runs) * (self.seeds or _USUAL_RUNS // 2))
        race = Race(settings, 1 if self.seeds else len(LOOKS))
        verdicts = {name: race.verdict(name) for name in settings}
        going = [name for name in settings if self.seeds or _goes_on(race, name, verdicts[name])]
        level = max((race.best[name].replicates for name in going), default=0)
        is_open = (
            bool(self.seeds)
            or len(going) > 1
            or (level < LOOKS[-2] and any(race.contending(x)[1:] for x in going))
        )
        if self.current in verdicts and verdicts[self.current] != "diverged":
            going = list(dict.fromkeys([*going, self.current]))
        wishes = self._neighbours(race) + self._advances(race, going, level)
        if is_open and not wishes:
            wishes = self._advances(race, going, self._next_look(level))
        left = (self.seeds or LOOKS[-1]) - max([level, *(x.needs for x in wishes)])
        leader = next((name for name, x in verdicts.items() if x == "best"), None)
        return Round(_waves(wishes), left * len(going) * 2 // 3, leader)

    def _screening(self) -> list[Wave]:
        """Every contender's defaults, then every contender's first point, and so on."""
        queues = [
            [(name, Trial("default", SCREENING_SEED, {}))]
            + [(name, Trial("tune", SCREENING_SEED, point)) for point in sampler.points]
            for name, sampler in self.samplers.items()
        ]
        return [[x for x in wave if x] for wave in itertools.zip_longest(*queues)]

    def _candidates(self, name: str, runs: Sequence[Run]) -> list[Point]:
        tuned = [(x.trial.tuned, self.objective.cost(x.result)) for x in runs if x.trial.tuned]
        return [{}, *self.samplers[name].promising(tuned)]

    def _next_look(self, replicates: int) -> int:
        last = self.seeds or LOOKS[-1]
        return min(last, max(LOOKS[0], 2 * replicates))

    def _new(self, name: str, tuned: Point) -> _Wish:
        return _Wish(name, tuned, 0, self._next_look(0))

    def _neighbours(self, race: Race) -> list[_Wish]:
        """The rates beside each contender's best, unless they have raced."""
        wishes = []
        for name, best in race.best.items():
            raced, sampler = [x.tuned for x in race.settings[name]], self.samplers[name]
            if best.has_diverged:
                # Every setting diverged, so try a rate below the lowest.
                lowest = min(race.settings[name], key=lambda x: x.rate if sampler.ladder else 0)
                points = sampler.beside(lowest.tuned, lowest.rate, downward_only=True)
            else:
                points = sampler.beside(best.tuned, best.rate)
            wishes += [self._new(name, point) for point in points if point not in raced]
        return wishes

    def _advances(self, race: Race, going: list[str], level: int) -> list[_Wish]:
        """The next look, for each setting that is still contending and has fewer replicates."""
        levels = {k: level if k in going else best.replicates for k, best in race.best.items()}
        return [
            _Wish(name, dict(x.tuned), x.replicates, self._next_look(x.replicates))
            for name in race.settings
            for x in race.contending(name)
            if x.replicates < levels[name]
        ]


def _goes_on(race: Race, name: str, verdict: str) -> bool:
    """The last look costs as much as all before it, so it is only for those that it may decide."""
    if verdict != "undecided":
        return verdict == "best"
    if race.best[name].replicates < LOOKS[-2] or race.may_be_decided(name):
        return True
    return any(x.is_ahead_of(race.leader or x) for x in race.contending(name))


def _waves(wishes: list[_Wish]) -> list[Wave]:
    """Group the wanted trials into one wave for each replicate."""
    seeds = sorted({seed for x in wishes for seed in range(x.has + 1, x.needs + 1)})
    return [
        [(x.contender, Trial("race", seed, x.tuned)) for x in wishes if x.has < seed <= x.needs]
        for seed in seeds
    ]
