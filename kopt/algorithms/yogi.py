from keras import ops

from ..backend import Tensor
from ..configurable import LearningRate
from ..optimizer import MomentumMethod
from ..rules import Hyperparameters, State, Update, debias, lerp, over_root, zeros
from ..settings import FRACTION, number


class Yogi(MomentumMethod):
    """Adam whose v moves by addition, so it can't collapse (Zaheer et al., 2018).

    v = v - (1 - β₂) sign(v - g²) g²
    θ = θ - η m̂ / (√v̂ + ε)
    """

    learning_rate: LearningRate = number(0.01)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.999, FRACTION)
    epsilon: float = number(1e-3)
    initial_accumulator_value: float = number(1e-6)

    rate_range = (3e-4, 0.3)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "m", "v")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        m = lerp(g, state.m, h.beta_1)
        v = ops.where(h.t > 1, state.v, h.initial_accumulator_value)
        v = v - (1 - h.beta_2) * ops.sign(v - g * g) * g * g
        step = over_root(debias(m, h.beta_1, h.t), debias(v, h.beta_2, h.t), h.epsilon)
        return h.learning_rate * step, State(m=m, v=v)
