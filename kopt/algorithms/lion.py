from keras import ops

from ..backend import Tensor
from ..rules import Hyperparameters, State, Update, lerp, zeros
from ..rules.fields import FRACTION, number
from .cautious import MomentumMethod


class Lion(MomentumMethod):
    """The sign of a momentum (Chen et al., 2023). It wants a rate 3 to 10 times below Adam's.

        θ = θ - η sign(β₁ m + (1 - β₁) g)
        m = β₂ m + (1 - β₂) g

    Args:
        beta_1: The momentum's share in the sum whose sign is taken.
        beta_2: How much of the momentum remains after each update.
    """

    learning_rate = number(1e-4)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.99, FRACTION)

    rate_range = (1e-5, 1e-2)
    largest_gradient = None

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "m")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        step = ops.sign(lerp(g, state.m, h.beta_1))
        return h.learning_rate * step, State(m=lerp(g, state.m, h.beta_2))
