from keras import ops

from ..backend import Tensor
from ..rules import Hyperparameters, State, Update, adam_direction, moments, zeros
from ..rules.fields import FRACTION, flag, number
from .cautious import MomentumMethod


class Adam(MomentumMethod):
    """Momentum scaled by a running root mean square (Kingma and Ba, 2015).

        m = β₁ m + (1 - β₁) g
        v = β₂ v + (1 - β₂) g²
        θ = θ - η m̂ / (√v̂ + ε)        where x̂ = x / (1 - βᵗ)

    Args:
        amsgrad: Whether to use the largest v so far (Reddi et al., 2018).
    """

    learning_rate = number(0.001)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.999, FRACTION)
    epsilon: float = number(1e-8)
    amsgrad: bool = flag(False)
    epsilon_in_root: bool = flag(False)
    lazy: bool = flag(False)

    squared_state = ("v",)

    @property
    def precise_state(self) -> list[str]:
        # The maximum would keep every rounding error that is upwards.
        return ["v"] if self.amsgrad else []

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "m", "v", "v_max") if self.amsgrad else zeros(w, "m", "v")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        new = moments(g, state, h.beta_1, h.beta_2)
        v = new.v
        if self.amsgrad:
            v = new["v_max"] = ops.maximum(v, state.v_max)
        direction = adam_direction(new.m, v, h.beta_1, h.beta_2, h, self.epsilon_in_root)
        return h.learning_rate * direction, new
