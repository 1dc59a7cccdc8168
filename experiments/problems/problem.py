"""What is compared on: a model, its loss, and three splits of data."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from ..errors import KoptError, whole_number
from .splits import Arrays, Stream, is_stream

HELD_OUT = 0.15
MIN_EXAMPLES = 10


def held_out_rows(examples: int, splits: int = 2) -> list[np.ndarray]:
    """The rows for training, then for each held-out split. The same for the same length."""
    size = max(1, round(HELD_OUT * examples))
    order = np.random.default_rng(0).permutation(examples)
    return np.split(order, [examples - size * i for i in range(splits, 0, -1)])


class Problem:
    """A model and its data.

    Args:
        build_model: Returns a new, compiled Keras model. Its optimizer is replaced.
        train: `(x, y)` or `(x, y, sample_weight)`: arrays, DataFrames, or dicts and lists of them.
            Or a stream of batches: a `tf.data.Dataset`, a `PyDataset`, or a function that
            returns one.
        validation: The same. If missing, a random 15% of the training arrays.
        test: The same. If missing, another 15%; a streamed problem then has no test loss.
        name: Runs go to the MLflow experiment `kopt/<name>`.
        epochs: The default for comparisons.
        batch_size: The default for comparisons.
        notes: Sentences for the report, such as how the data were prepared.
    """

    def __init__(
        self,
        build_model: Callable[[], keras.Model],
        train: Any,
        validation: Any = None,
        test: Any = None,
        *,
        name: str | None = None,
        epochs: int = 20,
        batch_size: int = 32,
        notes: tuple[str, ...] = (),
    ) -> None:
        if isinstance(build_model, keras.Model) or not callable(build_model):
            raise KoptError("`build_model` must be a function that returns a new, compiled model.")
        self.build_model, self.name, self.notes = build_model, name, notes
        self.epochs = epochs
        self.batch_size = whole_number("batch_size", batch_size, 1, 10**9)
        self.source: str | None = None
        given = {"train": train, "validation": validation, "test": test}
        splits: dict[str, Any] = {
            split: (Stream if is_stream(data) else Arrays)(data, split)
            for split, data in given.items()
            if data is not None or split == "train"
        }
        missing = [split for split in given if split not in splits]
        whole = splits["train"]
        if whole.is_stream and "validation" in missing:
            raise KoptError("A stream can't be split, so give `validation=` too.")
        if missing and not whole.is_stream:
            if whole.examples < MIN_EXAMPLES:
                raise KoptError(
                    f"{whole.examples} examples are too few to split; {MIN_EXAMPLES} are needed."
                )
            rows = held_out_rows(whole.examples, len(missing))
            splits |= {s: whole.take(r, s) for s, r in zip(["train", *missing], rows, strict=True)}
        self.train, self.validation = splits["train"], splits["validation"]
        self.test: Any = splits.get("test")
