"""What happens to gradients before a rule sees them: unscaling, accumulation and clipping."""

import dataclasses
from collections.abc import Callable, Iterable

from keras import ops

from ..backend import Rows, Tensor, Tensors, arithmetic, dtype_of, sparsity, working_dtype
from ..rules import Hyperparameters, norm, wide_norm
from .buckets import Gradients


def _values(gradient: Tensor | Rows) -> Tensor:
    values = gradient.values if isinstance(gradient, Rows) else gradient
    return ops.cast(values, working_dtype(values))


def _map(
    function: Callable[[Tensor, Tensor], Tensor], gradients: Gradients, x: Tensor
) -> Gradients:
    """Apply `function(gradient, x)` to dense and sparse gradients alike."""

    def apply(gradient: Tensor | Rows) -> Tensor | Rows:
        values = _values(gradient)
        new = function(values, ops.cast(x, dtype_of(values)))
        return dataclasses.replace(gradient, values=new) if isinstance(gradient, Rows) else new

    return {position: apply(gradient) for position, gradient in gradients.items()}


def unscale(gradients: Gradients, h: Hyperparameters) -> Gradients:
    return _map(ops.divide, gradients, h.loss_scale_factor)


def _entries(gradients: Iterable[Tensor | Rows | None]) -> list[Tensor]:
    return [g.values if sparsity.is_sparse(g) else _values(g) for g in gradients if g is not None]


def all_finite(gradients: Iterable[Tensor | Rows | None]) -> Tensor:
    return ops.all(arithmetic.stack([ops.all(ops.isfinite(x)) for x in _entries(gradients)]))


def largest_entry(gradients: Iterable[Tensor | Rows | None]) -> Tensor:
    sizes = [
        ops.abs(ops.cast(x, "float32")) for x in _entries(gradients) if 0 not in tuple(x.shape)
    ]
    return ops.max(arithmetic.stack([ops.max(x) for x in sizes]))


def zero_unless(is_kept: Tensor, gradients: Gradients) -> Gradients:
    return {p: ops.where(is_kept, g, ops.zeros_like(g)) for p, g in gradients.items()}


def clip_each(gradients: Gradients, h: Hyperparameters) -> Gradients:
    if h.clipvalue is not None:
        return _map(lambda g, limit: ops.clip(g, -limit, limit), gradients, h.clipvalue)
    if h.clipnorm is None:
        return gradients
    factors = ops.unstack(_shrink(_norms(gradients, dtype_of(h.t)), h.clipnorm))
    pairs = zip(gradients.items(), factors, strict=True)
    return {p: _map(ops.multiply, {p: g}, factor)[p] for (p, g), factor in pairs}


def clip_together(gradients: Gradients, h: Hyperparameters) -> Gradients:
    factor = _shrink(wide_norm(_norms(gradients, dtype_of(h.t))), h.global_clipnorm)
    return _map(ops.multiply, gradients, factor)


def _norms(gradients: Gradients, dtype: str) -> Tensor:
    """Each gradient's norm. The slower `wide_norm` runs only if a square has overflowed."""

    def measured(length: Callable[[Tensor], Tensor]) -> Tensor:
        return arithmetic.stack([ops.cast(length(_values(g)), dtype) for g in gradients.values()])

    quick = measured(norm)
    return ops.cond(ops.any(ops.isinf(quick)), lambda: measured(wide_norm), lambda: quick)


def _shrink(length: Tensor, limit: Tensor) -> Tensor:
    return ops.where(length <= limit, ops.ones_like(length), limit / length)


def accumulate(batches: int, tensors: list[Tensors], due: Tensor) -> list[Tensors]:
    """Add each gradient to its sum and replace it by the mean. Empty the sums when one is due."""
    totals = [t["sum"] + ops.cast(t["g"], dtype_of(t["sum"])) for t in tensors]
    return [{"sum": ops.where(due, ops.zeros_like(x), x), "g": x / batches} for x in totals]
