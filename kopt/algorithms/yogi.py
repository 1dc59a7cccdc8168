from keras import ops

from ..backend import Tensor
from ..rules import Hyperparameters, State, Update, adam_direction, lerp, zeros
from ..rules.fields import FRACTION, Values, number
from .cautious import MomentumMethod


class Yogi(MomentumMethod):
    """Adam whose v moves by addition, so it can't collapse (Zaheer et al., 2018).

        v = v - (1 - β₂) sign(v - g²) g²
        θ = θ - η m̂ / (√v̂ + ε)

    Args:
        initial_accumulator_value: The first value of v.
    """

    learning_rate = number(0.01)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.999, FRACTION)
    epsilon: float = number(1e-3)
    initial_accumulator_value: float = number(1e-6)

    rate_range = (3e-4, 0.3)
    squared_state = ("v",)

    def check_settings(self, values: Values) -> None:
        if values["beta_2"] < 0.01:
            raise ValueError(
                f"Yogi needs a `beta_2` of at least 0.01, not {values['beta_2']}. One update "
                "could take all of v away, so its steps would be huge. Use Adam."
            )

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "m", "v")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        m = lerp(g, state.m, h.beta_1)
        v = ops.where(h.t > 1, state.v, h.initial_accumulator_value)
        v = v - (1 - h.beta_2) * ops.sign(v - g * g) * g * g
        return h.learning_rate * adam_direction(m, v, h.beta_1, h.beta_2, h), State(m=m, v=v)
