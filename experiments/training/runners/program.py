"""A contender's optimizer and the training step compiled for it, which serve many trials."""

import copy
import math
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from kopt.backend import dtype_of, storage
from kopt.backend.keras_internals import call_counter, rate_source
from kopt.integration.wrappers import inner_optimizer, within
from kopt.optimizer import Optimizer

from ...contenders import groups, schedules
from ...contenders.contender import Contender
from ...contenders.specs import settings_of
from ...records import RATE, WARMUP, Trial
from .. import probes
from ..backend import operations
from ..shared_model import SharedModel

Row = dict[str, float]
_FEW = 2**10
_MEASURED = "kopt/"


class _VariableSchedule(LearningRateSchedule):
    """A schedule whose peak, length and warm-up are a variable, so new ones need no compiling."""

    numbers: keras.Variable

    def __init__(self, name: str) -> None:
        self._shape = schedules.build(name, 1.0)

    def __call__(self, step: Any) -> Any:
        shape = copy.copy(self._shape)
        peak, updates, shape.warmup = ops.unstack(storage.read(self.numbers))
        return peak * shape.at(step, updates)

    def set(self, peak: float, updates: int, warmup: float | None) -> None:
        warmup = self._shape.warmup if warmup is None else warmup
        self.numbers.assign(np.array([peak, updates, warmup], "float32"))

    def get_config(self) -> dict[str, Any]:
        return {}


def _compact(x: Any) -> Any:
    """A copy of the tensor, or a scalar 0 if it is all zeros, as most first state is."""
    is_zero = math.prod(x.shape) > _FEW and not ops.convert_to_numpy(x).any()
    return ops.zeros((), dtype_of(x)) if is_zero else ops.copy(x)


