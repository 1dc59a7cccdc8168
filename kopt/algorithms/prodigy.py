import math

from keras import ops

from ..backend import Tensor
from ..rules import (
    Hyperparameters,
    State,
    Update,
    debias,
    lerp,
    one_minus_power,
    over_root,
    ratio,
    zeros,
)
from ..rules.fields import FRACTION, POSITIVE, flag, number
from .cautious import MomentumMethod


class Prodigy(MomentumMethod):
    """Adam that estimates its own rate d from the distance moved (Mishchenko and Defazio, 2024).

        r = β₃ r + (d / d₀) d η Σ g (θ₀ - θ)
        s = β₃ s + (d / d₀) d η g
        d' = max(d, c r / Σ |s|)
        m = β₁ m + (1 - β₁) d g        or d' g, if β₁ = 0
        v = β₂ v + (1 - β₂) d² g²
        θ = θ - d η (m / (√v + d' ε) + λ θ)

    The sums run over all variables, each with its own η, so all groups have one d. Leave
    `learning_rate` at 1, or decay it with a schedule.

    Args:
        beta_3: How much of r and s remains after each update; √β₂ by default.
        d0: d₀, the first estimate of d.
        d_coef: c, a factor on the estimate.
        growth_rate: The largest factor by which d grows in one update.
        bias_correction: Whether to scale η as Adam's debiasing would.
        safeguard_warmup: Whether to leave η out of s, so that a warm-up doesn't inflate d.
    """

    learning_rate = number(1.0)
    beta_1: float = number(0.9, FRACTION)
    beta_2: float = number(0.999, FRACTION, shared=True)
    epsilon: float = number(1e-8)
    beta_3: float | None = number(None, FRACTION, shared=True)
    d0: float = number(1e-6, POSITIVE, shared=True)
    d_coef: float = number(1.0, POSITIVE, shared=True)
    growth_rate: float = number(math.inf, "[1, inf]", shared=True)
    bias_correction: bool = flag(False)
    safeguard_warmup: bool = flag(False)

    rate_range = (0.1, 10.0)
    squared_state = ("v",)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return State(zeros(w, "m", "v", "s"), start=w)

    def init_shared(self, h: Hyperparameters) -> State:
        return zeros(h.d0, "d", "d_max", "d_before", "r")

    def _beta_3(self, h: Hyperparameters) -> Tensor:
        return ops.sqrt(h.beta_2) if h.beta_3 is None else h.beta_3

    def _rate(self, d: Tensor, h: Hyperparameters) -> Tensor:
        if not self.bias_correction:
            return d * h.learning_rate
        return debias(d * h.learning_rate * ops.sqrt(one_minus_power(h.beta_2, h.t)), h.beta_1, h.t)

    def _s(self, g: Tensor, state: State, d: Tensor, h: Hyperparameters) -> Tensor:
        weight = d / h.d0 * (d * h.rate_scale if self.safeguard_warmup else self._rate(d, h))
        return self._beta_3(h) * state.s + weight * g

    def measure(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> State:
        d = ops.maximum(h.shared.d, h.d0)
        progress = h.rate_scale * g * (state.start - w)
        return State(progress=progress, s=ops.abs(self._s(g, state, d, h)))

    def share(self, totals: State, h: Hyperparameters) -> State:
        d = ops.maximum(h.shared.d, h.d0)
        r = self._beta_3(h) * h.shared.r + d / h.d0 * self._rate(d, h) * totals.progress
        d_max = ops.maximum(ops.maximum(h.shared.d_max, d), h.d_coef * ratio(r, totals.s))
        # The first rise above d₀ is free of the growth limit.
        grown = ops.where(d > h.d0, ops.minimum(d_max, d * h.growth_rate), d_max)
        return State(d=grown, d_max=d_max, d_before=d, r=r)

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        d = h.shared.d_before
        # Without momentum, the authors' code takes the gradient at the new d.
        m = lerp(ops.where(h.beta_1 > 0, d, h.shared.d) * g, state.m, h.beta_1)
        v = lerp(ops.square(d * g), state.v, h.beta_2)
        step = over_root(m, v, h.shared.d * h.epsilon)
        return self._rate(d, h) * step, State(state, m=m, v=v, s=self._s(g, state, d, h))

    def decay_step(self, w: Tensor, h: Hyperparameters) -> Tensor:
        return self._rate(h.shared.d_before, h) * h.weight_decay * w
