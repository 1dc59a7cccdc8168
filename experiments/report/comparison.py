"""What `compare` returns."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ..analysis.leaderboard import Leaderboard
from ..errors import KoptError
from ..records import Trial
from . import brief, code, wording


class Comparison(Leaderboard):
    """The outcome of `compare`.

    Attributes:
        leaderboard: A DataFrame with a row for each contender, best first.
        errors: The message of each contender that raised an exception.
        report: The path of the HTML report.
        saved: The path of the winner's model, if it was saved.
        picture: The path of the picture, if it was saved.

    Args:
        study: What was compared.
        runs: All of its runs.
        with_curves: Completes a run that holds only its last values.
    """

    report: Path | None = None
    saved: Path | None = None
    picture: Path | None = None
    # For each contender, a function from tuned values to a new optimizer.
    makers: Mapping[str, Callable[..., Any]] = {}
    model_maker: Callable[[str, Trial], Any]

    @property
    def finished(self) -> bool:
        """False if a budget or an interruption cut the study short."""
        return self.study.finished

    @property
    def current(self) -> dict[str, Any] | None:
        """The row of the optimizer that `build_model` compiled with, or None if it chose none."""
        return next((row for row in self.rows if row["contender"] == self.study.current), None)

    def best_optimizer(self) -> Any:
        """A new optimizer, as the verdict advises it, with a schedule that fits any `fit`."""
        name, trial = self._advice()
        return self.makers[name](trial.tuned)

    def best_model(self) -> Any:
        """The model as the advised optimizer trained it, compiled with a new one of those.

        Where a fit is costly, it has weights from the study. Otherwise that run is made again.
        """
        return self.model_maker(*self._advice())

    def _advice(self) -> tuple[str, Trial]:
        if self.advised is None:
            raise KoptError(f"There is no best optimizer. {self.verdict}")
        return self.advised.entry.name, self.advised.finals[0].trial

    @property
    def leaderboard(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows)

    @property
    def baseline_rows(self) -> list[dict[str, Any]]:
        return [
            {"baseline": x.name, "verdict": x.verdict, "replicates": x.replicates, **x.means}
            for x in self.rivals
        ]

    @property
    def baselines(self) -> pd.DataFrame:
        """For a table, simpler models on the same splits. Their `verdict` is against the best."""
        return pd.DataFrame(self.baseline_rows)

    @property
    def verdict(self) -> str:
        """The outcome in a few sentences."""
        return wording.verdict(self)

    @property
    def caveats(self) -> list[str]:
        """What to bear in mind about the verdict, as the report lists it."""
        return wording.caveats(self)

    @property
    def paste_line(self) -> str | None:
        """Code that compiles your `model` with the winner. None if you should keep yours."""
        return code.of_winner(self)

    def __repr__(self) -> str:
        return brief.as_text(self, self.report, self.saved)

    def _repr_html_(self) -> str:
        return brief.as_html(self, self.report)

    def to_json(self) -> dict[str, Any]:
        """Strict JSON: what isn't a finite number is null."""
        return finite_or_none(
            {
                "problem": self.study.problem,
                "study": self.study.key,
                "finished": self.finished,
                "metric": self.study.ranks_by,
                "verdict": self.verdict,
                "current": self.current,
                "baselines": self.baseline_rows,
                "use": self.paste_line,
                "target_loss": self.target_loss,
                "caveats": self.caveats,
                "errors": self.errors,
                "report": str(self.report),
                "leaderboard": self.rows,
            }
        )


def finite_or_none(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a study. `comparison` is its standing so far."""

    def __init__(self, comparison: Comparison) -> None:
        super().__init__(comparison.verdict)
        self.comparison = comparison
