from keras import ops

from ..backend import Tensor
from ..optimizer import Optimizer
from ..rules import Hyperparameters, State, Update, lerp, zeros
from ..rules.fields import FRACTION, POSITIVE, number


class Adadelta(Optimizer):
    """Steps sized by the ratio of past steps to past gradients (Zeiler, 2012).

        v = ρ v + (1 - ρ) g²
        Δ = g √(u + ε) / √(v + ε)
        u = ρ u + (1 - ρ) Δ²
        θ = θ - η Δ

    Args:
        rho: How much of each running average remains after each update.
    """

    learning_rate = number(1.0)
    rho: float = number(0.9, FRACTION)
    epsilon: float = number(1e-6, POSITIVE)

    elementwise = packable = True
    rate_range = (0.03, 30.0)
    squared_state = ("u", "v")

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "u", "v")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        v = lerp(g * g, state.v, h.rho)
        delta = g * ops.sqrt((state.u + h.epsilon) / (v + h.epsilon))
        return h.learning_rate * delta, State(u=lerp(delta * delta, state.u, h.rho), v=v)
