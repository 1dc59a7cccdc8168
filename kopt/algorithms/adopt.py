from keras import ops

from ..backend import Tensor
from ..rules import Hyperparameters, State, Update, lerp, ratio, zeros
from ..rules.fields import FRACTION, number
from .cautious import MomentumMethod


class ADOPT(MomentumMethod):
    """Adam that scales by the previous v, so it converges for any β₂ (Taniguchi et al., 2024).

        m = β₁ m + (1 - β₁) clip(g / max(√v, ε), ±(t - 1)^¼)
        θ = θ - η m
        v = β₂ v + (1 - β₂) g²

    The first update only sets v = g².
    """

    learning_rate = number(0.001)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.9999, FRACTION)
    epsilon: float = number(1e-6)

    squared_state = ("v",)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "m", "v")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        limit = ops.sqrt(ops.sqrt(h.t - 1))
        scaled = ratio(g, ops.maximum(ops.sqrt(state.v), h.epsilon))
        m = lerp(ops.clip(scaled, -limit, limit), state.m, h.beta_1)
        v = ops.where(h.t > 1, lerp(g * g, state.v, h.beta_2), g * g)
        return h.learning_rate * m, State(m=m, v=v)
