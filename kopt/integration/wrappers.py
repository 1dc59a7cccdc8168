"""kopt's versions of the Keras optimizers that hold others, and finding those that they hold."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from ..backend import Tensor, Variable, replicas, stepping
from ..backend import keras_internals as internals
from ..engine.gradients import all_finite, largest_entry
from ..optimizer import Optimizer

_MOST_HELD = 64
"""A longer list or dict holds data, and isn't searched for optimizers."""
LOWEST_SCALE = 2.0**-14
# In the steps after an overflow, the scale doubles while no scaled gradient is this large.
_RECOVERY_STEPS, _SMALL_GRADIENT = 32, 16.0


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer that does the updating, whether or not a loss-scaling wrapper holds it."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def parts_of(optimizer: Any) -> list[Any]:
    """The optimizers that do the updating: one, or those of a `MultiOptimizer`."""
    inner = inner_optimizer(optimizer)
    return list(getattr(inner, "optimizers", [inner]))


def within(optimizer: Any, variables: Sequence[Variable] = ()) -> list[Optimizer]:
    """The kopt optimizers that this is or holds, or will hold for these variables."""
    found = [inner_optimizer(optimizer)]
    if isinstance(found[0], keras.optimizers.MultiOptimizer):
        found = [*found[0].optimizers, *map(internals.optimizer_map(found[0]), variables)]
    return [x for x in dict.fromkeys(found) if isinstance(x, Optimizer)]


def own_optimizers(model: keras.Layer) -> list[Optimizer]:
    """The kopt optimizers in any of its attributes, since a model such as a GAN has several."""
    # TensorFlow's records of a layer's attributes may be out of date.
    held = _held([x for name, x in vars(model).items() if not name.startswith("_self_")])
    is_routed = any(hasattr(inner_optimizer(x), "optimizers") for x in held)
    variables = model.trainable_variables if is_routed else ()
    return list(dict.fromkeys(y for x in held for y in within(x, variables)))


def _held(values: Iterable[Any]) -> list[keras.Optimizer]:
    found = []
    for x in values:
        if isinstance(x, keras.optimizers.Optimizer):
            found.append(x)
        elif isinstance(x, dict | list | tuple) and len(x) <= _MOST_HELD:
            found += _held(x.values() if isinstance(x, dict) else x)
    return found


def optimizers_of(model: keras.Model) -> list[Optimizer]:
    """Its own, and those of the models in it, which only a `train_step` of its own can use."""
    parts = internals.all_layers(model) if has_own_step(model) else [model]
    holders = [x for x in parts if isinstance(x, keras.Model)]
    return list(dict.fromkeys(y for x in holders for y in own_optimizers(x)))


def has_own_step(model: keras.Model) -> bool:
    return type(model).train_step is not keras.Model.train_step


class Wrapper(keras.optimizers.Optimizer):
    """Saves only its own variables. Keras's also saves the inner ones, by position, and so fails
    to load where those are laid out differently, as on another backend."""

    def bind(self, model: keras.Model, inputs: Any = None) -> None:
        """Tell the inner optimizers which `model` their variables belong to."""
        for optimizer in within(self):
            optimizer.bind(model, inputs)

    def reset(self) -> None:
        """Forget all state and the step count, as if new."""
        internals.call_counter(self).assign(0)
        for optimizer in within(self):
            optimizer.reset()

    def save_own_variables(self, store: Any) -> None:
        for position, variable in enumerate(internals.tracked_variables(self)):
            store[str(position)] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        for position, variable in enumerate(internals.tracked_variables(self)):
            if str(position) in store.keys() and store[str(position)].shape == ():  # noqa: SIM118
                variable.assign(store[str(position)])


