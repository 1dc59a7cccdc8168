"""Batches of a model's inputs, from whatever `fit` was given."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from ..backend import Tensor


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
        batches = (keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in data)
    return (keras.tree.map_structure(_as_input, batch) for batch in batches)


def _as_input(x: Any) -> Tensor:
    """A DataFrame, or another framework's tensor, as `fit` would hand it to the model."""
    if x is None or ops.is_tensor(x):
        return x
    x = np.asarray(x.toarray() if hasattr(x, "toarray") else x)
    return ops.convert_to_tensor(x, keras.config.floatx() if x.dtype.kind == "f" else None)
