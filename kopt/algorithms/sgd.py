from dataclasses import replace

from ..backend import Tensor
from ..rules import Hyperparameters, Rule, State, Update, zeros
from ..rules.fields import FRACTION, flag, number
from .cautious import MomentumMethod


class SGD(MomentumMethod):
    """Gradient descent (Robbins and Monro, 1951), with momentum if asked for.

        θ = θ - η g

    Batch, mini-batch and stochastic descent are this rule at three batch sizes. With `momentum`,
    it is the rule of `Momentum`.
    """

    learning_rate = number(0.01)
    momentum: float = number(0.0, FRACTION, neutral=0.0)
    nesterov: bool = flag(False)

    rate_range = (1e-3, 3.0)
    largest_gradient = None

    @property
    def rests_without_gradient(self) -> bool:
        return not self.settings.is_on_anywhere("momentum")

    def as_rule(self) -> Rule:
        is_plain = self.rests_without_gradient and type(self).rule is SGD.rule
        return replace(super().as_rule(), linear=is_plain and not self.cautious)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return State() if h.momentum is None else zeros(w, "v")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        step = h.learning_rate * g
        if h.momentum is None:
            return step, state
        v = h.momentum * state.v + step
        return h.momentum * v + step if self.nesterov else v, State(v=v)
