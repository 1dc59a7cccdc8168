from ..backend import Tensor
from ..rules import Hyperparameters, State, Update, debias, lerp, zeros
from ..rules.fields import FRACTION, number
from .cautious import MomentumMethod


class DebiasedMomentum(MomentumMethod):
    """Momentum as a true average: under a constant gradient, every step is exactly η g.

    v = β₁ v + (1 - β₁) g
    θ = θ - η v / (1 - β₁ᵗ)
    """

    learning_rate = number(0.01)
    beta_1: float = number(0.9, FRACTION)

    rate_range = (1e-3, 3.0)
    largest_gradient = None

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "v")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        v = lerp(g, state.v, h.beta_1)
        return h.learning_rate * debias(v, h.beta_1, h.t), State(v=v)
