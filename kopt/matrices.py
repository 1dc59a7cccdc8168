"""Reading a Keras kernel as the matrix that maps a layer's inputs to its outputs."""

import math
import re
from collections.abc import Sequence

from keras import ops

from .backend import Tensor, Variable, dtype_of
from .rules import ratio
from .selection import path_of

Matrix = tuple[int, int]

_ATTENTION_INPUTS = ("query", "key", "value")
_NOT_A_MAP = re.compile(r"bias|gamma|beta|alpha|scale")


def layer_and_name(variable: Variable) -> tuple[str, str]:
    layer, _, name = path_of(variable).rpartition("/")
    return layer, name


def matrix_shapes(variables: Sequence[Variable]) -> list[Matrix | None]:
    """(inputs, outputs) for each kernel; None for biases, norms and whatever is just a vector."""
    biases = {
        layer_and_name(v)[0]: tuple(v.shape) for v in variables if layer_and_name(v)[1] == "bias"
    }
    shapes: list[Matrix | None] = []
    for variable in variables:
        layer, name = layer_and_name(variable)
        shape, bias = tuple(variable.shape), biases.get(layer, ())
        if layer.rpartition("/")[2] in _ATTENTION_INPUTS and len(shape) == 3:
            output_axes = 2  # (features, heads, head size)
        elif 1 < len(bias) < len(shape) and shape[-len(bias) :] == bias:
            output_axes = len(bias)  # an EinsumDense's bias spans its output axes
        else:
            output_axes = 1
        matrix = math.prod(shape[:-output_axes]), math.prod(shape[-output_axes:])
        shapes.append(matrix if min(matrix) > 1 and not _NOT_A_MAP.search(name) else None)
    return shapes


def output_layer(variables: Sequence[Variable]) -> set[int]:
    """The position of the model's last kernel, unless that is recurrent or attention's."""
    for position in reversed(range(len(variables))):
        layer, name = layer_and_name(variables[position])
        if layer and name.endswith("kernel"):
            hidden = name == "recurrent_kernel" or layer.endswith("attention_output")
            return set() if hidden else {position}
    return set()


def transpose(x: Tensor) -> Tensor:
    return ops.swapaxes(x, -1, -2)


def unit_scale(x: Tensor) -> Tensor:
    """Matrices that are safe to factorize: finite, and with a largest entry of 1.

    `eigh` raises an error on NaN, where a run that has diverged should only show NaN.
    """
    x = ops.where(ops.isfinite(x), x, ops.zeros_like(x))
    return ratio(x, ops.max(ops.abs(x), axis=(-2, -1), keepdims=True))


def identity(size: int, like: Tensor) -> Tensor:
    return ops.eye(size, dtype=dtype_of(like))
