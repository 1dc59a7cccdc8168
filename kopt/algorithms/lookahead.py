from collections.abc import Hashable, Sequence
from typing import Any, Self

import keras
from keras import ops

from ..backend import Tensor, Variable
from ..optimizer import Optimizer
from ..rules import Hyperparameters, State, Update
from ..settings import number
from .adam import Adam

_OWN = {
    "sync_period": number(5, "[1, inf)", whole=True),
    "slow_step_size": number(0.5, "(0, 1]"),
}


class Lookahead(Optimizer):
    """k steps of another optimizer, then part of the way back (Zhang et al., 2019).

        every k updates: φ = φ + α (θ - φ), then θ = φ

    The state is θ - φ, so weights that are set from outside take φ with them. The two optimizers
    share one set of hyperparameters, which can be read and set through either.

    Args:
        optimizer: A new kopt optimizer; Adam by default.
        sync_period: k.
        slow_step_size: α.
        **kwargs: Settings of the inner optimizer, such as `learning_rate`.
    """

    applies_weight_decay = True

    def __init__(
        self,
        optimizer: Optimizer | None = None,
        sync_period: int = 5,
        slow_step_size: float = 0.5,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        inner = Adam() if optimizer is None else optimizer
        if not isinstance(inner, Optimizer):
            raise TypeError(f"Lookahead wraps a kopt optimizer. Received: optimizer={inner!r}")
        super().__init__(name=name)
        self.wrap(
            inner, _OWN, {"sync_period": sync_period, "slow_step_size": slow_step_size} | kwargs
        )
        self._waiting.excluded = inner._waiting.excluded
        if inner.keeps_average or inner.is_lazy:
            raise ValueError("Lookahead can't wrap a lazy or a Schedule-Free optimizer.")

    @property
    def algorithm(self) -> str:
        return f"Lookahead({self.optimizer.algorithm})"

    @property
    def elementwise(self) -> bool:
        return self.optimizer.elementwise

    def plan(self, variables: Sequence[Variable]) -> Sequence[Hashable]:
        return self.optimizer.plan(variables)

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        return State(self.optimizer.init(w, h), ahead=ops.zeros_like(w))

    def init_shared(self, h: Hyperparameters) -> State:
        return self.optimizer.init_shared(h)

    def measure(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> State:
        return self.optimizer.measure(g, w, state, h)

    def share(self, totals: State, h: Hyperparameters) -> State:
        return self.optimizer.share(totals, h)

    def full_step(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        inner_state = State({name: x for name, x in state.items() if name != "ahead"})
        step, inner_state = self.optimizer.full_step(g, w, inner_state, h)
        ahead, is_due = state.ahead - step, h.every(h.sync_period)
        step = ops.where(is_due, step + (1 - h.slow_step_size) * ahead, step)
        return step, State(inner_state, ahead=ops.where(is_due, ops.zeros_like(w), ahead))

    def get_config(self) -> dict[str, Any]:
        inner = keras.saving.serialize_keras_object(self.optimizer)
        own = {name: self.settings.values[name] for name in _OWN}
        return {"name": self.name, "optimizer": inner, **own}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        inner = keras.saving.deserialize_keras_object(config["optimizer"], custom_objects)
        return super().from_config(config | {"optimizer": inner}, custom_objects)
