"""One contender's optimizer and training epoch, compiled for reuse at any hyperparameters."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from kopt.backend.keras_internals import all_layers, call_counter, copy_exclusions
from kopt.callbacks import refresh_batch_norm
from kopt.wrappers import LossScaleOptimizer, inner_optimizer, within

from ...contenders import schedules
from ...contenders.contender import Contender
from ...contenders.current import CurrentSpec
from ...contenders.specs import OptimizerSpec
from ...records import Trial
from .. import probes
from . import graphs, loops

_NORM_BATCHES = 50
# On a CPU, XLA runs these several times slower than a plain graph does.
_SLOW_UNDER_XLA = ("Conv2D", "Conv3D", "DepthwiseConv", "SelfAdjointEig", "Qr", "Svd")
# TensorFlow's own random operations take their seed when they are traced, and XLA ignores it.
SEEDED_WHEN_TRACED = ("Random", "Truncated", "Multinomial")


def suits_xla(model: keras.Model, operations: set[str]) -> bool:
    """The rule that picks XLA or a plain graph. It looks at no clock, so it always picks alike."""
    on_cpu = not tf.config.list_logical_devices("GPU")
    unsuited = SEEDED_WHEN_TRACED + _SLOW_UNDER_XLA if on_cpu else SEEDED_WHEN_TRACED
    supported = all(layer.supports_jit for layer in all_layers(model))
    return supported and not any(op.startswith(unsuited) for op in operations)


def _runs_once(contender: Contender, trial: Trial) -> bool:
    """Keras's optimizers compile in all but the rate, and XLA never frees what it has compiled."""
    is_wide = trial.phase == "tune" and bool(set(trial.tuned) - {"learning_rate"})
    return is_wide and not contender.spec.is_kopts


class Setup(NamedTuple):
    """What all contenders share.

    Attributes:
        compiled: The optimizer that the model came with.
        is_uneven: Whether the replicates' splits differ in length.
    """

    model: keras.Model
    compiled: Any
    has_traced_randomness: bool
    is_uneven: bool

    @property
    def loss_scaling(self) -> Mapping[str, Any] | None:
        if not isinstance(self.compiled, keras.optimizers.LossScaleOptimizer):
            return None
        return {x: getattr(self.compiled, x) for x in ("initial_scale", "dynamic_growth_steps")}

    def join(self, spec: OptimizerSpec, optimizer: Any) -> Any:
        """Do for a new optimizer what `compile` and `fit` would."""
        if isinstance(spec, CurrentSpec):
            copy_exclusions(inner_optimizer(self.compiled), optimizer)
        for part in within(optimizer):
            part.bind(self.model)
            # The epochs last as long as its schedule, and XLA couldn't take a step that watches it.
            part._is_in_fit = True
        return optimizer


