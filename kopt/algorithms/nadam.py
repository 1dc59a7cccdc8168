from ..backend import Tensor
from ..rules import Hyperparameters, State, Update, debias, lerp, nesterov_average, over_root, zeros
from ..rules.fields import FRACTION, number
from .cautious import MomentumMethod


class Nadam(MomentumMethod):
    """Adam with Nesterov's look ahead (Dozat, 2016), at a constant β₁.

    m̂ = β₁ m / (1 - β₁ᵗ⁺¹) + (1 - β₁) g / (1 - β₁ᵗ)
    θ = θ - η m̂ / (√v̂ + ε)
    """

    learning_rate = number(0.001)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.999, FRACTION)
    epsilon: float = number(1e-8)

    squared_state = ("v",)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "m", "v")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        m = lerp(g, state.m, h.beta_1)
        v = lerp(g * g, state.v, h.beta_2)
        ahead = nesterov_average(g, m, h.beta_1, h.t)
        step = over_root(ahead, debias(v, h.beta_2, h.t), h.epsilon)
        return h.learning_rate * step, State(m=m, v=v)
