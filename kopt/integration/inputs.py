"""Batches of a model's inputs, from whatever `fit` was given."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from ..backend import Tensor

_GOLDEN = (5**0.5 - 1) / 2


def input_batches(data: Any, batch_size: int, share: float = 1.0) -> Iterator[Any]:
    """From a dataset, or cut from the first `share` of some arrays."""
    is_nested = isinstance(data, dict | list | tuple)
    arrays = keras.tree.flatten(data) if is_nested else [data]
    if hasattr(arrays[0], "shape"):
        # Strided, so that each batch spans the data even if that is sorted.
        rows = int(arrays[0].shape[0] * share)
        stride = max(1, rows // batch_size)
        cuts = ([x[first:rows:stride] for x in arrays] for first in range(stride))
        batches = (keras.tree.pack_sequence_as(data, x) if is_nested else x[0] for x in cuts)
    else:
        if isinstance(data, keras.utils.PyDataset) and (count := batch_count(data, batch_size)):
            data = map(data.__getitem__, _spread(count))
        batches = (keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in data)
    return (keras.tree.map_structure(_as_input, batch) for batch in batches)


def _spread(count: int) -> list[int]:
    """The numbers under the count, in an order in which any first few span the range."""
    return sorted(range(count), key=lambda i: i * _GOLDEN % 1)


def batch_count(data: Any, batch_size: int, share: float = 1.0) -> int | None:
    """How many batches `fit` gets from one pass, if that can be told."""
    if isinstance(data, dict | list | tuple) or hasattr(data, "shape"):
        shape = getattr(keras.tree.flatten(data)[0], "shape", None)
        return math.ceil(int(shape[0] * share) / batch_size) if shape else None
    try:
        return data.num_batches if isinstance(data, keras.utils.PyDataset) else len(data)
    except (TypeError, NotImplementedError):
        return None


def training_share(arguments: dict[str, Any]) -> float:
    """The share of the rows that `fit`, with these arguments, trains on."""
    is_split = arguments.get("validation_data") is None
    return 1 - (arguments.get("validation_split") or 0) if is_split else 1.0


def epoch_lengths(arguments: dict[str, Any], steps: int) -> list[int]:
    """The batches in each epoch of a `fit` with these arguments, which says that it has `steps`.

    The list covers one pass over the data, and then repeats. With `steps_per_epoch`, Keras
    finishes its last execution, and stops where the data run out.
    """
    if not arguments.get("steps_per_epoch"):
        return [steps]
    steps += -steps % arguments["self"].steps_per_execution
    size, share = arguments.get("batch_size") or 32, training_share(arguments)
    available = batch_count(arguments.get("x"), size, share) or steps
    return [min(steps, available - start) for start in range(0, available, steps)]


def _as_input(x: Any) -> Tensor:
    """A DataFrame, or another framework's tensor, as `fit` would hand it to the model."""
    if x is None or ops.is_tensor(x):
        return x
    x = np.asarray(x.toarray() if hasattr(x, "toarray") else x)
    return ops.convert_to_tensor(x, keras.config.floatx() if x.dtype.kind == "f" else None)