class CompiledTraining:
    """The loop sets the rate before each step, so that a new peak needs no new compilation.

    With `own_schedule`, the optimizer holds the schedule instead, as one that is saved must.
    """

    _epoch: Callable[[Any], dict[str, float]]

    def __init__(
        self, setup: Setup, contender: Contender, trial: Trial, split: Any, own_schedule: bool
    ) -> None:
        model, spec, scaling = setup.model, contender.spec, setup.loss_scaling
        self._setup, self.contender, self.model, self.split = setup, contender, model, split
        self.hyperparameters = contender.hyperparameters(trial.tuned)
        self._runs_once = _runs_once(contender, trial)
        made = (
            contender.optimizer(trial.tuned, fixed=True) if own_schedule else spec.make(trial.tuned)
        )
        self.inner = setup.join(spec, made)
        has_peak = isinstance(self.hyperparameters.get("learning_rate"), float)
        self._sets_rate = has_peak and not own_schedule
        self.optimizer = LossScaleOptimizer(self.inner, **scaling) if scaling else self.inner
        self.optimizer.build(model.trainable_variables)
        self.state_bytes = probes.state_bytes(self.optimizer)
        self._probe = model.optimizer = probes.ProbedOptimizer(self.optimizer, contender.batches)

        dtype = self.inner.learning_rate.dtype if self._sets_rate else "float32"
        self._peak, self._updates = tf.Variable(0.0, dtype=dtype), tf.Variable(1.0)
        self._shape = schedules.build(contender.schedule, 1.0)
        state = [v.value for v in self.optimizer.variables]
        self._first_state = [tf.identity(v) for v in state]
        self._moved = [v.value for v in model.trainable_variables] + state
        self._reset = tf.function(functools.partial(loops.assign, state), autograph=False)
        self._restore = tf.function(functools.partial(loops.assign, self._moved), autograph=False)
        self._finalize = tf.function(self._save_and_finalize, autograph=False)
        self._forward = tf.function(lambda x: model(x, training=True), reduce_retracing=True)
        self._first_rate = tf.function(functools.partial(self._rate), autograph=False)
        self._sample = split.first_batch()
        self._compile()

    def _own_rate(self) -> Any:
        """A `MultiOptimizer` has none."""
        return tf.cast(getattr(self.inner, "learning_rate", math.nan), "float32")

    def _rate(self) -> Any:
        if not self._sets_rate:
            return self._own_rate()
        count = self.inner.iterations if self.contender.spec.is_kopts else call_counter(self.inner)
        factor = self._shape.at(count, self._updates) if callable(self._shape) else 1.0
        return self._peak * tf.cast(factor, self._peak.dtype)

    def _step(self, batch: Any) -> Any:
        if self._sets_rate:
            self.inner.learning_rate.assign(self._rate())
        return loops.tallied(self.model.train_step)(batch)

    def _compile(self) -> None:
        # Traced once for any batch length, and called for whole batches and the short one.
        step = tf.function(self._step, reduce_retracing=True)
        traced = step.get_concrete_function(loops.signature(self._sample))
        operations = graphs.operations(traced)
        # Streams and uneven splits differ in shape, and XLA would compile for each.
        is_reused = not (self.split.is_stream or self._setup.is_uneven or self._runs_once)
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
            return {f"train_{k}": x for k, x in loops.finish(self.model, tally).items()} | {
                "update_norm": probes.length([w - x for w, x in zip(weights, before, strict=True)]),
                "learning_rate": self._own_rate(),
                "updates": self.inner.iterations,
            }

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
        feed, batch_size = loops.Feed(self.split, self._setup.is_uneven), self.contender.batch_size
        # A full batch is the short one, of any length.
        size = 2**30 if isinstance(batch_size, str) else batch_size

        def epoch(order: Any, count: Any, *arrays: Any) -> loops.Logs:
            before = copy_weights()
            return report(loops.over_arrays(step, feed.nest(arrays), order, size, count), before)

        compiled = loops.packed(epoch, feed.order, tf.constant(0), *feed.specs, xla=how == "xla")

        def run(order: Any, most: float = math.inf) -> dict[str, float]:
            whole = tf.constant(min(self.split.examples // size, most))
            return compiled(order, whole, *loops.tensors(self.split))

        run(tf.range(self.split.examples), most=int(how == "graph"))
        self._epoch = run

    def adopt(self, contender: Contender, trial: Trial) -> bool:
        """Take this trial's settings, unless they need another program."""
        shape = operator.attrgetter("batch_size", "schedule", "epochs")
        if shape(contender) != shape(self.contender):
            return False
        wanted = contender.hyperparameters(trial.tuned)
        changed = {k for k, x in wanted.items() if x != self.hyperparameters[k]} - {"learning_rate"}
        if self._runs_once or _runs_once(contender, trial) or self._setup.has_traced_randomness:
            return False
        if changed and not contender.spec.is_kopts:
            return False
        try:
            for name in changed:
                setattr(self.inner, name, wanted[name])
        except ValueError:
            return False
        self.hyperparameters = wanted
        return True

    def begin(self, split: Any) -> None:
        """Start afresh, on these training data."""
        self.split, batches = split, split.batch_count(self.contender.batch_size)
        self.model.optimizer = self._probe
        self._reset(self._first_state)
        for part in within(self.inner):
            # The reset has put back the hyperparameters that it was built with.
            part._settings.on_change()
            part._fit_schedule(0, self.contender.epochs * batches)
        if self._sets_rate:
            self._peak.assign(self.hyperparameters["learning_rate"])
            self._updates.assign(self.contender.updates(self.hyperparameters, batches))
        self.first_rate = float(self._first_rate())

    def epochs(self, seed: int) -> Iterator[Callable[[], dict[str, float]]]:
        def train(batches: Any) -> dict[str, float]:
            return self._epoch(batches) | {"grad_norm": self._probe.read()}

        if self.split.is_stream or self._setup.has_traced_randomness:
            keras.utils.set_random_seed(seed)
        if self.split.is_stream:
            dataset = self.split.open()
        rng = np.random.default_rng(seed)
        for _ in range(self.contender.epochs):
            if self.split.is_stream:
                yield functools.partial(train, self.split.epoch(dataset))
            else:
                order = rng.permutation(self.split.examples).astype("int32")
                yield functools.partial(train, tf.constant(order))

    def _some_batches(self) -> Iterator[Any]:
        """Training batches that use up no randomness, each spread over the whole split."""
        if self.split.is_stream:
            return self.split.epoch(self.split.open())
        stride = self.split.batch_count(self.contender.batch_size)
        return (self.split.map(lambda x, first=first: x[first::stride]) for first in range(stride))

    def _save_and_finalize(self) -> list[Any]:
        saved = [tf.identity(v) for v in self._moved]
        self.optimizer.finalize_variable_values(self.model.trainable_variables)
        return saved

    @contextlib.contextmanager
    def weights_to_use(self, keep: bool) -> Iterator[None]:
        parts = getattr(self.inner, "optimizers", [self.inner])
        keeps_average = any(getattr(x, "keeps_average", False) for x in parts)
        saved = self._finalize() if keeps_average or any(x.use_ema for x in parts) else None
        if keeps_average:
            batches = itertools.islice(self._some_batches(), _NORM_BATCHES)
            inputs = (keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in batches)
            refresh_batch_norm(self.model, inputs, self._forward)
        yield
        if saved and not keep:
            self._restore(saved)
