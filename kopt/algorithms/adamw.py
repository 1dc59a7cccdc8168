from ..rules.fields import number
from .adam import Adam


class AdamW(Adam):
    """Adam with decoupled weight decay on by default (Loshchilov and Hutter, 2019).

    θ = θ - η (m̂ / (√v̂ + ε) + λ θ)
    """

    weight_decay: float | None = number(0.01, neutral=0.0, fixed_at="never")
