"""What a model was compiled with, as code, so that it can be compiled with another optimizer."""

import inspect
from typing import Any

import keras

from kopt.integration.hooks import refuses_xla

from .backend.keras_internals import compile_arguments, function_arguments

_HOMES = {"keras.losses": keras.losses, "keras.metrics": keras.metrics}
_DEFAULTS: dict[str, Any] = dict.fromkeys(("loss", "loss_weights", "metrics", "weighted_metrics"))
_DEFAULTS |= {"run_eagerly": False, "steps_per_execution": 1}
_LONGEST = 4000


def arguments(model: keras.Model) -> str:
    """A line for each, such as `loss='mse'`. Empty if only the user's own code can make them."""
    given, lines = compile_arguments(model), []
    for name, default in _DEFAULTS.items():
        try:
            if given.get(name, default) not in (None, default):
                lines.append(f"{name}={_code(given[name])}")
        except ValueError:
            if name != "loss":
                return ""
            lines.append("loss=model.loss")
    lines += ["jit_compile=False"] if refuses_xla(model) else []
    text = "\n".join(lines) or "loss=model.loss"
    return text if len(text) < _LONGEST else ""


def _code(x: Any) -> str:
    if isinstance(x, dict):
        return "{" + ", ".join(f"{key!r}: {_code(value)}" for key, value in x.items()) + "}"
    if isinstance(x, list | tuple):
        return f"[{', '.join(map(_code, x))}]"
    if x is None or isinstance(x, str | int | float):
        return repr(x)
    named = x if inspect.isfunction(x) else type(x)
    for path, home in _HOMES.items():
        if getattr(home, named.__name__, None) is named:
            return f"{path}.{named.__name__}" + ("" if named is x else f"({_changed(x)})")
    raise ValueError


def _changed(x: Any) -> str:
    """The arguments that aren't its class's defaults."""
    config = function_arguments(x) | x.get_config()
    parameters = inspect.signature(type(x)).parameters
    return ", ".join(
        f"{name}={_code(config[name])}"
        for name, parameter in parameters.items()
        if name in config and name != "dtype" and config[name] != parameter.default
    )
