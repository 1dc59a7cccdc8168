"""State in fewer bits. Rules see it in float32, and it is rounded as it is stored.

Rounding to the nearest would stall a slow average, which moves less than half a unit in one step.
So rounding is stochastic: 0.3 rounds up in 30% of the steps. The choice follows a golden-ratio
sequence in place of random draws. That evens out sooner, needs no seed, and is the same on every
replica and after resuming.

"int8" follows Dettmers et al. (2022): a scale for each block, and codes that are dense near it. The
scale is a power of two. Under it come ten octaves in 8 codes each, and then 23 in 2 codes each.
Squares span more and have no sign, so there the negative codes stand for another 23 octaves.
Nothing else rounds to 0, so a denominator never vanishes. All of this is done on the bits of a
float32, which grow with its logarithm, and so needs no table.
"""

import math

from keras import ops

from ..backend import Shape, Tensor, Tensors, arithmetic

FROM_SIZE = 1024
SCALE = "_scale"

_MAGNITUDE, _SIGN = 2**31 - 1, -(2**31)
_OCTAVE, _CODE = 23, 20
_ONE = 127 << _OCTAVE
_FINE = 80 << _CODE
# Under twice the octaves of the rest, so that the least average over the least root is small.
_EXTRA_CODES = 46
# 2³² over the golden ratio and over the plastic number, as int32.
_PER_STEP, _PER_PLACE = -1640531527, -1052482625


def block_length(row: int) -> int:
    """Blocks stay within a row. XLA would copy a tensor to reduce it in blocks of over 32."""
    return next((n for n in (*range(32, 15, -1), *range(33, row)) if row % n == 0), row)


def shortest_row(shape: Shape, dtype: str) -> int:
    """A tensor gets the same codes if it is viewed as rows of this length."""
    return shape[-1] if dtype == "bfloat16" else block_length(math.prod(shape[1:]))


def _blocks_in(row: Shape) -> Shape:
    """The shape of a row's scales."""
    return math.prod(row) // block_length(math.prod(row)), *[1] * (len(row) - 1)


def zeros(name: str, shape: Shape, dtype: str) -> Tensors:
    stored = {name: ops.zeros(shape, dtype)}
    if dtype == "int8":
        stored[name + SCALE] = ops.zeros((shape[0], *_blocks_in(shape[1:])), "uint8")
    return stored


def encode(
    name: str, x: Tensor, dtype: str, step: Tensor, is_stack: bool = False, is_square: bool = False
) -> Tensors:
    """Each variable of a stack gets the codes that it would get alone."""
    if dtype == "bfloat16":
        bits = _bits(x) + arithmetic.shift(_dither(x.shape[-1], step), 16 - _CODE)
        return {name: arithmetic.bitcast(ops.cast(arithmetic.shift(bits, -16), "int16"), dtype)}
    rows, row = x.shape[1 : 1 + is_stack], x.shape[1 + is_stack :]
    length = block_length(math.prod(row))
    bits = _bits(ops.reshape(x, (-1, length)))
    size = bits & _MAGNITUDE
    scale = ops.minimum(arithmetic.shift(ops.max(size, axis=1, keepdims=True), -_OCTAVE) + 1, 255)
    below = arithmetic.shift(scale, _OCTAVE) - _straightened(size)
    below = ops.minimum(below, arithmetic.shift(below, -2) + _FINE * 3 // 4)
    levels = arithmetic.shift(below + _dither(length, step), -_CODE)
    # 0 stays 0, and the sign bit, shifted down, is -1.
    if is_square:
        code = 126 - ops.clip(levels, 0, 126 + _EXTRA_CODES)
        code = (code + 1 + arithmetic.shift(code, -31)) * ops.minimum(size, 1)
    else:
        code = ops.minimum(127 - ops.clip(levels, 0, 126), size)
        code = code * (2 * arithmetic.shift(bits, -31) + 1)
    # XLA would otherwise compute the codes in the shape below, three times as slowly.
    (code,) = arithmetic.optimization_barrier([ops.cast(code, "int8")])
    return {
        name: ops.reshape(code, (-1, *x.shape[1:])),
        name + SCALE: ops.reshape(ops.cast(scale, "uint8"), (-1, *rows, *_blocks_in(row))),
    }


def decode(stored: Tensor, scale: Tensor | None, is_square: bool = False) -> Tensor:
    if scale is None:
        return ops.cast(stored, "float32")
    length = math.prod(stored.shape[1:]) // math.prod(scale.shape[1:])
    code = _integers(ops.reshape(stored, (-1, length)))
    height = code - arithmetic.shift(code, -31) if is_square else ops.abs(code)
    below = arithmetic.shift(127 - height, _CODE)
    below = ops.maximum(below, arithmetic.shift(below - _FINE * 3 // 4, 2))
    top = arithmetic.shift(_integers(ops.reshape(scale, (-1, 1))), _OCTAVE)
    bits = _bent(ops.maximum(top - below, 0)) * ops.minimum(ops.abs(code), 1)
    return ops.reshape(
        _floats(bits if is_square else bits + (code & _SIGN)), (-1, *stored.shape[1:])
    )


def _integers(x: Tensor) -> Tensor:
    return ops.cast(x, arithmetic.integer_dtype())


def _bits(x: Tensor) -> Tensor:
    return _integers(arithmetic.bitcast(x, "int32"))


def _floats(bits: Tensor) -> Tensor:
    return arithmetic.bitcast(ops.cast(bits, "int32"), "float32")


def _straightened(bits: Tensor) -> Tensor:
    """With √(3m - 2) in place of the mantissa m, which makes the bits nearly a logarithm.

    Codes must be about the same factor apart, or the dither makes an average move too fast.
    """
    fraction = bits & (2**_OCTAVE - 1)
    mantissa = _floats(fraction + _ONE)
    return bits - fraction + (_bits(ops.sqrt(3 * mantissa - 2)) - _ONE)


def _bent(bits: Tensor) -> Tensor:
    """The inverse, for the eight codes of an octave."""
    eighths = arithmetic.shift(bits, -_CODE) & 7
    return bits - eighths * (8 - eighths) * round(2**_OCTAVE / 192)


def _dither(length: int, step: Tensor) -> Tensor:
    """For each place along the last axis, a number under 2²⁰ that covers that range evenly."""
    phase = _integers(ops.arange(length, dtype="int32")) * _PER_PLACE + _integers(step) * _PER_STEP
    return arithmetic.shift(phase, _CODE - 32) & (2**_CODE - 1)
