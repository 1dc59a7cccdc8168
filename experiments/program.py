"""One contender's optimizer and training epoch, compiled for reuse at any hyperparameters."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from kopt import backend
from kopt.loss_scale import LossScaleOptimizer
from kopt.optimizer import Optimizer

from . import graphs, loops, probes, schedules
from .contenders import Contender
from .errors import KoptError, describe
from .trials import Trial

if TYPE_CHECKING:
    from .trainer import Trainer

# On a CPU, XLA runs these several times slower than a plain graph does.
_SLOW_UNDER_XLA = ("Conv2D", "Conv3D", "DepthwiseConv", "SelfAdjointEig", "Qr", "Svd")
# TensorFlow's own random operations take their seed when they are traced, and XLA ignores it.
SEEDED_WHEN_TRACED = ("Random", "Truncated", "Multinomial")


def suits_xla(model: keras.Model, operations: set[str]) -> bool:
    """The rule that picks XLA or a plain graph. It looks at no clock, so it always picks alike."""
    on_cpu = not tf.config.list_logical_devices("GPU")
    unsuited = SEEDED_WHEN_TRACED + _SLOW_UNDER_XLA * on_cpu
    supported = all(layer.supports_jit for layer in backend.all_layers(model))
    return supported and not any(op.startswith(unsuited) for op in operations)


def _runs_once(contender: Contender, trial: Trial) -> bool:
    """Keras's optimizers compile in all but the rate, and XLA never frees what it has compiled."""
    is_fixed = not issubclass(contender.recipe.kind, Optimizer)
    return is_fixed and trial.phase == "tune" and set(trial.settings) != {"learning_rate"}


