"""An optimizer's state as named arrays.

Format 3 holds:
    header              JSON as bytes: the format, the algorithm, the rate that training began at,
                        each variable's path and shape, and what was resolved from the model: the
                        variables' addresses, roles and depths, and those that each list of
                        patterns selected
    calls               how often `apply` has run
    learning_rate       unless it follows a schedule
    span                where a self-fitting schedule stood: its first update, and its length
    pace                with `span`, the calls of `apply` for each batch
    adapter.<address>   one of LoRA's matrices, which Keras's own part of the file lacks. The
                        first of a pair also has its layer's `.alpha`
    missed              for each variable, the updates in which it had no gradient
    skipped             with `skip_nonfinite`, the steps that were skipped
    shared.<name>       state of all variables together
    <position>.<name>   state of one variable, such as `0.m`. In int8, `0.m_scale` holds its scales

A role is a kind, the input axes and the batch axes. Format 2 lacks `pace`, the adapters, the
addresses and the batch axes, so its experts stay one matrix. Its int8 squares have no negative
codes. Format 1 lacks `span`, `missed` and all that was resolved.
"""

import json
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from keras import ops

from ..backend import Variable, dtype_of
from ..backend.keras_internals import store_within_wrapper
from ..engine import rounding
from ..engine.buckets import MASTER, Bucket, Stack
from ..engine.memory import Memory
from ..model import adapters
from ..model.binding import Binding, Resolved
from ..model.selection import path_of
from ..rules.fields import parse_patterns
from ..settings.values import Settings
from . import format_1

Arrays = dict[str, np.ndarray]
FORMAT = 3
REBUILD = (
    "To resume, build the model as you did then, with any LoRA and frozen layers, compile it, and "
    "call `load_weights` on the file"
)


class MisfitError(Exception):
    """Why saved state can't be used."""


def _paths_and_shapes(weights: Sequence[Variable]) -> list[list[Any]]:
    return [[path_of(w), list(w.shape)] for w in weights]


def export(about: dict[str, str], memory: Memory | None, binding: Binding) -> Arrays:
    weights = memory.weights if memory else []
    header = {
        "format": FORMAT,
        **about,
        "variables": _paths_and_shapes(weights),
        "addresses": binding.addresses(weights),
        **binding.export(weights),
    }
    arrays = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    if memory is None:
        return arrays
    arrays |= {
        name: to_array(v) for name, v in _plain_variables(memory, range(len(weights))).items()
    }
    arrays["missed"] = to_array(memory.missed)
    arrays |= {k: to_array(v) for k, v in adapters.matrices(binding.model(), weights).items()}
    arrays |= adapters.alphas(binding.model(), weights)
    for bucket in memory.buckets:
        for name, variable in bucket.state.items():
            members = bucket.split_array(to_array(variable), name in bucket.scalars)
            arrays |= {f"{p}.{name}": x for p, x in zip(bucket.positions, members, strict=True)}
    return arrays


def _plain_variables(memory: Memory, positions: Sequence[int]) -> dict[str, Variable]:
    """The variables that are saved as they are, by their names in a file with these positions."""
    found = {f"shared.{name}": v for name, v in memory.shared.items()}
    for position, extras in zip(positions, memory.extras, strict=True):
        found |= {f"{position}.{name}": v for name, v in extras.items()}
    return found if memory.skipped is None else found | {"skipped": memory.skipped}


def header_of(arrays: Arrays) -> Any:
    return json.loads(arrays["header"].tobytes()) if "header" in arrays else {}


