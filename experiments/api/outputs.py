"""The files that a comparison writes. A failure at the end mustn't cost the user the verdict."""

import warnings
from pathlib import Path

from ..errors import KoptError, describe
from ..files import check_writable
from ..records import Result, Trial
from ..report import files
from ..report.comparison import Comparison
from ..training.trainer import Trainer
from .planning import Plan


class Outputs:
    """A folder for the report, and perhaps a picture and a model, which are checked at once."""

    def __init__(
        self, folder: str | Path, picture: str | Path | None, model: str | Path | None
    ) -> None:
        self.folder = Path(folder)
        self.picture = check_writable(picture, files.PICTURES) if picture else None
        self.model = check_writable(model, [".keras"]) if model else None

    def save_picture(self, comparison: Comparison) -> None:
        if not self.picture:
            return
        try:
            if files.save_picture([comparison], self.picture):
                comparison.picture = self.picture.absolute()
            else:
                _warn("picture", self.picture, "No contender has a curve.")
        except OSError as error:
            _warn("picture", self.picture, describe(error))

    def save_model(self, comparison: Comparison, plan: Plan) -> None:
        """The winner's first replicate again, since trials keep no weights."""
        if not self.model:
            return
        if not (best := comparison.best):
            return _warn("model", self.model, "No contender has a result.")
        contender, trial = plan.contenders[best.entry.name], Trial("final", 1, best.setting.tuned)
        try:
            result = Trainer(plan.trainer.problem, "winner").run(contender, trial, self.model)
        except KoptError as error:
            result = Result(error=str(error))
        if result.error or result.diverged:
            return _warn("model", self.model, result.error or "The winner diverged this time.")
        comparison.saved = self.model.absolute()


def _warn(what: str, path: Path, reason: str) -> None:
    old = f" {path} is still the old file." if path.exists() else ""
    warnings.warn(f"No {what} was saved. {reason}{old}", stacklevel=2)
