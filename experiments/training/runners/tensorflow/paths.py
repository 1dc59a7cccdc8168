"""Optimizers' paths over a loss of two parameters."""

import keras
import numpy as np
import tensorflow as tf

from ....contenders.specs import OptimizerSpec
from ....errors import KoptError, describe
from ....problems.builtin.surfaces import Surface, Trajectory

_RATES_TRIED = 60


def follow(surface: Surface, spec: OptimizerSpec, steps: int) -> Trajectory:
    """The path at the given rate, or else at the rate whose loss stays lowest."""
    weights = keras.Variable(np.array(surface.start), dtype="float64")
    optimizer = spec.make({})
    is_tuned = "learning_rate" not in spec.fixed

    @tf.function(jit_compile=True, autograph=False)
    def descend() -> tf.Tensor:
        def step(_: tf.Tensor, __: tf.Tensor) -> tf.Tensor:
            with tf.GradientTape() as tape:
                loss = surface.loss(weights[0], weights[1])
            optimizer.apply([tape.gradient(loss, weights)], [weights])
            return tf.identity(weights.value)

        return tf.scan(step, tf.range(steps), tf.identity(weights.value), parallel_iterations=1)

    def at(rate: float | None) -> Trajectory:
        weights.assign(np.array(surface.start))
        optimizer.set_weights(first_state)
        if rate is not None:
            optimizer.learning_rate = rate
        points = np.vstack([surface.start, descend()])
        with np.errstate(all="ignore"):
            excess = surface.loss(*points.T) - surface.loss(*surface.minima[0])
        label = spec.label if rate is None else f"{spec.label}, rate {rate:g}"
        return Trajectory(
            label, points, np.maximum(np.nan_to_num(excess, nan=np.inf, posinf=np.inf), 1e-12)
        )

    try:
        optimizer.build([weights])
        first_state = [v.numpy() for v in optimizer.variables]
        if not is_tuned:
            return at(None)
        low, high = spec.rate_range
        low, high = spec.ranges.get("learning_rate", (low / 10, high * 10))
        paths = [at(float(f"{rate:.2g}")) for rate in np.geomspace(low, high, _RATES_TRIED)]
    except Exception as error:
        raise KoptError(f"{spec.label} failed. {describe(error)}") from error
    # A path that leaves the picture is no use, however soon it comes back.
    left, right, bottom, top = surface.window

    def badness(path: Trajectory) -> tuple[bool, float]:
        inside = np.all((path.points >= (left, bottom)) & (path.points <= (right, top)))
        return not inside, float(np.log(path.excess).mean())

    return min(paths, key=badness)
