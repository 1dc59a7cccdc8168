"""Models, callbacks and optimizers as values. A config says all about a library's part only."""

import importlib.metadata
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras

from kopt.backend.keras_internals import all_layers

from ..problems.splits import hash_arrays
from ..records import Identity, digest
from .backend.keras_internals import compile_arguments, function_arguments

_LIBRARIES = {"keras": "keras", "keras_hub": "keras-hub", "kopt": "keras-kopt"}
_HOLD_FOREIGN_CODE = (
    keras.layers.TorchModuleWrapper,
    keras.layers.JaxLayer,
    keras.layers.TFSMLayer,
)
SET_BY_FIT = {"history", "stop_training", "stop_evaluating", "training"}
_ALSO_CODE = (keras.optimizers.Optimizer, keras.callbacks.Callback)
_MADE_BY_KERAS = {"train_function", "test_function", "predict_function", "history"}
_MADE_BY_KERAS |= {"_modules", "_torch_params"}


def _package(part: Any) -> str:
    return str(getattr(part, "__module__", "")).partition(".")[0]


def _is_foreign(part: Any) -> bool:
    return _package(part) not in _LIBRARIES or isinstance(part, _HOLD_FOREIGN_CODE)


def _code_in(parts: Iterable[Any], ignored: Iterable[Any] = ()) -> Iterator[Any]:
    """The layers, functions and the like among these, and those that a library's parts hold."""
    waiting, seen = list(parts), {id(x) for x in ignored}
    for part in waiting:
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, dict | list | tuple):
            waiting += part.values() if isinstance(part, dict) else part
        elif callable(part) or isinstance(part, _ALSO_CODE):
            yield part
            if not (_is_foreign(part) or isinstance(part, type)):
                waiting += [x for name, x in vars(part).items() if name not in _MADE_BY_KERAS]


def users_code(parts: Iterable[Any], ignored: Iterable[Any] = ()) -> str | None:
    """The name of a class or function in them that is no library's.

    Configs can't tell: a user's function called `gelu` is saved like Keras's own.
    """
    foreign = filter(_is_foreign, _code_in(parts, ignored))
    return next((getattr(x, "__name__", type(x).__name__) for x in foreign), None)


def is_automatic(name: str, class_name: str) -> bool:
    """Whether Keras gave the name, as `dense_3` to the fourth `Dense` that the process has made."""
    # `Bidirectional` adds a direction to the name of the layer that it wraps.
    plain = re.sub(r"^(forward|backward)_|_\d+$", "", name)
    return plain.replace("_", "") == class_name.lower().replace("_", "")


def _plain(config: Any, renamed: dict[str, str]) -> Any:
    """A config without what differs between processes: numbers in names, and lambdas' code."""
    if isinstance(config, list | tuple):
        return [renamed.get(x, x) if isinstance(x, str) else _plain(x, renamed) for x in config]
    if not isinstance(config, dict):
        return config
    kind, arguments = str(config.get("class_name")), config.get("config")
    if kind == "__lambda__":
        return kind
    if isinstance(arguments, dict) and is_automatic(str(arguments.get("name")), kind):
        renamed.setdefault(arguments["name"], f"{kind} {len(renamed)}")
    # A layer is referred to under "name" or in a list. Elsewhere "softmax" is no layer's name.
    return [
        [key, _plain([value] if key == "name" else value, renamed)]
        for key, value in config.items()
        if key != "compile_config"
    ]


def _identity(configured: Sequence[Any], own: str | None, *others: Any) -> Identity:
    configs = []
    for part in configured:
        try:
            with warnings.catch_warnings(action="ignore"):
                configs.append(keras.saving.serialize_keras_object(part))
        except Exception:
            configs.append(type(part).__name__)
            own = own or type(part).__name__
    packages = sorted(_LIBRARIES.keys() & map(_package, configured))
    versions = [importlib.metadata.version(_LIBRARIES[x]) for x in packages]
    return Identity(digest(_plain(configs, {}), versions, others), own)


def _assets(layers: list[keras.Layer]) -> list[str]:
    """Hashes of what layers save beside their configs and weights, such as a vocabulary."""
    found = []
    for layer in layers:
        if hasattr(layer, "save_assets") and _package(layer) in _LIBRARIES:
            with tempfile.TemporaryDirectory() as folder:
                layer.save_assets(folder)
                files = sorted(x for x in Path(folder).rglob("*") if x.is_file())
                found.append(hash_arrays(x.read_bytes() for x in files))
    return found


def _numbers(part: Any) -> dict[str, float]:
    """A library part's public numbers, in case its config forgets any."""
    held = {} if _is_foreign(part) else vars(part)
    public = {name for name in held.keys() - SET_BY_FIT if not name.startswith("_")}
    return {name: held[name] for name in public if isinstance(held[name], int | float)}


def of_model(model: keras.Model, other_optimizers: Iterable[Any] = ()) -> Identity:
    """Covers everything but the weights' values and the model's optimizer."""
    compiled = {name: x for name, x in compile_arguments(model).items() if name != "optimizer"}
    variables = [[v.trainable, v.constraint, v.regularizer] for v in model.weights]
    given = [compiled, variables, *other_optimizers]
    # Each layer by itself, since a model's config may not show what was changed inside it. And a
    # KerasHub task doesn't list its preprocessor among its layers.
    code = list(_code_in([*all_layers(model), *given], ignored=[model.optimizer]))
    layers = [x for x in code if isinstance(x, keras.Layer)]
    parts = [*layers, *given, *map(function_arguments, code)]
    own = users_code(code, ignored=[model.optimizer])
    return _identity(parts, own, [*map(_numbers, code)], _assets(layers))


def of_callbacks(callbacks: list[keras.callbacks.Callback]) -> Identity:
    """Keras's callbacks have no config, but a new one holds nothing but its settings."""
    settings = [vars(x) for x in callbacks if _package(x) in _LIBRARIES]
    return _identity(settings, users_code(callbacks), [type(x).__name__ for x in callbacks])


def of_optimizer(optimizer: keras.optimizers.Optimizer) -> Identity:
    return _identity([optimizer], users_code([optimizer]))
