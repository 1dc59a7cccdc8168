"""Which optimizers a user means: names, groups, calls, classes, instances and functions."""

import ast
import copy
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

import keras

from kopt.algorithms.lookahead import Lookahead
from kopt.backend.keras_internals import exclusions, optimizer_map, rate_source
from kopt.integration.options import refreshes_batch_norm
from kopt.integration.wrappers import inner_optimizer
from kopt.optimizer import Optimizer
from kopt.settings.groups import Group

from ..errors import KoptError, describe
from ..records import Range, Span
from .composed import FunctionSpec, MultiSpec, from_function
from .registry import GROUPS, named
from .specs import OptimizerSpec, settings_of


def resolve(requested: Iterable[Any]) -> list[OptimizerSpec]:
    """Specs for names, groups, calls such as `adam(beta_2=0.99)`, and objects."""
    specs: list[OptimizerSpec] = []
    for item in requested:
        group = GROUPS.get(item.strip().lower()) if isinstance(item, str) else None
        for spec in map(_spec, group or [item]):
            check(spec)
            twin = next((x for x in specs if x.label == spec.label), None)
            if twin is None:
                specs.append(spec)
            elif twin.kind is not spec.kind or (isinstance(spec, FunctionSpec) and twin != spec):
                raise KoptError(f"Two different optimizers are called {spec.label}. Rename one.")
    if not specs:
        raise KoptError("No optimizers were given.")
    return specs


def check(spec: OptimizerSpec, make: Callable[[], Any] | None = None) -> None:
    """Refuse arguments and ranges that the optimizer doesn't take, before any training."""
    try:
        if make:
            make()
        else:
            for end in (0, 1):
                spec.make({name: ends[end] for name, ends in spec.ranges.items()})
    except Exception as error:
        raise KoptError(f"Can't make {spec.label}. {describe(error)}") from error


def _spec(item: Any) -> OptimizerSpec:
    if isinstance(item, str):
        return _parse(item.strip())
    if isinstance(item, keras.optimizers.Optimizer):
        return from_instance(inner_optimizer(item))
    if isinstance(item, type) and issubclass(item, keras.optimizers.Optimizer):
        return OptimizerSpec(item)
    if callable(item) and not isinstance(item, type):
        return from_function(item)
    raise KoptError(
        "Expected an optimizer's name, class or instance, or a function that makes one. "
        f"Received: {item!r}"
    )


def options_of(optimizer: Any) -> dict[str, Any]:
    """What has been done to it that no config holds."""
    options: dict[str, Any] = {}
    if pattern := exclusions(optimizer)[0]:
        # Keras joins the names in an order that differs from one process to the next.
        is_plain = not re.search(r"[(\[\\]", pattern)
        options["exclude_from_weight_decay"] = sorted(pattern.split("|")) if is_plain else [pattern]
    if refreshes_batch_norm(optimizer):
        options["refresh_batch_norm"] = True
    return options


def _from_multi(optimizer: Any) -> MultiSpec:
    routes = optimizer_map(optimizer)
    if not isinstance(routes, keras.optimizers.OptimizerMap):
        raise KoptError(
            "This MultiOptimizer's optimizers can't be made anew for each trial. Give it an "
            "`OptimizerMap`, or pass a function that makes it."
        )
    parts = {pattern: from_instance(x) for pattern, x in routes.items()}
    kind, default = keras.optimizers.MultiOptimizer, from_instance(routes.default_optimizer)
    return MultiSpec(kind, options=options_of(optimizer), default=default, parts=parts)


