from ..backend import Tensor
from ..configurable import LearningRate
from ..optimizer import MomentumMethod
from ..rules import Hyperparameters, State, Update, debias, lerp, over_root, zeros
from ..settings import FRACTION, number
from .lars import trust_ratio


class Lamb(MomentumMethod):
    """Adam with each variable's step in proportion to its norm (You et al., 2020).

    u = m̂ / (√v̂ + ε) + λ θ
    θ = θ - η u ‖θ‖ / ‖u‖
    """

    learning_rate: LearningRate = number(0.001)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.999, FRACTION)
    epsilon: float = number(1e-6)

    elementwise = False
    applies_weight_decay = True
    rate_range = (3e-4, 0.3)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "m", "v")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        m = lerp(g, state.m, h.beta_1)
        v = lerp(g * g, state.v, h.beta_2)
        u = over_root(debias(m, h.beta_1, h.t), debias(v, h.beta_2, h.t), h.epsilon)
        u = u + h.weight_decay * w
        return h.learning_rate * trust_ratio(w, u) * u, State(m=m, v=v)
