"""The optimizers that have a name."""

import re
from types import ModuleType
from typing import Any

import keras

import kopt._api

from .. import userfiles
from ..errors import KoptError, unknown
from .names import CLASSIC, DEFAULT


def _algorithms(module: ModuleType) -> dict[str, Any]:
    """A module's optimizers, without base classes and wrappers such as `MultiOptimizer`."""
    classes = {
        k: x for k, x in vars(module).items() if isinstance(x, type) and not k.endswith("Optimizer")
    }
    return {k: x for k, x in classes.items() if issubclass(x, keras.optimizers.Optimizer)}


BUILT_IN = {name.lower(): kind for name, kind in _algorithms(kopt._api).items()}
_MODERN = tuple(sorted(BUILT_IN.keys() - set(CLASSIC)))
GROUPS = {"classic": CLASSIC, "default": DEFAULT, "modern": _MODERN, "all": CLASSIC + _MODERN}
_KERAS = {f"keras.{name}": kind for name, kind in _algorithms(keras.optimizers).items()}


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


def named(name: str) -> Any:
    """An optimizer's class. A file may also hold an instance, or a function that makes one."""
    if userfiles.is_reference(name):
        found = userfiles.load(name)
        if isinstance(found, type):
            is_usable = issubclass(found, keras.optimizers.Optimizer)
        else:
            is_usable = isinstance(found, keras.optimizers.Optimizer) or callable(found)
        if not is_usable:
            raise KoptError(f"{name} is not an optimizer, or a class or function that makes one.")
        return found
    wanted = _plain(name).replace("keras.optimizers.", "keras.").removeprefix("kopt.")
    for known, kind in (BUILT_IN | _KERAS).items():
        if _plain(known) == wanted:
            return kind
    raise unknown("optimizer", name, [*BUILT_IN, *GROUPS, *_KERAS])
