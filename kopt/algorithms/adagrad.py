from ..backend import Tensor
from ..optimizer import Optimizer
from ..rules import Hyperparameters, State, Update, over_root, zeros
from ..rules.fields import flag, number


class Adagrad(Optimizer):
    """Smaller steps for weights that have seen more gradient (Duchi et al., 2011).

        G = G + g²
        θ = θ - η g / √(G + ε)

    Args:
        initial_accumulator_value: The first value of G.
    """

    learning_rate = number(0.01)
    initial_accumulator_value: float = number(0.0)
    epsilon: float = number(1e-8)
    epsilon_in_root: bool = flag(True)

    elementwise = packable = True
    rests_without_gradient = True
    rate_range = (1e-3, 1.0)
    squared_state = ("total",)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "total")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        total = state.total + g * g
        step = over_root(g, total + h.initial_accumulator_value, h.epsilon, self.epsilon_in_root)
        return h.learning_rate * step, State(total=total)
