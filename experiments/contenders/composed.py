"""Optimizers that no one constructor makes: a function's, and a `MultiOptimizer`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import keras

from kopt.backend.keras_internals import rate_source
from kopt.integration.wrappers import inner_optimizer
from kopt.schedules import WarmupCosine

from ..errors import KoptError, describe
from ..records import RATE
from .specs import OptimizerSpec, as_arguments, import_lines

_USUAL_RATE = 0.001


@dataclass(frozen=True, kw_only=True)
class FunctionSpec(OptimizerSpec):
    """A function that makes an optimizer. Its `learning_rate` argument, if any, is tuned."""

    function: Callable[..., Any]
    name: str

    def _construct(self, settings: Mapping[str, Any]) -> Any:
        return inner_optimizer(self.function(**{**self.given, **settings}))

    def _call(self, settings: Mapping[str, Any]) -> str:
        return f"{self.name}({', '.join(as_arguments({**self.given, **settings}))})"

    @property
    def imports(self) -> list[str]:
        return import_lines(self.function)

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | dict(self.given)

    def inheriting(self, settings: Mapping[str, Any]) -> Self:
        found = super().inheriting(settings)
        return self.with_options(**{**found.options, **found.inherited})

    @property
    def fixed(self) -> set[str]:
        return {RATE, "weight_decay", *self.defaults()} - self.given.keys()

    @property
    def has_schedule(self) -> bool:
        return not isinstance(rate_source(self.make({})), keras.Variable)

    @functools.cached_property
    def takes_rate(self) -> bool:
        schedule = WarmupCosine(_USUAL_RATE, steps=1)
        try:
            return RATE in self.given and rate_source(self.make({RATE: schedule})) is schedule
        except Exception:
            # The function does arithmetic on the rate, or builds its own schedule from it.
            return False

    @property
    def label(self) -> str:
        return self.name


def from_function(function: Callable[..., Any]) -> FunctionSpec:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    given, rate = {}, inspect.signature(function).parameters.get(RATE)
    if rate:
        given[RATE] = float(rate.default) if isinstance(rate.default, int | float) else _USUAL_RATE
    try:
        made, again = function(**given), function(**given)
    except Exception as error:
        raise KoptError(f"Calling {name} failed. {describe(error)}") from error
    if not isinstance(made, keras.optimizers.Optimizer) or made is again:
        raise KoptError(f"{name} must return a new optimizer each time. Received: {made!r}")
    kind = type(inner_optimizer(made))
    if not hasattr(function, "__name__") or not name.isidentifier():
        name = f"make_{kind.__name__.lower()}"
    return FunctionSpec(kind, given, function=function, name=name)


@dataclass(frozen=True, kw_only=True)
class MultiSpec(OptimizerSpec):
    """A `MultiOptimizer`. It runs as given, with no tuning and no schedule added."""

    default: OptimizerSpec
    parts: Mapping[str, OptimizerSpec] = field(default_factory=dict)

    def _construct(self, settings: Mapping[str, Any]) -> Any:
        parts = {pattern: x.make({}) for pattern, x in self.parts.items()}
        return self.kind(keras.optimizers.OptimizerMap(self.default.make({}), parts))

    def _call(self, settings: Mapping[str, Any]) -> str:
        parts = ", ".join(f"{pattern!r}: {x.code({})}" for pattern, x in self.parts.items())
        routes = f"keras.optimizers.OptimizerMap({self.default.code({})}, {{{parts}}})"
        return f"keras.optimizers.MultiOptimizer({routes})"

    @property
    def imports(self) -> list[str]:
        return [line for x in (self.default, *self.parts.values()) for line in x.imports]

    def defaults(self) -> dict[str, Any]:
        return {}

    def cannot_take(self, settings: Mapping[str, Any]) -> list[str]:
        parts = self.default, *self.parts.values()
        return [name for name in settings if any(name in x.cannot_take(settings) for x in parts)]

    def inheriting(self, settings: Mapping[str, Any]) -> Self:
        parts = {pattern: x.inheriting(settings) for pattern, x in self.parts.items()}
        return dataclasses.replace(self, default=self.default.inheriting(settings), parts=parts)

    @property
    def fixed(self) -> set[str]:
        return {RATE, "weight_decay"}

    @property
    def takes_rate(self) -> bool:
        return False

    @property
    def label(self) -> str:
        parts = [f"{pattern}: {x.label}" for pattern, x in self.parts.items()]
        return f"multi({', '.join([self.default.label, *parts])})"
