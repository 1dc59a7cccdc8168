"""Measuring a trial epoch by epoch, on any runner."""

import time
from collections.abc import Callable
from typing import Any

import keras

from ...errors import KoptError, OutOfTimeError
from ...records import has_diverged
from ..metrics import numbers
from .program import Program, Row


class Recorder(keras.callbacks.Callback):
    """Records each epoch, before the problem's callbacks can change the model.

    Args:
        score: Evaluates the rows that score the trial, unless `fit` validates on those itself.
        deadline: On the clock of `time.monotonic`. No epoch is begun after it.
    """

    def __init__(self, program: Program, score: Callable[[], Row] | None, deadline: float) -> None:
        super().__init__()
        self._program, self._score, self._deadline = program, score, deadline
        self.rows: list[Row] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTimeError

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
        steps = min((len(self.rows) + 1) * program.batches, program.steps)
        epochs, rest = divmod(steps, program.batches)
        row["examples"] = float(epochs * program.split.examples + rest * program.batch_length)
        self.rows.append(row)
        if has_diverged(row):
            self.model.stop_training = True


def check_reports_loss(logs: Any) -> None:
    if "loss" not in logs:
        raise KoptError(f"The model's steps must report `loss`, but report {sorted(logs)}.")
