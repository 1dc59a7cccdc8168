from keras import ops

from ..backend import Tensor
from ..configurable import LearningRate
from ..optimizer import MomentumMethod
from ..rules import Hyperparameters, State, Update, debias, lerp, over_root, zeros
from ..settings import FRACTION, flag, number


class Adam(MomentumMethod):
    """Momentum scaled by a running root mean square (Kingma and Ba, 2015).

        m = β₁ m + (1 - β₁) g
        v = β₂ v + (1 - β₂) g²
        θ = θ - η m̂ / (√v̂ + ε)        where x̂ = x / (1 - βᵗ)

    `amsgrad` uses the largest v so far (Reddi et al., 2018). `lazy` leaves an embedding's rows,
    and their state, alone while they have no gradient.
    """

    learning_rate: LearningRate = number(0.001)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.999, FRACTION)
    epsilon: float = number(1e-8)
    amsgrad: bool = flag(False)
    epsilon_in_root: bool = flag(False)
    lazy: bool = flag(False)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "m", "v", *["v_max"] * self.amsgrad)

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        m = lerp(g, state.m, h.beta_1)
        v = lerp(g * g, state.v, h.beta_2)
        new = State(m=m, v=v)
        if self.amsgrad:
            v = new["v_max"] = ops.maximum(v, state.v_max)
        m_hat, v_hat = debias(m, h.beta_1, h.t), debias(v, h.beta_2, h.t)
        return h.learning_rate * over_root(m_hat, v_hat, h.epsilon, self.epsilon_in_root), new
