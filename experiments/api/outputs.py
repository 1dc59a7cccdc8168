"""The files that a comparison writes. A failure at the end mustn't cost the user the verdict."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import keras

from ..contenders.contender import Contender
from ..errors import KoptError, describe
from ..records import Trial
from ..report import files
from ..report.comparison import Comparison
from ..training.keeping import Keeper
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
    """With the weights that the study has kept, or else from the winner's first run again."""
    with _or_warn("model", path):
        if not (best := comparison.advised or comparison.best):
            raise KoptError("No contender has a result.")
        contender, trial = plan.contenders[best.entry.name], best.finals[0].trial
        if plan.trainer.keeper.holds(contender.name, trial):
            plan.trainer.save(plan.trainer.kept_model(contender, trial), path, trial.seed)
        else:
            _train_again(plan, contender, trial, path)
        comparison.saved = path.absolute()


def trained_model(plan: Plan, name: str, trial: Trial) -> keras.Model:
    contender = plan.contenders[name]
    trainer = (
        plan.trainer
        if plan.trainer.keeper.holds(name, trial)
        else _train_again(plan, contender, trial)
    )
    return trainer.kept_model(contender, trial)


def _train_again(
    plan: Plan, contender: Contender, trial: Trial, save: Path | None = None
) -> Trainer:
    trainer = Trainer(plan.trainer.problem, "winner")
    trainer.keeper = Keeper(plan.racing.objective, from_seconds=0)
    result = trainer.run(contender, trial, save)
    if result.error or result.diverged:
        raise KoptError(result.error or "The winner diverged this time.")
    return trainer
