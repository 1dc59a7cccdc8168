"""Which optimizer a user means, and how to make it."""

import ast
import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras

from kopt import algorithms
from kopt.loss_scale import inner_optimizer
from kopt.optimizer import Optimizer

from . import userfiles
from .errors import KoptError, describe, unknown

Range = tuple[float, float]


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


BUILT_IN = {name.lower(): getattr(algorithms, name) for name in algorithms.__all__}
_CLASSIC = ("sgd", "momentum", "debiasedmomentum", "adagrad", "rmsprop", "adam")
GROUPS = {
    "classic": _CLASSIC,
    "default": (*_CLASSIC, "adamw", "muon", "soap", "schedulefreeadamw", "prodigy"),
    "modern": tuple(sorted(BUILT_IN.keys() - set(_CLASSIC))),
    "all": (*_CLASSIC, *sorted(BUILT_IN.keys() - set(_CLASSIC))),
}
_KERAS = {
    f"keras.{name}": kind
    for name, kind in vars(keras.optimizers).items()
    if isinstance(kind, type)
    and issubclass(kind, keras.optimizers.Optimizer)
    and not name.endswith("Optimizer")
}


@dataclass(frozen=True)
class Recipe:
    """An optimizer class, the arguments that were given, and those given as a range to tune."""

    kind: type
    given: Mapping[str, Any] = field(default_factory=dict)
    ranges: Mapping[str, Range] = field(default_factory=dict)
    inner: "Recipe | None" = None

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
        return (
            f"{home}{self._name}({', '.join(arguments + _arguments({**self.given, **settings}))})"
        )


def _arguments(settings: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_literal(value)}" for name, value in settings.items()]


def _literal(value: Any) -> str:
    if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
        defaults = {k: p.default for k, p in inspect.signature(type(value)).parameters.items()}
        config = {k: x for k, x in value.get_config().items() if x != defaults.get(k)}
        home = "keras.optimizers.schedules." * type(value).__module__.startswith("keras")
        return f"{home}{type(value).__name__}({', '.join(_arguments(config))})"
    return repr(value)


def settings_of(optimizer: Any) -> dict[str, Any]:
    """Every hyperparameter as it was typed, those of a wrapped optimizer too."""
    optimizer = inner_optimizer(optimizer)
    config = getattr(optimizer, "optimizer", optimizer).get_config() | optimizer.get_config()
    if isinstance(config.get("learning_rate"), float) and not isinstance(optimizer, Optimizer):
        # Keras reads the rate back from a float32 variable.
        config["learning_rate"] = float(f"{config['learning_rate']:.7g}")
    return {name: x for name, x in config.items() if name not in ("name", "optimizer")}


def resolve(specifications: Iterable[Any]) -> list[Recipe]:
    """Recipes for names, groups, calls such as `adam(beta_2=0.99)`, classes and instances."""
    recipes: list[Recipe] = []
    for item in specifications:
        group = GROUPS.get(item.strip().lower()) if isinstance(item, str) else None
        for recipe in map(_recipe, group or [item]):
            check(recipe)
            twin = next((x for x in recipes if x.label == recipe.label), None)
            if twin is None:
                recipes.append(recipe)
            elif twin.kind is not recipe.kind:
                raise KoptError(f"Two different optimizers are called {recipe.label}. Rename one.")
    if not recipes:
        raise KoptError("No optimizers were given.")
    return recipes


def check(recipe: Recipe) -> None:
    """Refuse arguments and ranges that the optimizer doesn't take, before any training."""
    try:
        for end in (0, 1):
            recipe.make({name: ends[end] for name, ends in recipe.ranges.items()})
    except Exception as error:
        raise KoptError(f"Can't make {recipe.label}. {describe(error)}") from error


def _recipe(item: Any) -> Recipe:
    if isinstance(item, str):
        return _parse(item.strip())
    if isinstance(item, keras.optimizers.Optimizer):
        return _from_instance(item)
    if isinstance(item, type) and issubclass(item, keras.optimizers.Optimizer):
        return Recipe(item)
    raise KoptError(f"Expected an optimizer's name, class or instance. Received: {item!r}")


def _from_instance(optimizer: Any) -> Recipe:
    """An instance's arguments count as given where they differ from the defaults."""
    kind, config = type(optimizer), optimizer.get_config()
    if isinstance(optimizer, algorithms.Lookahead):
        own = {name: config[name] for name in ("sync_period", "slow_step_size")}
        return Recipe(kind, own, inner=_from_instance(optimizer.optimizer))
    if any(
        p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD
        for p in inspect.signature(kind).parameters.values()
    ):
        raise KoptError(f"{kind.__name__} can't be compared: it has no defaults to tune from.")
    defaults = settings_of(kind())
    given = {name: x for name, x in settings_of(optimizer).items() if x != defaults.get(name)}
    if isinstance(given.get("learning_rate"), dict):
        given["learning_rate"] = keras.optimizers.schedules.deserialize(
            given["learning_rate"], {type(x).__name__: type(x) for x in vars(optimizer).values()}
        )
    elif getattr(optimizer, "rate_was_given", False):
        given["learning_rate"] = config["learning_rate"]
    return Recipe(kind, given)


def _parse(text: str) -> Recipe:
    # A file's path may hold brackets of its own, so the call starts after `.py:`.
    start = text.lower().find(".py:") if re.match(r"(?!\w+\().*\.py:", text, re.I) else 0
    cut = text.find("(", start)
    name, call = (text, "()") if cut < 0 else (text[:cut].strip(), text[cut:])
    try:
        node = ast.parse(f"f{call}", mode="eval").body
        if (
            not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name))
            or len(node.args) > 1
        ):
            raise ValueError
        arguments = {str(k.arg): ast.literal_eval(k.value) for k in node.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise KoptError(
            f"Can't read {text!r}. Write arguments as names and literals: 'adam(beta_2=0.99)'."
        ) from None
    kind, inner = _class_named(name), None
    if node.args:
        if kind is not algorithms.Lookahead:
            raise KoptError(f"Name the argument in {text!r}, as in 'adam(learning_rate=0.01)'.")
        inner = _parse(ast.unparse(node.args[0]).strip("'"))
    ranges = {k: check_range(k, x) for k, x in arguments.items() if _is_range(x)}
    given = {k: x for k, x in arguments.items() if k not in ranges}
    if type(given.get("learning_rate")) is int:
        given["learning_rate"] = float(given["learning_rate"])
    return Recipe(kind, given, {**(inner.ranges if inner else {}), **ranges}, inner)


def _is_range(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(x, int | float) for x in value)


def check_range(name: str, ends: Any) -> Range:
    ends = tuple(ends) if isinstance(ends, list) else ends
    valid = _is_range(ends) and len(ends) == 2 and 0 <= ends[0] < ends[1] < float("inf")
    if not valid or (name == "learning_rate" and ends[0] == 0):
        raise KoptError(
            f"The range of {name} must be (low, high), with 0 < low < high. Received: {ends!r}"
        )
    return (float(ends[0]), float(ends[1])) if name == "learning_rate" else ends


def _class_named(name: str) -> type:
    if userfiles.is_reference(name):
        kind = userfiles.load(name)
        if not (isinstance(kind, type) and issubclass(kind, keras.optimizers.Optimizer)):
            raise KoptError(f"{name} is not an optimizer class.")
        return kind
    wanted = _plain(name).replace("keras.optimizers.", "keras.").removeprefix("kopt.")
    for known, kind in (BUILT_IN | _KERAS).items():
        if _plain(known) == wanted:
            return kind
    raise unknown("optimizer", name, [*BUILT_IN, *GROUPS, *_KERAS])
