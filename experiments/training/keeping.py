"""The weights of a study's best runs, so that a costly winner needn't be trained again."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras import ops

from ..records import Objective, Result, Trial

COSTLY_SECONDS = 2.0


class _Kept(NamedTuple):
    contender: str
    trial: Trial
    cost: float
    values: list[Any]


class Keeper:
    """Holds the best run of the screening and of the first replicate, since a winner has either.

    Args:
        from_seconds: A run that trains for less is cheaper to repeat than to hold.
    """

    def __init__(self, objective: Objective, from_seconds: float | None = None) -> None:
        self._objective = objective
        self._from_seconds = COSTLY_SECONDS if from_seconds is None else from_seconds
        self._by_seed: dict[int, _Kept] = {}

    def offer(self, contender: str, trial: Trial, result: Result, variables: Sequence[Any]) -> None:
        kept, cost = self._by_seed.get(trial.seed), self._objective.cost(result)
        is_wanted = (
            trial.is_whole and trial.seed <= 1 and result.train_seconds >= self._from_seconds
        )
        if is_wanted and cost < (kept.cost if kept else math.inf):
            # On the host, where they take no memory from training.
            values = [ops.convert_to_numpy(v).copy() for v in variables]
            self._by_seed[trial.seed] = _Kept(contender, trial, cost, values)

    def holds(self, contender: str, trial: Trial) -> bool:
        kept = self._by_seed.get(trial.seed)
        return kept is not None and (kept.contender, kept.trial.tuned) == (contender, trial.tuned)

    def values(self, trial: Trial) -> list[Any]:
        return self._by_seed[trial.seed].values
