"""One split of a problem's data: arrays in memory, or a stream of batches."""

import functools
import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import pandas as pd

from ..errors import KoptError
from ..seeding import untouched_random_state


def hash_arrays(arrays: Iterable[Any], hasher: Any = None) -> str:
    hasher = hasher or hashlib.sha256()
    for array in map(np.asarray, arrays):
        hasher.update(repr((array.dtype.str, array.shape)).encode())
        is_text = array.dtype.kind == "O"
        hasher.update(
            repr(array.tolist()).encode() if is_text else np.ascontiguousarray(array).data
        )
    return hasher.hexdigest()


def _to_arrays(data: Any, split: str) -> Any:
    if isinstance(data, dict):
        return {name: _to_arrays(x, split) for name, x in data.items()}
    if (
        isinstance(data, tuple | list)
        and all(isinstance(x, dict) or getattr(x, "ndim", 0) for x in data)
        and len(data)
    ):
        return tuple(_to_arrays(x, split) for x in data)
    if data is None:
        return None
    if isinstance(data, pd.DataFrame):
        text = [
            str(c) for c, kind in data.dtypes.items() if not pd.api.types.is_numeric_dtype(kind)
        ]
        if text:
            raise KoptError(
                f"The {split} columns {text} aren't numeric. Encode them, or pass a dict of "
                "columns to a model with named inputs."
            )
        data = data.to_numpy("float64", na_value=np.nan)
    array = np.asarray(data)
    if array.ndim == 0:
        raise KoptError(f"The {split} data must be arrays. Received: {type(data).__name__}")
    # As `fit` does.
    return array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array


class Arrays:
    """(x, y) or (x, y, sample weights), each an array or a dict or tuple of them."""

    is_stream = False

    def __init__(self, data: Any, split: str) -> None:
        parts = data if isinstance(data, tuple | list) else (data,)
        if not 1 <= len(parts) <= 3:
            raise KoptError(f"`{split}` must be (x, y) or (x, y, sample_weight).")
        self.data = tuple(_to_arrays(part, split) for part in parts)
        lengths = {len(x) for x in self._leaves()}
        if len(lengths) != 1 or 0 in lengths:
            raise KoptError(
                f"The {split} arrays need one length above 0, but have {sorted(lengths)}."
            )
        self.examples: int = lengths.pop()

    def _leaves(self) -> list[np.ndarray]:
        return [x for x in keras.tree.flatten(self.data) if x is not None]

    def map(self, function: Any) -> Any:
        return keras.tree.map_structure(lambda x: None if x is None else function(x), self.data)

    def take(self, rows: np.ndarray, split: str) -> "Arrays":
        return Arrays(self.map(lambda x: x[rows]), split)

    def batch_length(self, batch_size: int | str) -> int:
        return self.examples if isinstance(batch_size, str) else min(batch_size, self.examples)

    def batch_count(self, batch_size: int | str) -> int:
        return math.ceil(self.examples / self.batch_length(batch_size))

    def first_batch(self) -> Any:
        return self.map(lambda x: x[:2])

    @functools.cached_property
    def layout(self) -> str:
        """All about the arrays but their length and contents."""
        return repr(self.map(lambda x: f"{x.dtype.kind}{x.dtype.itemsize}{x.shape[1:]}"))

    @property
    def numbers_per_example(self) -> int:
        return sum(x[0].size if x.ndim > 1 else 1 for x in self._leaves())

    @property
    def fingerprint(self) -> str:
        return repr(self.map(lambda x: hash_arrays([x])))


def is_stream(data: Any) -> bool:
    return (
        isinstance(data, keras.utils.PyDataset) or hasattr(data, "element_spec") or callable(data)
    )


class Stream:
    """Batches from `tf.data`, a `PyDataset`, or a function that makes either one anew."""

    is_stream = True

    def __init__(self, source: Any, split: str) -> None:
        self.source, self.split = source, split

    def open(self) -> Any:
        dataset = self.source() if callable(self.source) else self.source
        if isinstance(dataset, keras.utils.PyDataset):
            endless = dataset.num_batches is None
        elif hasattr(dataset, "cardinality"):
            endless = int(dataset.cardinality()) == -1
        else:
            raise KoptError(f"`{self.split}` must give a `tf.data.Dataset` or a `PyDataset`.")
        if endless:
            raise KoptError(f"The {self.split} stream never ends. One pass must be one epoch.")
        return dataset

    @staticmethod
    def epoch(dataset: Any) -> Iterator[Any]:
        if not isinstance(dataset, keras.utils.PyDataset):
            yield from dataset
            return
        dataset.on_epoch_begin()
        for index in range(dataset.num_batches):
            yield Arrays(dataset[index], "streamed").data
        dataset.on_epoch_end()

    @untouched_random_state()
    def first_batch(self) -> Any:
        keras.utils.set_random_seed(0)
        for batch in self.epoch(self.open()):
            return batch
        raise KoptError(f"The {self.split} stream is empty.")

    def forget(self) -> None:
        """What the stream reads may have changed since it was counted."""
        self.__dict__.pop("_census", None)

    @functools.cached_property
    @untouched_random_state()
    def _census(self) -> tuple[int, int, str]:
        """Batches, examples and a hash of the contents, from one pass."""
        keras.utils.set_random_seed(0)
        batches, examples, hasher = 0, 0, hashlib.sha256()
        for batch in self.epoch(self.open()):
            parts = [x for x in keras.tree.flatten(batch) if x is not None]
            if len(parts[0].shape) == 0:
                raise KoptError(f"The {self.split} stream gives single examples. Batch it.")
            batches, examples = batches + 1, examples + parts[0].shape[0]
            hash_arrays((x for part in parts for x in _dense_parts(part)), hasher)
        if not batches:
            raise KoptError(f"The {self.split} stream is empty.")
        return batches, examples, hasher.hexdigest()

    def batch_count(self, batch_size: int | str) -> int:
        return self._census[0]

    @property
    def examples(self) -> int:
        return self._census[1]

    @property
    def fingerprint(self) -> str:
        return self._census[2]


def _dense_parts(x: Any) -> list[Any]:
    """The tensors that a ragged or a sparse one is made of."""
    if hasattr(x, "nested_row_splits"):
        return [x.flat_values, *x.nested_row_splits]
    return [x.indices, x.values, x.dense_shape] if hasattr(x, "dense_shape") else [x]
