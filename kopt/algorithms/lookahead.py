from collections.abc import Hashable
from dataclasses import replace
from typing import Any, Self

import keras
from keras import ops

from ..backend import Tensor
from ..optimizer import Optimizer
from ..rules import Constraint, Hyperparameters, Rule, State, Update, decayed
from ..rules.fields import Values, number
from ..state.summary import Description
from .adam import Adam

_OWN = {"sync_period": number(5, "[1, inf)", whole=True), "slow_step_size": number(0.5, "(0, 1]")}


def lookahead(rule: Rule) -> Rule:
    def init(w: Tensor, h: Hyperparameters) -> State:
        return State(rule.init(w, h), ahead=ops.zeros_like(w))

    def step(g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        step, new = rule.step(g, w, State({k: x for k, x in state.items() if k != "ahead"}), h)
        ahead, is_due = state.ahead - step, h.every(h.sync_period)
        step = ops.where(is_due, step + (1 - h.slow_step_size) * ahead, step)
        return step, State(new, ahead=ops.where(is_due, ops.zeros_like(w), ahead))

    def constrain(project: Constraint, w: Tensor, state: State, h: Hyperparameters) -> Update:
        fast, slow = project(w), project(w - state.ahead)
        return w - fast, State(state, ahead=fast - slow)

    own: dict[str, Any] = {"init": init, "step": step, "constrain": constrain}
    return replace(rule, **own, rests_without_gradient=False, linear=False)


class Lookahead(Optimizer):
    """k steps of another optimizer, then part of the way back (Zhang et al., 2019).

        every k updates: φ = φ + α (θ - φ), then θ = φ

    The state is θ - φ, so weights that are set from outside take φ with them. The two optimizers
    share one set of hyperparameters, which can be read and set through either.

    Args:
        optimizer: A new kopt optimizer; Adam by default.
        sync_period: k, the updates between two moves back.
        slow_step_size: α, the share of those updates that is kept.
        **kwargs: Settings of the inner optimizer, such as `learning_rate`.
    """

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
        own = {"sync_period": sync_period, "slow_step_size": slow_step_size}
        self.wrap(inner, _OWN, own | kwargs)
        if inner.keeps_average or inner.as_rule().lazy:
            raise ValueError("Lookahead can't wrap a lazy or a Schedule-Free optimizer.")

    @property
    def algorithm_name(self) -> str:
        return f"Lookahead({self.optimizer.algorithm_name})"

    @property
    def stackable(self) -> bool:
        return self.optimizer.stackable

    def as_rule(self) -> Rule:
        return lookahead(decayed(self.optimizer.as_rule()))

    def describe(self, plan: Hashable, values: Values) -> Description:
        name, factor, decay = self.optimizer.describe(plan, values)
        return f"Lookahead({name})", factor, decay

    def get_config(self) -> dict[str, Any]:
        inner = keras.saving.serialize_keras_object(self.optimizer)
        own = {name: self.settings.values[name] for name in _OWN}
        # Groups may set `sync_period`, which the inner optimizer alone would refuse.
        own["groups"], inner["config"]["groups"] = inner["config"]["groups"], []
        return {"name": self.name, "optimizer": inner, **own}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        inner = keras.saving.deserialize_keras_object(config["optimizer"], custom_objects)
        return super().from_config(config | {"optimizer": inner}, custom_objects)
