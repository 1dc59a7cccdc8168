"""What is compared on: a model, its loss, and three splits of data."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras

from kopt.backend.keras_globals import numbering

from ..errors import KoptError, known_keywords, whole_number
from . import callbacks as trial_callbacks
from . import weighting
from .resampling import Pool, Resampler, classes_of
from .splits import Arrays
from .streams import Split, Stream, is_stream

_SMALL_MODELS_BATCH = 512


class Splits(NamedTuple):
    train: Split
    validation: Split
    test: Split | None
    stopping: Split | None = None
    """The callbacks' validation data, where the rows that score a trial are kept from them."""


def _split(data: Any, name: str) -> Split:
    if data is None:
        raise KoptError(f"`{name}` must be (x, y), (x, y, sample_weight) or a stream of batches.")
    return Stream(data, name) if is_stream(data) else Arrays(data, name)


class Problem:
    """A model and its data.

    Args:
        build_model: Returns a new, compiled Keras model. Its optimizer is the one to beat.
        train: `(x, y)` or `(x, y, sample_weight)`: arrays, DataFrames, or dicts and lists of them.
            Or a stream of batches: a `tf.data.Dataset`, a `PyDataset`, a PyTorch `DataLoader`, or a
            function that returns one.
        validation: The same. If missing, each replicate draws its own 15% of the training arrays.
        test: The same. If missing, a fixed 15%; a streamed problem then has no test loss.
        groups: For each training example, the group that it belongs to, such as its patient. No
            split that kopt makes divides a group.
        class_weight: As for `fit`. It weights the training loss only.
        callbacks: A function that returns new callbacks for a trial. If they may watch validation
            data and kopt makes the splits, they get another 15% of the rows.
        name: Runs go to the MLflow experiment `kopt/<name>`.
        epochs: How many epochs a comparison trains for, unless it is told otherwise; 20 by default.
        steps: How many batches it trains on, in place of `epochs`. The stream may then be endless.
        batch_size: The examples in each batch, unless a comparison is given another size.
        notes: Sentences for the report, such as how the data were prepared.
    """

    is_small = False
    """Whether the model is known to take little memory, and to score alike in any batches."""
    private_notes: tuple[str, ...] = ()
    """Those of the `notes` that show data, and so go neither into MLflow nor into the report."""

    @known_keywords
    def __init__(
        self,
        build_model: Callable[[], keras.Model],
        train: Any,
        validation: Any = None,
        test: Any = None,
        *,
        groups: Any = None,
        class_weight: Mapping[int, float] | None = None,
        callbacks: Callable[[], Any] | None = None,
        name: str | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int = 32,
        notes: tuple[str, ...] = (),
    ) -> None:
        if isinstance(build_model, keras.Model) or not callable(build_model):
            raise KoptError("`build_model` must be a function that returns a new, compiled model.")
        if callbacks is not None and not callable(callbacks):
            raise KoptError(
                "`callbacks` must be a function that makes new ones for each trial, as in "
                "`callbacks=lambda: [keras.callbacks.EarlyStopping()]`."
            )
        self.build_model, self.name, self.notes = build_model, name, notes
        self.epochs, self.callbacks = 20, callbacks
        self.steps: int | None = None
        self.class_weight = None if class_weight is None else weighting.checked(class_weight)
        examples = trial_callbacks.for_comparison(callbacks)
        self.sets_rate = any(isinstance(x, trial_callbacks.RATE_SETTERS) for x in examples)
        self._is_watched = any(map(trial_callbacks.may_watch_validation, examples))
        self.batch_size = whole_number("batch_size", batch_size, 1, 10**9)
        self.source: str | None = None
        # Keras's when the first model was built, so that all later ones get the same names.
        self.numbering: dict[str, int] | None = None
        self.pool = train if isinstance(train, Pool) else None
        self.split_seed: int | None = None
        self._latest: tuple[int, Splits] | None = None
        self._test = None if test is None else _split(test, "test")
        if not self.pool:
            held_out = None if validation is None else _split(validation, "validation")
            self._plan_splits(_split(train, "train"), held_out, groups)
        self.train, self.validation, self.test, self.stopping = self.splits(0)
        self._set_length(epochs, steps)

    def _set_length(self, epochs: int | None, steps: int | None) -> None:
        if epochs is not None and steps is not None:
            raise KoptError("Give either `epochs` or `steps`, not both.")
        if epochs is not None:
            self.epochs, self.steps = whole_number("epochs", epochs, 1, 100_000), None
        elif steps is not None:
            self.steps = whole_number("steps", steps, 1, 10**9)
        self._open_streams_anew()

    def _open_streams_anew(self) -> None:
        """What they read may have changed since they were counted."""
        self.train = self.train.anew(self.steps)
        self.validation, self.test = self.validation.anew(), self.test and self.test.anew()
        if self.pool is None:
            self._given = Splits(self.train, self.validation, self.test, self.stopping)

    def lasting(self, epochs: int | None, steps: int | None) -> "Problem":
        """A copy that trains for so many epochs or steps, if either is given."""
        if self.numbering is None:
            self.numbering = numbering()
        other = copy.copy(self)
        other._set_length(epochs, steps)
        return other

    def _weighted(self, train: Split) -> Split:
        return train.weighted(self.class_weight) if self.class_weight else train

    def _plan_splits(self, whole: Split, validation: Split | None, groups: Any) -> None:
        if isinstance(whole, Stream) or (validation and self._test):
            if not validation:
                raise KoptError("A stream can't be split, so give `validation=` too.")
            if groups is not None:
                raise KoptError(
                    "`groups` only guides the splits that kopt makes, and here it makes none."
                )
            self._given = Splits(self._weighted(whole), validation, self._test)
            return
        data = whole.data
        classes = classes_of(data[1]) if len(data) > 1 else None
        resampler = Resampler(whole.examples, classes, groups, with_test=not self._test)
        if validation:
            train = self._weighted(whole.take(resampler.seen, "train"))
            self._given = Splits(train, validation, whole.take(resampler.test, "test"))
        else:
            self.pool = Pool(resampler, lambda _: data)

    def splits(self, seed: int) -> Splits:
        """A replicate's data. `train`, `validation` and `test` hold those of seed 0."""
        if self.pool is None:
            return self._given
        seed = seed if self.pool.resampler.is_fresh else 0
        if self._latest is None or self._latest[0] != seed:
            self._latest = None
            self._latest = seed, self._draw(self.pool, seed)
        return self._latest[1]

    def rows(self, resampler: Resampler, seed: int) -> tuple[Any, Any, Any]:
        """A replicate's rows for training, for validation, and for callbacks that watch."""
        (train, validation), stopping = resampler.draw(seed), None
        if self._is_watched:
            train, stopping = resampler.set_aside(train, seed)
        return train, validation, stopping

    def _draw(self, pool: Pool, seed: int) -> Splits:
        train, validation, stopping = self.rows(pool.resampler, seed)
        whole, apart = Arrays(pool.prepare(train), "train"), pool.resampler.test
        return Splits(
            self._weighted(whole.take(train, "train")),
            whole.take(validation, "validation"),
            whole.take(apart, "test") if len(apart) else self._test,
            None if stopping is None else whole.take(stopping, "stopping"),
        )

    def evaluation_batch_size(self, batch_size: int | str) -> int:
        """The batch size to evaluate in, for a contender that trains at `batch_size`."""
        if self.is_small:
            return _SMALL_MODELS_BATCH
        own = (
            self.train.batch_length(batch_size)
            if isinstance(self.train, Stream)
            else self.batch_size
        )
        return own if isinstance(batch_size, str) else min(own, batch_size)

    def on_one_split(self, seed: int = 0) -> "Problem":
        """A copy that gives every seed this replicate's data."""
        fixed = copy.copy(self)
        fixed._given = self.splits(seed)
        fixed.train, fixed.validation, fixed.test, fixed.stopping = fixed._given
        fixed.pool = fixed.source = None
        fixed.split_seed = seed
        return fixed

    def units(self, seed: int) -> dict[str, float]:
        """The factors that put a replicate's metrics into the target's own units."""
        return {}

    def baselines(self, seed: int) -> dict[str, dict[str, float]]:
        """The scores of simpler models on a replicate, where kopt knows of any."""
        return {}

    def complete(self, model_file: Path, seed: int) -> None:
        """Add to a saved model whatever else it needs in order to predict."""
