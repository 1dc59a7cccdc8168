"""One model's traced steps. It is compiled once for each contender, and reset between trials."""

import functools
import gc
import time
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from ...contenders.contender import Contender
from ...errors import KoptError, describe
from ...problems.problem import Problem
from ...records import Trial
from . import graphs, loops
from .compiled import SEEDED_WHEN_TRACED, CompiledTraining, Setup


class _Watcher(keras.optimizers.Optimizer):
    """Stands in for the contenders while the model's step is traced for inspection."""

    def __init__(self) -> None:
        super().__init__(0.0)
        self.seen: list[Any] = []

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        self.seen = [g for g in grads if g is not None]
        self.seen += [v.constraint(v) for v in trainable_variables or () if v.constraint]


class TensorFlowRunner:
    def __init__(self, model: keras.Model, problem: Problem) -> None:
        self._model, self._signature = model, loops.signature(problem.train.first_batch())
        self._tensors = functools.cache(lambda split: split.map(tf.convert_to_tensor))
        scaling, self._traced = _loss_scaling(model.optimizer), self._trace()
        operations = set.union(*map(graphs.operations, self._traced))
        is_random = any(op.startswith(SEEDED_WHEN_TRACED) for op in operations)
        self._setup = Setup(model, problem.train, self._tensors, scaling, is_random)
        variables = model.trainable_variables + model.non_trainable_variables
        self._variables = [v.value for v in variables]
        self._training: CompiledTraining | None = None
        self._evaluators = functools.cache(self._evaluator)
        self._load = tf.function(self._assign, autograph=False)

    def _trace(self) -> list[Any]:
        """A training and an evaluation step, which also builds the model's loss and metrics."""
        watcher = self._model.optimizer = _Watcher()
        train = tf.function(lambda x: (loops.tallied(self._model.train_step)(x), watcher.seen))
        test = tf.function(loops.tallied(self._model.test_step))
        try:
            traced = [f.get_concrete_function(self._signature) for f in (train, test)]
        except Exception as error:
            raise KoptError(
                f"The model can't be trained on this data. {describe(error)}"
            ) from error
        if not watcher.seen:
            raise KoptError(
                "The model's `train_step` never updates a weight with `self.optimizer`."
            )
        return traced

    def describe_steps(self) -> list[Any] | None:
        steps = [graphs.fingerprint(step, self._model.variables) for step in self._traced]
        return None if None in steps else [steps, self._setup.loss_scaling]

    def describe_update(self, optimizer: Any) -> str | None:
        variables = self._model.trainable_variables
        if hasattr(optimizer, "bind"):
            optimizer.bind(self._model)
        optimizer.build(variables)
        update = tf.function(lambda grads: optimizer.apply(grads, variables), autograph=False)
        traced = update.get_concrete_function([tf.TensorSpec(v.shape, v.dtype) for v in variables])
        return graphs.fingerprint(traced, variables)

    def _assign(self, values: list[Any]) -> None:
        loops.assign(self._variables, values)
        self._model.reset_metrics()

    def load(self, values: list[Any]) -> None:
        self._load(values)

    def _evaluator(self, split: Any) -> Callable[[], dict[str, float]]:
        step = loops.tallied(self._model.test_step)
        finish = functools.partial(loops.finish, self._model)
        if split.is_stream:
            add = tf.function(loops.adding(step), reduce_retracing=True)
            report = loops.packed(finish, tf.zeros(3))
            return lambda: report(loops.over_stream(add, split.epoch(split.open())))
        data, size = self._tensors(split), 512 if split.numbers_per_example < 2048 else 64
        is_traced = loops.signature(split.first_batch()) == self._signature
        step = self._traced[1] if is_traced else tf.function(step)
        if split.examples <= size:
            return loops.packed(lambda: finish(step(data)))
        rows, whole = tf.range(split.examples), split.examples // size
        return loops.packed(lambda: finish(loops.over_arrays(step, data, rows, size, whole)))

    def evaluate(self, split: Any) -> dict[str, float]:
        return self._evaluators(split)()

    def start(
        self, contender: Contender, trial: Trial, saved: bool
    ) -> tuple[CompiledTraining, float]:
        training, self._training = self._training, None
        if training and not saved and training.adopt(contender, trial):
            self._training = training
            return training, 0.0
        start = time.perf_counter()
        # Free the last contender's state and graphs, which refer to each other, before making more.
        training = self._model.optimizer = None
        gc.collect()
        keras.utils.set_random_seed(trial.seed)
        self._training = CompiledTraining(self._setup, contender, trial, saved)
        return self._training, time.perf_counter() - start


def _loss_scaling(optimizer: Any) -> Mapping[str, Any] | None:
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return None
    return {name: getattr(optimizer, name) for name in ("initial_scale", "dynamic_growth_steps")}
