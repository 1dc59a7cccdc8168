from keras import ops

from ..backend import Tensor, arithmetic
from ..optimizer import Optimizer
from ..rules import (
    Constraint,
    Hyperparameters,
    State,
    Update,
    debias,
    lerp,
    over_root,
    ratio,
    zeros,
)
from ..rules.fields import FRACTION, number


class ScheduleFree(Optimizer, keyword_only=True):
    """Averaging in place of a learning-rate schedule (Defazio et al., 2024).

        z = z - η (u + λ y)        u is the base method's direction, from the gradient at y
        x = x + c (z - x)          c = aₜ / Σ a, with aₜ = tʳ (largest η so far)ᵖ
        y = β x + (1 - β) z

    The model trains at y and is evaluated at x. Neither is stored: the state has `gap` = z - x,
    and the model holds x + `lead` × gap. So weights that are set from outside take z with them.

    Args:
        warmup_steps: The updates over which the rate rises from 0.
        r: How much more later updates count in the average.
        weight_lr_power: p, how much less updates at a low rate count in the average.
        momentum: β, how near to the average the gradient is taken.
        beta_1: β, how near to the average the gradient is taken.
    """

    r: float = number(0.0)
    weight_lr_power: float = number(2.0)

    elementwise = packable = True
    applies_weight_decay = True
    keeps_average = True
    precise_state = ("gap",)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return State(zeros(w, "gap"), **zeros(h.t, "lead", "peak_rate", "total_weight"))

    def _advance(self, u: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        rate = h.learning_rate * ops.minimum(h.t / h.warmup_steps, 1.0)
        peak_rate = ops.maximum(state.peak_rate, rate)
        weight = ops.power(h.t, h.r) * ops.power(peak_rate, h.weight_lr_power)
        total_weight = state.total_weight + weight
        c = ratio(weight, total_weight)
        reach = state.gap - rate * (u + h.weight_decay * w)
        lead = 1 - self._beta(h)
        share = c + lead * (1 - c)
        (step,) = arithmetic.optimization_barrier([state.lead * state.gap - share * reach])
        # Equal to (1 - c) reach. That form reads the old weights, which XLA would then copy.
        gap = (1 - c) / share * (state.lead * state.gap - step)
        new = State(state, gap=gap, lead=lead, peak_rate=peak_rate, total_weight=total_weight)
        return step, new

    def _beta(self, h: Hyperparameters) -> Tensor:
        raise NotImplementedError

    def to_average(self, g: None, w: Tensor, state: State, h: Hyperparameters) -> Update:
        return state.lead * state.gap, State(state, lead=ops.zeros_like(state.lead))

    def to_training(self, g: None, w: Tensor, state: State, h: Hyperparameters) -> Update:
        lead = 1 - self._beta(h)
        return (state.lead - lead) * state.gap, State(state, lead=lead)

    def constrain(self, project: Constraint, w: Tensor, state: State, h: Hyperparameters) -> Update:
        x = w - state.lead * state.gap
        x, z = project(x), project(x + state.gap)
        return w - (x + state.lead * (z - x)), State(state, gap=z - x)


class ScheduleFreeSGD(ScheduleFree):
    """Schedule-Free SGD: averaging in place of a schedule, with u = g.

    `help(kopt.algorithms.schedule_free.ScheduleFree)` has the equations.
    """

    learning_rate = number(0.1)
    momentum: float = number(0.9, FRACTION)
    warmup_steps: int = number(0, whole=True)

    rate_range = (1e-2, 10.0)
    largest_gradient = None

    def _beta(self, h: Hyperparameters) -> Tensor:
        return h.momentum

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        return self._advance(g, w, state, h)


class ScheduleFreeAdamW(ScheduleFree):
    """Schedule-Free AdamW: averaging in place of a schedule, with u = g / (√v̂ + ε).

    `help(kopt.algorithms.schedule_free.ScheduleFree)` has the equations.
    """

    learning_rate = number(0.0025)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.999, FRACTION)
    epsilon: float = number(1e-8)
    warmup_steps: int = number(0, whole=True)

    rate_range = (3e-4, 0.3)
    squared_state = ("v",)

    def _beta(self, h: Hyperparameters) -> Tensor:
        return h.beta_1

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return State(super().init(w, h), v=ops.zeros_like(w))

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        v = lerp(g * g, state.v, h.beta_2)
        u = over_root(g, debias(v, h.beta_2, h.t), h.epsilon)
        return self._advance(u, w, State(state, v=v), h)
