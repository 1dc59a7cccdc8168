from keras import ops

from ..backend import Tensor
from ..rules import Hyperparameters, State, Update, adam_direction, lerp, zeros
from ..rules.fields import FRACTION, Values, number
from .cautious import MomentumMethod


class AdaBelief(MomentumMethod):
    """Adam scaled by how far gradients stray from their average (Zhuang et al., 2020).

        s = β₂ s + (1 - β₂) (g - m)² + ε
        θ = θ - η m̂ / (√ŝ + ε)

    Args:
        beta_2: How much of the running average of (g - m)² remains after each update.
    """

    learning_rate = number(0.001)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.999, FRACTION)
    epsilon: float = number(1e-16)

    squared_state = ("s",)

    def check_settings(self, values: Values) -> None:
        if values["beta_1"] < 0.01:
            raise ValueError(
                f"AdaBelief needs a `beta_1` of at least 0.01, not {values['beta_1']}. It divides "
                "by g - m, which is 0 without momentum, so its steps would be huge. Use Adam or "
                "RMSprop."
            )

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "m", "s")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        m = lerp(g, state.m, h.beta_1)
        s = lerp(ops.square(g - m), state.s, h.beta_2) + h.epsilon
        return h.learning_rate * adam_direction(m, s, h.beta_1, h.beta_2, h), State(m=m, s=s)
