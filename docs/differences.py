"""Runs the same small cases with Keras's optimizers and kopt's, on TensorFlow."""

import pickle
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import kopt


def steps(optimizer: Any, gradients: list[Any], start: Any = 0.0, dtype: str = "float32") -> float:
    w = keras.Variable(np.array(start), dtype=dtype)
    for g in gradients:
        optimizer.apply([g if isinstance(g, tf.IndexedSlices) else tf.constant(g, dtype)], [w])
    return float(np.ravel(w.numpy())[0])


def rows(indices: list[int]) -> tf.IndexedSlices:
    return tf.IndexedSlices(tf.ones((len(indices), 1)), tf.constant(indices), tf.constant([2, 1]))


def on_two_replicas(build: Any, gradients: list[float], calls: int = 1) -> float:
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        optimizer, w = build(), keras.Variable(0.0)
        optimizer.build([w])

    def step() -> None:
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        optimizer.apply([tf.gather(gradients, replica)], [w])

    run = tf.function(lambda: strategy.run(step))
    for _ in range(calls):
        run()
    return float(w.numpy())


def one_weight(optimizer: Any, start: float) -> keras.Model:
    head = layers.Dense(
        1, use_bias=False, kernel_initializer=keras.initializers.Constant(start), name="head"
    )
    model = keras.Sequential([keras.Input((1,)), head])
    model.compile(optimizer, "mse")
    return model


def fitted(model: keras.Model, x: float = 1.0) -> float:
    model.fit(np.full((1, 1), x, "float32"), np.zeros((1, 1)), verbose=0)
    return model.get_weights()[0].item()


def averaged(home: Any) -> float:
    optimizer = home.SGD(1.0, gradient_accumulation_steps=4, use_ema=True, ema_momentum=0.5)
    w = keras.Variable(0.0)
    for _ in range(12):
        optimizer.apply([tf.ones(())], [w])
    optimizer.finalize_variable_values([w])
    return float(w.numpy())


def excluded(home: Any, name: str, reload: bool) -> float:
    optimizer = home.SGD(0.5, weight_decay=1.0)
    optimizer.exclude_from_weight_decay(var_names=[name])
    model = one_weight(optimizer, 1)
    fitted(model, 0)
    return fitted(pickle.loads(pickle.dumps(model)), 0) if reload else model.get_weights()[0].item()


def changed(home: Any) -> float:
    model = one_weight(home.SGD(0.25, momentum=0.9), 1)
    fitted(model)
    model.optimizer.momentum = 0.1
    return fitted(model, 0)


def schedule_free(home: Any) -> float:
    optimizer, w = home.ScheduleFreeAdamW(0.1), keras.Variable(1.0)
    for _ in range(20):
        optimizer.apply([tf.identity(w)], [w])
    optimizer.finalize_variable_values([w])
    return float(w.numpy())


def muon_on_a_convolution(home: Any) -> float:
    """AdamW's first step is ±η for each weight. Muon's is not."""
    layer = layers.Conv1D(4, 3, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((5, 4)), layer, layers.Dense(2, use_bias=False)])
    model.compile(home.Muon(1.0))
    weights = model.weights
    model.optimizer.apply([tf.random.stateless_normal(w.shape, (0, 0)) for w in weights], weights)
    return float(np.sqrt(np.mean(weights[0].numpy() ** 2)))


def float64_error(home: Any) -> float:
    return abs(steps(home.Adam(0.001, epsilon=0.0), [0.3] * 5, 1, "float64") - 0.995)


class StepNumber(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step: Any) -> Any:
        return tf.cast(step, "float32")


CASES = {
    "A token 64 times in a batch moves by Adam's rate, 0.1": lambda o: steps(
        o.Adam(0.1), [rows([0] * 64)], [[0], [0]]
    ),
    "Repeated rows are summed, then clipped to 1; rate 0.1": lambda o: steps(
        o.SGD(0.1, clipvalue=1), [rows([0, 0, 0, 1])], [[0], [0]]
    ),
    "Replicas' gradients 3 and -1 are summed, then clipped to 1": lambda o: on_two_replicas(
        lambda: o.SGD(1.0, clipnorm=1), [3.0, -1.0]
    ),
    "Two accumulated Adam updates of 0.1, on replicas": lambda o: on_two_replicas(
        lambda: o.Adam(0.1, gradient_accumulation_steps=2), [1.0, 1.0], 4
    ),
    "The sum of the steps that a schedule sees in 3 updates of 4 batches": lambda o: (
        -steps(o.SGD(StepNumber(), gradient_accumulation_steps=4), [1.0] * 12)
    ),
    "`use_ema` averages three accumulated updates: -1, -2, -3": averaged,
    "An overflow on the second replica skips the step": lambda o: on_two_replicas(
        lambda: keras.optimizers.LossScaleOptimizer(o.Adam()), [1.0, np.inf]
    ),
    "bfloat16: 20 steps of 0.001 from 1": lambda o: steps(o.Adam(), [1.0] * 20, 1, "bfloat16"),
    "float16: 3 steps of 0.001, on a gradient of 0.001": lambda o: steps(
        o.Adam(), [0.001] * 3, 0, "float16"
    ),
    "float64: the error is under 1e-12 (1 for yes)": lambda o: float64_error(o) < 1e-12,
    "Adam's first step ÷ rate, for g = 1e-6 and ε = 1e-7": lambda o: (
        -steps(o.Adam(1.0, epsilon=1e-7), [1e-6])
    ),
    "A weight of 1 is still excluded from decay after saving": lambda o: excluded(
        o, "kernel", reload=True
    ),
    "A weight of 1 is excluded from decay by its layer's name": lambda o: excluded(
        o, "head", reload=False
    ),
    "Momentum set to 0.1 between two `fit` calls": changed,
    "`learning_rate=1`": lambda o: steps(o.SGD(1), [1.0]),
    "`learning_rate=-1.0`": lambda o: steps(o.SGD(-1.0), [1.0]),
    "Schedule-Free: one step of 0.0025 from 5, in `fit`": lambda o: fitted(
        one_weight(o.ScheduleFreeAdamW(), 5)
    ),
    "Schedule-Free: the average after 20 steps on ½w²": schedule_free,
    "Muon orthogonalizes a convolution: its step's rms is near 0.2": muon_on_a_convolution,
}


def outcome(case: Any, home: Any) -> str:
    try:
        return f"{case(home):.5g}"
    except (ValueError, RuntimeError) as error:
        return type(error).__name__


if __name__ == "__main__":
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    print("| Case | Keras | kopt |\n|---|---|---|")
    for title, case in CASES.items():
        print(f"| {title} | {outcome(case, keras.optimizers)} | {outcome(case, kopt)} |")
