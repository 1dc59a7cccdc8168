"""The optimizer that the user's model was compiled with, as a contender that nothing changes."""

import contextlib
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kopt.backend.keras_internals import rate_source
from kopt.integration.wrappers import inner_optimizer, parts_of

from .parsing import from_instance, options_of
from .specs import CLIPPING, OptimizerSpec, settings_of


@dataclass(frozen=True)
class CurrentSpec(OptimizerSpec):
    """The optimizer is made from its whole config. `given` is only for its label and code."""

    config: Mapping[str, Any] = field(default_factory=dict)

    def _construct(self, settings: Mapping[str, Any]) -> Any:
        return self.kind.from_config(dict(self.config))  # type: ignore[attr-defined]

    @property
    def takes_rate(self) -> bool:
        return False

    @property
    def label(self) -> str:
        """Such as `your Adam(0.001)`."""
        call = self._call({}).replace("learning_rate=", "", 1)
        call = re.sub(r"(keras\.optimizers|kopt)\.(schedules\.)?", "", call)
        return f"your {call if len(call) <= 60 else self.kind.__name__}"


def current_spec(compiled: Any) -> CurrentSpec:
    optimizer = inner_optimizer(compiled)
    rate, described = rate_source(optimizer), OptimizerSpec(type(optimizer))
    with warnings.catch_warnings(action="ignore"):
        config = optimizer.get_config()
        config.pop("name", None)
        # An optimizer without defaults, such as a `MultiOptimizer`, goes by its class's name alone.
        with contextlib.suppress(Exception):
            described = from_instance(optimizer)
        given = dict(described.given)
        if "learning_rate" in config:
            # The object itself, since a function or a user's schedule may have no config.
            given.pop("learning_rate", None)
            config["learning_rate"] = (
                rate if callable(rate) else settings_of(optimizer)["learning_rate"]
            )
            given = {"learning_rate": config["learning_rate"]} | given
    return CurrentSpec(
        type(optimizer), given, inner=described.inner, options=options_of(optimizer), config=config
    )


def problem_settings(compiled: Any) -> dict[str, Any]:
    """The user's clipping, accumulation and loss scale, which suit the model under any rule."""
    names = (*CLIPPING, "gradient_accumulation_steps", "loss_scale_factor")
    first, *others = parts_of(compiled)
    found = {name: getattr(first, name) for name in names if getattr(first, name, None)}
    return {name: x for name, x in found.items() if all(getattr(y, name) == x for y in others)}
