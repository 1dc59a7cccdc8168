"""Which optimizers a user means: names, groups, calls, classes and instances."""

import ast
import inspect
import re
from collections.abc import Iterable
from typing import Any

import keras

from kopt.algorithms.lookahead import Lookahead

from ..errors import KoptError, describe
from ..records import Range
from .registry import GROUPS, class_named
from .specs import OptimizerSpec, settings_of


def resolve(requested: Iterable[Any]) -> list[OptimizerSpec]:
    """Specs for names, groups, calls such as `adam(beta_2=0.99)`, classes and instances."""
    specs: list[OptimizerSpec] = []
    for item in requested:
        group = GROUPS.get(item.strip().lower()) if isinstance(item, str) else None
        for spec in map(_spec, group or [item]):
            check(spec)
            twin = next((x for x in specs if x.label == spec.label), None)
            if twin is None:
                specs.append(spec)
            elif twin.kind is not spec.kind:
                raise KoptError(f"Two different optimizers are called {spec.label}. Rename one.")
    if not specs:
        raise KoptError("No optimizers were given.")
    return specs


def check(spec: OptimizerSpec) -> None:
    """Refuse arguments and ranges that the optimizer doesn't take, before any training."""
    try:
        for end in (0, 1):
            spec.make({name: ends[end] for name, ends in spec.ranges.items()})
    except Exception as error:
        raise KoptError(f"Can't make {spec.label}. {describe(error)}") from error


def _spec(item: Any) -> OptimizerSpec:
    if isinstance(item, str):
        return _parse(item.strip())
    if isinstance(item, keras.optimizers.Optimizer):
        return from_instance(item)
    if isinstance(item, type) and issubclass(item, keras.optimizers.Optimizer):
        return OptimizerSpec(item)
    raise KoptError(f"Expected an optimizer's name, class or instance. Received: {item!r}")


def from_instance(optimizer: Any) -> OptimizerSpec:
    """An instance's arguments count as given where they differ from the defaults."""
    kind, config = type(optimizer), optimizer.get_config()
    if isinstance(optimizer, Lookahead):
        own = {name: config[name] for name in ("sync_period", "slow_step_size")}
        return OptimizerSpec(kind, own, inner=from_instance(optimizer.optimizer))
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
    elif getattr(optimizer, "_rate_was_given", False):
        given["learning_rate"] = config["learning_rate"]
    return OptimizerSpec(kind, given)


def _parse(text: str) -> OptimizerSpec:
    # A file's path may hold brackets of its own, so the call starts after `.py:`.
    start = text.lower().find(".py:") if re.match(r"(?!\w+\().*\.py:", text, re.I) else 0
    cut = text.find("(", start)
    name, call = (text, "()") if cut < 0 else (text[:cut].strip(), text[cut:])
    try:
        node = ast.parse(f"f{call}", mode="eval").body
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)) or node.args[1:]:
            raise ValueError
        arguments = {str(k.arg): ast.literal_eval(k.value) for k in node.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise KoptError(
            f"Can't read {text!r}. Write arguments as names and literals: 'adam(beta_2=0.99)'."
        ) from None
    kind, inner = class_named(name), None
    if node.args:
        if kind is not Lookahead:
            raise KoptError(f"Name the argument in {text!r}, as in 'adam(learning_rate=0.01)'.")
        inner = _parse(ast.unparse(node.args[0]).strip("'"))
    ranges = {k: check_range(k, x) for k, x in arguments.items() if _is_range(x)}
    given = {k: x for k, x in arguments.items() if k not in ranges}
    if type(given.get("learning_rate")) is int:
        given["learning_rate"] = float(given["learning_rate"])
    return OptimizerSpec(kind, given, {**(inner.ranges if inner else {}), **ranges}, inner)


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
