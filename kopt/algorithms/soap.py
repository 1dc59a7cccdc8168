from collections.abc import Sequence

from keras import ops

from ..backend import Tensor, Variable, arithmetic
from ..model.roles import as_matrix
from ..rules import Hyperparameters, State, Update, debias, lerp, one_minus_power, over_root, zeros
from ..rules.fields import FRACTION, number, size
from ..rules.matrices import Matrix, gram, identity, transpose, unit_scale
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

    precise_state = ("factor_0", "factor_1", "basis_0", "basis_1")

    def plan(self, variables: Sequence[Variable]) -> list[Matrix | None]:
        return list(map(as_matrix, variables, self.roles(variables)))

    def _axes(self, h: Hyperparameters) -> list[int]:
        sides = h.plan.shape if h.plan else ()
        return [axis for axis, n in enumerate(sides) if n <= self.max_precondition_dim]

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        state = zeros(h.plan.of(w) if h.plan else w, "m", "v")
        for axis in self._axes(h):
            state[f"basis_{axis}"] = identity(h.plan.shape[axis], w)
            state[f"factor_{axis}"] = ops.zeros_like(state[f"basis_{axis}"])
        return state

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        g = h.plan.of(g) if h.plan else g
        bases = {axis: state[f"basis_{axis}"] for axis in self._axes(h)}
        counted, k = ops.where(h.t > 1, g, ops.zeros_like(g)), ops.maximum(h.t - 1, 1.0)
        m = lerp(counted, state.m, h.beta_1)
        v = lerp(ops.square(_rotate(counted, bases)), state.v, h.beta_2)
        scaled = over_root(_rotate(m, bases), v, h.epsilon)
        step = _rotate(scaled, {axis: transpose(q) for axis, q in bases.items()})
        rate = debias(h.learning_rate * ops.sqrt(one_minus_power(h.beta_2, k)), h.beta_1, k)

        new = State(m=m)
        for axis, basis in bases.items():
            factor = new[f"factor_{axis}"] = lerp(gram(g, axis), state[f"factor_{axis}"], h.beta_2)
            new[f"basis_{axis}"], v = _refresh(factor, basis, v, axis, h)
        return rate * (h.plan.back(step, w) if h.plan else step), State(new, v=v)


def _rotate(x: Tensor, bases: dict[int, Tensor]) -> Tensor:
    for axis, basis in bases.items():
        x = arithmetic.matmul(transpose(basis), x) if axis == 0 else arithmetic.matmul(x, basis)
    return x


def _refresh(
    factor: Tensor, basis: Tensor, v: Tensor, axis: int, h: Hyperparameters
) -> tuple[Tensor, Tensor]:
    """The basis, largest eigenvalue first, and v in the same order."""

    def start() -> tuple[Tensor, Tensor]:
        return ops.flip(ops.eigh(unit_scale(factor))[1], axis=1), v

    def iterate() -> tuple[Tensor, Tensor]:
        product = arithmetic.matmul(unit_scale(factor), basis)
        order = ops.argsort(-ops.sum(basis * product, axis=0))
        return ops.qr(ops.take(product, order, axis=1))[0], ops.take(v, order, axis=axis)

    is_due = h.every(h.precondition_frequency, after=1)
    return ops.cond(is_due, lambda: ops.cond(h.t > 1, iterate, start), lambda: (basis, v))
