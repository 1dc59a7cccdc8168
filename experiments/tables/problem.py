"""A problem from a user's table: an MLP that predicts one column from the others."""

import functools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from kopt.integration.metrics import BalancedAccuracy, ErrorOfLogs

from ..errors import KoptError
from ..problems.models import mlp
from ..problems.problem import Problem
from ..problems.resampling import Pool, Resampler, Timeline
from ..problems.splits import hash_arrays
from . import baselines, table
from .encoding import Encoding, fit_feature, log_offset
from .options import Options, check_size

_PATIENCE = 4


def _model(width: int, classes: int, is_logged: bool) -> keras.Model:
    """The first metric is AUC or balanced accuracy, since accuracy hides a rare class."""
    model = mlp(width, (64, 64), classes or None)
    metrics: list[Any] = ["mae", keras.metrics.RootMeanSquaredError("rmse")]
    if is_logged:
        metrics = [ErrorOfLogs("mae"), ErrorOfLogs("rmse")]
    elif classes == 2:
        auc = keras.metrics.AUC(1000, name="auc", from_logits=True)
        metrics = [auc, keras.metrics.BinaryAccuracy("accuracy", threshold=0.0)]
    elif classes:
        metrics = [BalancedAccuracy(classes), "accuracy"]
    model.compile(loss=model.loss, metrics=metrics)
    return model


def _early_stopping() -> list[keras.callbacks.Callback]:
    return [keras.callbacks.EarlyStopping(patience=_PATIENCE, restore_best_weights=True)]


class TableProblem(Problem):
    is_small = True

    def __init__(self, source: pd.DataFrame | Path, options: Options) -> None:
        self.table = found = table.load(source, options)
        target, rows = found.target, len(found.target.values)
        self._classes = len(target.keys)
        self._resampler = resampler = _resampler(found)
        if len(np.unique(target.values[resampler.seen])) < 2:
            raise KoptError(
                f"{target.name!r} has a single value outside the test rows: "
                "one class leaves nothing to predict."
            )
        width = self._fitted(resampler.seen).width
        if not width:
            raise KoptError(f"No column but the time is there to predict {target.name!r} from.")
        check_size("Once encoded, the table", 0, 0, numbers=rows * width)
        name = (
            re.sub(r"(?i)\.\w+(\.gz)?$", "", source.name) if isinstance(source, Path) else "table"
        )
        contents = hash_arrays(x.values for x in (*found.features, target))
        super().__init__(
            functools.partial(_model, width, self._classes, log_offset(target) is not None),
            Pool(resampler, self._encoded, contents),
            name=name,
            notes=(*found.notes[:2], *resampler.notes, *found.notes[2:], *found.details),
            callbacks=None if options.early_stopping is False else _early_stopping,
            # About a thousand updates in an epoch at most, so that a large table stays quick.
            batch_size=int(np.clip(2 ** np.ceil(np.log2(rows / 1000)), 32, 1024)),
        )
        self.private_notes = tuple(found.details)
        self._of_target: dict[int, Encoding] = {}

    def _fitted(self, train: np.ndarray) -> Encoding:
        found, seen = self.table, self._resampler.seen
        features = [fit_feature(x, train, seen, x is found.time) for x in found.features]
        return Encoding.of(features, found.target, train)

    def _encoded(self, train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        encoding = self._fitted(train)
        return encoding.inputs(self.table.features), encoding.targets(self.table.target)

    def _training_rows(self, seed: int) -> np.ndarray:
        return self.rows(self._resampler, seed if self.split_seed is None else self.split_seed)[0]

    def _target(self, seed: int) -> Encoding:
        if seed not in self._of_target:
            self._of_target[seed] = Encoding.of([], self.table.target, self._training_rows(seed))
        return self._of_target[seed]

    def units(self, seed: int) -> dict[str, float]:
        if self._classes:
            return {}
        own = self._target(seed if self.split_seed is None else self.split_seed)
        return dict.fromkeys(("mae", "rmse"), own.scale if own.offset is None else np.exp(own.mean))

    def baselines(self, seed: int) -> dict[str, dict[str, float]]:
        return baselines.score(self.splits(seed), replace(self._target(seed), floor=None))

    def complete(self, model_file: Path, seed: int) -> None:
        self._fitted(self._training_rows(seed)).add_to(model_file)


def _resampler(found: table.Table) -> Resampler:
    if found.time:
        return Timeline(found.time.values, found.groups, found.time.name)
    classes = found.target.values if found.target.kind == "categorical" else None
    return Resampler(len(found.target.values), classes, found.groups)
