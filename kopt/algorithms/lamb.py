from ..backend import Tensor
from ..rules import Hyperparameters, State, Update, adam_direction, moments, norm, zeros
from ..rules.fields import FRACTION, number
from .cautious import MomentumMethod
from .lars import trust_ratio


class Lamb(MomentumMethod):
    """Adam with each variable's step in proportion to its norm (You et al., 2020).

    u = m̂ / (√v̂ + ε) + λ θ
    θ = θ - η u ‖θ‖ / ‖u‖
    """

    learning_rate = number(0.001)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.999, FRACTION)
    epsilon: float = number(1e-6)

    elementwise = False
    applies_weight_decay = True
    rate_range = (3e-4, 0.3)
    squared_state = ("v",)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "m", "v")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        new = moments(g, state, h.beta_1, h.beta_2)
        u = adam_direction(new.m, new.v, h.beta_1, h.beta_2, h) + h.weight_decay * w
        return h.learning_rate * trust_ratio(norm(w), norm(u)) * u, new
