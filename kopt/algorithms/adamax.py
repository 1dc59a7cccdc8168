from keras import ops

from ..backend import Tensor
from ..rules import Hyperparameters, State, Update, debias, lerp, ratio, zeros
from ..rules.fields import FRACTION, number
from .cautious import MomentumMethod


class Adamax(MomentumMethod):
    """Adam with a fading maximum in place of the root mean square (Kingma and Ba, 2015).

        u = max(β₂ u, |g| + ε)
        θ = θ - η m̂ / u

    Args:
        beta_2: How much of the maximum remains after each update.
    """

    learning_rate = number(0.002)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.999, FRACTION)
    epsilon: float = number(1e-8)

    rate_range = (3e-4, 0.3)
    largest_gradient = None

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "m", "u")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        m = lerp(g, state.m, h.beta_1)
        u = ops.maximum(h.beta_2 * state.u, ops.abs(g) + h.epsilon)
        step = ratio(debias(m, h.beta_1, h.t), u, floor=h.epsilon)
        return h.learning_rate * step, State(m=m, u=u)
