"""One split of a problem's data, as arrays in memory."""

import functools
import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import keras
import numpy as np
import pandas as pd

from ..errors import KoptError
from . import weighting

Batch: TypeAlias = tuple[Any, ...]
"""(x,), (x, y) or (x, y, sample weights)."""


def hash_arrays(arrays: Iterable[Any], hasher: Any = None) -> str:
    hasher = hasher or hashlib.sha256()
    for array in map(np.asarray, arrays):
        hasher.update(repr((array.dtype.str, array.shape)).encode())
        is_text = array.dtype.kind == "O"
        hasher.update(
            repr(array.tolist()).encode() if is_text else np.ascontiguousarray(array).data
        )
    return hasher.hexdigest()


def leaves(batch: Any) -> list[Any]:
    return [x for x in keras.tree.flatten(batch) if x is not None]


def _is_texts(data: Any) -> bool:
    return isinstance(data, list) and bool(data) and all(isinstance(x, str | bytes) for x in data)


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
    # As objects, or else each text would take the room of the longest.
    array = np.asarray(data, object if _is_texts(data) else None)
    if array.ndim == 0:
        raise KoptError(f"The {split} data must be arrays. Received: {type(data).__name__}")
    if array.dtype.kind in "SU":
        return array.astype(object)
    # As `fit` does.
    return array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array


class Arrays:
    """(x, y) or (x, y, sample weights), each an array or a dict or tuple of them."""

    def __init__(self, data: Any, split: str) -> None:
        parts = data if isinstance(data, tuple | list) and not _is_texts(data) else (data,)
        if not 1 <= len(parts) <= 3:
            raise KoptError(f"`{split}` must be (x, y) or (x, y, sample_weight).")
        self.data = tuple(_to_arrays(part, split) for part in parts)
        lengths = {len(x) for x in leaves(self.data)}
        if len(lengths) != 1 or 0 in lengths:
            raise KoptError(
                f"The {split} arrays need one length above 0, but have {sorted(lengths)}."
            )
        self.examples: int = lengths.pop()

    def map(self, function: Any) -> Any:
        return keras.tree.map_structure(lambda x: None if x is None else function(x), self.data)

    def rows(self, rows: np.ndarray | slice) -> Batch:
        return self.map(lambda x: x[rows])

    def take(self, rows: np.ndarray, split: str) -> "Arrays":
        return Arrays(self.rows(rows), split)

    def weighted(self, class_weight: dict[int, float]) -> "Arrays":
        return Arrays(weighting.weighted(self.data, class_weight), "train")

    def anew(self, steps: int | None = None) -> "Arrays":
        return self

    def batch_length(self, batch_size: int | str) -> int:
        return self.examples if isinstance(batch_size, str) else min(batch_size, self.examples)

    def batch_count(self, batch_size: int | str) -> int:
        return math.ceil(self.examples / self.batch_length(batch_size))

    def first_batch(self) -> Batch:
        return self.rows(slice(2))

    @functools.cached_property
    def layout(self) -> str:
        """The arrays' structure, dtypes and shapes, apart from their length."""
        return repr(self.map(lambda x: f"{x.dtype.kind}{x.dtype.itemsize}{x.shape[1:]}"))

    def fingerprint(self, epochs: int, deadline: float = math.inf) -> str:
        return repr(self.map(lambda x: hash_arrays([x])))

    def epochs(self, seed: int) -> Iterator[np.ndarray]:
        """Each epoch's order of the rows. The seed alone decides them."""
        rng = np.random.default_rng(seed)
        while True:
            yield rng.permutation(self.examples).astype("int32")


def as_fit_gives(batch: Any) -> Any:
    """Arrays without targets reach a model's step as they are, and not in a tuple of one."""
    return batch[0] if len(batch) == 1 and not isinstance(batch[0], tuple) else batch
