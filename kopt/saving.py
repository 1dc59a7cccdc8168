"""An optimizer's state as named arrays.

Format 1 holds:
    header              JSON as bytes: the format, the algorithm, the rate that training began at,
                        and each variable's path and shape
    calls               how often `apply` has run
    learning_rate       unless it follows a schedule
    shared.<name>       state of all variables together
    <position>.<name>   state of one variable, such as `0.m`
"""

import json
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from .backend import Variable
from .backend.keras_internals import store_within_wrapper
from .engine.memory import Arrays, Memory
from .selection import path_of

FORMAT = 1


class MisfitError(Exception):
    """Why saved state can't be used."""


def _describe(weights: Sequence[Variable]) -> list[list[Any]]:
    return [[path_of(w), list(w.shape)] for w in weights]


def export(algorithm: str, first_rate: str, memory: Memory | None) -> Arrays:
    header = {"format": FORMAT, "algorithm": algorithm, "first_rate": first_rate}
    header["variables"] = _describe(memory.weights if memory else [])
    arrays = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    return arrays | (memory.export() if memory else {})


def header_of(arrays: Arrays) -> dict[str, Any]:
    return json.loads(arrays["header"].tobytes()) if "header" in arrays else {}


def read(store: Any, algorithm: str) -> Arrays:
    """The arrays that this algorithm saved in a store; none if the store is empty."""
    if (inner := store_within_wrapper(store)) is not None:
        # Keras saves no sign that `compile` wrapped the optimizer, and may not wrap it on loading.
        warnings.warn(
            "This model was trained with loss scaling, which Keras hasn't restored. To train on "
            "with it, call `keras.config.set_dtype_policy('mixed_float16')` before loading.",
            stacklevel=2,
        )
        store = inner
    arrays = {key: np.array(store[key]) for key in store.keys()}  # noqa: SIM118 (not a dict)
    header = header_of(arrays)
    if header.get("format", FORMAT) > FORMAT:
        raise ValueError(
            f"This optimizer state has format {header['format']}, but this kopt reads formats "
            f"up to {FORMAT}. Upgrade kopt, or load the model with `compile=False`."
        )
    if arrays and header.get("algorithm") != algorithm:
        raise MisfitError(f"it belongs to {header.get('algorithm', 'another optimizer')}")
    return arrays


def _pair_up(saved: list[list[Any]], current: list[list[Any]]) -> list[int]:
    """Each variable's position in the file. Paths decide only if layers were frozen since."""
    if [shape for _, shape in saved] == [shape for _, shape in current]:
        return list(range(len(saved)))
    if all(saved.count(variable) == 1 for variable in current):
        return [saved.index(variable) for variable in current]
    raise MisfitError("it belongs to other variables")


def restore(memory: Memory, arrays: Arrays) -> None:
    """Load all of the state, or none of it."""
    if saved := header_of(arrays)["variables"]:
        sources = _pair_up(saved, _describe(memory.weights))
        try:
            memory.restore(arrays, sources)
        except (KeyError, ValueError) as error:
            raise MisfitError(f"it was saved with other settings ({error!r})") from error
