from keras import ops

from ..backend import Tensor
from ..rules import Hyperparameters, State, Update, debias, lerp, over_root, zeros
from ..rules.fields import FRACTION, number
from .cautious import MomentumMethod


class Adan(MomentumMethod):
    """Adaptive Nesterov momentum, from differences of gradients (Xie et al., 2022).

        m = β₁ m + (1 - β₁) g
        v = β₂ v + (1 - β₂) Δg
        n = β₃ n + (1 - β₃) (g + β₂ Δg)²
        θ = (θ - η (m̂ + β₂ v̂) / (√n̂ + ε)) / (1 + η λ)

    Args:
        beta_2: How much of the running average of Δg remains after each update.
        beta_3: How much of n remains after each update.
    """

    learning_rate = number(0.001)
    beta_1: float = number(0.98, FRACTION)
    beta_2: float = number(0.92, FRACTION)
    epsilon: float = number(1e-8)
    beta_3: float = number(0.99, FRACTION)

    rate_range = (3e-4, 0.3)
    squared_state = ("n",)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "m", "v", "n", "g")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        change = ops.where(h.t > 1, g - state.g, ops.zeros_like(g))
        m = lerp(g, state.m, h.beta_1)
        v = lerp(change, state.v, h.beta_2)
        n = lerp(ops.square(g + h.beta_2 * change), state.n, h.beta_3)
        ahead = debias(m, h.beta_1, h.t) + h.beta_2 * debias(v, h.beta_2, h.t)
        u = over_root(ahead, debias(n, h.beta_3, h.t), h.epsilon)
        return _rate(h) * u, State(m=m, v=v, n=n, g=g)

    def decay_step(self, w: Tensor, h: Hyperparameters) -> Tensor:
        return _rate(h) * h.weight_decay * w


def _rate(h: Hyperparameters) -> Tensor:
    return h.learning_rate / (1 + h.learning_rate * h.weight_decay)
