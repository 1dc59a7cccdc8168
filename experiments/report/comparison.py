"""A leaderboard in words: the verdict, its caveats, and the code to use."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..analysis import statistics
from ..analysis.leaderboard import Leaderboard
from ..errors import KoptError
from ..records import Run, Study


class Comparison(Leaderboard):
    """The outcome of `compare`.

    Attributes:
        leaderboard: A DataFrame with a row for each contender, best first.
        errors: The message of each contender that raised an exception.
        report: The path of the HTML report.

    Args:
        study: What was compared.
        runs: All of its runs.
        makers: For each contender, a function from tuned values to a new optimizer.
    """

    def __init__(
        self, study: Study, runs: list[Run], makers: Mapping[str, Callable[..., Any]] | None = None
    ) -> None:
        super().__init__(study, runs)
        self._makers = makers or {}
        self.report: Path | None = None
        self.errors = {run.entry.name: run.result.error for run in runs if run.result.error}
        for name in self.incomplete:
            self.errors.setdefault(name, "Some of its final runs are missing from the store.")
        self.side_by_side = any("timing" in run.result.facts for run in runs)

    def best_optimizer(self) -> Any:
        """A new optimizer with the winner's settings, and its schedule for the study's length."""
        if self.best is None:
            raise KoptError("No contender finished all its seeds, so there is no best optimizer.")
        return self._makers[self.best.entry.name](self.best.finals[0].trial.tuned)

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
            alone = "the only contender to finish" if self.errors else "the only contender"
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
        if self.best and _has_risen(self.best.curves("val_loss").mean(0)):
            name = self.best.entry.name
            notes.append(
                f"{name}: validation loss was over 10% lower in an earlier epoch. Try fewer epochs."
            )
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
        code = f"model.compile(optimizer={self.best.finals[0].code})"
        return f"{code}  # fit with {batch}epochs={self.study.epochs}"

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
