"""The optimizer that the user's model was compiled with, as a contender that nothing changes."""

import contextlib
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kopt.backend.keras_internals import excluded_variables, rate_source
from kopt.integration.wrappers import inner_optimizer, parts_of
from kopt.model.selection import patterns_for
from kopt.optimizer import Optimizer

from ..records import RATE
from .parsing import from_instance, options_of
from .specs import CLIPPING, EXCLUDED, OptimizerSpec, is_set, settings_of

_SETUP: tuple[str, ...] = (*CLIPPING, "gradient_accumulation_steps", "loss_scale_factor")
_SETUP += ("groups", "layer_decay", "layer_decay_blocks", "state_dtype")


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


def problem_settings(compiled: Any, variables: Sequence[Any]) -> dict[str, Any]:
    """What the user has set up for this model, and would want under any rule."""
    first, *others = (_setup(part, variables) for part in parts_of(compiled))
    return {k: x for k, x in first.items() if all(repr(y.get(k)) == repr(x) for y in others)}


def _setup(optimizer: Any, variables: Sequence[Any]) -> dict[str, Any]:
    found = {name: getattr(optimizer, name, None) for name in _SETUP}
    if isinstance(optimizer, Optimizer):
        spared = [
            *optimizer.settings.values[EXCLUDED],
            *patterns_for(optimizer.state.excluded, variables),
        ]
    else:
        # Keras lets a name match nothing, and kopt doesn't.
        names = options_of(optimizer).get(EXCLUDED, ())
        spared = [x for x in names if any(re.search(x, v.name) for v in variables)]
        spared += patterns_for(excluded_variables(optimizer, variables), variables)
    found |= {EXCLUDED: spared, "groups": list(found["groups"] or ())}
    return {name: x for name, x in found.items() if is_set(x)}


def rate_of(spec: OptimizerSpec) -> float | None:
    """Its rate, or the highest that its schedule names, if that can be told."""
    rate = spec.given.get(RATE)
    named = (getattr(rate, x, None) for x in ("peak", "warmup_target", "initial_learning_rate"))
    return next((float(x) for x in (rate, *named) if isinstance(x, int | float) and x > 0), None)
