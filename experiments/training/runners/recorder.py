"""Measuring a trial epoch by epoch, on any runner."""

import math
import time
from collections.abc import Callable
from typing import Any

import keras

from ...errors import KoptError, OutOfTimeError
from ...records import has_diverged
from ..metrics import numbers
from .program import Program, Row


class Deadline(keras.callbacks.Callback):
    """Ends a trial at a time on the clock of `time.monotonic`."""

    def __init__(self, end: float) -> None:
        super().__init__()
        self._end = end

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if time.monotonic() > self._end:
            raise OutOfTimeError

    on_train_batch_begin = on_epoch_begin


def hopeless_from(untrained: float, to_beat: float | None) -> float:
    """The loss of a run that has come a tenth of the way from the untrained one to its aim."""
    is_known = to_beat is not None and to_beat < untrained
    return untrained - (untrained - (to_beat or 0)) / 10 if is_known else math.inf


class Recorder(keras.callbacks.Callback):
    """Records each epoch, before the problem's callbacks can change the model.

    Args:
        score: Evaluates the rows that score the trial, unless `fit` validates on those itself.
        hopeless: From half way on, a validation loss above this ends the trial.

    Attributes:
        batches: How many it has trained on.
    """

    def __init__(self, program: Program, score: Callable[[], Row] | None, hopeless: float) -> None:
        super().__init__()
        self._program, self._score, self._hopeless = program, score, hopeless
        self.rows: list[Row] = []
        self.batches = 0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        check_reports_loss(logs)
        scores = numbers(logs)
        row = {f"train_{name}": x for name, x in scores.items() if not name.startswith("val_")}
        if self._score:
            row |= self._score()
        else:
            row |= {name: x for name, x in scores.items() if name.startswith("val_")}
        program = self._program
        row |= program.measured | {"train_seconds": program.seconds}
        self.batches = min(self.batches + program.batches, program.steps)
        epochs, rest = divmod(self.batches, program.batches)
        row["examples"] = float(epochs * program.split.examples + rest * program.batch_length)
        self.rows.append(row)
        is_hopeless = 2 * self.batches >= program.steps and row["val_loss"] > self._hopeless
        if is_hopeless or has_diverged(row):
            self.model.stop_training = True


def check_reports_loss(logs: Any) -> None:
    if "loss" not in logs:
        raise KoptError(f"The model's steps must report `loss`, but report {sorted(logs)}.")
