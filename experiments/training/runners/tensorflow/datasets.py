"""Arrays as `tf.data`. With the datasets that `fit` makes, each pass waits for an autotuner."""

from typing import Any

import tensorflow as tf

from ....problems.splits import Arrays, as_fit_gives


def signature(batch: Any, examples: int | None = None) -> Any:
    """A batch's types, by default with any number of examples."""

    def spec(x: Any) -> Any:
        if x is None:
            return None
        x = x if tf.is_tensor(x) or hasattr(x, "values") else tf.convert_to_tensor(x)
        found = tf.type_spec_from_value(x)
        is_dense = isinstance(found, tf.TensorSpec)
        return tf.TensorSpec([examples, *x.shape[1:]], x.dtype) if is_dense else found

    return tf.nest.map_structure(spec, batch)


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
        output_signature=signature(batches[0]),
    )
    return _untuned(dataset.apply(tf.data.experimental.assert_cardinality(len(batches))))


def preprocessed(task: Any, batch: Any) -> Any:
    """A batch as a KerasHub task's `fit` hands it to the model."""
    return next(
        tf.data.Dataset.from_tensors(batch).map(task.preprocess_samples).as_numpy_iterator()
    )
