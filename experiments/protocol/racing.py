"""The protocol: scout for a good setting, screen all once, and race the best on shared replicates.

The race follows Birattari et al., "A racing algorithm for configuring metaheuristics" (2002).
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..analysis.race import LOOKS, Race, settings_of
from ..errors import OutOfTimeError
from ..records import RATE, Objective, Run, Trial
from .allowance import Allowance, Fits, History, Length
from .sampler import Point, Sampler
from .scouting import SEED, Scouting, has_whole_run

# About how many runs a contender's race takes, for a first guess at the time.
_USUAL_RUNS = 70
# How many settings each contender screens before the results steer the rest.
_AT_A_TIME = 5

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
        samplers: By contender, with the likely winners first.
        seeds: The replicates for every contender. Without it, each gets as many as it needs.
        current: The user's own contender, which keeps up with the leader for a precise gain.
        allowance: What the study may spend. A limited one needs each contender's `lengths`.
    """

    samplers: Mapping[str, Sampler]
    objective: Objective
    seeds: int | None = None
    current: str | None = None
    allowance: Allowance = field(default_factory=Fits)
    lengths: Mapping[str, Length] = field(default_factory=dict)

    @property
    def expected_runs(self) -> int:
        """A guess at how many a study without a budget makes."""
        screened = sum(len(x.untuned) + len(x.points) for x in self.samplers.values() if x.points)
        return screened + self._runs_to_race(len(self.samplers))

    def _runs_to_race(self, contenders: int) -> int:
        return contenders * (3 * self.seeds if self.seeds else _USUAL_RUNS)

    def ask(self, history: History) -> Round:
        """The next round, given all runs so far. A round without waves ends the study.

        Raises:
            OutOfTimeError: If the allowance can't pay for another run.
        """
        working = [k for k in self.samplers if not any(x.result.error for x in history[k])]
        runs = {name: [x for x in history[name] if x.trial.is_whole] for name in working}
        asked = self._screen(history, runs) or self._race(runs)
        if self.allowance.total == math.inf or not (asked.waves and has_whole_run(history)):
            return asked
        if waves := self._affordable(asked.waves, history):
            return asked._replace(waves=waves)
        raise OutOfTimeError

    def _affordable(self, waves: list[Wave], history: History) -> list[Wave]:
        """Those that a number of fits pays for. Time isn't paid in advance, as workers overlap."""
        left, kept = self.allowance.left(history, self.lengths), [Wave() for _ in waves]
        for wave, paid in zip(waves, kept, strict=True):
            for name, trial in wave:
                length = self.lengths[name]
                cost = self.allowance.cost(history, name, trial.steps or length.steps, length)
                if cost <= left + 1e-9:
                    paid.append((name, trial))
                    left -= cost if isinstance(self.allowance, Fits) else 0
        return [wave for wave in kept if wave]

    def _screen(self, history: History, runs: History) -> Round | None:
        """None once every contender has been screened."""
        is_racing = any(x.trial.seed != SEED for own in runs.values() for x in own)
        if is_racing or not any(self.samplers[name].points for name in runs):
            return None
        queues = {name: self._unscreened(name, own) for name, own in runs.items()}
        later = sum(map(len, queues.values())) + self._runs_to_race(len(runs))
        scouts = {k: self.samplers[k] for k in runs if queues[k] or runs[k]}
        if self.allowance.total == math.inf:
            # Their first points would be among the runs that follow.
            scouts = {k: x for k, x in scouts.items() if x.only_rate or not x.points}
        scouting = Scouting(scouts, self.objective, self.lengths, self.allowance, self.current)
        best = {k: self._best_cost(own) for k, own in runs.items()}
        leader = min(filter(runs.get, runs), key=best.__getitem__, default=None)
        if scouted := scouting.next(history):
            waves = [[(name, self._with_aim(trial, runs[name]))] for name, trial in scouted]
            return Round(waves, later - len(waves), leader)
        # The leaders first, in case the budget ends here.
        order = sorted(queues, key=best.__getitem__)
        parts = [[(k, self._with_aim(x, runs[k])) for x in queues[k][:_AT_A_TIME]] for k in order]
        waves = [[x for x in wave if x] for wave in itertools.zip_longest(*parts)]
        return Round(waves, later - sum(map(len, waves)), leader) if waves else None

    def _best_cost(self, runs: Sequence[Run]) -> float:
        return min((self.objective.cost(run.result) for run in runs), default=math.inf)

    def _with_aim(self, trial: Trial, runs: Sequence[Run]) -> Trial:
        """A tuning run may stop if it is hopelessly behind its contender's best."""
        best = self._best_cost(runs)
        has_aim = trial.phase == "tune" and self.objective.metric == "loss" and best < math.inf
        return dataclasses.replace(trial, to_beat=best) if has_aim else trial

    def _unscreened(self, name: str, runs: Sequence[Run]) -> list[Trial]:
        """Its defaults and its points, without rates above two that have collapsed."""
        sampler, done = self.samplers[name], [run.trial.tuned for run in runs]
        if not sampler.points and self.seeds == 1 and self.allowance.total == math.inf:
            return []  # Its one replicate is all that it needs.
        ceiling = self._ceiling(runs) if sampler.only_rate else math.inf
        wanted = [x for x in (*sampler.untuned, *sampler.points) if x.get(RATE, 0) < ceiling]
        return [Trial("tune" if x else "default", SEED, x) for x in wanted if x not in done]

    def _ceiling(self, runs: Sequence[Run]) -> float:
        """The second rate above the best one whose score is twice as bad."""
        tried = sorted(
            (self.objective.cost(x.result), x.trial.tuned[RATE]) for x in runs if x.trial.tuned
        )
        best, best_rate = tried[0] if tried else (math.inf, 0.0)
        bad = 2 * best if best > 0 else best / 2
        collapsed = sorted(rate for cost, rate in tried if rate > best_rate and cost >= bad)
        return collapsed[1] if len(collapsed) > 1 else math.inf

    def _race(self, runs: History) -> Round:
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

    def _candidates(self, name: str, runs: Sequence[Run]) -> list[Point]:
        tuned = [(x.trial.tuned, self.objective.cost(x.result)) for x in runs if x.trial.tuned]
        return [*self.samplers[name].untuned, *self.samplers[name].promising(tuned)]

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
