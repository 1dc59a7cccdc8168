"""The callbacks that kopt adds to `fit`, to fit schedules to it and to warn of training in vain."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from ..optimizer import Optimizer
from ..schedules import fits_itself
from .wrappers import LOWEST_SCALE, LossScaleOptimizer

_MOST_SKIPPED = 0.25


class ScheduleFitter(keras.callbacks.Callback):
    """Tells schedules how long this `fit` is, and how many updates it makes of a batch.

    Args:
        epoch_lengths: From `fit`'s own count, the batches in each epoch until they repeat.
    """

    def __init__(
        self, optimizers: list[Optimizer], epoch_lengths: Callable[[int], list[int]]
    ) -> None:
        super().__init__()
        self._optimizers = [x for x in optimizers if fits_itself(x.rate.source)]
        self._epoch_lengths, self._lengths = epoch_lengths, [0]
        self._epoch, self._has_counted = 0, False
        self._calls: dict[Optimizer, int] = {}

    def on_train_begin(self, logs: Any = None) -> None:
        if self._optimizers:
            self._lengths = self._epoch_lengths(self.params.get("steps") or 0)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # At every epoch, since only then is it known where `BackupAndRestore` resumes.
        self._epoch, self._calls = epoch, {x: x.rate.calls() for x in self._optimizers}
        for optimizer in self._optimizers:
            self._fit(optimizer, batches=0)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not batch or self._has_counted:
            return
        self._has_counted = True
        for optimizer, before in self._calls.items():
            optimizer.binding.take_state_back()
            pace = max((optimizer.rate.calls() - before) / batch, 1)
            # One batch can't show an optimizer that steps less often, so a resumed one is trusted.
            if pace != optimizer.rate.pace and (pace > 1 or not self._epoch):
                optimizer.rate.pace = pace
                self._fit(optimizer, batch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for optimizer, before in self._calls.items():
            pace = (optimizer.rate.calls() - before) / self._lengths[epoch % len(self._lengths)]
            may_skip = optimizer.skip_nonfinite or optimizer.is_loss_scaled
            if not self.model.stop_training:
                optimizer.rate.pace = max(pace, 1) if may_skip or not pace else pace

    def _fit(self, optimizer: Optimizer, batches: int) -> None:
        total = self._batches_in(self.params.get("epochs", 0))
        optimizer.rate.fit_to(self._batches_in(self._epoch) + batches, total)

    def _batches_in(self, epochs: int) -> int:
        passes, rest = divmod(epochs, len(self._lengths))
        return passes * sum(self._lengths) + sum(self._lengths[:rest])


class Warner(keras.callbacks.Callback):
    """Warns of training in vain: a rate of 0, many skipped steps, or LoRA's adapters at 0."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        super().__init__()
        self._optimizers, self._is_first_batch = optimizers, False
        self._began_at_zero: list[Optimizer] = []
        self._counts: dict[Optimizer, tuple[int, int]] = {}

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._is_first_batch = True
        self._counts = {x: _counts(x) for x in self._optimizers if x.skip_nonfinite}
        for optimizer in self._optimizers:
            optimizer.state.revive_adapters()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # By now, other callbacks have set the epoch's rate.
        if self._is_first_batch:
            self._is_first_batch = False
            self._began_at_zero = [x for x in self._optimizers if _rate_is_zero(x, ahead=1)]
            for optimizer in self._began_at_zero:
                if optimizer.rate.is_scheduled:
                    _warn_of_zero_rate(optimizer)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for optimizer in self._optimizers:
            # Another callback may move a number through 0, so it must be 0 at both ends.
            is_suspect = optimizer.rate.is_scheduled or optimizer in self._began_at_zero
            if is_suspect and _rate_is_zero(optimizer, ahead=-1):
                _warn_of_zero_rate(optimizer)
        for optimizer, before in self._counts.items():
            taken, skipped = (
                now - then for now, then in zip(_counts(optimizer), before, strict=True)
            )
            if skipped > _MOST_SKIPPED * (taken + skipped):
                _warn_of_skipping(
                    optimizer, f"skipped {skipped} of {taken + skipped} steps in an epoch"
                )
        scaling = self.model.optimizer
        is_scaled = isinstance(scaling, LossScaleOptimizer) and scaling.built
        if is_scaled and scaling.dynamic_scale.numpy() <= LOWEST_SCALE:
            _warn_of_skipping(
                scaling.inner_optimizer, "skipped steps even at the lowest loss scale"
            )


def _counts(optimizer: Optimizer) -> tuple[int, int]:
    return optimizer.rate.calls(), optimizer.skipped_steps


def _warn_of_skipping(optimizer: keras.Optimizer, what: str) -> None:
    warnings.warn(
        f"{type(optimizer).__name__} {what}, since their gradients weren't finite. Look for NaN "
        "or infinity in the data, the weights and the loss.",
        stacklevel=1,
    )


def _rate_is_zero(optimizer: Optimizer, ahead: int) -> bool:
    """A schedule must be 0 for two updates in a row, since a warm-up may start at 0."""
    if not optimizer.rate.is_scheduled:
        return optimizer.rate.as_typed() == 0
    update = int(ops.convert_to_numpy(optimizer.iterations)) + ahead
    return update > 0 and all(float(optimizer.rate.at(x)) == 0 for x in (update, update - 1))


def _warn_of_zero_rate(optimizer: Optimizer) -> None:
    advice = "Set `optimizer.learning_rate` to train."
    if fits_itself(optimizer.rate.source):
        advice = "There are more updates than its schedule could foresee. Give that their `steps`."
    elif optimizer.rate.is_scheduled:
        advice = (
            "If its schedule has ended, call `optimizer.reset()` to start it again, or use one "
            "from `kopt.schedules`, which fit themselves to each `fit`."
        )
    name = type(optimizer).__name__
    warnings.warn(f"{name} is training at a learning rate of 0. {advice}", stacklevel=1)
