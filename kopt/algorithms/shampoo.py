import functools
import math
from collections.abc import Sequence

from keras import ops

from ..backend import Tensor, Variable
from ..rules import (
    Hyperparameters,
    State,
    Update,
    adam_direction,
    lerp,
    moments,
    norm,
    ratio,
    zeros,
)
from ..rules.fields import FRACTION, POSITIVE, number, precision, size
from ..rules.matrices import SIDES, Matrix, gram, squares, when
from ..rules.roots import inverse_root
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
    matmul_dtype: str = precision(on_gpu="tensorfloat32")

    stackable = True
    precise_state = ("factor_0", "factor_1", "root_0", "root_1")
    squared_state = ("v",)
    largest_gradient = 2.0**50  # It sums many squares.

    def plan(self, variables: Sequence[Variable]) -> list[Matrix | None]:
        matrices = self.matrices(variables)
        return [x if x and min(x.shape) <= self.max_precondition_dim else None for x in matrices]

    def _axes(self, h: Hyperparameters) -> list[int]:
        sides = h.plan.shape if h.plan else ()
        return [axis for axis, n in enumerate(sides) if n <= self.max_precondition_dim]

    def _split(self, x: Tensor, h: Hyperparameters) -> Tensor:
        """Equal blocks, padded with zeros: (..., block rows, block columns, rows, columns)."""
        x, sides, longest = h.plan.of(x), h.plan.shape, self.max_precondition_dim
        down, across = (math.ceil(n / self.block_size) if n <= longest else 1 for n in sides)
        padding = [(0, -sides[0] % down), (0, -sides[1] % across)]
        if any(after for _, after in padding):
            x = ops.pad(x, [(0, 0)] * (len(x.shape) - 2) + padding)
        *stack, rows, columns = x.shape
        grid = (*stack, down, rows // down, across, columns // across)
        return ops.swapaxes(ops.reshape(x, grid), -3, -2)

    def _join(self, blocks: Tensor, h: Hyperparameters) -> Tensor:
        *stack, down, across, rows, columns = blocks.shape
        x = ops.reshape(ops.swapaxes(blocks, -3, -2), (*stack, down * rows, across * columns))
        return x[..., : h.plan.shape[0], : h.plan.shape[1]]

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        state = zeros(w, "m", "v")
        for axis in self._axes(h):
            state |= zeros(squares(self._split(w, h), axis), f"factor_{axis}", f"root_{axis}")
        return state

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        new = moments(g, state, h.beta_1, h.beta_2)
        adam = adam_direction(new.m, new.v, h.beta_1, h.beta_2, h)
        if h.plan is None:
            return h.learning_rate * adam, new
        g, d, adam = (self._split(x, h) for x in (g, new.m, adam))
        axes, is_due = self._axes(h), h.every(h.precondition_frequency)
        for axis in axes:
            factor = lerp(gram(g, axis, h), state[f"factor_{axis}"], h.beta_2)
            refresh = functools.partial(inverse_root, factor, 2 * len(axes), h.matrix_epsilon)
            root = when(is_due, refresh, state[f"root_{axis}"])
            new |= {f"factor_{axis}": factor, f"root_{axis}": root}
            d = h.matmul(root, d) if axis == 0 else h.matmul(d, root)
        # The roots are 0 until their first refresh.
        length = norm(d, SIDES)
        step = ops.where(length > 0, d * ratio(norm(adam, SIDES), length), adam)
        return h.learning_rate * h.plan.back(self._join(step, h), w), new
