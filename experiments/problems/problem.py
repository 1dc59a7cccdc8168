"""What is compared on: a model, its loss, and three splits of data."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from ..errors import KoptError, whole_number
from .resampling import Pool, Resampler, classes_of
from .splits import Arrays, Stream, is_stream


class Splits(NamedTuple):
    train: Any
    validation: Any
    test: Any


class Problem:
    """A model and its data.

    Args:
        build_model: Returns a new, compiled Keras model. Its optimizer is replaced.
        train: `(x, y)` or `(x, y, sample_weight)`: arrays, DataFrames, or dicts and lists of them.
            Or a stream of batches: a `tf.data.Dataset`, a `PyDataset`, or a function that
            returns one.
        validation: The same. If missing, each replicate draws its own 15% of the training arrays.
        test: The same. If missing, a fixed 15%; a streamed problem then has no test loss.
        groups: For each training example, the group that it belongs to, such as its patient. No
            split that kopt makes divides a group.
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
        groups: Any = None,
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
        self.pool = train if isinstance(train, Pool) else None
        given = {"train": None if self.pool else train, "validation": validation, "test": test}
        self.train: Any
        self.validation: Any
        self.test: Any
        self.train, self.validation, self.test = (
            None if data is None else (Stream if is_stream(data) else Arrays)(data, split)
            for split, data in given.items()
        )
        if not self.pool:
            self._plan_splits(groups)
        self._latest: tuple[int, Splits] | None = None
        self.train, self.validation, self.test = self.splits(0)

    def _plan_splits(self, groups: Any) -> None:
        whole = self.train
        if whole is None:
            raise KoptError("`train` must be (x, y), (x, y, sample_weight) or a stream of batches.")
        if whole.is_stream and not self.validation:
            raise KoptError("A stream can't be split, so give `validation=` too.")
        if whole.is_stream or (self.validation and self.test):
            if groups is not None:
                raise KoptError(
                    "`groups` only guides the splits that kopt makes, and here it makes none."
                )
            return
        classes = classes_of(whole.data[1]) if len(whole.data) > 1 else None
        resampler = Resampler(whole.examples, classes, groups, with_test=not self.test)
        if self.validation:
            self.train, self.test = (
                whole.take(resampler.seen, "train"),
                whole.take(resampler.test, "test"),
            )
        else:
            self.pool = Pool(resampler, lambda _: whole.data)

    def splits(self, seed: int) -> Splits:
        """A replicate's data. `train`, `validation` and `test` hold those of seed 0."""
        if self.pool is None:
            return Splits(self.train, self.validation, self.test)
        if self._latest is None or self._latest[0] != seed:
            train, validation = self.pool.resampler.draw(seed)
            whole, apart = Arrays(self.pool.prepare(train), "train"), self.pool.resampler.test
            test = whole.take(apart, "test") if len(apart) else self.test
            self._latest = (
                seed,
                Splits(whole.take(train, "train"), whole.take(validation, "validation"), test),
            )
        return self._latest[1]

    def on_one_split(self, seed: int = 0) -> "Problem":
        """A copy that gives every seed this replicate's data."""
        fixed = copy.copy(self)
        fixed.train, fixed.validation, fixed.test = self.splits(seed)
        fixed.pool = fixed.source = None
        return fixed
