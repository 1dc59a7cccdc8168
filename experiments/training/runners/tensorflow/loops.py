"""A pass over a split, one call of a model's own step for each batch."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from ....problems.splits import as_fit_gives, leaves
from ....problems.streams import Split, Stream
from ...metrics import after_pass
from ..recorder import check_reports_loss

Logs = dict[str, Any]


def counting_losses(step: Callable[[Any], Logs], split: Split) -> Callable[[Any], Any]:
    """A step that returns (loss × examples, examples, loss)."""

    def run(batch: Any) -> Any:
        logs = step(batch if isinstance(split, Stream) else as_fit_gives(batch))
        check_reports_loss(logs)
        loss = tf.reduce_mean(tf.cast(logs["loss"], "float32"))
        examples = tf.cast(tf.shape(leaves(batch)[0])[0], "float32")
        return tf.stack([loss * examples, examples, loss])

    return run


def _add(tally: Any, batch_tally: Any) -> Any:
    return tally * [1.0, 1.0, 0.0] + batch_tally


def over_arrays(step: Callable[[Any], Any], data: Any, order: Any, size: int, limit: Any) -> Any:
    """In the graph: up to `limit` batches of the rows in `order`, the last perhaps short."""

    def run(rows: Any, tally: Any) -> Any:
        batch = tf.nest.map_structure(lambda x: x if x is None else tf.gather(x, rows), data)
        return _add(tally, step(batch))

    length = order.shape[0] or tf.size(order)
    count, tally = length // size, tf.zeros(3)
    batches, rest = tf.reshape(order[: count * size], (count, size)), order[count * size :]
    if order.shape[0] is None or count:
        _, tally = tf.while_loop(
            lambda i, _: i < tf.minimum(limit, count),
            lambda i, tally: (i + 1, run(tf.gather(batches, i), tally)),
            (0, tally),
            parallel_iterations=1,
        )
    if order.shape[0] is not None and not length % size:
        return tally
    takes_rest = tf.logical_and(length % size > 0, limit > count)
    return keras.ops.cond(takes_rest, lambda: run(rest, tally), lambda: tally)


def over_stream(step: Callable[[Any], Any]) -> Callable[[Iterable[Any]], Any]:
    """A function that runs the step on each of some batches, and returns their tally."""
    add = tf.function(lambda tally, batch: _add(tally, step(batch)), reduce_retracing=True)
    return lambda batches: functools.reduce(add, batches, tf.zeros(3))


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
    logs = after_pass(model, tally[0] / tally[1], tally[2])
    model.reset_metrics()
    return logs
