"""Runs trials on one problem's model, which is reset between them."""

import math
import time
from pathlib import Path
from typing import Any

import keras
from keras import ops

from kopt.backend import backend
from kopt.backend.keras_internals import all_layers, record_optimizer
from kopt.hooks import chosen_optimizer

from ..contenders.contender import Contender
from ..contenders.current import current_spec
from ..errors import KoptError, OutOfTimeError, describe
from ..files import replacing
from ..problems.problem import Problem
from ..records import Result, Trial, has_diverged
from ..seeding import private_layer_seeds, untouched_random_state
from . import metrics, probes
from .runner import Runner

_CACHED_BYTES = 2**28


def _runner(model: keras.Model, problem: Problem) -> Runner:
    from .tensorflow.runner import TensorFlowRunner

    return TensorFlowRunner(model, problem)


def _values(model: keras.Model) -> list[Any]:
    variables = model.trainable_variables + model.non_trainable_variables
    return [ops.copy(backend.read(v)) for v in variables]


class Trainer:
    def __init__(self, problem: Problem) -> None:
        if backend.name != "tensorflow":
            raise KoptError(f"Comparisons run on TensorFlow, but KERAS_BACKEND is {backend.name}.")
        self.problem, self._sample = problem, problem.train.first_batch()
        with untouched_random_state():
            self.model = self._build(0)
        chosen = chosen_optimizer(self.model)
        self.current = None if chosen is None else current_spec(chosen)
        self.runner = _runner(self.model, problem)
        self.metrics = metrics.of(self.model)
        self._first = {0: _values(self.model)}
        self._before: dict[int, dict[str, float]] = {}

    def _build(self, seed: int) -> keras.Model:
        keras.utils.set_random_seed(seed)
        try:
            with private_layer_seeds(seed):
                model = self.problem.build_model()
                if not isinstance(model, keras.Model) or not model.compiled:
                    raise KoptError(
                        "`build_model` must return a Keras model that has been compiled."
                    )
                if not all(layer.built for layer in all_layers(model)):
                    x = keras.utils.unpack_x_y_sample_weight(self._sample)[0]
                    model(keras.tree.map_structure(ops.convert_to_tensor, x))
        except KoptError:
            raise
        except Exception as error:
            raise KoptError(f"Building the model failed. {describe(error)}") from error
        return model

    def first_values(self, seed: int) -> list[Any]:
        """A seed's weights and random state. They come from a new model, as initializers repeat."""
        if seed not in self._first:
            # Layers that the builder shares between models must be as they were.
            self.runner.load(self._first[0])
            model = self._build(seed)
            if model is self.model:
                raise KoptError("`build_model` must build a new model each time that it is called.")
            size = sum(math.prod(x.shape) * 4 for x in self._first[0])
            if len(self._first) > max(1, min(64, _CACHED_BYTES // max(size, 1))):
                self._first.popitem()
            self._first[seed] = _values(model)
        return self._first[seed]

    def _evaluate(self, split: Any, prefix: str) -> dict[str, float]:
        return self._renamed(
            {f"{prefix}_{name}": x for name, x in self.runner.evaluate(split).items()}
        )

    def _renamed(self, row: dict[str, float]) -> dict[str, float]:
        for metric in self.metrics:
            for prefix in ("train", "val", "test"):
                if (key := f"{prefix}_{metric.in_keras}") in row:
                    row[f"{prefix}_{metric.name}"] = row.pop(key)
        return row

    def run(
        self,
        contender: Contender,
        trial: Trial,
        save: Path | None = None,
        deadline: float = math.inf,
    ) -> Result:
        """Train once. An exception that belongs to the contender becomes the result's `error`.

        After the `deadline`, on the clock of `time.monotonic`, no epoch is begun.
        """
        with untouched_random_state():
            first = self.first_values(trial.seed)
            try:
                return self._run(contender, trial, first, save, deadline)
            except (KoptError, OutOfTimeError):
                raise
            except Exception as error:
                return Result(contender.hyperparameters(trial.tuned), error=describe(error))
            finally:
                self.runner.load(self._first[0])

    def _run(
        self,
        contender: Contender,
        trial: Trial,
        first: list[Any],
        save: Path | None,
        deadline: float,
    ) -> Result:
        splits = self.problem.splits(trial.seed)
        training, compile_seconds = self.runner.start(
            contender, trial, splits.train, save is not None
        )
        self.runner.load(first)
        nothing_yet = dict.fromkeys(("examples", "updates", "train_seconds"), 0.0)
        rows = [self._untrained(trial.seed) | nothing_yet | {"learning_rate": training.first_rate}]
        diverged, seconds = False, 0.0
        for epoch, train_epoch in enumerate(training.epochs(trial.seed), 1):
            if time.monotonic() > deadline:
                raise OutOfTimeError
            start = time.perf_counter()
            row = self._renamed(train_epoch())
            seconds += time.perf_counter() - start
            with training.weights_to_use(keep=epoch == contender.epochs):
                row |= self._evaluate(splits.validation, "val")
            examples = float(epoch * splits.train.examples)
            rows.append(row | {"examples": examples, "train_seconds": seconds})
            if diverged := has_diverged(row):
                rows[-1]["val_loss"] = math.nan
                break
        state_bytes = float(probes.state_bytes(training.optimizer))
        summary = {"compile_seconds": compile_seconds, "state_bytes": state_bytes}
        if trial.sees_test and splits.test and not diverged:
            summary |= self._evaluate(splits.test, "test")
        if save and not diverged:
            self._save(training.optimizer, save)
        curves = {name: [row[name] for row in rows if name in row] for name in rows[-1]}
        facts = {"compiled_as": training.compiled_as, **probes.versions()}
        return Result(training.hyperparameters, curves, summary, facts, diverged)

    def _save(self, optimizer: Any, path: Path) -> None:
        record_optimizer(self.model, optimizer)
        try:
            with replacing(path) as partial:
                self.model.save(partial)
        except Exception as error:
            raise KoptError(f"Saving {path} failed. {describe(error)}") from error

    def _untrained(self, seed: int) -> dict[str, float]:
        if seed not in self._before:
            train, validation, _ = self.problem.splits(seed)
            self._before[seed] = self._evaluate(train, "train") | self._evaluate(validation, "val")
            if has_diverged(self._before[seed]):
                raise KoptError(
                    "The loss isn't finite before training. Look for NaN or inf in the data."
                )
            # Layers that draw random numbers while evaluating must not notice that this is cached.
            self.runner.load(self.first_values(seed))
        return self._before[seed]