class Program:
    """The loop sets the rate before each step, so that a new peak needs no new compilation.

    With `own_schedule`, the optimizer holds the schedule instead, as one that is saved must.
    """

    _epoch: Callable[[Any], dict[str, float]]

    def __init__(
        self,
        trainer: "Trainer",
        contender: Contender,
        trial: Trial,
        own_schedule: bool,
    ) -> None:
        self.contender, self.model, self.split = contender, trainer.model, trainer.problem.train
        settings = trial.settings
        self.hyperparameters = contender.hyperparameters(settings)
        self._runs_once = _runs_once(contender, trial)
        self.inner = (
            contender.optimizer(settings) if own_schedule else contender.recipe.make(settings)
        )
        self._sets_rate = not own_schedule and isinstance(
            self.hyperparameters["learning_rate"], float
        )
        scaling = trainer.loss_scaling
        self.optimizer = LossScaleOptimizer(self.inner, **scaling) if scaling else self.inner
        self.optimizer.build(self.model.trainable_variables)
        self.model.optimizer = self.optimizer
        self.state_bytes = float(probes.state_bytes(self.optimizer))
        self.keeps_average = getattr(self.inner, "keeps_average", False)
        self.has_average = self.keeps_average or self.inner.use_ema

        self._peak = tf.Variable(
            0.0, dtype=self.inner.learning_rate.dtype if self._sets_rate else "float32"
        )
        self._shape = schedules.build(
            contender.schedule, 1.0, contender.updates(self.hyperparameters)
        )
        self._probe = probes.GradientProbe(self.optimizer, contender.batches)
        self._state = [v.value for v in self.optimizer.variables]
        self._first_state = [tf.identity(v) for v in self._state]
        self._data = None if self.split.is_stream else trainer.tensors(self.split)
        self._sample = trainer.sample
        self._reset = tf.function(functools.partial(_assign, self._state), autograph=False)
        self._compile()
        self._start(self.hyperparameters)

    def _rate(self) -> Any:
        if not self._sets_rate:
            return tf.cast(self.inner.learning_rate, "float32")
        is_kopt = isinstance(self.inner, Optimizer)
        count = self.inner.iterations if is_kopt else backend.calls_so_far(self.inner)
        factor = self._shape(count) if callable(self._shape) else 1.0
        return self._peak * tf.cast(factor, self._peak.dtype)

    def _step(self, batch: Any) -> Any:
        if self._sets_rate:
            self.inner.learning_rate.assign(self._rate())
        return loops.tallied(self.model.train_step)(batch)

    def _compile(self) -> None:
        # Traced once for any batch length, and called for whole batches and the short one.
        step = tf.function(self._step, reduce_retracing=True)
        traced = step.get_concrete_function(loops.signature(self._sample))
        # A stream's batches may differ in shape, and XLA would compile for each.
        if not (self.split.is_stream or self._runs_once) and suits_xla(
            self.model, graphs.operations(traced)
        ):
            try:
                return self._warm_up(traced, "xla")
            except (
                tf.errors.InvalidArgumentError,
                tf.errors.UnimplementedError,
                tf.errors.InternalError,
            ):
                pass
        self._warm_up(step if self.split.is_stream else traced, "graph")

    def _warm_up(self, step: Any, how: str) -> None:
        """Compile by running on next to nothing, so that no epoch's time includes it."""
        self.compiled_as = how
        weights = [v.value for v in self.model.trainable_variables]

        def report(tally: Any, before: list[Any]) -> loops.Logs:
            return loops.finish(self.model, "train", tally) | {
                "update_norm": probes.length([w - x for w, x in zip(weights, before, strict=True)]),
                "learning_rate": self.inner.learning_rate,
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
        size = self.split.batch_length(self.contender.batch_size)
        rows, whole = tf.range(self.split.examples), tf.constant(self.split.examples // size)

        def epoch(order: Any, count: Any) -> loops.Logs:
            before = copy_weights()
            return report(loops.over_arrays(step, self._data, order, size, count), before)

        compiled = loops.packed(epoch, rows, whole, xla=how == "xla")
        compiled(rows, tf.constant(int(how == "graph")))
        self._epoch = lambda order: compiled(order, whole)

    def adopt(self, contender: Contender, trial: Trial) -> bool:
        """Start afresh at this trial's settings, unless they need another program."""
        if (contender.name, contender.epochs) != (self.contender.name, self.contender.epochs):
            return False
        wanted = contender.hyperparameters(trial.settings)
        changed = {k for k, x in wanted.items() if x != self.hyperparameters[k]} - {"learning_rate"}
        if self._runs_once or _runs_once(contender, trial):
            return False
        if changed and not isinstance(self.inner, Optimizer):
            return False
        try:
            for name in changed:
                setattr(self.inner, name, wanted[name])
        except ValueError:
            return False
        self._start(wanted)
        return True

    def _start(self, hyperparameters: dict[str, Any]) -> None:
        self.hyperparameters = hyperparameters
        self._reset(self._first_state)
        if isinstance(self.inner, Optimizer):
            # The reset has put back the hyperparameters that it was built with.
            self.inner.settings.on_change()
        if self._sets_rate:
            self._peak.assign(hyperparameters["learning_rate"])
        self.first_rate = float(self._rate())

    def epochs(self, seed: int) -> Iterator[Callable[[], dict[str, float]]]:
        """For each epoch, a function that trains it. The seed alone orders the batches."""

        def train(batches: Any) -> dict[str, float]:
            return self._epoch(batches) | {"grad_norm": self._probe.read()}

        if self.split.is_stream:
            keras.utils.set_random_seed(seed)
            dataset = self.split.open()
        rng = np.random.default_rng(seed)
        for _ in range(self.contender.epochs):
            if self.split.is_stream:
                yield functools.partial(train, self.split.epoch(dataset))
            else:
                order = rng.permutation(self.split.examples).astype("int32")
                yield functools.partial(train, tf.constant(order))

    def some_batches(self) -> Iterator[Any]:
        """Training batches that use up no randomness, each spread over the whole split."""
        if self.split.is_stream:
            return self.split.epoch(self.split.open())
        stride = self.contender.batches
        return (self.split.map(lambda x, first=first: x[first::stride]) for first in range(stride))

    @functools.cached_property
    def finalize(self) -> Callable[[], list[Any]]:
        """Move to the averaged weights, and return what `restore` needs to undo that."""

        def run() -> list[Any]:
            saved = [tf.identity(v) for v in self._moved]
            self.optimizer.finalize_variable_values(self.model.trainable_variables)
            return saved

        return tf.function(run, autograph=False)

    @functools.cached_property
    def restore(self) -> Callable[[list[Any]], None]:
        return tf.function(functools.partial(_assign, self._moved), autograph=False)

    @property
    def _moved(self) -> list[Any]:
        return [v.value for v in self.model.trainable_variables] + self._state

    def save(self, path: Path) -> None:
        self._probe.remove()
        backend.record_optimizer(self.model, self.optimizer)
        try:
            # An earlier file survives a failure.
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                self.model.save(Path(folder) / path.name)
                (Path(folder) / path.name).replace(path)
        except Exception as error:
            raise KoptError(f"Saving {path} failed. {describe(error)}") from error


def _assign(variables: list[Any], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
