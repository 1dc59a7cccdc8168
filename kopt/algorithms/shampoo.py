import math
from collections.abc import Sequence

from keras import ops

from ..backend import Tensor, Variable, arithmetic
from ..model.roles import as_matrix
from ..rules import Hyperparameters, State, Update, adam_direction, lerp, moments, ratio, zeros
from ..rules.fields import FRACTION, POSITIVE, number, size
from ..rules.matrices import Matrix, gram, transpose, unit_scale
from .cautious import MomentumMethod


class Shampoo(MomentumMethod):
    """A Kronecker-factored preconditioner (Gupta et al., 2018), in blocks (Anil et al., 2020).

        L = β₂ L + (1 - β₂) G Gᵀ,  R = β₂ R + (1 - β₂) Gᵀ G        for each block
        D = L^(-¼) M R^(-¼)                                         M is Adam's m
        θ = θ - η D ‖A‖ / ‖D‖                                       A is Adam's step

    Taking each block's length from Adam is grafting (Agarwal et al., 2020). Until the roots are
    found, and for what isn't a matrix, the step is Adam's.

    Args:
        matrix_epsilon: This times the largest eigenvalue is added to each, before the root is
            taken.
        precondition_frequency: The updates between two refreshes of the roots.
        block_size: The longest side of a block.
        max_precondition_dim: A longer side has no factor, and the other side's exponent is then -½.
    """

    learning_rate = number(0.001)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.999, FRACTION)
    epsilon: float = number(1e-8)
    matrix_epsilon: float = number(1e-6, POSITIVE)
    precondition_frequency: int = number(10, "[1, inf)", whole=True)
    block_size: int = size(256)
    max_precondition_dim: int = size(8192)

    precise_state = ("factor_0", "factor_1", "root_0", "root_1")

    def plan(self, variables: Sequence[Variable]) -> list[Matrix | None]:
        matrices = map(as_matrix, variables, self.roles(variables))
        return [x if x and min(x.shape) <= self.max_precondition_dim else None for x in matrices]

    def _axes(self, h: Hyperparameters) -> list[int]:
        sides = h.plan.shape if h.plan else ()
        return [axis for axis, n in enumerate(sides) if n <= self.max_precondition_dim]

    def _split(self, x: Tensor, h: Hyperparameters) -> Tensor:
        """Equal blocks, padded with zeros: (block rows, block columns, rows, columns)."""
        sides, longest = h.plan.shape, self.max_precondition_dim
        counts = [math.ceil(n / self.block_size) if n <= longest else 1 for n in sides]
        padding = [(0, -n % count) for n, count in zip(sides, counts, strict=True)]
        x = ops.pad(h.plan.of(x), padding)
        grid = (counts[0], x.shape[0] // counts[0], counts[1], x.shape[1] // counts[1])
        return ops.swapaxes(ops.reshape(x, grid), 1, 2)

    def _join(self, blocks: Tensor, h: Hyperparameters) -> Tensor:
        x = ops.reshape(ops.swapaxes(blocks, 1, 2), (blocks.shape[0] * blocks.shape[2], -1))
        return x[: h.plan.shape[0], : h.plan.shape[1]]

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        state = zeros(w, "m", "v")
        for axis in self._axes(h):
            state |= zeros(gram(self._split(w, h), axis), f"factor_{axis}", f"root_{axis}")
        return state

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        new = moments(g, state, h.beta_1, h.beta_2)
        adam = adam_direction(new.m, new.v, h.beta_1, h.beta_2, h)
        if h.plan is None:
            return h.learning_rate * adam, new
        g, d, adam = (self._split(x, h) for x in (g, new.m, adam))
        axes = self._axes(h)
        for axis in axes:
            factor = lerp(gram(g, axis), state[f"factor_{axis}"], h.beta_2)
            root = _refresh(factor, state[f"root_{axis}"], 2 * len(axes), h)
            new |= {f"factor_{axis}": factor, f"root_{axis}": root}
            d = arithmetic.matmul(root, d) if axis == 0 else arithmetic.matmul(d, root)
        # The roots are 0 until their first refresh.
        step = ops.where(_length(d) > 0, d * ratio(_length(adam), _length(d)), adam)
        return h.learning_rate * h.plan.back(self._join(step, h), w), new


def _length(blocks: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(blocks * blocks, axis=(-2, -1), keepdims=True))


def _refresh(factor: Tensor, root: Tensor, degree: int, h: Hyperparameters) -> Tensor:
    """factor^(-1 / degree), up to a scale that grafting replaces."""

    def inverse_root() -> Tensor:
        values, vectors = ops.eigh(unit_scale(factor))
        values = ratio(ops.relu(values), ops.max(values, axis=-1, keepdims=True)) + h.matrix_epsilon
        powers = ops.exp(-ops.log(values) / degree)
        return arithmetic.matmul(vectors * ops.expand_dims(powers, -2), transpose(vectors))

    return ops.cond(h.every(h.precondition_frequency), inverse_root, lambda: root)
