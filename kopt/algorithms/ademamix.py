from keras import ops

from ..backend import Tensor
from ..rules import Hyperparameters, State, Update, debias, lerp, over_root, zeros
from ..rules.fields import FRACTION, number
from .cautious import MomentumMethod


class AdEMAMix(MomentumMethod):
    """Adam with a second, much slower average of the gradient (Pagliardini et al., 2024).

        s = β₃ s + (1 - β₃) g
        θ = θ - η (m̂ + α s) / (√v̂ + ε)

    Args:
        beta_3: How much of the slow average s remains after each update.
        alpha: The weight of the slow average.
        warmup_steps: Over this many updates, α grows linearly from 0, and the half-life of s from
            that of m.
    """

    learning_rate = number(0.001)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.999, FRACTION)
    epsilon: float = number(1e-8)
    beta_3: float = number(0.9999, FRACTION)
    alpha: float = number(5.0)
    warmup_steps: int = number(0, whole=True, neutral=0)

    squared_state = ("v",)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "m", "slow", "v")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        alpha, beta_3 = h.alpha, h.beta_3
        if h.warmup_steps is not None:
            progress = ops.minimum(h.t / h.warmup_steps, 1.0)
            alpha = progress * alpha
            beta_3 = ops.exp(1 / lerp(1 / ops.log(h.beta_1), 1 / ops.log(beta_3), progress))
        m = lerp(g, state.m, h.beta_1)
        slow = lerp(g, state.slow, beta_3)
        v = lerp(g * g, state.v, h.beta_2)
        mix = debias(m, h.beta_1, h.t) + alpha * slow
        step = over_root(mix, debias(v, h.beta_2, h.t), h.epsilon)
        return h.learning_rate * step, State(m=m, slow=slow, v=v)
