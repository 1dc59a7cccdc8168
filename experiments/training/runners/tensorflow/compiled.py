"""One contender's optimizer and training epoch, compiled for reuse at any hyperparameters."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kopt.backend.keras_internals import all_layers, keras_allows_xla
from kopt.integration.hooks import refuses_xla

from ....contenders.contender import Contender
from ....problems.streams import Stream
from ....records import Trial
from ...backend.operations import copies, on_device
from ...shared_model import SharedModel
from ..program import EpochProgram, Row
from . import datasets, graphs, loops

# On a CPU, XLA runs these several times slower than a plain graph does.
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv")
_FACTORIZATIONS = ("SelfAdjointEig", "Qr", "Svd")
# Up to this length of a side, XLA gains more on the rest of the step than a factorization loses.
_SHORT_SIDE = 64
# TensorFlow's own random operations take their seed when they are traced, and XLA ignores it.
SEEDED_WHEN_TRACED = ("Random", "Truncated", "Multinomial")


def suits_xla(model: keras.Model, operations: set[str]) -> bool:
    """The rule that picks XLA or a plain graph. It looks at no clock, so it always picks alike."""
    on_cpu = not tf.config.list_logical_devices("GPU")
    shapes = [v.shape for v in model.trainable_variables]
    is_small = all(max(math.prod(x[:-1]), math.prod(x[-1:])) <= _SHORT_SIDE for x in shapes)
    slow = _CONVOLUTIONS if is_small else _CONVOLUTIONS + _FACTORIZATIONS
    unsuited = SEEDED_WHEN_TRACED + slow if on_cpu else SEEDED_WHEN_TRACED
    is_allowed = keras_allows_xla() and all(layer.supports_jit for layer in all_layers(model))
    return (
        is_allowed
        and not refuses_xla(model)
        and not any(op.startswith(unsuited) for op in operations)
    )


def _runs_once(contender: Contender, trial: Trial) -> bool:
    """Keras's optimizers compile in all but the rate, and XLA never frees what it has compiled."""
    is_wide = trial.phase == "tune" and bool(set(trial.tuned) - {"learning_rate"})
    return is_wide and not contender.spec.is_kopts


class TensorFlowProgram(EpochProgram):
    def __init__(
        self, shared: SharedModel, contender: Contender, trial: Trial, may_use_xla: bool
    ) -> None:
        super().__init__(shared, contender, trial)
        self._runs_once = _runs_once(contender, trial)
        state = [v.value for v in self.optimizer.variables]
        self._assign = tf.function(functools.partial(loops.assign, state), autograph=False)
        self._first_rate = tf.function(functools.partial(self._rate, 0), autograph=False)
        self._swap = tf.function(functools.partial(super().swap_weights), autograph=False)
        self._sample, size = self.split.first_batch(), contender.batch_size
        # A full batch is the short one, of any length.
        self._size = 2**30 if isinstance(size, str) else size
        self._constant = functools.cache(tf.constant)
        self._compile(may_use_xla)

    def _compile(self, may_use_xla: bool) -> None:
        counting = self.probe.around(loops.counting_losses(self.model.train_step, self.split))
        # Traced for any batch length, and called for whole batches and the short one.
        signature = datasets.signature(self._sample)
        # Uneven splits differ in shape, and XLA would compile for each.
        if may_use_xla and not (self.shared.is_uneven or self._runs_once):
            # Traced as for XLA, since some of kopt's operations take another form there.
            traced = tf.function(counting, jit_compile=True).get_concrete_function(signature)
            if suits_xla(self.model, graphs.operations(traced)):
                refusals = tf.errors.InvalidArgumentError, tf.errors.UnimplementedError
                with contextlib.suppress(*refusals, tf.errors.InternalError):
                    return self._warm_up(traced, "xla")
        step = tf.function(counting, reduce_retracing=True)
        traced = step.get_concrete_function(signature)
        self._warm_up(step if isinstance(self.split, Stream) else traced, "graph")

    def _warm_up(self, step: Any, how: str) -> None:
        """Compile by running on next to nothing, so that no epoch's time includes it."""
        self.compiled_as = how
        self._over_stream = loops.over_stream(step)
        if isinstance(self.split, Stream):
            self._train_step_by_step([self._sample])
            return

        def epoch(order: Any, count: Any, data: Any) -> loops.Logs:
            before = copies(self.model.trainable_variables)
            return self._report(loops.over_arrays(step, data, order, self._size, count), before)

        rows = None if self.shared.is_uneven else self.split.examples
        order, data = tf.TensorSpec([rows], "int32"), datasets.signature(self._sample, rows)
        self._epoch = loops.packed(epoch, order, tf.constant(0), data, xla=how == "xla")
        self._train_whole(tf.range(self.split.examples), int(how == "graph"))

    def _report(self, tally: Any, before: list[Any]) -> loops.Logs:
        measured = self.measurements(before, self.probe.latest())
        return loops.finish(self.model, tally) | measured

    @functools.cached_property
    def _compiled_report(self) -> Callable[..., Row]:
        return loops.packed(self._report, tf.zeros(3), copies(self.model.trainable_variables))

    def _train_step_by_step(self, batches: Any) -> Row:
        before = copies(self.model.trainable_variables)
        return self._compiled_report(self._over_stream(batches), before)

    def _train_whole(self, order: Any, length: int) -> Row:
        return self._epoch(tf.constant(order), self._constant(length), on_device(self.split))

    def reuse_for(self, contender: Contender, trial: Trial) -> bool:
        is_single_use = self._runs_once or _runs_once(contender, trial)
        return not is_single_use and super().reuse_for(contender, trial)

    def _reset(self) -> None:
        self._assign(self._first_state)

    def swap_weights(self, averaged: bool) -> None:
        self._swap(averaged)

    def first_rate(self) -> float:
        return float(self._first_rate())

    def _train(self, batches: Any, length: int) -> Row:
        if not isinstance(self.split, Stream):
            return self._train_whole(batches, length)
        return self._train_step_by_step(
            itertools.islice(batches, length) if length < self.batches else batches
        )
