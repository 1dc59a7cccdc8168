"""Every use of a private Keras name that the optimizers need."""

import copy
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.optimizers import Optimizer
from keras.src.backend.common import global_state
from keras.src.trainers.trainer import model_supports_jit
from keras.src.utils.naming import to_snake_case

from .base import Tensor, Variable, dtype_of

_snake_case = functools.cache(to_snake_case)


class _StateVariable(keras.Variable):
    def assign(self, value: Tensor) -> Tensor:
        try:
            return super().assign(value)
        except ValueError as error:
            raise ValueError(
                f"{self.path} has shape {tuple(self.shape)}, not {np.shape(value)}. kopt joins "
                "the state of several variables, in a way that varies by backend and device. To "
                "move it, use `model.save_weights` and `model.load_weights`, or a `.keras` file."
            ) from error


class _SettingsVariable(keras.Variable):
    """Ignores what is assigned or restored, and takes the values of its `source` instead."""

    source: Callable[[], Tensor]

    def assign(self, value: Tensor) -> Tensor:
        return super().assign(self.source())

    def _restore_from_tensors(self, restored_tensors: Any) -> None:
        """For `tf.train.Checkpoint`."""


def new_variable(
    name: str, value: Tensor, layout: Any = None, kind: type = _StateVariable
) -> Variable:
    """An optimizer's variable. Without a layout, each device of a mesh has all of it."""
    if layout is None and (distribution := keras.distribution.distribution()):
        # Without a layout, it would take the layout of any pattern that matches its weight's name.
        layout = keras.distribution.TensorLayout(
            [None] * len(value.shape), distribution.device_mesh
        )
    return kind(
        lambda shape, dtype: ops.copy(value),
        tuple(value.shape),
        dtype_of(value),
        trainable=False,
        aggregation="only_first_replica",
        layout=layout,
        name=name,
    )


def settings_variable(name: str, source: Callable[[], Tensor]) -> Variable:
    """JAX hands a step nothing but `optimizer.variables`, so settings must be among the state."""
    variable = new_variable(name, source(), kind=_SettingsVariable)
    variable.source = source
    return variable


def is_stateless() -> bool:
    """Whether assignments go to a `StatelessScope`, and not to the variables."""
    return global_state.get_global_attribute("stateless_scope") is not None


def native_value(x: Variable | Tensor) -> Tensor:
    """The raw tensor, skipping Keras's scope lookup."""
    return getattr(x, "_value", x)


def identity(variable: Variable) -> int:
    """The same for a Keras variable and for the backend's variable inside it. JAX has none."""
    native = None if keras.backend.backend() == "jax" else getattr(variable, "_value", None)
    return id(variable if native is None or not isinstance(variable, keras.Variable) else native)


def tracked_variables(optimizer: Optimizer) -> list[Variable]:
    """A wrapper's own, without those of the optimizers that it holds."""
    return optimizer._variables


def optimizer_map(optimizer: Optimizer) -> Callable[[Variable], Optimizer]:
    return optimizer._optimizer_map


def call_counter(optimizer: Optimizer) -> Variable:
    """Counts calls of `apply`, where `iterations` counts updates."""
    return optimizer._iterations


def rate_source(optimizer: Optimizer) -> Any:
    """The learning rate's variable, schedule or callable."""
    return optimizer._learning_rate


def replace_rate_source(optimizer: Optimizer, source: Any) -> None:
    if isinstance(optimizer._learning_rate, keras.Variable):
        optimizer._untrack_variable(optimizer._learning_rate)
    optimizer._learning_rate = source


def trained_by(optimizer: Optimizer) -> list[Variable]:
    return optimizer._trainable_variables


