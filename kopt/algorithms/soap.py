from collections.abc import Sequence

from keras import ops

from ..backend import Tensor, Variable, algebra
from ..rules import Hyperparameters, State, Update, debias, lerp, one_minus_power, over_root, zeros
from ..rules.fields import FRACTION, number, precision, size
from ..rules.matrices import (
    Matrix,
    choose,
    gram,
    identity,
    reorder,
    squares,
    transpose,
    unit_scale,
    when,
)
from .cautious import MomentumMethod

ByAxis = dict[int, Tensor]


class SOAP(MomentumMethod):
    """Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., 2024).

        M = β₁ M + (1 - β₁) G
        V = β₂ V + (1 - β₂) (Qₗᵀ G Qᵣ)²
        θ = θ - η Qₗ [Qₗᵀ M Qᵣ / (√V + ε)] Qᵣᵀ √(1 - β₂ᵏ) / (1 - β₁ᵏ)        k = t - 1
        L = β₂ L + (1 - β₂) G Gᵀ,  R = β₂ R + (1 - β₂) Gᵀ G

    The first update only finds the eigenvectors Q of L and R. A variable that isn't a matrix has
    no factors, which leaves Adam.

    Args:
        precondition_frequency: The updates between two refreshes of Q, each by one power iteration.
        max_precondition_dim: A longer side has no factor.
    """

    learning_rate = number(0.003)
    beta_1: float = number(0.95, FRACTION)
    beta_2: float = number(0.95, FRACTION)
    epsilon: float = number(1e-8)
    precondition_frequency: int = number(10, "[1, inf)", whole=True)
    max_precondition_dim: int = size(2048)
    matmul_dtype: str = precision(on_gpu="tensorfloat32")

    stackable = True
    precise_state = ("factor_0", "factor_1", "basis_0", "basis_1")
    squared_state = ("v",)
    largest_gradient = 2.0**50  # It sums many squares.

    def plan(self, variables: Sequence[Variable]) -> list[Matrix | None]:
        return self.matrices(variables)

    def _axes(self, h: Hyperparameters) -> list[int]:
        sides = h.plan.shape if h.plan else ()
        return [axis for axis, n in enumerate(sides) if n <= self.max_precondition_dim]

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        state = zeros(h.plan.of(w) if h.plan else w, "m", "v")
        for axis in self._axes(h):
            empty = squares(state.m, axis)
            state[f"basis_{axis}"] = empty + identity(h.plan.shape[axis], w)
            state[f"factor_{axis}"] = empty
        return state

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        g = h.plan.of(g) if h.plan else g
        bases = {axis: state[f"basis_{axis}"] for axis in self._axes(h)}
        m = choose(h.t > 1, lerp(g, state.m, h.beta_1), state.m)
        v = choose(h.t > 1, lerp(ops.square(_rotate(g, bases, h)), state.v, h.beta_2), state.v)
        scaled = over_root(_rotate(m, bases, h), v, h.epsilon)
        step = _rotate(scaled, {axis: transpose(q) for axis, q in bases.items()}, h)
        k = ops.maximum(h.t - 1, 1.0)
        rate = debias(h.learning_rate * ops.sqrt(one_minus_power(h.beta_2, k)), h.beta_1, k)

        factors = {x: lerp(gram(g, x, h), state[f"factor_{x}"], h.beta_2) for x in bases}
        if bases:
            is_due = h.every(h.precondition_frequency, after=1)
            bases, v = when(is_due, lambda: _refresh(factors, bases, v, h), (bases, v))
        new = State(m=m, v=v)
        for axis in bases:
            new |= {f"factor_{axis}": factors[axis], f"basis_{axis}": bases[axis]}
        return rate * (h.plan.back(step, w) if h.plan else step), new


def _rotate(x: Tensor, bases: ByAxis, h: Hyperparameters) -> Tensor:
    for axis, basis in bases.items():
        x = h.matmul(transpose(basis), x) if axis == 0 else h.matmul(x, basis)
    return x


def _refresh(
    factors: ByAxis, bases: ByAxis, v: Tensor, h: Hyperparameters
) -> tuple[ByAxis, Tensor]:
    """The bases, largest eigenvalue first, and v in the same order."""
    factors = {axis: unit_scale(x) for axis, x in factors.items()}

    def start() -> tuple[ByAxis, Tensor]:
        return {axis: ops.flip(algebra.eigh(x)[1], -1) for axis, x in factors.items()}, v

    def iterate() -> tuple[ByAxis, Tensor]:
        new, sorted_v = {}, v
        for axis, basis in bases.items():
            product = algebra.matmul(factors[axis], basis)
            order = ops.argsort(-ops.sum(basis * product, axis=-2))
            new[axis] = algebra.orthonormal(reorder(product, order, 1), reorder(basis, order, 1))
            sorted_v = reorder(sorted_v, order, axis)
        return new, sorted_v

    return when(h.t < 2, start, when(h.t > 1, iterate, (bases, v)))
