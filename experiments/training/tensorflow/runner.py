"""One model's traced steps. It is compiled once for each contender, and reset between trials."""

import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from ...contenders.contender import Contender
from ...contenders.specs import OptimizerSpec
from ...errors import KoptError, describe
from ...problems.problem import Problem
from ...records import Trial
from . import graphs, loops
from .compiled import SEEDED_WHEN_TRACED, CompiledTraining, Setup

_KEPT_BYTES = 2**26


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
        compiled, self._traced = model.optimizer, self._trace()
        operations = set.union(*map(graphs.operations, self._traced))
        is_random = any(op.startswith(SEEDED_WHEN_TRACED) for op in operations)
        self._setup = Setup(
            model, compiled, is_random, bool(problem.pool and not problem.pool.resampler.is_even)
        )
        variables = model.trainable_variables + model.non_trainable_variables
        self._variables = [v.value for v in variables]
        self._trainings: dict[str, CompiledTraining] = {}
        self._evaluators: dict[Any, Callable[[Any], dict[str, float]]] = {}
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

    def describe_update(self, spec: OptimizerSpec) -> str | None:
        variables, optimizer = (
            self._model.trainable_variables,
            self._setup.join(spec, spec.make({})),
        )
        optimizer.build(variables)
        update = tf.function(lambda grads: optimizer.apply(grads, variables), autograph=False)
        traced = update.get_concrete_function([tf.TensorSpec(v.shape, v.dtype) for v in variables])
        return graphs.fingerprint(traced, variables)

    def _assign(self, values: list[Any]) -> None:
        loops.assign(self._variables, values)
        self._model.reset_metrics()

    def load(self, values: list[Any]) -> None:
        self._load(values)

    def _evaluator(self, split: Any) -> Callable[[Any], dict[str, float]]:
        step = loops.tallied(self._model.test_step)
        finish = functools.partial(loops.finish, self._model)
        if split.is_stream:
            add = tf.function(loops.adding(step), reduce_retracing=True)
            report = loops.packed(finish, tf.zeros(3))
            return lambda split: report(loops.over_stream(add, split.epoch(split.open())))
        feed, size = (
            loops.Feed(split, self._setup.is_uneven),
            512 if split.numbers_per_example < 2048 else 64,
        )
        is_traced = loops.signature(split.first_batch()) == self._signature
        step = self._traced[1] if is_traced else tf.function(step)
        is_one_batch = split.examples <= size and not self._setup.is_uneven

        def evaluate(*arrays: Any) -> loops.Logs:
            if is_one_batch:
                return finish(step(feed.nest(arrays)))
            length = arrays[0].shape[0] or tf.shape(arrays[0])[0]
            return finish(
                loops.over_arrays(step, feed.nest(arrays), tf.range(length), size, length // size)
            )

        compiled = loops.packed(evaluate, *feed.specs)
        return lambda split: compiled(*loops.tensors(split))

    def evaluate(self, split: Any) -> dict[str, float]:
        key = split if split.is_stream else (split.layout, self._setup.is_uneven or split.examples)
        if key not in self._evaluators:
            self._evaluators[key] = self._evaluator(split)
        return self._evaluators[key](split)

    def start(
        self, contender: Contender, trial: Trial, split: Any, saved: bool
    ) -> tuple[CompiledTraining, float]:
        """Contenders take turns, so those with little state stay compiled."""
        training, seconds = self._trainings.pop(contender.name, None), 0.0
        if saved or not (training and training.adopt(contender, trial)):
            start, is_stale = time.perf_counter(), training is not None
            training = self._model.optimizer = None
            while sum(x.state_bytes for x in self._trainings.values()) > _KEPT_BYTES:
                self._trainings.popitem()
                is_stale = True
            if is_stale:
                # Their state and graphs refer to each other, and must go before more are made.
                gc.collect()
            keras.utils.set_random_seed(trial.seed)
            training = CompiledTraining(self._setup, contender, trial, split, saved)
            seconds = time.perf_counter() - start
        assert training is not None
        training.begin(split)
        if not saved:
            self._trainings[contender.name] = training
        return training, seconds
