"""Keras's `use_ema`: a running average of the weights, moved once per update."""

from typing import Any

from keras import ops

from . import backend
from .backend import KerasOptimizer, Tensor, Variable
from .layout import is_narrow, widen
from .rules import lerp

AVERAGE, AVERAGE_MASTER = "ema", "ema_master"


def create(optimizer: KerasOptimizer, weight: Variable, prefix: str) -> dict[str, Variable]:
    # `SwapEMAWeights` needs the average in the weights' dtype, so a narrow one gets a master too.
    values = {AVERAGE: backend.read(weight)}
    if is_narrow(weight):
        values[AVERAGE_MASTER] = ops.cast(values[AVERAGE], "float32")
    return {
        name: optimizer.new_variable(f"{prefix}_{name}", x, weight) for name, x in values.items()
    }


def advance(
    tensors: list[dict[str, Tensor]], momentum: Tensor, due: Tensor, overwrite: Tensor
) -> list[dict[str, Any]]:
    results = []
    for old in tensors:
        dtype, wide = backend.dtype_of(old["w"]), backend.working_dtype(old["w"])
        average = widen(old[AVERAGE], old.get(AVERAGE_MASTER))
        moved = lerp(ops.cast(old["w"], wide), average, ops.cast(momentum, wide))
        average = ops.where(due, moved, average)
        visible = ops.cast(average, dtype)
        weights = ops.where(overwrite, visible, old["w"])
        results.append({"w": weights, AVERAGE: visible, AVERAGE_MASTER: average})
    return results
