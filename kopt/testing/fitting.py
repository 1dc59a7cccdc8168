"""Properties that need a real `model.fit`."""

import pickle
import tempfile
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import callbacks

from ..integration.wrappers import LossScaleOptimizer
from ..schedules import Linear
from . import harness
from .harness import BATCH, EXAMPLES, Subject, assert_same, fit, model, require, train, values

EPOCH = EXAMPLES[: 3 * BATCH]


def accumulation(make: Subject) -> None:
    """k accumulated batches = one large batch, with a schedule, clipping and `use_ema`."""
    settings = make.busy_settings()
    network = model(make(gradient_accumulation_steps=BATCH, **settings))
    assert_same("accumulated", fit(network, batch_size=1), train(make(**settings)))


def mixed_precision(make: Subject) -> None:
    """Mixed precision = float32 where gradients are exact, and an overflow skips its step."""
    expected = train(make(), curvature=0)
    assert_same("mixed_bfloat16", fit(model(make(), "mixed_bfloat16", 0)), expected)
    overflowing = np.insert(EXAMPLES, BATCH, np.full_like(EXAMPLES[:BATCH], 1000), axis=0)
    network = model(make(), "mixed_float16", 0)
    require(isinstance(network.optimizer, LossScaleOptimizer), "`compile` left Keras's wrapper")
    assert_same("mixed_float16", fit(network, overflowing), expected)


def fitted_schedule(make: Subject) -> None:
    """A schedule that fits itself = one that is given its length, and a later `fit` starts anew."""
    network = model(
        make(learning_rate=Linear(make.rate, warmup=0.2), gradient_accumulation_steps=2)
    )
    fit(network, EPOCH, batch_size=1, epochs=2)
    one_cycle = Linear(make.rate, steps=6, warmup=0.2)
    optimizer, weights = make(learning_rate=_Repeating(one_cycle)), harness.variables()
    assert_same("one fit", values(network.weights), train(optimizer, weights, steps=[0, 1, 2] * 2))
    optimizer.swap_weights(averaged=False)
    expected = train(optimizer, weights, steps=[0, 1, 2] * 2)
    assert_same("a later fit", fit(network, EPOCH, batch_size=1, epochs=2), expected)


class _Repeating(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, cycle: Linear) -> None:
        self.cycle = cycle

    def __call__(self, step: Any) -> Any:
        return self.cycle(step % self.cycle.steps)


def keras_callbacks(make: Subject) -> None:
    """Rate callbacks, `SwapEMAWeights`, `EarlyStopping` and a frozen weight = the plain loop."""
    settings = {"use_ema": True, "ema_momentum": 0.5}
    network, validated = model(make(**settings)), []
    network.weights[-2].trainable = False
    network.compile(network.optimizer, network.loss)
    hooks = [
        callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=epoch)),
        callbacks.LearningRateScheduler(lambda epoch, rate: rate * (3 if epoch == 1 else 1)),
        callbacks.ReduceLROnPlateau("score", factor=0.5, patience=1, mode="min"),
        callbacks.SwapEMAWeights(),
        callbacks.LambdaCallback(on_test_begin=lambda _: validated.append(values(network.weights))),
        callbacks.EarlyStopping("score", patience=2, mode="min", restore_best_weights=True),
    ]
    fit(network, EPOCH, epochs=9, callbacks=hooks, validation_data=(EPOCH, EPOCH[:, 0]))

    optimizer, weights = make(**settings), [w for w in harness.variables() if w.name != "scalar"]
    epochs = []
    for factor in (1, 3, 1.5):
        optimizer.learning_rate = make.rate * factor
        optimizer.swap_weights(averaged=False)
        train(optimizer, weights, steps=range(3), finalize=False)
        optimizer.swap_weights(averaged=True)
        epochs.append(values(weights))
    assert_same("validation's average", validated[-1], train(optimizer, weights, steps=[]))
    assert_same("the restored weights", values(network.weights), epochs[0])
    harness.load(weights, epochs[0])
    optimizer.learning_rate = make.rate * 0.75
    optimizer.swap_weights(averaged=False)
    assert_same("a later fit", fit(network, EPOCH), train(optimizer, weights, steps=range(3)))
    frozen = {"scalar": harness.START["scalar"]}
    assert_same("frozen", values(network.weights), frozen, exactly=True)


