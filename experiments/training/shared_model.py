"""One model, and how each contender's optimizer takes the place of its own."""

import contextlib
import sys
from typing import Any, Literal

import keras

from kopt.backend import sparsity, stepping, storage
from kopt.backend.keras_internals import all_layers, trained_by
from kopt.integration.hooks import chosen_optimizer
from kopt.integration.inputs import input_batches
from kopt.integration.wrappers import (
    LossScaleOptimizer,
    inner_optimizer,
    with_kopts_wrappers,
    within,
)

from ..contenders.current import CurrentSpec
from ..contenders.specs import OptimizerSpec
from ..errors import KoptError
from ..problems import callbacks
from ..problems.problem import Problem
from .backend.keras_internals import copy_exclusions

Purpose = Literal["trials", "winner", "train"]
"""A comparison's many trials, its one run that is saved, or a run of `train`."""


def preprocesses(model: keras.Model) -> bool:
    """Whether its `fit` turns raw data into the model's inputs, as a KerasHub task's does."""
    return hasattr(model, "preprocess_samples")


class SharedModel:
    """The model that all contenders train in turn.

    Attributes:
        compiled: The optimizer that the model came with.
        chosen: That optimizer, or None if that is only Keras's default.
        others: The model's other optimizers, as a GAN has, by their attributes' names.
        purpose: What the model is trained for.
    """

    def __init__(self, model: keras.Model, problem: Problem, purpose: Purpose) -> None:
        self.model, self.problem, self.purpose = model, problem, purpose
        self.compiled, self.chosen = model.optimizer, chosen_optimizer(model)
        held = [
            (layer, name, x)
            for layer in all_layers(model)
            for name, x in vars(layer).items()
            if isinstance(x, keras.optimizers.Optimizer)
        ]
        own = self.compiled, inner_optimizer(self.compiled)
        self._places = [(layer, name) for layer, name, x in held if x in own]
        self.others = {name: x for _, name, x in held if x not in own}

    @property
    def is_uneven(self) -> bool:
        """Whether the replicates' splits differ in length."""
        return bool(self.problem.pool and not self.problem.pool.resampler.is_even)

    @property
    def loss_scaling(self) -> dict[str, Any] | None:
        if not isinstance(self.compiled, keras.optimizers.LossScaleOptimizer):
            return None
        return {x: getattr(self.compiled, x) for x in ("initial_scale", "dynamic_growth_steps")}

    @property
    def replicas(self) -> int:
        """How many a TensorFlow strategy has."""
        return getattr(getattr(self.model, "distribute_strategy", None), "num_replicas_in_sync", 1)

    @property
    def is_distributed(self) -> bool:
        return self.replicas > 1 or keras.distribution.distribution() is not None

    def new_callbacks(self) -> list[callbacks.Callback]:
        make = callbacks.made if self.purpose == "train" else callbacks.for_comparison
        return make(self.problem.callbacks)

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Where variables get a copy on each of the model's replicas."""
        strategy = getattr(self.model, "distribute_strategy", None)
        return strategy.scope() if strategy else contextlib.nullcontext()

    def build_optimizer(self, spec: OptimizerSpec, optimizer: Any) -> Any:
        """Do for a new optimizer what `compile` would. Returns it built, in any loss scaling."""
        if isinstance(spec, CurrentSpec):
            copy_exclusions(inner_optimizer(self.compiled), optimizer)
        if within(optimizer):
            optimizer = with_kopts_wrappers(optimizer)
        for part in within(optimizer, self.model.trainable_variables):
            part.bind(self.model)
            part.binding.example = self._example
        if scaling := self.loss_scaling:
            optimizer = LossScaleOptimizer(optimizer, **scaling)
        has_share = self.others and self.compiled.built
        optimizer.build(trained_by(self.compiled) if has_share else self.model.trainable_variables)
        return optimizer

    def _example(self) -> Any:
        batch = self.problem.train.first_batch()
        if preprocesses(self.model):
            from .runners.tensorflow import datasets

            batch = datasets.preprocessed(self.model, batch)
        return next(input_batches(keras.utils.unpack_x_y_sample_weight(batch)[0], sys.maxsize))

    def use(self, optimizer: Any) -> None:
        """Put the optimizer wherever the model held the one that it was compiled with."""
        for layer, name in [(self.model, "optimizer"), *self._places]:
            vars(layer)[name] = optimizer

    def never_applied(self, cause: str = "") -> KoptError:
        if not self.others:
            return KoptError(
                "The model's `train_step` never updates a weight with `self.optimizer`."
            )
        return KoptError(
            f"The model has optimizers of its own ({', '.join(self.others)}), and kopt compares "
            "one. Name that one by passing it to `super().compile(optimizer=...)` too, and have "
            f"`train_step` and `test_step` report a `loss` that says how good the model is.{cause}"
        )


class StandInOptimizer(keras.optimizers.Optimizer):
    """Stands in for the contenders while the model's step is traced for inspection."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(0.0)
        self.build(model.trainable_variables)
        self.has_updated = False

    @stepping.unrecorded
    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        for g, v in zip(grads, trainable_variables or trained_by(self), strict=True):
            if g is not None:
                self.has_updated = True
                moved = storage.read(v) - keras.ops.cast(sparsity.dense(g, v), v.dtype)
                v.assign(v.constraint(moved) if v.constraint else moved)
