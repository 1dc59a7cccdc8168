from keras import ops

from ..backend import Tensor
from ..optimizer import Optimizer
from ..rules import Hyperparameters, State, Update, lerp, rms, zeros
from ..rules.fields import POSITIVE, flag, number, size


class Adafactor(Optimizer):
    """RMSprop that keeps only a matrix's row and column means (Shazeer and Stern, 2018).

        β = 1 - t^c
        r, s = running means of g² + ε₁ along the two longest axes
        u = g / √(r s / mean(r))
        θ = θ - min(η, 1/√t) max(ε₂, rms(θ)) u / max(1, rms(u) / d)

    Args:
        beta_2_decay: c, which sets how fast β approaches 1.
        epsilon_1: ε₁, which is added to g².
        epsilon_2: ε₂, the least size that a variable is taken to have.
        clip_threshold: d, the largest root mean square of u.
        relative_step: Whether to cap the rate at 1/√t. If not, it is η alone.
        min_dim_size_to_factor: A variable whose second longest axis is shorter than this keeps all
            of g².
    """

    learning_rate = number(0.001)
    beta_2_decay: float = number(-0.8, "(-inf, 0)")
    epsilon_1: float = number(1e-30, POSITIVE)
    epsilon_2: float = number(1e-3)
    clip_threshold: float = number(1.0, POSITIVE)
    relative_step: bool = flag(True)
    min_dim_size_to_factor: int = size(128)

    rate_range = (1e-3, 0.3)
    squared_state = ("v",)
    largest_gradient = 2.0**50  # It sums many squares.

    def _factored_axes(self, w: Tensor) -> list[int]:
        axes = sorted(range(len(w.shape)), key=lambda axis: w.shape[axis])[-2:]
        return axes if len(axes) == 2 and w.shape[axes[0]] >= self.min_dim_size_to_factor else []

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        if not (axes := self._factored_axes(w)):
            return zeros(w, "v")
        s, r = (ops.zeros_like(ops.mean(w, axis, keepdims=True)) for axis in axes)
        return State(r=r, s=s)

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        beta = 1 - ops.power(h.t, h.beta_2_decay)
        square = g * g + h.epsilon_1
        if axes := self._factored_axes(w):
            s = lerp(ops.mean(square, axes[0], keepdims=True), state.s, beta)
            r = lerp(ops.mean(square, axes[1], keepdims=True), state.r, beta)
            # In this order, since r / mean(r) underflows where a row's gradient is 0.
            u = g * ops.rsqrt(r) * (ops.sqrt(ops.mean(r, axes[0], keepdims=True)) * ops.rsqrt(s))
            new = State(r=r, s=s)
        else:
            new = State(v=lerp(square, state.v, beta))
            u = g * ops.rsqrt(new.v)
        rate = (
            ops.minimum(h.learning_rate, ops.rsqrt(h.t)) if self.relative_step else h.learning_rate
        )
        scale = ops.maximum(h.epsilon_2, rms(w)) / ops.maximum(rms(u) / h.clip_threshold, 1.0)
        return rate * scale * u, new