def multi_optimizer(make: Subject) -> None:
    """Inside `MultiOptimizer` = alone, on its own variables."""
    # The pattern names variables that another optimizer trains.
    optimizer = make(exclude_from_weight_decay=["bias"])
    routes = keras.optimizers.OptimizerMap(optimizer, {".*bias.*": keras.optimizers.SGD()})
    own = [w for w in harness.variables() if "bias" not in w.name]
    network = model(keras.optimizers.MultiOptimizer(routes))
    assert_same("its share", fit(network), train(make(), own))


def batch_by_batch(make: Subject) -> None:
    """`train_on_batch` = `fit`, also in the weights that it leaves to predict with."""
    network = model(make())
    for batch in EXAMPLES.reshape(-1, BATCH, harness.SIZE):
        network.train_on_batch(batch, batch[:, 0])
    assert_same("after `train_on_batch`", values(network.weights), train(make()))


def other_frozen_weights(make: Subject) -> None:
    """Loaded state follows its variable, and one that had none starts as if new."""

    def without(frozen: str) -> keras.Model:
        network = model(make())
        for w in network.weights:
            w.trainable = w.name != frozen
        network.optimizer.build(network.trainable_weights)
        return network

    def go_on(network: keras.Model) -> harness.Weights:
        network.optimizer.swap_weights(averaged=False)
        return train(network.optimizer, network.trainable_weights, steps=range(3))

    harness.needs(not without("").optimizer.state.engine.memory.shared, "its variables share state")
    before, after = without("bias_0"), without("bias_2")
    train(before.optimizer, before.trainable_weights, steps=range(3))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        before.save_weights(Path(folder, "a.weights.h5"))
        after.load_weights(Path(folder, "a.weights.h5"))
    new = [w for w in harness.variables() if w.name == "bias_0"]
    expected = {"bias_1": go_on(before)["bias_1"]} | train(make(), new, steps=range(3))
    assert_same("with another weight frozen", go_on(after), expected)


def resuming(make: Subject) -> None:
    """Uninterrupted = resumed, bit for bit: `.keras`, `.weights.h5`, pickle, `BackupAndRestore`."""

    def interrupt(epoch: int, _: Any) -> None:
        if epoch == 3:
            raise InterruptedError

    with tempfile.TemporaryDirectory() as name:
        folder, network = Path(name), make.resumable_model()
        network.optimizer.build(network.trainable_variables)
        network.save_weights(folder / "start.weights.h5")
        expected = fit(network, EPOCH, epochs=8)
        network.save(folder / "end.keras")
        network.save_weights(folder / "end.weights.h5")
        unbuilt = make.resumable_model()
        unbuilt.load_weights(folder / "end.weights.h5")
        unbuilt.optimizer.build(unbuilt.trainable_variables)
        copies = {
            ".keras": keras.models.load_model(folder / "end.keras"),
            ".weights.h5": unbuilt,
            "pickle": pickle.loads(pickle.dumps(network)),
        }
        original = harness.snapshot(network)
        for how, copy in copies.items():
            found = harness.snapshot(copy)
            require(found.keys() == original.keys(), f"{how} lost variables")
            for key, x in found.items():
                require(np.array_equal(x, original[key]), f"{how} changed variable {key}")

        if network.optimizer.keeps_average:
            # It must move to its training weights before the first gradient.
            waiting = make.resumable_model()
            waiting.load_weights(folder / "end.weights.h5")
            assert_same("not yet built", fit(waiting, EPOCH), fit(network, EPOCH), exactly=True)

        network.load_weights(folder / "start.weights.h5")
        backup = str(folder / "backup")
        try:
            hooks = [callbacks.BackupAndRestore(backup), callbacks.LambdaCallback(interrupt)]
            fit(network, EPOCH, epochs=8, callbacks=hooks)
        except InterruptedError:
            hooks = [callbacks.BackupAndRestore(backup)]
            resumed = fit(make.resumable_model(), EPOCH, epochs=8, callbacks=hooks)
        assert_same("BackupAndRestore", resumed, expected, exactly=True)
