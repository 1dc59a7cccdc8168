from keras import ops

from ..backend import Tensor
from ..rules import Hyperparameters, State, Update, norm, wide_norm, zeros
from ..rules.fields import FRACTION, POSITIVE, flag, number
from .cautious import MomentumMethod


def trust_ratio(
    w_norm: Tensor, u_norm: Tensor, coefficient: Tensor = 1.0, epsilon: Tensor = 0.0
) -> Tensor:
    """c ‖w‖ / (‖u‖ + ε); or 1 if either norm is 0, so that a zero bias can start to move."""
    trust = coefficient * w_norm / (u_norm + epsilon)
    return ops.where((w_norm > 0) & (u_norm > 0), trust, ops.ones_like(trust))


class LARS(MomentumMethod):
    """Momentum with each variable's step in proportion to its norm (You et al., 2017).

        u = g + λ θ
        v = γ v + η c u ‖θ‖ / (‖u‖ + ε)
        θ = θ - v

    Args:
        trust_coefficient: c, a step's length over the variable's norm at a rate of 1.
    """

    learning_rate = number(0.1)
    momentum: float = number(0.9, FRACTION)
    nesterov: bool = flag(False)
    trust_coefficient: float = number(0.001, POSITIVE)
    epsilon: float = number(0.0)

    elementwise = False
    applies_weight_decay = True
    rate_range = (0.01, 10.0)
    largest_gradient = None

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "v")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        u = g + h.weight_decay * w
        trust = trust_ratio(norm(w), wide_norm(u), h.trust_coefficient, h.epsilon)
        step = h.learning_rate * trust * u
        v = h.momentum * state.v + step
        return h.momentum * v + step if self.nesterov else v, State(v=v)
