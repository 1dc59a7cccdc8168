"""An optimizer's state under names, whatever its layout in memory.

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
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from .backend import dtype_of, store_within_wrapper
from .layout import MASTER
from .selection import path_of

if TYPE_CHECKING:
    from .engine import Engine
    from .optimizer import Optimizer

FORMAT = 1
Arrays = dict[str, np.ndarray]


def _array(variable: Any) -> np.ndarray:
    # HDF5 has no bfloat16, and float32 holds it exactly.
    narrow = dtype_of(variable) == "bfloat16"
    return ops.convert_to_numpy(ops.cast(variable, "float32") if narrow else variable)


def _describe(engine: "Engine | None") -> list[list[Any]]:
    return [[path_of(v), list(v.shape)] for v in engine.variables] if engine else []


def describe_rate(optimizer: "Optimizer") -> str:
    source = optimizer.rate_source
    if isinstance(source, keras.Variable):
        return repr(optimizer.rate_as_typed())
    try:
        return json.dumps(source.get_config(), sort_keys=True, default=str)
    except (AttributeError, NotImplementedError):
        return type(source).__name__


def export_state(optimizer: "Optimizer", engine: "Engine | None") -> Arrays:
    header = {"format": FORMAT, "algorithm": optimizer.algorithm, "variables": _describe(engine)}
    header["first_rate"] = optimizer.first_rate or describe_rate(optimizer)
    arrays = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    if engine is None:
        return arrays
    arrays |= {f"shared.{name}": _array(v) for name, v in engine.shared.items()}
    for group in engine.groups:
        for name, variable in group.state.items():
            members = _array(variable) if group.stacked else [_array(variable)]
            for position, x in zip(group.positions, members, strict=True):
                arrays[f"{position}.{name}"] = np.reshape(x, ()) if name in group.scalars else x
    for position, extras in enumerate(engine.extras):
        arrays |= {f"{position}.{name}": _array(v) for name, v in extras.items()}
    return arrays


def export_progress(optimizer: "Optimizer") -> Arrays:
    arrays = {"calls": _array(optimizer.call_counter)}
    if isinstance(optimizer.rate_source, keras.Variable):
        # As typed, so that it loads exactly before `build` has chosen the rate's dtype.
        arrays["learning_rate"] = np.array(optimizer.rate_as_typed())
    return arrays


def read_store(optimizer: "Optimizer", store: Any) -> Arrays | None:
    """The saved arrays, or None if another algorithm saved them."""
    if (inner := store_within_wrapper(store)) is not None:
        # Keras saves no sign that `compile` wrapped the optimizer, and may not wrap it on loading.
        warnings.warn(
            "This model was trained with loss scaling, which Keras hasn't restored. To train on "
            "with it, call `keras.config.set_dtype_policy('mixed_float16')` before loading.",
            stacklevel=2,
        )
        store = inner
    arrays = {key: np.array(store[key]) for key in store.keys()}  # noqa: SIM118 (not a dict)
    header = _header(arrays) if "header" in arrays else {}
    if header.get("format", FORMAT) > FORMAT:
        raise ValueError(
            f"This optimizer state has format {header['format']}, but this kopt reads formats "
            f"up to {FORMAT}. Upgrade kopt, or load the model with `compile=False`."
        )
    if header.get("algorithm") != optimizer.algorithm:
        if arrays:
            _skip(optimizer, f"it belongs to {header.get('algorithm', 'another optimizer')}")
        return None
    # A new optimizer at another rate is there to fine-tune, and the old progress would undo that.
    is_new = not (optimizer.built or optimizer.is_copy)
    if is_new and header["first_rate"] != describe_rate(optimizer):
        _skip(optimizer, "it began at another learning rate. To resume anyway, `build` it first")
        return None
    optimizer.first_rate = header["first_rate"]
    return arrays


def _header(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return json.loads(arrays["header"].tobytes())


def _skip(optimizer: "Optimizer", reason: str) -> None:
    warnings.warn(
        f"{optimizer.algorithm} starts afresh instead of from the saved state: {reason}.",
        stacklevel=2,
    )


def _pair_up(saved: list[list[Any]], current: list[list[Any]]) -> list[int] | None:
    """Each variable's position in the file. Paths decide only if layers were frozen since."""
    if [shape for _, shape in saved] == [shape for _, shape in current]:
        return list(range(len(saved)))
    if all(saved.count(variable) == 1 for variable in current):
        return [saved.index(variable) for variable in current]
    return None


def _assignments(engine: "Engine", arrays: Arrays, sources: list[int]) -> list[tuple[Any, Any]]:
    pairs = [(v, arrays[f"shared.{name}"]) for name, v in engine.shared.items()]
    for group in engine.groups:
        for name, variable in group.state.items():
            keys = [f"{sources[p]}.{name}" for p in group.positions]
            if name == MASTER and keys[0] not in arrays:
                continue
            members = np.stack([arrays[key] for key in keys])
            pairs.append((variable, members.reshape(tuple(variable.shape))))
    for source, extras in zip(sources, engine.extras, strict=True):
        pairs += [(v, arrays[f"{source}.{name}"]) for name, v in extras.items()]
    return pairs


def restore(optimizer: "Optimizer", engine: "Engine", arrays: Arrays) -> bool:
    """Load all of the state or, with a warning, none of it."""
    saved = _header(arrays)["variables"]
    if not saved:
        return True
    sources = _pair_up(saved, _describe(engine))
    if sources is None:
        _skip(optimizer, "it belongs to other variables")
        return False
    try:
        assignments = _assignments(engine, arrays, sources)
    except (KeyError, ValueError) as error:
        _skip(optimizer, f"it was saved with other settings ({error!r})")
        return False
    for variable, value in assignments:
        variable.assign(value)
    return True
