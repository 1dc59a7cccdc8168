"""One contender's optimizer and training epoch, compiled for reuse at any hyperparameters."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from kopt.backend.keras_models import allows_xla

from ...contenders.contender import Contender
from ...records import Trial
from ...seeding import seed_all
from ..setup import Setup
from ..training import CompiledTraining, Row
from . import graphs, loops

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
    return allows_xla(model) and not any(op.startswith(unsuited) for op in operations)


def _runs_once(contender: Contender, trial: Trial) -> bool:
    """Keras's optimizers compile in all but the rate, and XLA never frees what it has compiled."""
    is_wide = trial.phase == "tune" and bool(set(trial.tuned) - {"learning_rate"})
    return is_wide and not contender.spec.is_kopts


class TensorFlowTraining(CompiledTraining):
    """With `is_random`, the model's step draws numbers that were seeded when it was traced."""

    _epoch: Callable[[Any], Row]

    def __init__(
        self, setup: Setup, contender: Contender, trial: Trial, split: Any, is_random: bool
    ) -> None:
        super().__init__(setup, contender, trial, split)
        self._runs_once, self._is_random = _runs_once(contender, trial), is_random
        state = [v.value for v in self.optimizer.variables]
        self._assign = tf.function(functools.partial(loops.assign, state), autograph=False)
        self._first_rate = tf.function(functools.partial(self._rate, 0), autograph=False)
        self._swap = tf.function(functools.partial(super().swap_weights), autograph=False)
        self._sample = split.first_batch()
        self._compile()

    def _step(self, batch: Any) -> Any:
        with self.probe.listening():
            return loops.tallied(self.model.train_step, self.split)(batch)

    def _compile(self) -> None:
        # Traced once for any batch length, and called for whole batches and the short one.
        step = tf.function(self._step, reduce_retracing=True)
        traced = step.get_concrete_function(loops.signature(self._sample))
        operations = graphs.operations(traced)
        # Streams and uneven splits differ in shape, and XLA would compile for each.
        is_reused = not (self.split.is_stream or self.setup.is_uneven or self._runs_once)
        if is_reused and suits_xla(self.model, operations):
            refusals = tf.errors.InvalidArgumentError, tf.errors.UnimplementedError
            with contextlib.suppress(*refusals, tf.errors.InternalError):
                return self._warm_up(traced, "xla")
        self._warm_up(step if self.split.is_stream else traced, "graph")

    def _warm_up(self, step: Any, how: str) -> None:
        """Compile by running on next to nothing, so that no epoch's time includes it."""
        self.compiled_as = how
        weights = [v.value for v in self.model.trainable_variables]

        def report(tally: Any, before: list[Any]) -> loops.Logs:
            measured = self.measurements(before, self.probe.latest())
            return loops.finish(self.model, tally) | measured

        def copy_weights() -> list[Any]:
            return [tf.identity(w) for w in weights]

        if self.split.is_stream:
            add = tf.function(loops.adding(step), reduce_retracing=True)
            finish = loops.packed(report, tf.zeros(3), copy_weights())

            def streamed(batches: Any) -> dict[str, float]:
                before = copy_weights()
                return finish(loops.over_stream(add, batches), before)

            self._epoch = streamed
            streamed([self._sample])
            return
        feed, batch_size = loops.Feed(self.split, self.setup.is_uneven), self.contender.batch_size
        # A full batch is the short one, of any length.
        size = 2**30 if isinstance(batch_size, str) else batch_size

        def epoch(order: Any, count: Any, *arrays: Any) -> loops.Logs:
            before = copy_weights()
            return report(loops.over_arrays(step, feed.nest(arrays), order, size, count), before)

        compiled = loops.packed(epoch, feed.order, tf.constant(0), *feed.specs, xla=how == "xla")

        constant = functools.cache(tf.constant)

        def run(order: Any, most: float = math.inf) -> dict[str, float]:
            whole = constant(min(self.split.examples // size, most))
            return compiled(tf.constant(order), whole, *loops.tensors(self.split))

        run(tf.range(self.split.examples), most=int(how == "graph"))
        self._epoch = run

    def adopt(self, contender: Contender, trial: Trial) -> bool:
        is_spent = self._runs_once or _runs_once(contender, trial) or self._is_random
        return not is_spent and super().adopt(contender, trial)

    def _reset(self) -> None:
        self._assign(self._first_state)

    def swap_weights(self, averaged: bool) -> None:
        self._swap(averaged)

    def first_rate(self) -> float:
        return float(self._first_rate())

    def _train(self, batches: Any) -> Row:
        return self._epoch(batches)

    def epochs(self, seed: int) -> Iterator[Callable[[], Row]]:
        if self._is_random:
            seed_all(seed)
        return super().epochs(seed)
