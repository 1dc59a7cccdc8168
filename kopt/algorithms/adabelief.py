from keras import ops

from ..backend import Tensor
from ..configurable import LearningRate
from ..optimizer import MomentumMethod
from ..rules import Hyperparameters, State, Update, debias, lerp, over_root, zeros
from ..settings import FRACTION, number


class AdaBelief(MomentumMethod):
    """Adam scaled by how far gradients stray from their average (Zhuang et al., 2020).

    s = β₂ s + (1 - β₂) (g - m)² + ε
    θ = θ - η m̂ / (√ŝ + ε)
    """

    learning_rate: LearningRate = number(0.001)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.999, FRACTION)
    epsilon: float = number(1e-16)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "m", "s")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        m = lerp(g, state.m, h.beta_1)
        s = lerp(ops.square(g - m), state.s, h.beta_2) + h.epsilon
        step = over_root(debias(m, h.beta_1, h.t), debias(s, h.beta_2, h.t), h.epsilon)
        return h.learning_rate * step, State(m=m, s=s)
