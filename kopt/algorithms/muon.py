import math
from collections.abc import Hashable, Sequence

from ..backend import Tensor, Variable
from ..backend.keras_internals import trained_by
from ..model.roles import as_matrix, cannot_tell
from ..model.selection import path_of
from ..rules import (
    Hyperparameters,
    State,
    Update,
    adam_direction,
    debias,
    lerp,
    moments,
    nesterov_average,
    zeros,
)
from ..rules.fields import FRACTION, POSITIVE, Values, flag, number, patterns, precision, size
from ..rules.matrices import Matrix, orthogonalize
from ..state.summary import Description
from .cautious import MomentumMethod


class Muon(MomentumMethod):
    """Momentum, orthogonalized, for hidden kernels; AdamW for the rest (Jordan et al., 2024).

        m = β m + (1 - β) g
        X = m̂ / ‖m̂‖, then `ns_steps` times: X = a X + (b A + c A²) X with A = X Xᵀ
        θ = θ - η (s X + λ θ)

    s = `rms_rate` √max(inputs, outputs) gives steps the size of AdamW's, so one rate serves both
    (Liu et al., 2025). With `rms_rate=None`, s = √max(1, outputs / inputs).

    Biases, norms, embeddings and the output layers go to AdamW. `exclude_layers` sends more there,
    `include_layers` brings kernels back, and `routing` shows the result.

    Args:
        adam_beta_1: `beta_1` for the variables that go to AdamW.
        adam_beta_2: `beta_2` for those variables.
        adam_weight_decay: `weight_decay` for those variables. A group's `weight_decay` sets both.
        adam_lr_ratio: The rate for those that go to AdamW, as a multiple of `learning_rate`.
        momentum: β, how much of m remains after each update.
        ns_steps: The Newton-Schulz iterations in each update.
        rms_rate: The root mean square of a step at a rate of 1, or None.
        muon_a: a in the iteration.
        muon_b: b in the iteration.
        muon_c: c in the iteration.
        exclude_layers: Patterns for more variables or layers to give to AdamW.
        include_layers: Patterns for embeddings or output layers to orthogonalize after all.
        exclude_embeddings: Whether embeddings go to AdamW.
    """

    learning_rate = number(0.001)
    adam_beta_1: float = number(0.9, FRACTION)
    adam_beta_2: float = number(0.999, FRACTION)
    adam_weight_decay: float | None = number(
        0.0, optional=True, fixed_at="never", follows="weight_decay"
    )
    epsilon: float = number(1e-8)
    momentum: float = number(0.95, FRACTION)
    nesterov: bool = flag(True)
    ns_steps: int = size(5)
    rms_rate: float | None = number(0.2, POSITIVE, optional=True)
    adam_lr_ratio: float = number(1.0)
    muon_a: float = number(3.4445, "(-inf, inf)")
    muon_b: float = number(-4.7750, "(-inf, inf)")
    muon_c: float = number(2.0315, "(-inf, inf)")
    exclude_layers: Sequence[str] = patterns()
    include_layers: Sequence[str] = patterns()
    exclude_embeddings: bool = flag(True)
    matmul_dtype: str = precision(on_gpu="bfloat16")

    stackable, factorizes = True, False
    squared_state = ("v",)

    def plan(self, variables: Sequence[Variable]) -> list[Matrix | None]:
        included = self.select_variables("include_layers", variables)
        excluded = self.select_variables("exclude_layers", variables)
        kinds = ["hidden"] if self.exclude_embeddings else ["hidden", "embedding"]
        plans = []
        for i, (variable, role) in enumerate(zip(variables, self.roles(variables), strict=True)):
            if role.kind is None and i not in included | excluded:
                raise cannot_tell(variable, role, "the role")
            is_taken = i not in excluded and (i in included or role.kind in kinds)
            plans.append(as_matrix(variable, role) if is_taken else None)
        return plans

    def routing(self, variables: Sequence[Variable] | None = None) -> dict[str, str]:
        """Each variable's path and rule, such as `"muon 64x32"` or `"adamw"`.

        Args:
            variables: By default, those that the optimizer was built for, or else those that its
                model trains now.
        """
        if variables is None:
            variables = trained_by(self) if self.built else self.binding.trainable()
        return {
            path_of(v): f"muon {matrix}" if matrix else "adamw"
            for v, matrix in zip(variables, self.plan(variables), strict=True)
        }

    def describe(self, plan: Hashable, values: Values) -> Description:
        if plan is None:
            return "AdamW", values["adam_lr_ratio"], values["adam_weight_decay"]
        return super().describe(plan, values)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return zeros(w, "m") if h.plan else zeros(w, "m", "v")

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        if h.plan is None:
            return self._adamw(g, w, state, h)
        m = lerp(g, state.m, h.momentum)
        m_hat = (
            nesterov_average(g, m, h.momentum, h.t) if self.nesterov else debias(m, h.momentum, h.t)
        )
        inputs, outputs = h.plan.shape
        if h.rms_rate is None:
            scale = math.sqrt(max(1, outputs / inputs))
        else:
            scale = h.rms_rate * math.sqrt(max(inputs, outputs))
        coefficients = [(h.muon_a, h.muon_b, h.muon_c)] * self.ns_steps
        x = orthogonalize(h.plan.of(m_hat), coefficients, h, h.epsilon)
        return h.learning_rate * scale * h.plan.back(x, w), State(m=m)

    def decay_step(self, w: Tensor, h: Hyperparameters) -> Tensor:
        decay = h.weight_decay if h.plan else h.adam_lr_ratio * h.adam_weight_decay
        return h.learning_rate * decay * w

    def _adamw(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        new = moments(g, state, h.adam_beta_1, h.adam_beta_2)
        step = adam_direction(new.m, new.v, h.adam_beta_1, h.adam_beta_2, h)
        return h.learning_rate * h.adam_lr_ratio * step, new
