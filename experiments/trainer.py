"""Runs trials on one model, which is compiled once for each contender and reset between trials."""

import contextlib
import functools
import gc
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from kopt import backend, callbacks

from . import graphs, loops, probes
from .contenders import Contender
from .errors import KoptError, describe
from .problems.problem import Problem
from .program import SEEDED_WHEN_TRACED, Program
from .seeding import private_layer_seeds, untouched_random_state
from .trials import Result, Trial, metric_name

_CACHED_BYTES = 2**28
_NORM_BATCHES = 50


class _Watcher(keras.optimizers.Optimizer):
    """Stands in for the contenders while the model's step is traced for inspection."""

    def __init__(self) -> None:
        super().__init__(0.0)
        self.seen: list[Any] = []

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        self.seen = [g for g in grads if g is not None]
        self.seen += [v.constraint(v) for v in trainable_variables or () if v.constraint]


class Trainer:
    def __init__(self, problem: Problem) -> None:
        if backend.NAME != "tensorflow":
            raise KoptError(f"Comparisons run on TensorFlow, but KERAS_BACKEND is {backend.NAME}.")
        self.problem = problem
        self.sample = problem.train.first_batch()
        self._first: dict[int, list[Any]] = {}
        self._program: Program | None = None
        with untouched_random_state():
            self.model = self._build(0)
        self.loss_scaling = _loss_scaling(self.model.optimizer)
        self.traced_steps = self._trace()
        operations = set.union(*map(graphs.operations, self.traced_steps))
        self._has_traced_randomness = any(op.startswith(SEEDED_WHEN_TRACED) for op in operations)
        self._variables = [*self.model.trainable_variables, *self.model.non_trainable_variables]
        self._first[0] = [tf.identity(v.value) for v in self._variables]
        self._load = tf.function(self._assign, autograph=False)
        self._evaluators = functools.cache(self._evaluator)
        self._before: dict[int, dict[str, float]] = {}
        self.tensors = functools.cache(lambda split: split.map(tf.convert_to_tensor))

    def _build(self, seed: int) -> keras.Model:
        keras.utils.set_random_seed(seed)
        with private_layer_seeds(seed):
            return self._new_model()

    def _new_model(self) -> keras.Model:
        try:
            model = self.problem.build_model()
            if not isinstance(model, keras.Model) or not model.compiled:
                raise KoptError("`build_model` must return a Keras model that has been compiled.")
            if not all(layer.built for layer in backend.all_layers(model)):
                x = keras.utils.unpack_x_y_sample_weight(self.sample)[0]
                model(keras.tree.map_structure(tf.convert_to_tensor, x))
        except KoptError:
            raise
        except Exception as error:
            raise KoptError(f"Building the model failed. {describe(error)}") from error
        return model

    def _trace(self) -> list[Any]:
        """A training and an evaluation step, which also builds the model's loss and metrics."""
        watcher = self.model.optimizer = _Watcher()
        train = tf.function(lambda x: (loops.tallied(self.model.train_step)(x), watcher.seen))
        test = tf.function(loops.tallied(self.model.test_step))
        try:
            traced = [f.get_concrete_function(loops.signature(self.sample)) for f in (train, test)]
        except Exception as error:
            raise KoptError(
                f"The model can't be trained on this data. {describe(error)}"
            ) from error
        if not watcher.seen:
            raise KoptError(
                "The model's `train_step` never updates a weight with `self.optimizer`."
            )
        return traced

    @property
    def metric(self) -> str | None:
        """The model's first metric that isn't a loss."""
        results = self.model.get_metrics_result().items()
        names = [name for name, x in results if not name.endswith("loss") and x.shape == ()]
        return metric_name(names[0]) if names else None

    def _assign(self, values: list[Any]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.value.assign(value)
        self.model.reset_metrics()

    def first_values(self, seed: int) -> list[Any]:
        """A seed's weights and random state. They come from a new model, as initializers repeat."""
        if seed not in self._first:
            # Layers that the builder shares between models must be as they were.
            self._load(self._first[0])
            model = self._build(seed)
            if model is self.model:
                raise KoptError("`build_model` must build a new model each time that it is called.")
            size = sum(math.prod(v.shape) * 4 for v in self._variables)
            if len(self._first) > max(1, min(64, _CACHED_BYTES // max(size, 1))):
                self._first.popitem()
            fresh = [*model.trainable_variables, *model.non_trainable_variables]
            self._first[seed] = [tf.identity(v.value) for v in fresh]
        return self._first[seed]

    def _evaluator(self, split: Any) -> Callable[[], dict[str, float]]:
        step, finish = (
            loops.tallied(self.model.test_step),
            functools.partial(loops.finish, self.model, ""),
        )
        if split.is_stream:
            add, report = (
                tf.function(loops.adding(step), reduce_retracing=True),
                loops.packed(finish, tf.zeros(3)),
            )
            return lambda: report(loops.over_stream(add, split.epoch(split.open())))
        data, size = self.tensors(split), 512 if split.numbers_per_example < 2048 else 64
        is_traced = loops.signature(split.first_batch()) == loops.signature(self.sample)
        step = self.traced_steps[1] if is_traced else tf.function(step)
        if split.examples <= size:
            return loops.packed(lambda: finish(step(data)))
        rows, whole = tf.range(split.examples), split.examples // size
        return loops.packed(lambda: finish(loops.over_arrays(step, data, rows, size, whole)))

    def evaluate(self, split: Any, prefix: str) -> dict[str, float]:
        return {prefix + name: x for name, x in self._evaluators(split)().items()}

    @functools.cached_property
    def _forward(self) -> Any:
        return tf.function(lambda x: self.model(x, training=True), reduce_retracing=True)

    @contextlib.contextmanager
    def _weights_to_use(self, program: Program, keep: bool) -> Iterator[None]:
        """Put in place what `fit` would leave in the model if it ended now."""
        if not program.has_average:
            yield
            return
        saved = program.finalize()
        inputs = (
            keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in program.some_batches()
        )
        if program.keeps_average:
            callbacks.refresh_batch_norm(
                self.model, itertools.islice(inputs, _NORM_BATCHES), self._forward
            )
        yield
        if not keep:
            program.restore(saved)

    def run(self, contender: Contender, trial: Trial, save: Path | None = None) -> Result:
        """Train once. An exception that belongs to the contender becomes the result's `error`."""
        with untouched_random_state():
            first = self.first_values(trial.seed)
            try:
                return self._run(contender, trial, first, save)
            except KoptError:
                raise
            except Exception as error:
                self._program = None
                return Result(contender.hyperparameters(trial.settings), error=describe(error))
            finally:
                self._load(self._first[0])

    def _prepare(
        self, contender: Contender, trial: Trial, own_schedule: bool
    ) -> tuple[Program, float]:
        """The compiled program at this trial's settings, and the seconds spent compiling."""
        program = self._program
        if (
            program
            and not (self._has_traced_randomness or own_schedule)
            and program.adopt(contender, trial)
        ):
            return program, 0.0
        start = time.perf_counter()
        # Free the last contender's state and graphs, which refer to each other, before making more.
        program = self._program = self.model.optimizer = None
        gc.collect()
        keras.utils.set_random_seed(trial.seed)
        self._program = Program(self, contender, trial, own_schedule)
        return self._program, time.perf_counter() - start

    def _run(
        self, contender: Contender, trial: Trial, first: list[Any], save: Path | None
    ) -> Result:
        program, compile_seconds = self._prepare(contender, trial, own_schedule=save is not None)
        self._load(first)
        nothing_yet = dict.fromkeys(("examples", "updates", "train_seconds"), 0.0)
        rows = [self._untrained(trial.seed) | nothing_yet | {"learning_rate": program.first_rate}]
        if self._has_traced_randomness:
            keras.utils.set_random_seed(trial.seed)
        diverged, seconds = False, 0.0
        for epoch, train_epoch in enumerate(program.epochs(trial.seed), 1):
            start = time.perf_counter()
            row = train_epoch()
            seconds += time.perf_counter() - start
            with self._weights_to_use(program, keep=epoch == contender.epochs):
                row |= self.evaluate(self.problem.validation, "val")
            examples = float(epoch * self.problem.train.examples)
            rows.append(row | {"examples": examples, "train_seconds": seconds})
            diverged = not all(
                math.isfinite(row[x]) for x in ("train_loss", "val_loss", "update_norm")
            )
            if diverged:
                rows[-1]["val_loss"] = math.nan
                break
        summary = {"compile_seconds": compile_seconds, "state_bytes": program.state_bytes}
        if trial.sees_test and self.problem.test and not diverged:
            summary |= self.evaluate(self.problem.test, "test")
        if save and not diverged:
            program.save(save)
        return Result(
            program.hyperparameters,
            {name: [row[name] for row in rows if name in row] for name in rows[-1]},
            summary,
            {"compiled_as": program.compiled_as, **probes.versions()},
            diverged,
        )

    def _untrained(self, seed: int) -> dict[str, float]:
        if seed not in self._before:
            train, validation = self.problem.train, self.problem.validation
            self._before[seed] = self.evaluate(train, "train") | self.evaluate(validation, "val")
            if not all(math.isfinite(self._before[seed][x]) for x in ("train_loss", "val_loss")):
                raise KoptError(
                    "The loss isn't finite before training. Look for NaN or inf in the data."
                )
            # Layers that draw random numbers while evaluating must not notice that this is cached.
            self._load(self.first_values(seed))
        return self._before[seed]


def _loss_scaling(optimizer: Any) -> Mapping[str, Any] | None:
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return None
    return {name: getattr(optimizer, name) for name in ("initial_scale", "dynamic_growth_steps")}
