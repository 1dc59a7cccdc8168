"""Which weights a Schedule-Free model holds, and when."""

import keras
import numpy as np
import pytest
from keras import callbacks, layers, ops

import kopt
from kopt.testing.harness import (
    EXAMPLES,
    assert_same,
    distance,
    fit,
    model,
    train,
    values,
    variables,
)


def test_state_starts_from_the_weights_in_a_default_fit():
    network = keras.Sequential(
        [
            keras.Input((1,)),
            layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(5)),
        ]
    )
    network.compile(kopt.ScheduleFreeAdamW(), "mse")
    network.fit(np.ones((1, 1)), np.zeros((1, 1)), verbose=0)
    assert network.get_weights()[0].item() == pytest.approx(4.9975)


def test_training_and_averaged_weights_have_their_known_values():
    optimizer, w = kopt.ScheduleFreeAdamW(0.1), keras.Variable(1.0)
    for _ in range(20):
        optimizer.apply([ops.convert_to_tensor(w)], [w])
    assert w.numpy() == pytest.approx(0.135939, abs=1e-6)
    for _ in range(2):
        optimizer.finalize_variable_values([w])
        assert w.numpy() == pytest.approx(0.18588, abs=1e-5)


def test_a_later_fit_carries_on_from_the_average():
    # Without curvature, it can't matter that the first gradient is taken at the average.
    network = model(kopt.ScheduleFreeAdamW(), curvature=0)
    fit(network, EXAMPLES[:12])
    assert_same(
        "two fits", fit(network, EXAMPLES[12:]), train(kopt.ScheduleFreeAdamW(), curvature=0)
    )


def test_the_callback_shows_the_average_to_all_others_and_leaves_training_alone(tmp_path):
    network, path, seen = model(kopt.ScheduleFreeSGD(0.5)), tmp_path / "best.keras", []
    hooks = [
        callbacks.ModelCheckpoint(path),
        callbacks.LambdaCallback(on_test_begin=lambda _: seen.append(values(network.weights))),
        kopt.AveragedWeights(),
    ]
    fit(network, epochs=2, callbacks=hooks, validation_data=(EXAMPLES, EXAMPLES[:, 0]))
    epochs = [train(kopt.ScheduleFreeSGD(0.5), steps=[*range(12)] * n) for n in (1, 2, 3)]
    assert_same("validation", seen[0], epochs[0])
    loaded = keras.models.load_model(path)
    assert_same("the checkpoint", values(loaded.weights), epochs[1])
    resumed = fit(loaded, callbacks=[kopt.AveragedWeights()])
    assert distance(resumed, epochs[2]) < 1e-5
    assert_same("resumed", resumed, fit(network, callbacks=[kopt.AveragedWeights()]), exactly=True)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_variable_that_rests_after_a_fit_keeps_its_average():
    optimizer, weights = kopt.ScheduleFreeSGD(), variables()
    averaged = train(optimizer, weights)
    optimizer.apply([None if w.name == "bias_1" else ops.ones(w.shape) for w in weights], weights)
    optimizer.finalize_variable_values(weights)
    assert_same("resting", values(weights), {"bias_1": averaged["bias_1"]}, exactly=True)


def test_batch_normalization_is_measured_at_the_averaged_weights():
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(1, 2, (128, 3)).astype("float32")
    network = keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(4),
            layers.BatchNormalization(),
            layers.Dropout(0.1),
            layers.Dense(1),
        ]
    )
    network.compile(kopt.ScheduleFreeAdamW(0.1), "mse")
    network.fit(x, x[:, :1], epochs=2, verbose=0, callbacks=[kopt.AveragedWeights(x)])
    hidden, norm = ops.convert_to_numpy(network.layers[0](x)), network.layers[1]
    np.testing.assert_allclose(norm.moving_mean.numpy(), hidden.mean(0), atol=1e-4)
    np.testing.assert_allclose(norm.moving_variance.numpy(), hidden.var(0), rtol=0.15)
    assert norm.momentum == 0.99
    with pytest.warns(UserWarning, match="batch normalization"):
        network.fit(x, x[:, :1], verbose=0, callbacks=[kopt.AveragedWeights()])
