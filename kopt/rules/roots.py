"""Inverse roots of matrices, from their eigenvectors or from products alone."""

from keras import ops

from ..backend import Tensor, algebra, dtype_of
from . import norm, ratio
from .matrices import SIDES, identity, transpose, unit_scale

_SQUARINGS, _MOST_TRIES = 8, 8


def inverse_root(x: Tensor, degree: int, ridge: Tensor) -> Tensor:
    """(X / λ + ridge)^(-1 / degree), where λ is X's largest eigenvalue and the degree is 2 or 4."""
    return algebra.factorize(
        unit_scale(x),
        lambda x: by_eigenvectors(x, degree, ridge),
        lambda x: by_products(x, degree, ridge),
    )


def by_eigenvectors(x: Tensor, degree: int, ridge: Tensor) -> Tensor:
    values, vectors = algebra.eigh(x)
    values = ratio(ops.relu(values), ops.max(values, axis=-1, keepdims=True)) + ridge
    powers = ops.exp(-ops.log(values) / degree)
    return algebra.matmul(vectors * ops.expand_dims(powers, -2), transpose(vectors))


def by_products(x: Tensor, degree: int, ridge: Tensor) -> Tensor:
    """If rounding has left an eigenvalue below -ridge, that matrix gets ten times the ridge."""
    x, one = ratio(x, _largest_eigenvalue(x)), identity(x.shape[-1], x)

    def attempt(ridges: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        root, rest = _coupled_newton(
            (x + ridges * one) / (1 + ridges), degree, ridge / (4 + 4 * ridge)
        )
        is_found = norm(rest - one, SIDES) < 0.01
        root = root * ops.power(1 + ridges, -1 / degree)
        return ops.where(is_found, ridges, 10 * ops.maximum(ridges, 1e-7)), root, is_found

    ridges = ridge * ops.ones_like(x[..., :1, :1])
    return ops.while_loop(
        lambda ridges, root, is_found: ~ops.all(is_found),
        attempt,
        (ridges, x, ridges < 0),
        maximum_iterations=_MOST_TRIES,
    )[1]


def _largest_eigenvalue(x: Tensor) -> Tensor:
    """The mean of the eigenvalues, each weighted by its 256th power."""

    def square(_: int, y: Tensor) -> Tensor:
        y = ratio(y, norm(y, SIDES))
        return algebra.matmul(y, y)

    power = ops.fori_loop(0, _SQUARINGS, square, x)
    return ops.sum(x * power, SIDES, keepdims=True)


def _coupled_newton(x: Tensor, degree: int, lowest: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse root Y (Guo and Higham, 2006), and Y^degree X, which should be the identity.

    X's eigenvalues lie between `lowest` and 1. Each step first scales that range to lie around 1,
    which takes a third off the number of steps.
    """
    one = identity(x.shape[-1], x)

    def step(root: Tensor, rest: Tensor, lowest: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scale = ops.minimum(ops.rsqrt(lowest), 0.6 * (degree + 1))

        def factor(value: Tensor, unit: Tensor) -> Tensor:
            return ops.power(scale, 1 / degree) * ((degree + 1) * unit - scale * value) / degree

        change = factor(rest, one)
        power = algebra.matmul(change, change)
        power = algebra.matmul(power, power) if degree == 4 else power
        lowest = ops.minimum(factor(lowest, 1) ** degree * lowest, factor(1, 1) ** degree)
        return algebra.matmul(root, change), algebra.matmul(power, rest), lowest

    start = one + ops.zeros_like(x), x, ops.cast(lowest, dtype_of(x))
    return ops.while_loop(lambda root, rest, lowest: lowest < 1 - 2e-6, step, start, 100)[:2]