def from_instance(optimizer: Any) -> OptimizerSpec:
    """An instance's rate counts as given, and so do its arguments that aren't the defaults."""
    if isinstance(optimizer, keras.optimizers.MultiOptimizer):
        return _from_multi(optimizer)
    if exclusions(optimizer)[1]:
        raise KoptError(
            f"This {type(optimizer).__name__} spares another model's variables from weight decay. "
            "Name them with `var_names=` instead of `var_list=`."
        )
    kind, config, options = type(optimizer), optimizer.get_config(), options_of(optimizer)
    if isinstance(optimizer, Lookahead):
        own = {name: config[name] for name in ("sync_period", "slow_step_size")}
        return OptimizerSpec(kind, own, inner=from_instance(optimizer.optimizer), options=options)
    if any(
        p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD
        for p in inspect.signature(kind).parameters.values()
    ):
        raise KoptError(f"{kind.__name__} has no defaults, so pass a function that makes it.")
    defaults, own = settings_of(kind()), settings_of(optimizer)
    given = {name: x for name, x in own.items() if x != defaults.get(name) and "." not in name}
    if isinstance(optimizer, Optimizer) and optimizer.groups:
        given["groups"] = [copy.copy(group) for group in optimizer.groups]
    if not isinstance(rate := rate_source(optimizer), keras.Variable):
        given["learning_rate"] = rate
    # kopt's optimizers know whether their rate was passed. Keras's don't.
    elif not isinstance(optimizer, Optimizer) or optimizer.rate.was_given:
        given["learning_rate"] = own["learning_rate"]
    return OptimizerSpec(kind, given, options=options)


def _parse(text: str) -> OptimizerSpec:
    # A file's path may hold brackets of its own, so the call starts after `.py:`.
    start = text.lower().find(".py:") if re.match(r"(?!\w+\().*\.py:", text, re.I) else 0
    cut = text.find("(", start)
    name, call = (text, "()") if cut < 0 else (text[:cut].strip(), text[cut:])
    try:
        node = ast.parse(f"f{call}", mode="eval").body
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)) or node.args[1:]:
            raise ValueError
        arguments = {str(k.arg): _value(k.value) for k in node.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise KoptError(
            f"Can't read {text!r}. Write arguments as names and literals: 'adam(beta_2=0.99)'."
        ) from None
    kind, inner = named(name), None
    if not isinstance(kind, type):
        if arguments or node.args:
            raise KoptError(f"{name} is no optimizer class, so it takes no arguments here.")
        return _spec(kind)
    if node.args:
        if kind is not Lookahead:
            raise KoptError(f"Name the argument in {text!r}, as in 'adam(learning_rate=0.01)'.")
        inner = _parse(ast.unparse(node.args[0]).strip("'"))
    ranges = {k: check_range(k, x) for k, x in arguments.items() if _is_range(x)}
    given = {k: x for k, x in arguments.items() if k not in ranges}
    if type(given.get("learning_rate")) is int:
        given["learning_rate"] = float(given["learning_rate"])
    return OptimizerSpec(kind, given, {**(inner.ranges if inner else {}), **ranges}, inner)


def _value(node: ast.expr) -> Any:
    """A literal, or a list of calls such as `Group("backbone", rate_scale=0.1)`."""
    if isinstance(node, ast.List):
        return [*map(_value, node.elts)]
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("Group", "kopt.Group"):
        settings = {str(k.arg): ast.literal_eval(k.value) for k in node.keywords}
        return Group(*map(ast.literal_eval, node.args), **settings)
    return ast.literal_eval(node)


def _is_range(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(x, int | float) for x in value)


def check_span(name: str, span: Any) -> Span:
    """A list is values, and a tuple is a range."""
    if not isinstance(span, list):
        return check_range(name, span)
    is_rate = name == "learning_rate"
    if not (span and _is_range(tuple(span))) or (is_rate and not min(span) > 0):
        raise KoptError(
            f"The values of {name} must be numbers, and a rate above 0. Received: {span!r}"
        )
    return sorted({float(x) if is_rate else x for x in span})


def check_range(name: str, ends: Any) -> Range:
    valid = _is_range(ends) and len(ends) == 2 and 0 <= ends[0] < ends[1] < float("inf")
    if not valid or (name == "learning_rate" and ends[0] == 0):
        raise KoptError(
            f"The range of {name} must be (low, high), with 0 < low < high. Received: {ends!r}"
        )
    return (float(ends[0]), float(ends[1])) if name == "learning_rate" else ends