class Program:
    """A subclass compiles its step or its epoch.

    Attributes:
        optimizer: What the model holds: `inner`, in any loss scaling.
        measured: What the latest epoch measured, beside Keras's logs.
        seconds: How long the trial has trained for.
        steps: The trial's length, in batches.
    """

    compiled_as: str
    probe_kind = probes.GradientProbe

    def __init__(self, shared: SharedModel, contender: Contender, trial: Trial) -> None:
        self.shared, self.model, self.contender = shared, shared.model, contender
        self.seed, self.split = trial.seed, shared.problem.splits(trial.seed).train
        self.hyperparameters = contender.hyperparameters(trial.tuned)
        self.measured: Row = {}
        self.seconds, self.steps = 0.0, trial.steps or contender.steps
        self._schedule: _VariableSchedule | None = None
        with shared.scope():
            self.optimizer = shared.build_optimizer(contender.spec, self._make_optimizer(trial))
            self.inner = inner_optimizer(self.optimizer)
            self.state_bytes = probes.bytes_of(self.optimizer.variables)
            self.probe = self.probe_kind(self.optimizer, contender.batches)
        self._first_state = [_compact(v.value) for v in self.optimizer.variables]
        self._freed: list[Any] = []
        self._prepare()

    def _make_optimizer(self, trial: Trial) -> Any:
        contender = self.contender
        if self.shared.purpose != "trials" or contender.schedule == "constant":
            return contender.optimizer(trial.tuned, self.steps)
        self._schedule = _VariableSchedule(contender.schedule)
        optimizer = contender.spec.make(contender.arguments(trial.tuned) | {RATE: self._schedule})
        self._schedule.numbers = optimizer.add_variable((3,), "ones", "float32", name="schedule")
        return optimizer

    def reuse_for(self, contender: Contender, trial: Trial) -> bool:
        """Take this trial's settings. False if they would need compiling anew."""
        shapes = {
            (x.batch_size, x.schedule, x.epochs, x.length) for x in (contender, self.contender)
        }
        wanted = contender.hyperparameters(trial.tuned)
        if len(shapes) > 1 or not (contender.spec.takes_rate or wanted == self.hyperparameters):
            return False
        # A callback may have changed them since the last trial began.
        present = settings_of(self.inner) if self.shared.problem.callbacks else self.hyperparameters
        changed = {
            name
            for name, x in contender.arguments(wanted).items()
            if name != RATE and x != present[name]
        }
        if changed and not contender.spec.is_kopts:
            return False
        try:
            for name in changed:
                groups.assign(self.inner, name, wanted[name])
        except ValueError:
            return False
        self.hyperparameters = wanted
        return True

    @property
    def held_bytes(self) -> int:
        return self.state_bytes - probes.bytes_of(self._freed)

    def free_state(self) -> None:
        """Free the state that starts at 0 until the next `begin`. What is compiled stays."""
        if not self._freed:
            pairs = zip(self.optimizer.variables, self._first_state, strict=True)
            self._freed = [v for v, first in pairs if len(first.shape) < len(v.shape)]
            for variable in self._freed:
                operations.resize(variable, (0,))

    def begin(self, trial: Trial) -> None:
        """Start afresh, on this trial's training data."""
        self.seed, self.split = trial.seed, self.shared.problem.splits(trial.seed).train
        own = self.contender.length or self.contender.epochs * self.batches
        self.seconds, self.steps = 0.0, trial.steps or own
        while self._freed:
            variable = self._freed.pop()
            operations.resize(variable, tuple(variable.shape))
        self._reset()
        self._prepare()

    def _reset(self) -> None:
        for variable, value in zip(self.optimizer.variables, self._first_state, strict=True):
            variable.assign(ops.copy(ops.broadcast_to(value, variable.shape)))

    def _prepare(self) -> None:
        self.shared.use(self.optimizer)
        for part in within(self.inner):
            # A reset puts back the hyperparameters that it was built with.
            part.settings.refresh()
            part.rate.fit_to(0, self.steps)
        if self._schedule:
            updates = self.contender.updates(self.hyperparameters, self.steps)
            warmup = None if self.contender.warmup is None else self.hyperparameters.get(WARMUP)
            self._schedule.set(self.hyperparameters[RATE], updates, warmup)
        elif self.contender.spec.takes_rate and self.contender.schedule == "constant":
            self.inner.learning_rate = self.hyperparameters[RATE]

    @property
    def batches(self) -> int:
        return self.split.batch_count(self.contender.batch_size)

    @property
    def batch_length(self) -> int:
        return self.split.batch_length(self.contender.batch_size)

    @property
    def epoch_lengths(self) -> list[int]:
        """The number of batches in each epoch. The last may be cut short."""
        return [min(self.batches, self.steps - x) for x in range(0, self.steps, self.batches)]

    @property
    def evaluation_batch_size(self) -> int:
        return self.shared.problem.evaluation_batch_size(self.contender.batch_size)

    def _rate(self, steps_back: int) -> Any:
        source = rate_source(self.inner)
        if isinstance(source, LearningRateSchedule):
            is_kopts = isinstance(self.inner, Optimizer)
            count = self.inner.iterations if is_kopts else call_counter(self.inner)
            step = ops.maximum(ops.convert_to_tensor(count) - steps_back, 0)
            return self.inner.rate.at(step) if is_kopts else source(step)
        # A `MultiOptimizer` has none.
        return ops.convert_to_tensor(getattr(self.inner, RATE, math.nan))

    def first_rate(self) -> float:
        return float(ops.copy(self._rate(0)))  # `float` refuses a mirrored variable.

    def progress(self, weights_before: list[Any]) -> dict[str, Any]:
        """What is logged of an epoch that has just ended, as tensors."""
        pairs = zip(self.model.trainable_variables, weights_before, strict=True)
        return {
            "update_norm": probes.length([storage.read(v) - old for v, old in pairs]),
            "learning_rate": self._rate(1),
            "updates": ops.convert_to_tensor(self.inner.iterations),
        }

    def as_saved(self) -> Any:
        """The optimizer, with nothing of the lab's in it."""
        return self.optimizer


class EpochProgram(Program):
    """Trains an epoch in one call, without `fit`."""

    def __init__(self, shared: SharedModel, contender: Contender, trial: Trial) -> None:
        super().__init__(shared, contender, trial)
        for part in within(self.inner):
            # The epochs last as long as its schedule.
            part.rate.is_in_fit = True

    def swap_weights(self, averaged: bool) -> None:
        """Move to a Schedule-Free optimizer's averaged or training weights."""
        for part in within(self.inner):
            part.swap_weights(averaged)

    def measurements(self, weights_before: list[Any], grad_norm: Any) -> dict[str, Any]:
        """What an epoch returns beside Keras's logs, under names that no metric can have."""
        found = self.progress(weights_before) | {"grad_norm": grad_norm}
        return {_MEASURED + name: x for name, x in found.items()}

    def finish(self) -> None:
        self.optimizer.finalize_variable_values(self.model.trainable_variables)

    def _train(self, batches: Any, length: int) -> Row:
        """On the first `length` of a stream's batches, or of those of the rows in this order.

        Returns all that it measured.
        """
        raise NotImplementedError

    def train_epoch(self, epochs: Iterator[Any], length: int) -> Row:
        """On the first `length` batches of the next of the split's epochs. Returns Keras's logs."""
        start = time.perf_counter()
        logs = self._train(next(epochs), length)
        self.seconds += time.perf_counter() - start
        names = [name for name in logs if name.startswith(_MEASURED)]
        self.measured = {name.removeprefix(_MEASURED): logs.pop(name) for name in names}
        return logs
