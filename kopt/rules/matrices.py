"""What matrix rules are written with.

Each function works on the matrices in a tensor's last two axes. The axes before those, if any, are
for a stack of variables, a batch of experts, or blocks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from ..backend import Tensor, algebra, dtype_of
from . import Hyperparameters, ratio, wide_norm

SIDES = (-2, -1)


@dataclass(frozen=True)
class Matrix:
    """A kernel as the matrix from its layer's inputs to its outputs, or as a batch of those.

    Attributes:
        shape: The number of inputs, and of outputs.
        order: The kernel's batch axes, then its input axes, and then its output axes.
        batch: The lengths of its batch axes.
    """

    shape: tuple[int, int]
    order: tuple[int, ...]
    batch: tuple[int, ...] = ()

    def __str__(self) -> str:
        return "x".join(map(str, (*self.batch, *self.shape)))

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes that belong to one variable, whether or not it is in a stack."""
        return tuple(range(-len(self.order), 0))

    def of(self, x: Tensor) -> Tensor:
        """The matrices in x, which has the shape of the rule's weights."""
        stack = x.shape[: -len(self.order)]
        return ops.reshape(_permute(x, self.order), (*stack, *self.batch, *self.shape))

    def back(self, matrices: Tensor, like: Tensor) -> Tensor:
        """The inverse of `of`."""
        stack, own = like.shape[: -len(self.order)], like.shape[-len(self.order) :]
        x = ops.reshape(matrices, (*stack, *(own[axis] for axis in self.order)))
        return _permute(x, np.argsort(self.order).tolist())


def _permute(x: Tensor, order: Sequence[int]) -> Tensor:
    """Permute the last axes."""
    if list(order) == sorted(order):
        return x
    first = len(x.shape) - len(order)
    return ops.transpose(x, [*range(first), *(first + axis for axis in order)])


def choose(flags: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """`ops.where`, also for a flag for each variable of a stack and tensors of any rank."""
    if 0 < len(flags.shape) != len(old.shape):
        flags = ops.reshape(flags, (-1, *[1] * (len(old.shape) - 1)))
    return ops.where(flags, new, old)


def when(is_due: Tensor, compute: Callable[[], Any], old: Any) -> Any:
    """`compute()` for the variables that are due, and `old` for the rest.

    Both may be nested tuples and dicts of tensors. Unless a variable is due, nothing is computed.
    """
    if len(is_due.shape) == 0:
        return ops.cond(is_due, compute, lambda: old)

    def for_some() -> Any:
        return keras.tree.map_structure(lambda x, y: choose(is_due, x, y), compute(), old)

    return ops.cond(ops.any(is_due), for_some, lambda: old)


def transpose(x: Tensor) -> Tensor:
    return ops.swapaxes(x, -1, -2)


def reorder(x: Tensor, order: Tensor, axis: int) -> Tensor:
    """Each matrix with its rows, for axis 0, or its columns in its own order."""
    return algebra.take(x, order, axis - 2)


def gram(x: Tensor, axis: int, h: Hyperparameters) -> Tensor:
    """X Xᵀ for axis 0, and Xᵀ X for axis 1."""
    return h.matmul(x, transpose(x)) if axis == 0 else h.matmul(transpose(x), x)


def identity(size: int, like: Tensor) -> Tensor:
    return ops.cast(ops.eye(size), dtype_of(like))


def squares(x: Tensor, axis: int) -> Tensor:
    """Zeros in the shape of `gram`."""
    side = x.shape[axis - 2]
    return ops.zeros((*x.shape[:-2], side, side), dtype_of(x))


def unit_scale(x: Tensor) -> Tensor:
    """Matrices that are safe to factorize: finite, and with a largest entry of 1.

    `eigh` raises an error on NaN, where a run that has diverged should only show NaN.
    """
    x = ops.where(ops.isfinite(x), x, ops.zeros_like(x))
    return ratio(x, ops.max(ops.abs(x), axis=SIDES, keepdims=True))


def orthogonalize(
    x: Tensor, coefficients: Sequence[Sequence[Any]], h: Hyperparameters, epsilon: Tensor = 0.0
) -> Tensor:
    """X / (‖X‖ + ε), then for each (a, b, c): X = (a + b A + c A²) X, with A = X Xᵀ."""
    if x.shape[-2] > x.shape[-1]:
        return transpose(orthogonalize(transpose(x), coefficients, h, epsilon))
    y = algebra.narrowed(ratio(x, wide_norm(x, SIDES) + epsilon), h.precision)
    one = identity(x.shape[-2], y)
    for a, b, c in coefficients:
        square = gram(y, 0, h)
        y = h.matmul(a * one + b * square + c * h.matmul(square, square), y)
    return ops.cast(y, dtype_of(x))
