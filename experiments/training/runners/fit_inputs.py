"""What the `fit` runner passes to `fit`: its batches, and the callbacks that go with them."""

import math
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from ...problems.splits import Arrays
from ..backend import operations
from ..metrics import numbers
from .program import Program


class Batches(keras.utils.PyDataset):
    """Arrays, in the order that every runner gives them."""

    def __init__(self, split: Arrays, size: int, order: np.ndarray) -> None:
        super().__init__()
        self._split, self._size, self.order = split, size, order

    def __len__(self) -> int:
        return math.ceil(len(self.order) / self._size)

    def __getitem__(self, index: int) -> Any:
        rows = self.order[index * self._size : (index + 1) * self._size]
        return self._split.rows(rows)


class Shuffler(keras.callbacks.Callback):
    """Gives each epoch its order. Keras also calls a dataset's own hooks outside of epochs."""

    def __init__(self, batches: Batches, orders: Iterator[np.ndarray]) -> None:
        super().__init__()
        self._batches, self._orders = batches, orders

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._batches.order = next(self._orders)


class StopAfter(keras.callbacks.Callback):
    """Ends a trial whose last epoch is cut short."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self._steps, self._before_epoch = steps, 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._before_epoch = epoch * self.params["steps"]

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._before_epoch + batch + 1 >= self._steps:
            self.model.stop_training = True


class Meter(keras.callbacks.Callback):
    """Measures what a compiled epoch measures by itself."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program

    def _note_weights(self) -> None:
        self._before = operations.copies(self.model.trainable_variables)

    def on_train_begin(self, logs: Any = None) -> None:
        self._note_weights()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._started, self._ended = time.perf_counter(), math.inf

    def on_test_begin(self, logs: Any = None) -> None:
        self._ended = min(self._ended, time.perf_counter())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._program.seconds += min(self._ended, time.perf_counter()) - self._started
        found = self._program.progress(self._before)
        self._program.measured = numbers(found) | {"grad_norm": self._program.probe.read()}
        self._note_weights()
