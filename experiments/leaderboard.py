"""From a comparison's runs to its ranking and verdict. It reads results, and never trains."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from . import statistics
from .errors import KoptError
from .trials import Entry, Run, Study, edge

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
        tried = sorted(
            (run.trial.settings["learning_rate"], run.result.score)
            for run in self.tuning
            if "learning_rate" in run.trial.settings
        )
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

    @property
    def paste_line(self) -> str:
        return f"model.compile(optimizer={self.finals[0].code})"


def _standing(runs: list[Run], seeds: int) -> Standing | None:
    """None if the contender lacks final runs."""
    good = sorted((run for run in runs if not run.result.error), key=lambda run: run.trial.seed)
    tuning, finals, defaults = (
        [r for r in good if r.trial.phase == x] for x in ("tune", "final", "default")
    )
    # Two studies at once may round differently, and so choose different settings.
    choices = [
        [run for run in finals if run.trial.settings == first.trial.settings] for first in finals
    ]
    complete = next((choice for choice in choices if len(choice) == seeds), None)
    return (complete and Standing(runs[0].entry, tuning, complete, defaults)) or None


class Comparison:
    """The outcome of `compare`.

    Attributes:
        leaderboard: A DataFrame with a row for each contender, best first.
        errors: The message of each contender that raised an exception.
        report: The path of the HTML report.
    """

    def __init__(
        self, study: Study, runs: list[Run], makers: Mapping[str, Callable[..., Any]] | None = None
    ) -> None:
        self.study, self._makers = study, makers or {}
        self.report: Path | None = None
        self.errors = {run.entry.name: run.result.error for run in runs if run.result.error}
        self.side_by_side = any("timing" in run.result.facts for run in runs)
        self.standings: list[Standing] = []
        for key in study.contenders:
            own = [run for run in runs if run.entry.key == key]
            if standing := _standing(own, study.seeds):
                self.standings.append(standing)
            elif own:
                self.errors.setdefault(
                    own[0].entry.name, "Some of its final runs are missing from the store."
                )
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

    def best_optimizer(self) -> Any:
        """A new optimizer with the winner's settings, and its schedule for the study's length."""
        if self.best is None:
            raise KoptError("No contender finished all its seeds, so there is no best optimizer.")
        return self._makers[self.best.entry.name](self.best.finals[0].trial.settings)

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        target = self.target_loss
        return [self._row(standing, target) for standing in self.standings]

    def _row(self, x: Standing, target: float) -> dict[str, Any]:
        first, metric = x.finals[0], self.study.metric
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
            **(
                {f"{s}_{metric}": x.mean(f"{s}_{metric}") for s in ("val", "test")}
                if metric
                else {}
            ),
            "diverged": x.diverged,
            "default_val_loss": float(
                np.mean([r.result.last("val_loss") for r in x.defaults] or [math.nan])
            ),
            "default_diverged": sum(run.result.diverged for run in x.defaults),
            "updates_to_target": x.cost_to(target, "updates"),
            "examples_to_target": x.cost_to(target, "examples"),
            "seconds_to_target": x.cost_to(target, "train_seconds"),
            "good_rates": x.good_rates,
            "edge": edge(*x.rates),
            "tuned": dict(first.trial.settings),
            "hyperparameters": {
                k: v for k, v in first.result.hyperparameters.items() if v not in (None, "inf")
            },
            "code": first.code,
        }

    @property
    def leaderboard(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows)

    @property
    def verdict(self) -> str:
        """The outcome in a sentence."""
        if self.best is None:
            return "No contender finished all its seeds without diverging."
        name, seeds = self.best.entry.name, self.study.seeds
        tied = [x.entry.name for x in self.standings if x.verdict == "tied"]
        loss = f"{self.best.mean('val_loss'):.4g}"
        lead = f"{name} has the lowest validation loss ({loss})"
        if len(self.standings) == 1:
            alone = "the only contender" + " to finish" * bool(self.errors)
            return f"{name}, {alone}, reached a validation loss of {loss}."
        if not tied:
            return f"{lead}, and every other contender is worse."
        others = listed(tied) if len(tied) <= 4 else f"{len(tied)} others"
        if seeds < statistics.ENOUGH_SEEDS:
            few = "one seed is" if seeds == 1 else "two seeds are"
            return f"{lead}, but {few} too few to tell it from {others}."
        return f"{lead}, but {seeds} seeds can't tell it from {others}."

    @property
    def caveats(self) -> list[str]:
        notes = [
            f"{row['contender']}: the best rate is the {row['edge']}est that was tried, "
            "so a better one may lie beyond."
            for row in self.rows
            if row["edge"] and row["verdict"] != "diverged"
        ]
        notes += [
            f"{row['contender']}: its defaults did better than the tuned choice, "
            "which was lucky on the tuning seed."
            for row in self.rows
            if row["default_val_loss"]
            < row["val_loss"] - statistics.SMALLEST_GAP * abs(row["val_loss"])
        ]
        overfit = [
            x.entry.name
            for x in self.standings[:1]
            if not x.diverged and _has_risen(x.curves("val_loss").mean(0))
        ]
        notes += [
            f"{name}: validation loss was over 10% lower in an earlier epoch. Try fewer epochs."
            for name in overfit
        ]
        if any(x.verdict == "tied" and x.gap and x.gap.estimate > 0.1 for x in self.standings):
            notes.append(
                "Tied means not shown to be worse. "
                "More seeds, fewer contenders or a decaying schedule narrow the intervals."
            )
        if self.side_by_side:
            notes.append("Seconds were measured with trials running side by side.")
        return notes

    @property
    def paste_line(self) -> str | None:
        if self.best is None:
            return None
        size = self.best.entry.batch_size
        batch = {"full": "batch_size=len(x), ", "stream": ""}.get(str(size), f"batch_size={size}, ")
        return f"{self.best.paste_line}  # fit with {batch}epochs={self.study.epochs}"

    def to_json(self) -> dict[str, Any]:
        """Strict JSON: what isn't a finite number is null."""
        return finite_or_none(
            {
                "problem": self.study.problem,
                "study": self.study.key,
                "verdict": self.verdict,
                "use": self.paste_line,
                "target_loss": self.target_loss,
                "caveats": self.caveats,
                "errors": self.errors,
                "report": str(self.report),
                "leaderboard": self.rows,
            }
        )


def _has_risen(curve: np.ndarray) -> bool:
    return bool(curve[1:].min() < curve[-1] - 0.1 * abs(curve[-1]))


def listed(names: list[str]) -> str:
    separator = "; " if any("," in name for name in names) else ", "
    return " or ".join(filter(None, [separator.join(names[:-1]), names[-1]]))


def finite_or_none(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: finite_or_none(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_none(x) for x in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
