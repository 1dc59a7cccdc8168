"""Reading a Keras kernel as the matrix that maps a layer's inputs to its outputs."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from ..backend import Tensor, arithmetic, dtype_of
from . import ratio


@dataclass(frozen=True)
class Matrix:
    """`order` lists a kernel's input axes and then its output axes. `shape` is their products."""

    shape: tuple[int, int]
    order: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.shape[0]}x{self.shape[1]}"

    def of(self, x: Tensor) -> Tensor:
        return ops.reshape(_permute(x, self.order), self.shape)

    def back(self, matrix: Tensor, like: Tensor) -> Tensor:
        x = ops.reshape(matrix, [like.shape[axis] for axis in self.order])
        return _permute(x, tuple(np.argsort(self.order).tolist()))


def _permute(x: Tensor, order: tuple[int, ...]) -> Tensor:
    return x if list(order) == sorted(order) else ops.transpose(x, order)


def transpose(x: Tensor) -> Tensor:
    return ops.swapaxes(x, -1, -2)


def gram(x: Tensor, axis: int) -> Tensor:
    """X Xᵀ for axis 0, and Xᵀ X for axis 1."""
    return arithmetic.matmul(x, transpose(x)) if axis == 0 else arithmetic.matmul(transpose(x), x)


def unit_scale(x: Tensor) -> Tensor:
    """Matrices that are safe to factorize: finite, and with a largest entry of 1.

    `eigh` raises an error on NaN, where a run that has diverged should only show NaN.
    """
    x = ops.where(ops.isfinite(x), x, ops.zeros_like(x))
    return ratio(x, ops.max(ops.abs(x), axis=(-2, -1), keepdims=True))


def identity(size: int, like: Tensor) -> Tensor:
    return ops.eye(size, dtype=dtype_of(like))
