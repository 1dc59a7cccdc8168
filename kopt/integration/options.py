"""Options for any Keras optimizer, beyond those of its constructor."""

from collections.abc import Sequence
from typing import Any, TypeVar

import keras

from .wrappers import inner_optimizer, parts_of

AnyOptimizer = TypeVar("AnyOptimizer", bound=keras.optimizers.Optimizer)


def with_options(
    optimizer: AnyOptimizer,
    *,
    refresh_batch_norm: bool = False,
    exclude_from_weight_decay: Sequence[str] = (),
    **settings: Any,
) -> AnyOptimizer:
    """Change a new optimizer, kopt's or Keras's, and return it.

    Args:
        optimizer: One that hasn't been built.
        refresh_batch_norm: Whether `fit` measures batch normalization's statistics anew after each
            epoch, as it always does for Schedule-Free.
        exclude_from_weight_decay: Patterns for the names of variables that don't decay.
        **settings: Attributes to set, such as `clipnorm`. A `MultiOptimizer` passes them on.
    """
    if optimizer.built:
        raise ValueError("`with_options` needs an optimizer that hasn't been built.")
    for part in parts_of(optimizer):
        for name, value in settings.items():
            if not hasattr(part, name):
                raise TypeError(f"{type(part).__name__} has no setting `{name}`.")
            setattr(part, name, value)
        if names := exclude_from_weight_decay:
            part.exclude_from_weight_decay(var_names=[names] if isinstance(names, str) else names)
    if refresh_batch_norm:
        refresh_from_now_on(optimizer)
    return optimizer


def refresh_from_now_on(optimizer: keras.optimizers.Optimizer) -> None:
    vars(inner_optimizer(optimizer))["_refreshes_batch_norm"] = True


def refreshes_batch_norm(optimizer: Any) -> bool:
    return getattr(inner_optimizer(optimizer), "_refreshes_batch_norm", False)
