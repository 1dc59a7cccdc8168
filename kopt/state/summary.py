"""The table that `optimizer.summary()` prints."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ..backend import Variable, dtype_of
from ..backend.keras_internals import identity
from ..engine.buckets import Pack, Stack
from ..engine.memory import Memory
from ..model.selection import path_of
from ..rules.fields import Values
from ..settings.rate import Rate
from ..settings.values import Settings

Description = tuple[str, float, float | None]
Describe = Callable[[Hashable, Values], Description]


def table(
    memory: Memory,
    settings: Settings,
    describe: Describe,
    rate: Rate,
    only: Sequence[Variable] | None,
) -> str:
    shown = {*map(identity, memory.weights if only is None else only)}
    rows, total = [["Variable", "Shape", "Rule", "Rate", "Decay", "State"]], 0
    for position, (weight, traits) in enumerate(zip(memory.weights, memory.traits, strict=True)):
        if identity(weight) not in shown:
            continue
        values = settings.within(traits.groups).values
        name, scale, decay = describe(traits.plan, values)
        scale *= values.get("rate_scale", 1.0)
        if memory.depths:
            scale *= (values["layer_decay"] or 1.0) ** memory.depths[position]
        size, dtypes = _state_of(memory, position)
        total += size
        rows.append(
            [
                path_of(weight),
                "x".join(map(str, weight.shape)) or "scalar",
                name,
                f"{scale:.3g} x schedule"
                if rate.is_scheduled
                else f"{scale * rate.as_typed():.3g}",
                f"{decay if decay and traits.decays else 0:.3g}",
                f"{_readable(size)} {' and '.join(dtypes)}".strip(),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, f"The state takes {_readable(total)} in all."])


def _state_of(memory: Memory, position: int) -> tuple[int, list[str]]:
    """The size in bytes of one variable's state, and its dtypes without those of int8's scales."""
    size, dtypes, count = 0, set(), math.prod(memory.shapes[position])
    bucket = memory.bucket_of.get(position)
    for name, variable in ((bucket.state if bucket else {}) | memory.extras[position]).items():
        numbers = math.prod(variable.shape)
        if isinstance(bucket, Pack) and name in bucket.state:
            numbers = 1 if name in bucket.scalars else count
        elif isinstance(bucket, Stack) and name in bucket.state:
            numbers //= bucket.shape[0]
        size += numbers * np.dtype(dtype_of(variable)).itemsize
        if dtype_of(variable) != "uint8":
            dtypes.add(dtype_of(variable))
    return size, sorted(dtypes)


def _readable(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} GB"
