"""Runs trials on one problem's model, which is reset between them."""

import functools
import gc
import math
import time
from pathlib import Path
from typing import Any

import keras
from keras import ops

from kopt.backend.keras_globals import numbered_from, numbering, seed_global_generator
from kopt.backend.keras_internals import all_layers, record_optimizer
from kopt.integration.wrappers import parts_of

from ..contenders.contender import Contender
from ..contenders.current import current_spec, problem_settings
from ..errors import KoptError, OutOfTimeError, TrainingError, describe
from ..files import replacing
from ..problems import callbacks
from ..problems.problem import Problem
from ..problems.streams import Split, Stream
from ..records import Objective, Result, Trial, has_diverged, metric_name
from ..seeding import ODD_SEED, private_layer_seeds, seed_all, untouched_random_state
from . import configs, metrics, recompiling, scratch
from .backend import devices, operations
from .keeping import Keeper
from .runners import choice
from .runners.program import Program, Row
from .runners.recorder import Deadline, Recorder, hopeless_from
from .shared_model import Purpose, SharedModel, preprocesses

_CACHED_BYTES = 2**26


def _values(model: keras.Model) -> list[Any]:
    return operations.copies(model.trainable_variables + model.non_trainable_variables)


class Trainer:
    """The model, its runner, and each seed's first weights.

    Args:
        purpose: What the model is trained for.

    Attributes:
        current: The optimizer that the model was compiled with, if it was given one.
        settings: That optimizer's clipping and the like, which all contenders get.
        keeper: It is offered each trial's weights. By default it keeps none.
    """

    @untouched_random_state()
    def __init__(self, problem: Problem, purpose: Purpose = "trials") -> None:
        self.problem, self._purpose, self._sample = problem, purpose, problem.train.first_batch()
        self._first: dict[int, list[Any]] = {}
        self._untrained_scores: dict[tuple[int, int], Row] = {}
        self._has_run = False
        self.keeper = Keeper(Objective(), from_seconds=math.inf)
        self._set_up()
        chosen = self.runner.shared.chosen
        self.current = None if chosen is None else current_spec(chosen)
        self.settings = (
            {} if chosen is None else problem_settings(chosen, self.model.trainable_variables)
        )

    def _new_model(self) -> SharedModel:
        model = self._build(0)
        self._first.setdefault(0, _values(model))
        return SharedModel(model, self.problem, self._purpose)

    def _set_up(self) -> None:
        self.runner, reason = choice.choose(self._new_model)
        self.model = self.runner.model
        self.metrics = metrics.of(self.model)
        self._model_bytes = sum(math.prod(x.shape) * 4 for x in self._first[0])
        self._facts = {"runner": self.runner.name, "device": devices.machine()}
        self._facts |= {"kopt.compile": recompiling.arguments(self.model), **devices.versions()}
        if reason:
            self._facts["runner.reason"] = reason

    def _build(self, seed: int, with_tensorflow: bool = True) -> keras.Model:
        seed_all(seed, with_tensorflow)
        if self.problem.numbering is None:
            self.problem.numbering = numbering()
        try:
            with private_layer_seeds(seed), numbered_from(self.problem.numbering):
                model = self.problem.build_model()
                if not isinstance(model, keras.Model) or not model.compiled:
                    raise KoptError(
                        "`build_model` must return a Keras model that has been compiled."
                    )
                # A model with its own step may have no `call`, but then its parts must be built.
                layers, has_call = all_layers(model), type(model).call is not keras.Model.call
                is_built = all(x.built for x in layers if has_call or x is not model)
                if not (is_built or preprocesses(model)):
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
            if len(self._first) > max(1, min(64, _CACHED_BYTES // max(self._model_bytes, 1))):
                self._first.popitem()
            self._first[seed] = self._drawn(seed, self._draws_from_tensorflow)
        return self._first[seed]

    @functools.cached_property
    def _draws_from_tensorflow(self) -> bool:
        """Keras's own initializers don't, and then TensorFlow can be spared a new seed."""
        seed_all(ODD_SEED)
        return not self._repeats(with_tensorflow=False)

    @property
    def follows_the_seed(self) -> bool:
        """Whether a seed always gives the same first weights."""
        return not self._draws_from_tensorflow or self._repeats(with_tensorflow=True)

    def _repeats(self, with_tensorflow: bool) -> bool:
        pairs = zip(self._drawn(0, with_tensorflow), self._first[0], strict=True)
        return all(ops.all(ops.equal(a, b)) for a, b in pairs)

    def _drawn(self, seed: int, with_tensorflow: bool) -> list[Any]:
        # Layers that the builder shares between models must be as they were.
        self.runner.load(self._first[0])
        if (model := self._build(seed, with_tensorflow)) is self.model:
            raise KoptError("`build_model` must build a new model each time that it is called.")
        values = _values(model)
        del model
        self._collect_old_models()
        return values

    def _collect_old_models(self) -> None:
        """A model's parts refer to each other, so it isn't freed by itself."""
        if self._model_bytes > _CACHED_BYTES // 8:
            gc.collect()

    def _evaluate(self, split: Split, prefix: str, size: int) -> Row:
        return {f"{prefix}_{name}": x for name, x in self.runner.evaluate(split, size).items()}

    def _renamed(self, row: Row, seed: int) -> Row:
        """Convert a row from Keras's names and units to the logged ones."""
        prefixes, units = ("train", "val", "test"), self.problem.units(seed)
        row = {name: x * units.get(name.partition("_")[2], 1.0) for name, x in row.items()}
        names = {f"{p}_{x.in_keras}": f"{p}_{x.name}" for x in self.metrics for p in prefixes}
        return {names.get(name) or metric_name(name): x for name, x in row.items()}

    @untouched_random_state()
    def run(
        self,
        contender: Contender,
        trial: Trial,
        save: Path | None = None,
        deadline: float = math.inf,
    ) -> Result:
        """Train once. An exception that belongs to the contender becomes the result's `error`.

        After the `deadline`, on the clock of `time.monotonic`, no epoch is begun, and under `fit`
        no batch.
        """
        if self._has_run and self.runner.needs_new_model():
            del self.runner, self.model
            self._collect_old_models()
            self._set_up()
        self._has_run = True
        try:
            return self._run(contender, trial, save, deadline)
        except (KoptError, OutOfTimeError):
            raise
        except Exception as error:
            return Result(
                contender.hyperparameters(trial.tuned), error=self._explain(error, contender)
            )
        finally:
            self.runner.load(self._first[0])

    def _explain(self, error: Exception, contender: Contender) -> str:
        """Keras refuses to set the rate of an optimizer that has a schedule."""
        if contender.schedule == "constant" or not configs.users_code(
            self.runner.shared.new_callbacks()
        ):
            return describe(error)
        advice = "If a callback of yours sets the rate, pass `--schedule constant`."
        return f"{describe(error)} {advice}"

    def _run(
        self, contender: Contender, trial: Trial, save: Path | None, deadline: float
    ) -> Result:
        first, splits = self.first_values(trial.seed), self.problem.splits(trial.seed)
        program, compile_seconds = self.runner.start(contender, trial)
        self.runner.load(first)
        nothing_yet = dict.fromkeys(("examples", "updates", "train_seconds"), 0.0)
        size = program.evaluation_batch_size
        untrained = self._untrained(trial.seed, size) | {"learning_rate": program.first_rate()}
        start = time.perf_counter()
        recorder = self._fit(program, trial, untrained["val_loss"], deadline)
        rows = [untrained | nothing_yet, *(self._renamed(row, trial.seed) for row in recorder.rows)]
        diverged = not math.isfinite(rows[-1]["val_loss"])
        summary = {"compile_seconds": compile_seconds, "state_bytes": float(program.state_bytes)}
        summary["batches"] = float(recorder.batches)
        summary["other_seconds"] = time.perf_counter() - start - program.seconds
        if trial.sees_test and splits.test and not diverged:
            summary |= self._renamed(self._evaluate(splits.test, "test", size), trial.seed)
        if save and not diverged:
            record_optimizer(self.model, program.as_saved())
            self.save(self.model, save, trial.seed)
        curves = {name: [row[name] for row in rows if name in row] for name in rows[-1]}
        facts = {"compiled_as": program.compiled_as, **self._facts, **contender.facts}
        result = Result(program.hyperparameters, curves, summary, facts, diverged)
        self.keeper.offer(contender.name, trial, result, self.runner.variables)
        return result

    def _fit(self, program: Program, trial: Trial, untrained: float, deadline: float) -> Recorder:
        """Its last row scores the weights that `fit` leaves."""
        splits = self.problem.splits(trial.seed)
        own = self.runner.shared.new_callbacks()
        metrics.point_monitors(own, self.metrics)
        watched = None
        if any(map(callbacks.may_watch_validation, own)):
            watched = splits.stopping or splits.validation
        elif preprocesses(self.model):
            # Each call of `evaluate` would trace the preprocessing again.
            watched = splits.validation
        score = functools.partial(
            self._evaluate, splits.validation, "val", program.evaluation_batch_size
        )
        # A callback may rescue a run, by lowering the rate or by restoring weights.
        limit = math.inf if own else hopeless_from(untrained, trial.to_beat)
        recorder = Recorder(program, None if watched is splits.validation else score, limit)
        timers = [Deadline(deadline)] if deadline < math.inf else []
        seed_global_generator(trial.seed)
        with scratch.diverted(self.model, [] if self._purpose == "train" else own):
            self.runner.fit(program, watched, [*timers, recorder, *own])
        last = recorder.rows[-1]
        has_blown_up = has_diverged(last)
        if own or any(part.use_ema for part in parts_of(program.optimizer)):
            last |= score()
        # A callback may have put back weights from before the blow-up.
        if has_blown_up and not any(getattr(x, "restore_best_weights", False) for x in own):
            last["val_loss"] = math.nan
        return recorder

    @untouched_random_state()
    def kept_model(self, contender: Contender, trial: Trial) -> keras.Model:
        """A new model with the weights that the `keeper` holds, and a new optimizer."""
        model = self._build(trial.seed)
        variables = model.trainable_variables + model.non_trainable_variables
        for variable, value in zip(variables, self.keeper.values(trial), strict=True):
            variable.assign(value)
        shared = SharedModel(model, self.problem, "winner")
        with shared.scope():
            optimizer = shared.build_optimizer(contender.spec, contender.optimizer(trial.tuned))
        shared.use(optimizer)
        record_optimizer(model, optimizer)
        return model

    def save(self, model: keras.Model, path: Path, seed: int) -> None:
        try:
            with replacing(path) as partial:
                model.save(partial)
                self.problem.complete(partial, seed)
        except Exception as error:
            raise TrainingError(f"Saving {path} failed. {describe(error)}") from error

    def _untrained(self, seed: int, size: int) -> Row:
        if (seed, size) not in self._untrained_scores:
            train, validation, *_ = self.problem.splits(seed)
            seed_all(
                seed, with_tensorflow=isinstance(train, Stream) or isinstance(validation, Stream)
            )
            scores = self._evaluate(train, "train", size) | self._evaluate(validation, "val", size)
            if has_diverged(scores):
                raise KoptError(
                    "The loss isn't finite before training. Look for NaN or inf in the data."
                )
            self._untrained_scores[seed, size] = self._renamed(scores, seed)
            # Layers that draw random numbers while evaluating must not notice that this is cached.
            self.runner.load(self.first_values(seed))
        return self._untrained_scores[seed, size]
