from dataclasses import replace

from keras import ops

from ..backend import Tensor, dtype_of
from ..optimizer import Optimizer
from ..rules import Hyperparameters, Rule, State, Update
from ..rules.fields import flag
from ..rules.matrices import Matrix


def cautious(rule: Rule) -> Rule:
    """The rule without the weights whose step and gradient disagree in sign (Liang et al., 2024).

    The rest is divided by the share that agree, or by 0.001 if that is more.
    """

    def step(g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        step, state = rule.step(g, w, state, h)
        agrees = ops.cast(ops.sign(step) * ops.sign(g) > 0, dtype_of(step))
        own = h.plan.axes if isinstance(h.plan, Matrix) else None
        share = ops.mean(agrees, own, keepdims=own is not None)
        return step * agrees / ops.maximum(share, 1e-3), state

    return replace(rule, step=step, elementwise=False)


class MomentumMethod(Optimizer, keyword_only=True):
    """An optimizer whose step can disagree with the gradient.

    Args:
        cautious: Whether to skip the weights whose step and gradient disagree in sign.
    """

    cautious: bool = flag(False)

    elementwise = packable = True

    def as_rule(self) -> Rule:
        return cautious(super().as_rule()) if self.cautious else super().as_rule()
