"""Products and factorizations on JAX, which learns the device only as it compiles."""

import functools
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp

from .base import FULL, Algebra, Function, Precision, Tensor

_MOST_PASSES = 10


def product(a: Tensor, b: Tensor, dtype: str) -> Tensor:
    if dtype != "bfloat16":
        return jnp.matmul(a, b, precision=dtype)
    return jnp.matmul(a.astype(dtype), b.astype(dtype), precision="bfloat16").astype(a.dtype)


def _in_turn(function: Function, x: Tensor) -> Any:
    """One matrix at a time. On a CPU, batched LAPACK calls can block all of XLA's threads."""
    if x.ndim == 2:
        return function(x)
    results = lax.map(function, x.reshape(-1, *x.shape[-2:]))
    return jax.tree.map(lambda y: y.reshape(*x.shape[:-2], *y.shape[1:]), results)


def _qr(x: Tensor) -> Tensor:
    return _in_turn(lambda one: jnp.linalg.qr(one)[0], x)


def _excess(x: Tensor) -> Tensor:
    """Xᵀ X - I, which is 0 if the columns are orthonormal."""
    return product(x.mT, x, "float32") - jnp.eye(x.shape[-1], dtype=x.dtype)


def cholesky_qr(x: Tensor, near: Tensor) -> Tensor:
    """Q by passes of shifted Cholesky QR (Fukaya et al., 2020), and by `qr` if those fail.

    On a GPU, `qr` of a stack is slower than of its matrices in turn, and Cholesky's isn't.
    """
    rounding, identity = jnp.finfo(x.dtype).eps, jnp.eye(x.shape[-1], dtype=x.dtype)
    start = x + rounding * near
    start /= jnp.linalg.norm(start, axis=-2, keepdims=True)

    def is_done(excess: Tensor) -> Tensor:
        return jnp.all(jnp.abs(excess) < 100 * rounding, axis=(-2, -1), keepdims=True)

    def one_pass(state: tuple[int, Tensor, Tensor]) -> tuple[int, Tensor, Tensor]:
        passes, q, excess = state
        # The shift keeps the matrix positive in spite of rounding, and vanishes with the excess.
        shift = 30 * rounding * jnp.linalg.matrix_norm(excess, keepdims=True)
        lower = lax.linalg.cholesky(excess + (1 + shift) * identity, symmetrize_input=False)
        q = lax.linalg.triangular_solve(lower, q, lower=True, transpose_a=True)
        return passes + 1, q, _excess(q)

    _, q, excess = lax.while_loop(
        lambda state: (state[0] < _MOST_PASSES) & ~is_done(state[2]).all(),
        one_pass,
        (0, start, _excess(start)),
    )
    done = is_done(excess)
    return lax.cond(done.all(), lambda: q, lambda: jnp.where(done, q, _qr(x)))


class JaxAlgebra(Algebra):
    @functools.partial(jax.jit, static_argnames=("self", "precision"), inline=True)
    def matmul(self, a: Tensor, b: Tensor, precision: Precision = FULL) -> Tensor:
        on_cpu, on_gpu = (functools.partial(product, dtype=x) for x in precision)
        if precision.on_cpu == precision.on_gpu:
            return on_cpu(a, b)
        return lax.platform_dependent(a, b, cpu=on_cpu, default=on_gpu)

    def eigh(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _in_turn(jnp.linalg.eigh, x)

    def factorize(self, x: Tensor, by_lapack: Function, by_products: Function) -> Tensor:
        return lax.platform_dependent(x, cpu=by_lapack, default=by_products)

    @functools.partial(jax.jit, static_argnames="self", inline=True)
    def orthonormal(self, x: Tensor, near: Tensor) -> Tensor:
        return lax.platform_dependent(x, near, cpu=lambda x, _: _qr(x), default=cholesky_qr)
