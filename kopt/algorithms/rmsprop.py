from keras import ops

from ..backend import Tensor
from ..rules import Hyperparameters, State, Update, debias, lerp, over_root, zeros
from ..rules.fields import FRACTION, Values, flag, number
from .cautious import MomentumMethod


class RMSprop(MomentumMethod):
    """Steps scaled by a running root mean square (Tieleman and Hinton, 2012).

        G = ρ G + (1 - ρ) g²
        θ = θ - η g / √(G + ε)

    Args:
        rho: How much of G remains after each update.
        momentum: How much of the last scaled step carries over into the next.
        centered: Whether to take the squared running mean of g from G (Graves, 2013).
        bias_correction: Whether to divide the running averages by 1 - ρᵗ.
    """

    learning_rate = number(0.001)
    rho: float = number(0.9, FRACTION)
    momentum: float = number(0.0, FRACTION, neutral=0.0)
    epsilon: float = number(1e-8)
    centered: bool = flag(False)
    bias_correction: bool = flag(False)
    epsilon_in_root: bool = flag(True)
    lazy: bool = flag(False)

    squared_state = ("square",)

    def check_settings(self, values: Values) -> None:
        floor = values["epsilon"] ** (0.5 if values["epsilon_in_root"] else 1)
        has_one_sample = values["bias_correction"] or values["rho"] < 0.01
        if values["centered"] and floor < 0.01 and has_one_sample:
            raise ValueError(
                "With `bias_correction` or a `rho` near 0, `centered` RMSprop first divides by the "
                "spread of a single gradient, which is 0, so its step would be huge. Turn one off."
            )

    @property
    def precise_state(self) -> list[str]:
        # Their difference may be far smaller than either.
        return ["square", "mean"] if self.centered else []

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        state = zeros(w, "square", "mean") if self.centered else zeros(w, "square")
        return state if h.momentum is None else State(state, v=ops.zeros_like(w))

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        def corrected(average: Tensor) -> Tensor:
            return debias(average, h.rho, h.t) if self.bias_correction else average

        new = State(square=lerp(g * g, state.square, h.rho))
        spread = corrected(new.square)
        if self.centered:
            new["mean"] = lerp(g, state.mean, h.rho)
            spread = ops.relu(spread - ops.square(corrected(new.mean)))
        step = h.learning_rate * over_root(g, spread, h.epsilon, self.epsilon_in_root)
        if h.momentum is not None:
            step = new["v"] = h.momentum * state.v + step
        return step, new
