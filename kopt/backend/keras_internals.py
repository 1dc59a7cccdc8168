"""All that kopt needs of Keras's insides."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
from keras import ops
from keras.optimizers import Optimizer

from .base import Tensor, Variable, dtype_of


def new_variable(name: str, value: Tensor, like: Variable = None) -> Variable:
    """An optimizer's variable, sharded like a weight of the same shape."""
    same_shape = like is not None and tuple(like.shape) == tuple(value.shape)
    return keras.Variable(
        lambda shape, dtype: ops.copy(value),
        tuple(value.shape),
        dtype_of(value),
        trainable=False,
        aggregation="only_first_replica",
        layout=getattr(like, "_layout", None) if same_shape else None,
        name=name,
    )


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
    optimizer._trainable_variables.extend(weights)
    positions = {key(optimizer, weight): i for i, weight in enumerate(weights)}
    vars(optimizer).update(_trainable_variables_indices=positions, _accumulated_gradients=sums)
    if optimizer.use_ema:
        vars(optimizer).update(_model_variables_moving_average=averages)
    optimizer.built = True


def key(optimizer: Optimizer, variable: Variable) -> Any:
    """The same for a Keras variable and for the backend's variable inside it."""
    return optimizer._var_key(variable)


def positions(optimizer: Optimizer, variables: Sequence[Variable]) -> list[int]:
    optimizer._check_variables_are_known(variables)
    return [optimizer._get_variable_index(variable) for variable in variables]


def without_missing(optimizer: Optimizer, gradients: Any, variables: Any) -> tuple[Any, Any]:
    """Drop missing gradients, and store those that float8 layers want stored as they are."""
    present = optimizer._filter_empty_gradients(gradients, variables)
    return optimizer._overwrite_variables_directly_with_gradients(*present)


def all_layers(model: keras.Model) -> list[keras.Layer]:
    return list(model._flatten_layers())


def store_within_wrapper(store: Any) -> Any:
    """The inner optimizer's part of a file, if a loss-scaling wrapper saved this store."""
    path = f"{getattr(store, '_h5_entry_path', '')}/inner_optimizer"
    return store.get(path) if hasattr(store, "has_path") and store.has_path(path) else None


def record_optimizer(model: keras.Model, optimizer: Optimizer) -> None:
    """Give the model this optimizer, for `model.save` too, without compiling it again."""
    model.optimizer = model._compile_config.config["optimizer"] = optimizer
