"""Arrays as `tf.data`. With the datasets that `fit` makes, each pass waits for an autotuner."""

from typing import Any

import tensorflow as tf

from ....problems.splits import Arrays, as_fit_gives
from . import loops


def _untuned(dataset: Any) -> Any:
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def in_order(split: Arrays, size: int) -> Any:
    return _untuned(tf.data.Dataset.from_tensor_slices(as_fit_gives(split.data)).batch(size))


def of_batches(batches: Any) -> Any:
    """From a `PyDataset` of arrays, which is read anew in each pass."""
    dataset = tf.data.Dataset.from_generator(
        lambda: (batches[i] for i in range(len(batches))),
        output_signature=loops.signature(batches[0]),
    )
    return _untuned(dataset.apply(tf.data.experimental.assert_cardinality(len(batches))))
