"""Keras's `use_ema`: a running average of the weights, moved once per update."""

from keras import ops

from ..backend import Tensor, Tensors, Variable, dtype_of, storage, working_dtype
from ..rules import lerp
from .buckets import is_narrow, widen

AVERAGE, AVERAGE_MASTER = "ema", "ema_master"


def first_values(weight: Variable) -> Tensors:
    # `SwapEMAWeights` needs the average in the weights' dtype, so 16 bits need a master copy.
    values = {AVERAGE: storage.first_value(weight)}
    if is_narrow(weight):
        values[AVERAGE_MASTER] = ops.cast(values[AVERAGE], "float32")
    return values


def advance(
    tensors: list[Tensors], momentum: Tensor, due: Tensor, overwrite: Tensor
) -> list[Tensors]:
    results = []
    for old in tensors:
        dtype, wide = dtype_of(old["w"]), working_dtype(old["w"])
        average = widen(old[AVERAGE], old.get(AVERAGE_MASTER))
        moved = lerp(ops.cast(old["w"], wide), average, ops.cast(momentum, wide))
        average = ops.where(due, moved, average)
        visible = ops.cast(average, dtype)
        weights = ops.where(overwrite, visible, old["w"])
        results.append({"w": weights, AVERAGE: visible, AVERAGE_MASTER: average})
    return results
