"""Products and factorizations on TensorFlow, whose XLA has no LAPACK to call."""

import tensorflow as tf

from .base import FULL, Algebra, Function, Precision, Tensor

# Up to this length of a side, XLA's own `eigh` is fast enough.
_SHORT_SIDE = 64
_MOST_SWEEPS = 100


def has_gpu() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


def is_in_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """The ten bits that TensorFloat-32 keeps of each number, and the rest."""
    leading = tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(x, "int32"), -(2**13)), "float32")
    return leading, x - leading


def _precise_product(a: Tensor, b: Tensor) -> Tensor:
    """Three rounded products make a precise one (Ootomo and Yokota, 2022)."""
    is_rounded = has_gpu() and tf.config.experimental.tensor_float_32_execution_enabled()
    if a.dtype != tf.float32 or not is_rounded:
        return tf.matmul(a, b)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return tf.matmul(a_high, b_high) + (tf.matmul(a_high, b_low) + tf.matmul(a_low, b_high))


def _take(x: Tensor, order: Tensor, axis: int) -> Tensor:
    return tf.gather(x, order, axis=len(x.shape) + axis, batch_dims=len(x.shape) - 2)


def _size(x: Tensor) -> Tensor:
    return tf.sqrt(tf.reduce_sum(x * x, axis=(-2, -1), keepdims=True))


def _jacobi(x: Tensor) -> tuple[Tensor, Tensor]:
    """Jacobi's method, rotating all pairs of axes at once. XLA's own takes them in turn."""
    dot, transpose = _precise_product, tf.linalg.matrix_transpose
    identity = tf.eye(x.shape[-1], batch_shape=x.shape[:-2], dtype=x.dtype)
    upper = tf.linalg.band_part(tf.ones_like(x), 0, -1) - identity
    noise = tf.experimental.numpy.finfo(x.dtype).eps * _size(x)

    def sweep(q: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        values = tf.linalg.diag_part(rotated)
        gaps = values[..., None, :] - values[..., :, None]
        angles = tf.atan2(2 * rotated, tf.abs(gaps) + noise) / 2 * tf.where(gaps < 0, -upper, upper)
        turn = angles - transpose(angles)
        # Limited to a spectral norm of 1, so that four Newton-Schulz steps make it a rotation.
        square = dot(turn, turn)
        q += dot(q, turn / tf.maximum(_size(dot(square, square)) ** 0.25, 1))
        q = tf.while_loop(
            lambda q: True,
            lambda q: [1.5 * q - 0.5 * dot(q, dot(transpose(q), q))],
            [q],
            maximum_iterations=5,
        )[0]
        return q, dot(transpose(q), dot(x, q))

    def is_unfinished(q: Tensor, rotated: Tensor) -> Tensor:
        return tf.reduce_any(_size(rotated * upper) > 10 * noise)

    q, rotated = tf.while_loop(is_unfinished, sweep, (identity, x), maximum_iterations=_MOST_SWEEPS)
    values = tf.linalg.diag_part(rotated)
    return tf.sort(values), _take(q, tf.argsort(values), -1)


class TensorFlowAlgebra(Algebra):
    def matmul(self, a: Tensor, b: Tensor, precision: Precision = FULL) -> Tensor:
        dtype = precision.on_gpu if has_gpu() else precision.on_cpu
        if dtype == "bfloat16":
            return tf.cast(tf.matmul(tf.cast(a, dtype), tf.cast(b, dtype)), a.dtype)
        return tf.matmul(a, b) if dtype == "tensorfloat32" else _precise_product(a, b)

    def take(self, x: Tensor, order: Tensor, axis: int) -> Tensor:
        return _take(x, order, axis)

    def factorize(self, x: Tensor, by_lapack: Function, by_products: Function) -> Tensor:
        return by_products(x) if is_in_xla() or has_gpu() else by_lapack(x)

    def eigh(self, x: Tensor) -> tuple[Tensor, Tensor]:
        is_slow = is_in_xla() and x.shape[-1] > _SHORT_SIDE
        return _jacobi(x) if is_slow else super().eigh(x)
