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
        counted, k = choose(h.t > 1, g, ops.zeros_like(g)), ops.maximum(h.t - 1, 1.0)
        m = lerp(counted, state.m, h.beta_1)
        v = lerp(ops.square(_rotate(counted, bases, h)), state.v, h.beta_2)
        scaled = over_root(_rotate(m, bases, h), v, h.epsilon)
        step = _rotate(scaled, {axis: transpose(q) for axis, q in bases.items()}, h)
        rate = debias(h.learning_rate * ops.sqrt(one_minus_power(h.beta_2, k)), h.beta_1, k)

        new = State(m=m)
        for axis, basis in bases.items():
            factor = lerp(gram(g, axis, h), state[f"factor_{axis}"], h.beta_2)
            basis, v = _refresh(factor, basis, v, axis, h)
            new |= {f"factor_{axis}": factor, f"basis_{axis}": basis}
        return rate * (h.plan.back(step, w) if h.plan else step), State(new, v=v)


def _rotate(x: Tensor, bases: dict[int, Tensor], h: Hyperparameters) -> Tensor:
    for axis, basis in bases.items():
        x = h.matmul(transpose(basis), x) if axis == 0 else h.matmul(x, basis)
    return x


def _refresh(
    factor: Tensor, basis: Tensor, v: Tensor, axis: int, h: Hyperparameters
) -> tuple[Tensor, Tensor]:
    """The basis, largest eigenvalue first, and v in the same order."""

    def start() -> Tensor:
        return ops.flip(algebra.eigenvectors(unit_scale(factor)), axis=-1)

    def iterate() -> tuple[Tensor, Tensor]:
        product = algebra.matmul(unit_scale(factor), basis)
        order = ops.argsort(-ops.sum(basis * product, axis=-2))
        new = algebra.orthonormal(reorder(product, order, 1), near=reorder(basis, order, 1))
        return new, reorder(v, order, axis)

    is_due = h.every(h.precondition_frequency, after=1) & (h.t > 1)
    basis, v = when(is_due, iterate, (basis, v))
    return when(h.t < 2, start, basis), v
