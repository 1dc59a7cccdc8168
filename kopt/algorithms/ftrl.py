from keras import ops

from ..backend import Tensor, arithmetic
from ..optimizer import Optimizer
from ..rules import Hyperparameters, State, Update, ratio, zeros
from ..rules.fields import constant, number


class Ftrl(Optimizer):
    """Follow the regularized leader, which gives exact zeros under L1 (McMahan et al., 2013).

        n' = n + g²
        z = z + g + 2 λ₃ θ - θ (n'⁻ᵖ - n⁻ᵖ) / η
        θ = (clip(z, ±λ₁) - z) / ((n'⁻ᵖ + β) / η + 2 λ₂)

    The weights are a function of z. So where something else has set them, z is set to match.

    Args:
        learning_rate_power: p. At 0, the rate stays fixed.
        initial_accumulator_value: The first value of n.
        l1_regularization_strength: λ₁, which sets small weights to exactly 0.
        l2_regularization_strength: λ₂, which steadies the weights.
        l2_shrinkage_regularization_strength: λ₃, which pulls the weights towards 0.
        beta: β, which shortens the first steps.
    """

    learning_rate = number(0.001)
    learning_rate_power: float = constant(-0.5, "(-inf, 0]")
    initial_accumulator_value: float = number(0.1)
    l1_regularization_strength: float = number(0.0)
    l2_regularization_strength: float = number(0.0)
    l2_shrinkage_regularization_strength: float = number(0.0)
    beta: float = number(0.0)

    elementwise = packable = True
    applies_weight_decay = True
    precise_state = ("n", "z")
    rate_range = (3e-3, 3.0)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return State(zeros(w, "n", "z"), last=w)

    def _root(self, n: Tensor, h: Hyperparameters) -> Tensor:
        n, exponent = n + h.initial_accumulator_value, -self.learning_rate_power
        return ops.sqrt(n) if exponent == 0.5 else ops.power(n, exponent)

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        rate, l1 = h.learning_rate, h.l1_regularization_strength
        n = state.n + g * g
        before, after = self._root(state.n, h), self._root(n, h)

        def stiffness(root: Tensor) -> Tensor:
            return (root + h.beta) / rate + 2 * h.l2_regularization_strength

        # Not exact equality: swapping in an average and back can change a weight's last bits.
        is_untouched = ops.abs(w - state.last) <= 1e-6 * (1 + ops.abs(w))
        z = ops.where(is_untouched, state.z, -w * stiffness(before) - ops.sign(w) * l1)
        decayed = w - rate * h.weight_decay * w
        z = z + g + (2 * h.l2_shrinkage_regularization_strength - (after - before) / rate) * decayed
        # A rate of 0, where a warm-up starts, would leave z infinite for good.
        n, z = arithmetic.optimization_barrier([n, ops.where(rate > 0, z, state.z)])
        leader = ratio(ops.clip(z, -l1, l1) - z, stiffness(self._root(n, h)))
        (last,) = arithmetic.optimization_barrier([ops.where(rate > 0, w - (w - leader), w)])
        return w - last, State(n=n, z=z, last=last)
