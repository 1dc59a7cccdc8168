"""From a comparison's runs to its ranking."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..records import Entry, Run, Study
from . import statistics

GOOD_WITHIN = 0.25


@dataclass
class Standing:
    """One contender's runs, and how it fared."""

    entry: Entry
    tuning: list[Run]
    finals: list[Run]
    defaults: list[Run]
    verdict: str = ""
    gap: statistics.Gap | None = None

    @property
    def losses(self) -> list[float]:
        return [run.result.score for run in self.finals]

    @property
    def diverged(self) -> int:
        return sum(run.result.diverged for run in self.finals)

    def mean(self, name: str) -> float:
        """Over all final seeds, so NaN if one diverged."""
        return float(np.mean([run.result.last(name) for run in self.finals]))

    def curves(self, name: str) -> np.ndarray:
        """Seeds by epochs; NaN from where a seed diverged."""
        rows = [run.result.curves[name] for run in self.finals]
        return np.array([[*row, *[math.nan] * (max(map(len, rows)) - len(row))] for row in rows])

    @functools.cached_property
    def rates(self) -> tuple[list[float], list[float]]:
        """The rates that tuning tried, in order, and their losses."""
        runs = [run for run in self.tuning if "learning_rate" in run.trial.tuned]
        tried = sorted((run.trial.tuned["learning_rate"], run.result.score) for run in runs)
        return [rate for rate, _ in tried], [loss for _, loss in tried]

    @property
    def good_rates(self) -> list[float] | None:
        """The lowest and the highest rate that came near this contender's best tuning loss."""
        best = min(self.rates[1], default=math.inf)
        good = [
            r for r, loss in zip(*self.rates, strict=True) if loss <= best + GOOD_WITHIN * abs(best)
        ]
        return [good[0], good[-1]] if math.isfinite(best) else None

    def cost_to(self, target: float, unit: str) -> float:
        """At the first epoch whose mean validation loss is at the target; NaN if there is none."""
        reached = np.flatnonzero(self.curves("val_loss").mean(0) <= target)
        return float(np.median(self.curves(unit)[:, reached[0]])) if len(reached) else math.nan


def _standing(runs: list[Run], seeds: int) -> Standing | None:
    """None if the contender lacks final runs."""
    good = sorted((run for run in runs if not run.result.error), key=lambda run: run.trial.seed)
    tuning, finals, defaults = (
        [r for r in good if r.trial.phase == x] for x in ("tune", "final", "default")
    )
    # Two studies at once may round differently, and so choose different settings.
    choices = [[run for run in finals if run.trial.tuned == first.trial.tuned] for first in finals]
    complete = next((choice for choice in choices if len(choice) == seeds), None)
    return (complete and Standing(runs[0].entry, tuning, complete, defaults)) or None


class Leaderboard:
    """The standings, best first. `incomplete` names the contenders that lack final runs."""

    def __init__(self, study: Study, runs: list[Run]) -> None:
        self.study = study
        self.standings: list[Standing] = []
        self.incomplete: list[str] = []
        for key in study.contenders:
            own = [run for run in runs if run.entry.key == key]
            if standing := _standing(own, study.seeds):
                self.standings.append(standing)
            elif own:
                self.incomplete.append(own[0].entry.name)
        judged = statistics.judge([standing.losses for standing in self.standings])
        for standing, (verdict, gap) in zip(self.standings, judged, strict=True):
            standing.verdict, standing.gap = verdict, gap
        self.standings.sort(key=lambda x: (x.diverged, float(np.mean(x.losses))))

    @property
    def best(self) -> Standing | None:
        return next((x for x in self.standings if x.verdict == "best"), None)

    @property
    def target_loss(self) -> float:
        """The median contender's final validation loss."""
        losses = [x.curves("val_loss").mean(0)[-1] for x in self.standings if not x.diverged]
        return float(losses[len(losses) // 2]) if losses else math.nan

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        target = self.target_loss
        return [self._row(standing, target) for standing in self.standings]

    def _row(self, x: Standing, target: float) -> dict[str, Any]:
        first, metric = x.finals[0], self.study.metric
        metrics = [f"val_{metric}", f"test_{metric}"] if metric else []
        untuned = [run.result.last("val_loss") for run in x.defaults]
        return {
            "contender": x.entry.name,
            "optimizer": x.entry.optimizer,
            "batch_size": x.entry.batch_size,
            "schedule": x.entry.schedule,
            "verdict": x.verdict,
            "val_loss": x.mean("val_loss"),
            "gap": x.gap.estimate if x.gap else math.nan,
            "gap_low": x.gap.low if x.gap else math.nan,
            "gap_high": x.gap.high if x.gap else math.nan,
            "test_loss": x.mean("test_loss"),
            **{name: x.mean(name) for name in metrics},
            "diverged": x.diverged,
            "default_val_loss": float(np.mean(untuned or [math.nan])),
            "default_diverged": sum(run.result.diverged for run in x.defaults),
            "updates_to_target": x.cost_to(target, "updates"),
            "examples_to_target": x.cost_to(target, "examples"),
            "seconds_to_target": x.cost_to(target, "train_seconds"),
            "good_rates": x.good_rates,
            "edge": statistics.edge(*x.rates),
            "tuned": dict(first.trial.tuned),
            "hyperparameters": {
                k: v for k, v in first.result.hyperparameters.items() if v not in (None, "inf")
            },
            "code": first.code,
        }
