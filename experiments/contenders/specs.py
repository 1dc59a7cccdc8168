"""An optimizer that is yet to be made: its class and its arguments."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import keras

from kopt.optimizer import Optimizer
from kopt.wrappers import inner_optimizer

from ..records import Range
from .registry import BUILT_IN


@dataclass(frozen=True)
class OptimizerSpec:
    """An optimizer class, the arguments that were given, and those given as a range to tune."""

    kind: type
    given: Mapping[str, Any] = field(default_factory=dict)
    ranges: Mapping[str, Range] = field(default_factory=dict)
    inner: "OptimizerSpec | None" = None

    def make(self, settings: Mapping[str, Any]) -> Any:
        wrapped = [self.inner.make({})] if self.inner else []
        return self.kind(*wrapped, **{**self.given, **settings})

    @property
    def fixed(self) -> set[str]:
        return {*self.given, *(self.inner.fixed if self.inner else ())}

    @property
    def rate_range(self) -> Range:
        """A Keras optimizer has its kopt twin's."""
        if self.inner:
            return self.inner.rate_range
        twin = self.kind if issubclass(self.kind, Optimizer) else BUILT_IN.get(self._name.lower())
        return (twin or Optimizer).rate_range

    @property
    def _name(self) -> str:
        return self.kind.__name__

    @property
    def _home(self) -> str:
        package = self.kind.__module__.partition(".")[0]
        return package if package in ("kopt", "keras") else ""

    @property
    def is_kopts(self) -> bool:
        return issubclass(self.kind, Optimizer)

    @property
    def has_schedule(self) -> bool:
        return callable(self.given.get("learning_rate")) or bool(
            self.inner and self.inner.has_schedule
        )

    @property
    def is_users(self) -> bool:
        return not self._home or bool(self.inner and self.inner.is_users)

    @property
    def label(self) -> str:
        name = {"kopt": self._name.lower(), "keras": f"keras.{self._name}"}.get(self._home)
        arguments = _arguments(dict(sorted({**self.given, **self.ranges}.items())))
        arguments = [self.inner.label, *arguments] if self.inner else arguments
        return (name or self._name) + (f"({', '.join(arguments)})" if arguments else "")

    def code(self, settings: Mapping[str, Any]) -> str:
        """Python that makes this optimizer."""
        home = {"kopt": "kopt.", "keras": "keras.optimizers."}.get(self._home, "")
        arguments = [self.inner.code({})] if self.inner else []
        arguments += _arguments({**self.given, **settings})
        return f"{home}{self._name}({', '.join(arguments)})"


def _arguments(settings: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_literal(value)}" for name, value in settings.items()]


def _literal(value: Any) -> str:
    if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
        defaults = {k: p.default for k, p in inspect.signature(type(value)).parameters.items()}
        config = {k: x for k, x in value.get_config().items() if x != defaults.get(k)}
        homes = {"keras": "keras.optimizers.schedules.", "kopt": "kopt.schedules."}
        home = homes.get(type(value).__module__.partition(".")[0], "")
        peak = [repr(config.pop("peak"))] if "peak" in config else []
        return f"{home}{type(value).__name__}({', '.join(peak + _arguments(config))})"
    return repr(value)


def settings_of(optimizer: Any) -> dict[str, Any]:
    """Every hyperparameter as it was typed, those of a wrapped optimizer too."""
    optimizer = inner_optimizer(optimizer)
    config = getattr(optimizer, "optimizer", optimizer).get_config() | optimizer.get_config()
    if isinstance(config.get("learning_rate"), float) and not isinstance(optimizer, Optimizer):
        # Keras reads the rate back from a float32 variable.
        config["learning_rate"] = float(f"{config['learning_rate']:.7g}")
    return {name: x for name, x in config.items() if name not in ("name", "optimizer")}
