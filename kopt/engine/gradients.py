"""What happens to gradients before a rule sees them: unscaling, accumulation and clipping."""

import dataclasses
from collections.abc import Callable
from typing import Any

from keras import ops

from ..backend import Rows, Tensor, dtype_of, working_dtype
from ..rules import Hyperparameters, norm

Gradients = dict[int, Any]
"""A tensor or `Rows` for each position in the optimizer's list of variables."""


def _values(gradient: Any) -> Tensor:
    values = gradient.sums if isinstance(gradient, Rows) else gradient
    return ops.cast(values, working_dtype(values))


def _map(
    function: Callable[[Tensor, Tensor], Tensor], gradients: Gradients, x: Tensor
) -> Gradients:
    """Apply `function(gradient, x)` to dense and sparse gradients alike."""

    def apply(gradient: Any) -> Any:
        values = _values(gradient)
        new = function(values, ops.cast(x, dtype_of(values)))
        return dataclasses.replace(gradient, sums=new) if isinstance(gradient, Rows) else new

    return {position: apply(gradient) for position, gradient in gradients.items()}


def unscale(gradients: Gradients, h: Hyperparameters) -> Gradients:
    if h.loss_scale_factor is None:
        return gradients
    return _map(ops.divide, gradients, h.loss_scale_factor)


def clip(gradients: Gradients, h: Hyperparameters) -> Gradients:
    if h.clipvalue is not None:
        gradients = _map(lambda g, limit: ops.clip(g, -limit, limit), gradients, h.clipvalue)
    if h.clipnorm is not None:
        gradients = _map(lambda g, limit: g * _shrink(norm(g), limit), gradients, h.clipnorm)
    if h.global_clipnorm is not None and gradients:
        norms = [ops.cast(norm(_values(g)), dtype_of(h.t)) for g in gradients.values()]
        factor = _shrink(norm(ops.stack(norms)), h.global_clipnorm)
        gradients = _map(ops.multiply, gradients, factor)
    return gradients


def _shrink(length: Tensor, limit: Tensor) -> Tensor:
    return ops.where(length <= limit, ops.ones_like(length), limit / length)


def accumulate(
    batches: int, tensors: list[dict[str, Tensor]], due: Tensor
) -> list[dict[str, Tensor]]:
    """Add each gradient to its sum and replace it by the mean. Empty the sums when one is due."""
    totals = [t["sum"] + ops.cast(t["g"], dtype_of(t["sum"])) for t in tensors]
    return [{"sum": ops.where(due, ops.zeros_like(x), x), "g": x / batches} for x in totals]