@keras.saving.register_keras_serializable("kopt")
class LossScaleOptimizer(Wrapper, keras.optimizers.LossScaleOptimizer):
    """Dynamic loss scaling. Under `mixed_float16`, `compile` gives it to a kopt optimizer.

    Unlike Keras's wrapper, it lowers the scale on all replicas if any has an overflow, and the
    inner optimizer's hyperparameters can be read and set through the wrapper. Its `summary`,
    `skipped_steps` and `routing` can be reached there too.

    A batch with a NaN looks like an overflow. So that such batches can't wear the scale down, it
    never falls under 2⁻¹⁴, and it climbs back at once while the scaled gradients are tiny.

    Args:
        inner_optimizer: The optimizer that does the updating.
        *args: As for Keras's wrapper: `initial_scale`, the first factor on the loss, and
            `dynamic_growth_steps`, the steps without an overflow after which it doubles.
        **kwargs: The same by name, and `name`.
    """

    def __init__(self, inner_optimizer: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(inner_optimizer, *args, **kwargs)
        # Keras's constructor sets `weight_decay` and the like, which would hide the inner's.
        for name in self._inner_fields() - {"use_ema", "gradient_accumulation_steps"}:
            self.__dict__.pop(name, None)

    def build(self, var_list: Sequence[Variable]) -> None:
        if not self.built:
            with stepping.eagerly():
                super().build(var_list)
                Wrapper.load_own_variables(self, self.__dict__.pop("_loaded", {}))

    def reset(self) -> None:
        """Forget the loss scale, all state and the step count, as if new."""
        super().reset()
        self.__dict__.pop("_loaded", None)
        if self.built:
            self.step_counter.assign(0)
            self.dynamic_scale.assign(self.initial_scale)

    def load_own_variables(self, store: Any) -> None:
        own = {key: np.array(store[key]) for key in "0123" if key in store.keys()}  # noqa: SIM118
        if internals.store_within_wrapper(store) is None and set(store.keys()) != set("0123"):
            # It was saved without loss scaling.
            self.inner_optimizer.load_own_variables(store)
        elif self.built:
            super().load_own_variables(own)
        else:
            self.__dict__["_loaded"] = own

    @stepping.unrecorded
    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        super().apply(grads, trainable_variables)
        scale, steps = self.dynamic_scale.value, self.step_counter.value
        self.dynamic_scale.assign(self._recovered(scale, steps, grads))

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        weights, state = super().stateless_apply(optimizer_variables, grads, trainable_variables)
        places = [id(v) for v in self.variables]
        scale, steps = (places.index(id(v)) for v in (self.dynamic_scale, self.step_counter))
        state[scale] = self._recovered(state[scale], state[steps], grads)
        return weights, state

    def _recovered(self, scale: Tensor, steps: Tensor, grads: Sequence[Tensor]) -> Tensor:
        """The scale after a step. `steps` counts those since Keras last changed it."""
        may_rise = (steps > 0) & (steps <= _RECOVERY_STEPS) & (scale < self.initial_scale)
        largest = ops.cond(
            may_rise, lambda: largest_entry(grads), lambda: ops.full((), np.inf, "float32")
        )
        is_low = replicas.sum_over_replicas(largest) < _SMALL_GRADIENT
        return ops.maximum(
            ops.where(is_low, 2 * scale, scale), min(LOWEST_SCALE, self.initial_scale)
        )

    def check_finite(self, grads: Sequence[Tensor]) -> Tensor:
        overflows = 1 - ops.cast(all_finite(grads), "float32")
        return ops.equal(replicas.sum_over_replicas(overflows), 0)

    def _inner_fields(self) -> set[str]:
        inner = vars(self).get("inner_optimizer")
        return set(inner.settings.fields if isinstance(inner, Optimizer) else ())

    def __getattr__(self, name: str) -> Any:
        if name not in self._inner_fields() | {"summary", "skipped_steps", "routing"}:
            raise AttributeError(f"{type(self).__name__} has no attribute `{name}`.")
        return getattr(self.inner_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._inner_fields():
            setattr(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)


@keras.saving.register_keras_serializable("kopt")
class MultiOptimizer(Wrapper, keras.optimizers.MultiOptimizer):
    """Keras's, for one that holds kopt optimizers."""


def with_kopts_wrappers(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The same inner optimizers, in kopt's wrappers instead of Keras's."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer.inner_optimizer = with_kopts_wrappers(optimizer.inner_optimizer)
    ours: keras.Optimizer
    if type(optimizer) is keras.optimizers.LossScaleOptimizer:
        scaling = optimizer.initial_scale, optimizer.dynamic_growth_steps
        ours = LossScaleOptimizer(optimizer.inner_optimizer, *scaling, name=optimizer.name)
    elif type(optimizer) is keras.optimizers.MultiOptimizer:
        routes = internals.optimizer_map(optimizer)
        ours = MultiOptimizer(routes, optimizer.loss_scale_factor, optimizer.name)
    else:
        return optimizer
    if optimizer.built:
        ours.build(internals.trained_by(optimizer))
        ours.set_weights(optimizer.variables)
    return ours
