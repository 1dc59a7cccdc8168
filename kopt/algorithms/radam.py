from keras import ops

from ..backend import Tensor
from ..rules import Hyperparameters, State, Update, debias, lerp, one_minus_power, over_root, zeros
from ..rules.fields import FRACTION, number
from .cautious import MomentumMethod


class RAdam(MomentumMethod):
    """Adam that ignores v until that has averaged enough gradients (Liu et al., 2020).

    ρ∞ = 2 / (1 - β₂) - 1
    ρ = ρ∞ - 2 t β₂ᵗ / (1 - β₂ᵗ)
    r = √((ρ - 4)(ρ - 2) ρ∞ / ((ρ∞ - 4)(ρ∞ - 2) ρ))
    θ = θ - η r m̂ √(1 - β₂ᵗ) / (√v + ε)        or θ - η m̂ while ρ ≤ 5
    """

    learning_rate = number(0.001)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.999, FRACTION)
    epsilon: float = number(1e-8)

    rate_range = (3e-4, 0.3)
    squared_state = ("v",)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "m", "v")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        m = lerp(g, state.m, h.beta_1)
        v = lerp(g * g, state.v, h.beta_2)
        m_hat, filled = debias(m, h.beta_1, h.t), one_minus_power(h.beta_2, h.t)
        limit = 2 / (1 - h.beta_2) - 1
        rho = limit - 2 * h.t * (1 - filled) / filled
        r_squared = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        adaptive = ops.sqrt(r_squared * filled) * over_root(m_hat, v, h.epsilon)
        # Early on, ρ is just under t. The test on t keeps rounding from tipping ρ₅ over 5.
        trusted = (rho > 5) & (h.t > 5)
        return h.learning_rate * ops.where(trusted, adaptive, m_hat), State(m=m, v=v)
