"""Fitting a problem's simpler models, on as many replicates as its size and the time allow."""

import time

from ..analysis.baselines import SCOUTED, Scores
from ..problems.problem import Problem

_MOST, _LEAST, _ROWS_IN_ALL = 16, 4, 200_000


class Baselines:
    """Their scores so far, by model and metric.

    Args:
        known: The scores that an earlier study on the same inputs found.
    """

    def __init__(self, problem: Problem, known: Scores) -> None:
        self._problem, self._seconds = problem, 0.0
        self.scores = {name: {k: list(x) for k, x in own.items()} for name, own in known.items()}

    def extend(self, replicates: int, deadline: float) -> None:
        """None is begun that would end after the `deadline`, on the clock of `time.monotonic`.

        Without replicates, they are scored on the split that the study has scouted on.
        """
        prefix = "" if replicates else SCOUTED
        done = min((len(x.get(f"{prefix}val_loss", ())) for x in self.scores.values()), default=0)
        most = max(_LEAST, min(_MOST, _ROWS_IN_ALL // self._problem.train.examples))
        for seed in range(done + 1, min(replicates, most) + 1) if replicates else range(done, 1):
            start = time.monotonic()
            if start + self._seconds > deadline:
                return
            for name, own in self._problem.baselines(seed).items():
                for metric, value in own.items():
                    # All scores must fit into one of MLflow's tags.
                    rounded = float(f"{value:.6g}")
                    self.scores.setdefault(name, {}).setdefault(prefix + metric, []).append(rounded)
            self._seconds = time.monotonic() - start
