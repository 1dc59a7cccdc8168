"""The protocol: tune on one seed, then run the choice and the defaults on seeds that all share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..records import Run, Trial
from .sampler import Sampler, best

TUNING_SEED = 0


@dataclass(frozen=True)
class TuneThenConfirm:
    samplers: Mapping[str, Sampler]
    """By contender."""
    seeds: int

    def ask(self, history: Mapping[str, Sequence[Run]]) -> dict[str, Trial]:
        """The next trial of each contender that needs one, given the runs of all of them."""
        wanted = {name: self._next(x, history[name]) for name, x in self.samplers.items()}
        return {name: trial for name, trial in wanted.items() if trial}

    def budget(self, contender: str) -> int:
        return self.samplers[contender].trials + 2 * self.seeds

    def _next(self, sampler: Sampler, runs: Sequence[Run]) -> Trial | None:
        confirmed = len(runs) - sampler.trials
        if confirmed == 2 * self.seeds or (runs and runs[-1].result.error):
            return None
        if confirmed < 0:
            return Trial("tune", TUNING_SEED, sampler.propose(runs))
        if confirmed < self.seeds:
            return Trial("final", confirmed + 1, best(runs[: sampler.trials]))
        return Trial("default", confirmed - self.seeds + 1, {})
