"""The files that a comparison writes. A failure at the end mustn't cost the user the verdict."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..errors import KoptError, describe
from ..records import Trial
from ..report import files
from ..report.comparison import Comparison
from ..training.trainer import Trainer
from .planning import Plan


@contextlib.contextmanager
def _or_warn(what: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (KoptError, OSError) as error:
        old = f" {path} is still the old file." if path.exists() else ""
        warnings.warn(f"No {what} was saved. {describe(error)}{old}", stacklevel=2)


def save_picture(comparison: Comparison, path: Path) -> None:
    with _or_warn("picture", path):
        if not files.save_picture([comparison], path):
            raise KoptError("No contender has a curve.")
        comparison.picture = path.absolute()


def save_model(comparison: Comparison, plan: Plan, path: Path) -> None:
    """The winner's first replicate again, since trials keep no weights."""
    with _or_warn("model", path):
        if not (best := comparison.best):
            raise KoptError("No contender has a result.")
        contender, trial = plan.contenders[best.entry.name], Trial("final", 1, best.setting.tuned)
        result = Trainer(plan.trainer.problem, "winner").run(contender, trial, path)
        if result.error or result.diverged:
            raise KoptError(result.error or "The winner diverged this time.")
        comparison.saved = path.absolute()