def read(store: Any, algorithm: str) -> Arrays:
    """The arrays that this algorithm saved in a store; none if the store is empty."""
    if (inner := store_within_wrapper(store)) is not None:
        warnings.warn(
            "This state was trained with loss scaling, which this optimizer lacks. To train on in "
            "float16, call `keras.config.set_dtype_policy('mixed_float16')` before loading.",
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


def pair_up(arrays: Arrays, weights: Sequence[Variable], binding: Binding) -> list[int | None]:
    """Each variable's position in the file, or None if it has none.

    Variables pair up by their addresses in the model. Without those they do in order, if all
    shapes match and none that was saved is frozen now, and otherwise by path.
    """
    header, current = header_of(arrays), _paths_and_shapes(weights)
    saved, then, now = header["variables"], header.get("addresses", []), binding.addresses(weights)
    if {*then} & {*now}:
        saved = [[address, shape] for address, (_, shape) in zip(then, saved, strict=True)]
        current = [[address, shape] for address, (_, shape) in zip(now, current, strict=True)]
    elif [shape for _, shape in saved] == [shape for _, shape in current]:
        others = binding.frozen_paths() - {path for path, _ in current}
        if not others & {path for path, _ in saved}:
            return list(range(len(saved)))
    found = [saved.index(x) if saved.count(x) == current.count(x) == 1 else None for x in current]
    if {*found} == {None}:
        raise MisfitError(f"it belongs to other variables. {REBUILD}")
    return found


def completed(
    arrays: Arrays, sources: Sequence[int | None], fresh: Arrays
) -> tuple[Arrays, list[int]]:
    """Add the `fresh` state of the variables that have no source."""
    missed = _missed(arrays)
    found = [len(missed) + p if source is None else source for p, source in enumerate(sources)]
    added = {
        f"{found[int(position)]}.{name}": x
        for (position, _, name), x in ((key.partition("."), x) for key, x in fresh.items())
        if position.isdigit() and sources[int(position)] is None
    }
    return arrays | added | {"missed": np.concatenate([missed, fresh["missed"]])}, found


def _missed(arrays: Arrays) -> np.ndarray:
    return arrays.get("missed", np.zeros(len(header_of(arrays)["variables"]), "int32"))


def resolved(arrays: Arrays, settings: Settings) -> Resolved:
    header = header_of(arrays)
    if header["format"] == 1:
        names = [name for name, field in settings.fields.items() if field.parse is parse_patterns]
        header |= format_1.resolved(header["variables"], {x: settings.values[x] for x in names})
    if header["format"] < 3:
        header["roles"] = [[kind, input_axes, []] for kind, input_axes in header["roles"]]
    return header


def restore(
    memory: Memory, arrays: Arrays, sources: Sequence[int], squares: Collection[str]
) -> None:
    """Load all of the state, or none of it. Weight i has the position `sources[i]` in the file."""
    arrays = {"missed": _missed(arrays), "skipped": np.zeros((), "int32")} | arrays
    try:
        pairs = [(v, arrays[name]) for name, v in _plain_variables(memory, sources).items()]
        pairs.append((memory.missed, arrays["missed"][list(sources)]))
        for bucket in memory.buckets:
            found = _bucket_state(bucket, arrays, [sources[p] for p in bucket.positions], squares)
            for name, x in found.items():
                pairs.append((bucket.state[name], x.reshape(tuple(bucket.state[name].shape))))
        for variable, value in pairs:
            variable.assign(value)
    except (KeyError, ValueError) as error:
        raise MisfitError(f"it was saved with other settings ({error!r})") from error


def _bucket_state(
    bucket: Bucket, arrays: Arrays, sources: list[int], squares: Collection[str]
) -> Arrays:
    """A bucket's state, whichever `state_dtype` it was saved in."""
    scales = {name + rounding.SCALE for name in bucket.traits.rounded} & bucket.state.keys()
    found: Arrays = {}
    for name in bucket.state:
        keys = [f"{source}.{name}" for source in sources]
        if name in scales or (name == MASTER and keys[0] not in arrays):
            continue
        is_int8 = name + rounding.SCALE in scales
        if is_int8 and keys[0] + rounding.SCALE in arrays:
            for end in ("", rounding.SCALE):
                found[name + end] = bucket.join_arrays([arrays[key + end] for key in keys], False)
            continue
        members = [_decoded(arrays, key, name in squares) for key in keys]
        found[name] = bucket.join_arrays(members, name in bucket.scalars)
        if is_int8:
            x, step = ops.convert_to_tensor(found[name]), ops.zeros((), "int32")
            codes = rounding.encode(
                name, x, "int8", step, isinstance(bucket, Stack), name in squares
            )
            found |= {k: to_array(v) for k, v in codes.items()}
    return found


def _decoded(arrays: Arrays, key: str, is_square: bool) -> np.ndarray:
    if arrays[key].dtype != np.int8 or key + rounding.SCALE not in arrays:
        return arrays[key]
    codes, scales = (ops.convert_to_tensor(arrays[key + end]) for end in ("", rounding.SCALE))
    return to_array(rounding.decode(codes, scales, is_square))


def to_array(variable: Variable) -> np.ndarray:
    # HDF5 has no bfloat16, and float32 holds it exactly.
    narrow = dtype_of(variable) == "bfloat16"
    return np.asarray(ops.convert_to_numpy(ops.cast(variable, "float32") if narrow else variable))