def record_build(
    optimizer: Optimizer,
    weights: Sequence[Variable],
    state: Iterable[Variable],
    averages: list[Variable],
    sums: list[Variable],
) -> None:
    """Record what Keras's own `build` would, since its callbacks and wrappers read that."""
    for variable in state:
        optimizer._track_variable(variable)
    if not optimizer.built:
        optimizer._trainable_variables.extend(weights)
    positions = {optimizer._var_key(weight): i for i, weight in enumerate(weights)}
    vars(optimizer).update(_trainable_variables_indices=positions, _accumulated_gradients=sums)
    if optimizer.use_ema:
        vars(optimizer).update(_model_variables_moving_average=averages)
    optimizer.built = True


def track(optimizer: Optimizer, variable: Variable) -> None:
    optimizer._track_variable(variable)


def untrack(optimizer: Optimizer, variables: Iterable[Variable]) -> None:
    for variable in variables:
        optimizer._untrack_variable(variable)


def positions(optimizer: Optimizer, variables: Sequence[Variable]) -> list[int]:
    optimizer._check_variables_are_known(variables)
    return [optimizer._get_variable_index(variable) for variable in variables]


def without_missing(optimizer: Optimizer, gradients: Any, variables: Any) -> tuple[Any, Any]:
    """Drop missing gradients, and store those that float8 layers want stored as they are."""
    present = optimizer._filter_empty_gradients(gradients, variables)
    return optimizer._overwrite_variables_directly_with_gradients(*present)


def excluded_variables(optimizer: Optimizer, variables: Sequence[Variable]) -> list[Variable]:
    """Those that one of Keras's optimizers was told, by `var_list`, to spare from weight decay."""
    keys = exclusions(optimizer)[1]
    return [v for v in variables if keys and optimizer._var_key(v) in keys]


def exclusions(optimizer: Optimizer) -> tuple[str | None, set[Any]]:
    """What one of Keras's optimizers spares from weight decay: a pattern, and variables' keys."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return pattern and pattern.pattern, getattr(optimizer, "_exclude_from_weight_decay", set())


def all_layers(model: keras.Model) -> list[keras.Layer]:
    return list(model._flatten_layers())


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers(include_self=False, recursive=False)


def own_variables(layer: keras.Layer) -> list[Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def automatic_names() -> set[str]:
    """Those that Keras gives layers without a name. From the second on, it adds a number."""
    kinds = [keras.Layer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    names = {_snake_case(kind.__name__) for kind in kinds}
    return {direction + name for name in names for direction in ("", "forward_", "backward_")}


def take_state_back(model: keras.Model) -> None:
    """On JAX, `fit` holds the variables' values by itself. It reads them again after this."""
    if keras.backend.backend() == "jax" and isinstance(model, keras.Model):
        model.jax_state_sync()


def lora_base(layer: keras.Layer) -> Variable:
    """The frozen kernel or table that a layer's adapters are added to."""
    return layer._embeddings if isinstance(layer, keras.layers.Embedding) else layer._kernel


def keras_allows_xla() -> bool:
    """False on Metal and with op determinism on, whatever the model."""
    return model_supports_jit(types.SimpleNamespace(_flatten_layers=list))


def is_loading() -> bool:
    """Whether Keras is deserializing a model. It loads the optimizer's state afterwards."""
    return global_state.get_global_attribute("shared_objects/id_to_obj_map") is not None


def saves_after_batch(callback: keras.callbacks.Callback, batch: int) -> bool:
    """Whether a checkpoint is due. The check counts the batch, so it runs on a copy."""
    return hasattr(callback, "_should_save_on_batch") and copy.copy(callback)._should_save_on_batch(
        batch
    )


def store_within_wrapper(store: Any) -> Any:
    """The inner optimizer's part of a file, if a loss-scaling wrapper saved this store."""
    path = f"{getattr(store, '_h5_entry_path', '')}/inner_optimizer"
    return store.get(path) if hasattr(store, "has_path") and store.has_path(path) else None


def record_optimizer(model: keras.Model, optimizer: Optimizer) -> None:
    """Give the model this optimizer, for `model.save` too, without compiling it again."""
    model.optimizer = model._compile_config.config["optimizer"] = optimizer
