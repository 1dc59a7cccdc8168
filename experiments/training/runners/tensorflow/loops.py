"""A pass over a split, one call of a model's own step for each batch."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from ....problems.splits import Arrays, as_fit_gives
from ....problems.streams import Split, Stream
from ...metrics import scalars
from ..recorder import check_reports_loss

Logs = dict[str, Any]


def counting_losses(step: Callable[[Any], Logs], split: Split) -> Callable[[Any], Any]:
    """A step that returns (loss × examples, examples, loss)."""

    def run(batch: Any) -> Any:
        logs = step(batch if isinstance(split, Stream) else as_fit_gives(batch))
        check_reports_loss(logs)
        loss = tf.reduce_mean(tf.cast(logs["loss"], "float32"))
        first = next(x for x in tf.nest.flatten(batch) if x is not None)
        examples = tf.cast(tf.shape(first)[0], "float32")
        return tf.stack([loss * examples, examples, loss])

    return run


def _add(tally: Any, batch_tally: Any) -> Any:
    return tally * [1.0, 1.0, 0.0] + batch_tally


def over_arrays(step: Callable[[Any], Any], data: Any, order: Any, size: int, whole: Any) -> Any:
    """In the graph: `whole` batches of the rows in `order`, then the short batch, if any."""

    def run(rows: Any, tally: Any) -> Any:
        batch = tf.nest.map_structure(lambda x: x if x is None else tf.gather(x, rows), data)
        return _add(tally, step(batch))

    length = order.shape[0] or tf.size(order)
    count, tally = length // size, tf.zeros(3)
    batches, rest = tf.reshape(order[: count * size], (count, size)), order[count * size :]
    if order.shape[0] is None or count:
        _, tally = tf.while_loop(
            lambda i, _: i < whole,
            lambda i, tally: (i + 1, run(tf.gather(batches, i), tally)),
            (0, tally),
            parallel_iterations=1,
        )
    if order.shape[0] is None:
        return tf.cond(length % size > 0, lambda: run(rest, tally), lambda: tally)
    return run(rest, tally) if length % size else tally


class Feed:
    """Arrays as the flat arguments of a compiled function, which then serves every split like them.

    With `any_length`, it serves splits of other lengths too, but XLA would compile for each.
    """

    def __init__(self, split: Arrays, any_length: bool) -> None:
        self._layout, rows = split.first_batch(), None if any_length else split.examples
        self.specs = [tf.TensorSpec([rows, *x.shape[1:]], x.dtype) for x in tensors(split)]
        self.order = tf.TensorSpec([rows], "int32")

    def nest(self, arrays: Iterable[Any]) -> Any:
        remaining = iter(arrays)
        return tf.nest.map_structure(lambda x: x if x is None else next(remaining), self._layout)


_TENSORS: "weakref.WeakKeyDictionary[Any, list[Any]]" = weakref.WeakKeyDictionary()


def tensors(split: Arrays) -> list[Any]:
    if split not in _TENSORS:
        _TENSORS[split] = [
            tf.convert_to_tensor(x) for x in tf.nest.flatten(split.data) if x is not None
        ]
    return _TENSORS[split]


def over_stream(step: Callable[[Any, Any], Any], batches: Iterable[Any]) -> Any:
    tally = tf.zeros(3)
    for batch in batches:
        tally = step(tally, batch)
    return tally


def adding(step: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda tally, batch: _add(tally, step(batch))


def packed(
    function: Callable[..., Logs], *example: Any, xla: bool = False
) -> Callable[..., dict[str, float]]:
    """Compile a function that returns named numbers. They cross into Python as one tensor."""
    names: list[str] = []

    def run(*arguments: Any) -> Any:
        logs = function(*arguments)
        names[:] = logs
        return tf.stack([tf.cast(x, "float64") for x in logs.values()])

    untraced = tf.function(run, jit_compile=xla or None, autograph=False)
    compiled = untraced.get_concrete_function(*example)
    return lambda *arguments: dict(zip(names, compiled(*arguments).numpy().tolist(), strict=True))


def assign(variables: list[Any], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(tf.broadcast_to(value, variable.shape) if value.shape == () else value)


def finish(model: keras.Model, tally: Any) -> Logs:
    """The pass's loss and scalar metrics. The metrics are left reset for the next pass."""
    # A result may be one of its metric's variables, so it must be read before the reset.
    results = {name: tf.reshape(x, ()) for name, x in scalars(model.get_metrics_result()).items()}
    model.reset_metrics()
    # Keras's own steps report the running mean. A custom one may report each batch's loss.
    is_running_mean = tf.equal(tf.cast(results.get("loss", float("nan")), "float32"), tally[2])
    results["loss"] = tf.where(is_running_mean, tally[2], tally[0] / tally[1])
    return results
