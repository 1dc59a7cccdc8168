"""One split of a problem's data, as a stream of batches."""

import functools
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any, TypeAlias

import keras

from ..errors import KoptError, OutOfTimeError
from ..records import digest
from ..seeding import ODD_SEED, seed_all, untouched_random_state
from . import weighting
from .splits import Arrays, hash_arrays, leaves

_LOOKS = 8


def is_loader(data: Any) -> bool:
    return any(x.__name__ == "DataLoader" for x in type(data).__mro__)


def is_tf_data(data: Any) -> bool:
    return hasattr(data, "element_spec")


def is_stream(data: Any) -> bool:
    is_dataset = isinstance(data, keras.utils.PyDataset) or is_tf_data(data) or is_loader(data)
    return is_dataset or callable(data)


class Stream:
    """Batches from `tf.data`, a `PyDataset`, a `DataLoader`, or a function that makes one anew.

    Args:
        steps: How many batches a trial takes, if that isn't a number of passes. A stream that has
            more may be endless. Its "epochs" are then eighths of those steps.
    """

    def __init__(
        self,
        source: Any,
        split: str,
        class_weight: dict[int, float] | None = None,
        steps: int | None = None,
    ) -> None:
        self.source, self.split, self.class_weight, self.steps = source, split, class_weight, steps

    def weighted(self, class_weight: dict[int, float]) -> "Stream":
        return Stream(self.source, self.split, class_weight)

    def anew(self, steps: int | None = None) -> "Stream":
        return Stream(self.source, self.split, self.class_weight, steps)

    def open(self, seed: int | None = None) -> Any:
        """The dataset. A seed decides all that it draws from the global generators."""
        if seed is not None:
            seed_all(seed)
        dataset = self.source() if callable(self.source) else self.source
        if isinstance(dataset, keras.utils.PyDataset):
            endless = dataset.num_batches is None
        elif is_tf_data(dataset):
            endless = int(dataset.cardinality()) == -1
        elif is_loader(dataset):
            endless = not hasattr(dataset.dataset, "__len__")
            if seed is not None and dataset.generator is not None:
                dataset.generator.manual_seed(seed)
        else:
            raise KoptError(
                f"`{self.split}` must give a `tf.data.Dataset`, a `PyDataset` or a `DataLoader`."
            )
        if endless and not self.steps:
            advice = "Give `steps`." if self.split == "train" else "One pass must be all of it."
            raise KoptError(f"The {self.split} stream never ends, or has no length. {advice}")
        return dataset

    def one_pass(self, dataset: Any) -> Iterator[Any]:
        """The batches of the first epoch."""
        batches = self._batches(dataset)
        return itertools.islice(batches, len(self.batch_lengths)) if self.is_cut else batches

    def _batches(self, dataset: Any) -> Iterator[Any]:
        if is_tf_data(dataset):
            batches = iter(dataset)
        else:
            source = dataset if is_loader(dataset) else _whole_epoch(dataset)
            batches = (Arrays(batch, "streamed").data for batch in source)
        if not self.class_weight:
            return batches
        return (weighting.weighted(batch, self.class_weight) for batch in batches)

    def epochs(self, seed: int) -> Iterator[Iterator[Any]]:
        """Each epoch's batches, which must all be taken before the next epoch's."""
        count, dataset = len(self.batch_lengths), self.open(seed)
        # Once TensorFlow has a seed, each new iterator draws the same noise. So one serves all.
        if is_tf_data(dataset):
            endless = self._batches(dataset.repeat())
        else:
            passes = map(self._batches, itertools.repeat(dataset))
            if not self.is_cut:
                yield from passes
            endless = itertools.chain.from_iterable(passes)
        while True:
            yield itertools.islice(endless, count)

    @untouched_random_state()
    def first_batch(self) -> Any:
        for batch in self._batches(self.open(0)):
            return batch
        raise KoptError(f"The {self.split} stream is empty.")

    @functools.cached_property
    @untouched_random_state()
    def _counted(self) -> list[int]:
        """The length of each batch in one pass, or of one more than `steps`."""
        lengths = []
        for batch in itertools.islice(self._batches(self.open(0)), self.steps and self.steps + 1):
            first = leaves(batch)[0]
            if len(first.shape) == 0:
                raise KoptError(f"The {self.split} stream gives single examples. Batch it.")
            lengths.append(first.shape[0])
        if not lengths:
            raise KoptError(f"The {self.split} stream is empty.")
        return lengths

    @property
    def is_cut(self) -> bool:
        """Whether a trial ends before one pass does."""
        return self.steps is not None and len(self._counted) > self.steps

    @property
    def batch_lengths(self) -> list[int]:
        """The length of each batch in one epoch."""
        if self.steps and self.is_cut:
            return self._counted[: math.ceil(self.steps / _LOOKS)]
        return self._counted

    def batch_count(self, batch_size: int | str) -> int:
        return len(self.batch_lengths)

    def batch_length(self, batch_size: int | str) -> int:
        return min(self.batch_lengths[:-1] or self.batch_lengths)

    @property
    def examples(self) -> int:
        return sum(self.batch_lengths)

    @untouched_random_state()
    def fingerprint(self, epochs: int, deadline: float = math.inf) -> str | None:
        """A hash of so many epochs, since any may differ. None if the seed doesn't decide them.

        Raises:
            OutOfTimeError: At the `deadline`, on the clock of `time.monotonic`.
        """

        def arrays(epoch: Iterator[Any]) -> Iterator[Any]:
            for batch in epoch:
                if time.monotonic() > deadline:
                    raise OutOfTimeError
                yield from (x for part in leaves(batch) for x in _dense_parts(part))

        def hashes(count: int) -> list[str]:
            return [hash_arrays(arrays(x)) for x in itertools.islice(self.epochs(ODD_SEED), count)]

        found = hashes(epochs)
        return digest(found) if hashes(1) == found[:1] else None


Split: TypeAlias = Arrays | Stream


def _whole_epoch(dataset: keras.utils.PyDataset) -> Iterator[Any]:
    dataset.on_epoch_begin()
    indices = itertools.count() if dataset.num_batches is None else range(dataset.num_batches)
    yield from (dataset[index] for index in indices)
    dataset.on_epoch_end()


def _dense_parts(x: Any) -> list[Any]:
    """The tensors that a ragged or a sparse one is made of."""
    if hasattr(x, "nested_row_splits"):
        return [x.flat_values, *x.nested_row_splits]
    return [x.indices, x.values, x.dense_shape] if hasattr(x, "dense_shape") else [x]
