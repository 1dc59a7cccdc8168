"""An optimizer that is yet to be made: its class and its arguments."""

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import keras

from kopt.integration.options import with_options
from kopt.integration.wrappers import inner_optimizer
from kopt.optimizer import Optimizer

from .. import userfiles
from ..records import Range
from . import groups
from .registry import BUILT_IN

CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")
EXCLUDED = "exclude_from_weight_decay"


def is_set(value: Any) -> bool:
    """For a setting that all optimizers have: whether it isn't the default."""
    return bool(value) and value != "float32"


@dataclass(frozen=True)
class OptimizerSpec:
    """An optimizer's class and its arguments.

    Attributes:
        given: The arguments that name this contender.
        ranges: The arguments that were given as a range to tune.
        inherited: The arguments that the problem gives to all contenders.
        options: For `kopt.with_options`.
    """

    kind: type
    given: Mapping[str, Any] = field(default_factory=dict)
    ranges: Mapping[str, Range] = field(default_factory=dict)
    inner: "OptimizerSpec | None" = None
    inherited: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)

    def make(self, settings: Mapping[str, Any]) -> Any:
        made = self._construct(settings)
        return with_options(made, **self.options) if self.options else made

    def _construct(self, settings: Mapping[str, Any]) -> Any:
        wrapped = [self.inner.make({})] if self.inner else []
        return self.kind(*wrapped, **self._arguments(settings))

    def _arguments(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        holders = self.given, self.inner.given if self.inner else {}, self.inherited
        own = next((x["groups"] for x in holders if x.get("groups")), None)
        return groups.folded(
            {**self.given, **self.inherited, **settings}, own if self.is_kopts and own else ()
        )

    def defaults(self) -> dict[str, Any]:
        return settings_of(self.make({}))

    def inheriting(self, settings: Mapping[str, Any]) -> Self:
        """Add the problem's settings, except where this optimizer has its own, such as clipping."""
        own = self.defaults() | dict(self.ranges) | dict(self.options)
        taken = {name for name, x in own.items() if is_set(x)}
        taken |= {*CLIPPING} if taken.intersection(CLIPPING) else set()
        kept = {k: x for k, x in settings.items() if k not in taken | {*self.cannot_take(settings)}}
        if "groups" in kept:
            kept["groups"] = groups.limited_to(kept["groups"], own)
        if EXCLUDED in kept and not self.is_kopts:
            # Keras's constructors have no such argument.
            options = {**self.options, EXCLUDED: kept.pop(EXCLUDED)}
            return dataclasses.replace(self, inherited=kept, options=options)
        return dataclasses.replace(self, inherited=kept)

    def cannot_take(self, settings: Mapping[str, Any]) -> list[str]:
        """Those of the problem's settings that only kopt's optimizers have."""
        if self.is_kopts:
            return []
        # Keras looks at nothing but a variable's own name.
        by_path = any(isinstance(x, int) or "/" in x for x in settings.get(EXCLUDED, ()))
        return [
            x
            for x in settings
            if x in ("groups", "layer_decay", "state_dtype") or (x == EXCLUDED and by_path)
        ]

    def with_options(self, **options: Any) -> Self:
        return dataclasses.replace(self, options={**self.options, **options})

    @property
    def takes_rate(self) -> bool:
        """Whether a number or a schedule for `learning_rate` becomes the optimizer's own."""
        return not self.has_schedule

    @property
    def fixed(self) -> set[str]:
        return {*self.given, *self.inherited, *(self.inner.fixed if self.inner else ())}

    @property
    def rate_range(self) -> Range:
        """A Keras optimizer has its kopt twin's."""
        if self.inner:
            return self.inner.rate_range
        twin: Any = self.kind if self.is_kopts else BUILT_IN.get(self.kind.__name__.lower())
        return (twin or Optimizer).rate_range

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
    def label(self) -> str:
        name = self.kind.__name__
        name = {"kopt": name.lower(), "keras": f"keras.{name}"}.get(self._home, name)
        excluded = {k: x for k, x in self.options.items() if k == EXCLUDED}
        arguments = as_arguments(dict(sorted({**self.given, **self.ranges, **excluded}.items())))
        arguments = [self.inner.label, *arguments] if self.inner else arguments
        return name + (f"({', '.join(arguments)})" if arguments else "")

    @property
    def imports(self) -> list[str]:
        """The lines that its code needs, besides those for Keras and kopt."""
        lines = [] if self._home else import_lines(self.kind)
        return [
            *lines,
            *import_lines(type(self.given.get("learning_rate"))),
            *(self.inner.imports if self.inner else ()),
        ]

    def code(self, settings: Mapping[str, Any]) -> str:
        """Python that makes this optimizer."""
        call = self._call(settings)
        options = ", ".join(as_arguments(self.options))
        return f"kopt.with_options({call}, {options})" if options else call

    def _call(self, settings: Mapping[str, Any]) -> str:
        home = {"kopt": "kopt.", "keras": "keras.optimizers."}.get(self._home, "")
        arguments = [self.inner.code({})] if self.inner else []
        arguments += as_arguments(self._arguments(settings))
        return f"{home}{self.kind.__name__}({', '.join(arguments)})"


def import_lines(named: Any) -> list[str]:
    """The import of a user's class or function, unless it is in their main program."""
    module = userfiles.importable_name(getattr(named, "__module__", None) or "builtins")
    is_known = module.partition(".")[0] in ("__main__", "builtins", "keras", "kopt")
    is_top_level = getattr(named, "__qualname__", "").isidentifier()
    return [f"from {module} import {named.__name__}"] if is_top_level and not is_known else []


def as_arguments(settings: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_literal(value)}" for name, value in settings.items()]


def _literal(value: Any) -> str:
    if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
        defaults = {k: p.default for k, p in inspect.signature(type(value)).parameters.items()}
        config = {k: x for k, x in value.get_config().items() if x != defaults.get(k)}
        homes = {"keras": "keras.optimizers.schedules.", "kopt": "kopt.schedules."}
        home = homes.get(type(value).__module__.partition(".")[0], "")
        peak = [repr(config.pop("peak"))] if "peak" in config else []
        return f"{home}{type(value).__name__}({', '.join(peak + as_arguments(config))})"
    return repr(value)


def settings_of(optimizer: Any) -> dict[str, Any]:
    """Every hyperparameter as it was typed, those of a wrapped optimizer too."""
    optimizer = inner_optimizer(optimizer)
    config = getattr(optimizer, "optimizer", optimizer).get_config() | optimizer.get_config()
    if isinstance(config.get("learning_rate"), float) and not isinstance(optimizer, Optimizer):
        # Keras reads the rate back from a float32 variable.
        config["learning_rate"] = float(f"{config['learning_rate']:.7g}")
    if isinstance(optimizer, Optimizer):
        config["groups"] = [*map(groups.selectors, optimizer.groups)] or None
        config |= groups.flattened(optimizer.groups)
    return {name: x for name, x in config.items() if name not in ("name", "optimizer")}
