"""NaN in the data, and huge gradients. The contract has what concerns every rule."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.catalogue import BACKEND

import kopt

X = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
Y = X[:, :1] * X[:, 1:2]
SPOILT = X.copy()
SPOILT[5, 0] = np.nan


def network(optimizer, dtype="float32", *middle, loss="mse"):
    keras.utils.set_random_seed(0)
    parts = [layers.Dense(16, "tanh", dtype=dtype), *middle, layers.Dense(1, dtype=dtype)]
    model = keras.Sequential([keras.Input((4,)), *parts])
    model.dtype_policy = dtype
    model.compile(optimizer, loss)
    return model


@pytest.mark.slow
def test_a_bad_row_does_not_wear_the_loss_scale_down():
    def loss(y, output):
        return 1e-4 * ops.square(y - ops.cast(output, "float32"))

    ends = []
    for dtype, skips in (("mixed_float16", False), ("float32", True)):
        model = network(kopt.Adam(0.01, epsilon=1e-12, skip_nonfinite=skips), dtype, loss=loss)
        model.fit(SPOILT, Y, batch_size=8, epochs=50, shuffle=False, verbose=0)
        ends.append(model.evaluate(X[8:], Y[8:], verbose=0))
    assert ends[0] == pytest.approx(ends[1], rel=0.1)


def test_the_loss_scale_has_a_floor_at_which_fit_warns_and_from_which_it_recovers():
    model = network(kopt.SGD(), "mixed_float16")
    with pytest.warns(UserWarning, match="SGD skipped steps even at the lowest loss scale"):
        model.fit(X * np.nan, Y, batch_size=1, verbose=0)
    assert model.optimizer.dynamic_scale.numpy() == 2**-14
    model.fit(X, Y, batch_size=2, verbose=0)
    assert model.optimizer.dynamic_scale.numpy() >= 4


def test_an_epoch_of_skipped_steps_is_a_warning_and_one_step_is_none():
    model = network(kopt.Adam(skip_nonfinite=True))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*skipped")
        model.fit(SPOILT, Y, batch_size=8, verbose=0)
    with pytest.warns(UserWarning, match="Adam skipped 8 of 8 steps"):
        model.fit(X, Y * np.nan, batch_size=8, verbose=0)


def pytorchs():
    if BACKEND != "torch":
        pytest.skip("PyTorch's modules")
    import torch

    return layers.TorchModuleWrapper(torch.nn.BatchNorm1d(16), output_shape=(None, 16))


@pytest.mark.parametrize("norm", [layers.BatchNormalization, pytorchs])
def test_a_skipped_batch_leaves_the_statistics_as_they_were(norm):
    found = []
    for x, y in ((SPOILT, Y), (X[8:], Y[8:])):
        model = network(kopt.Adam(0.01, skip_nonfinite=True), "float32", norm())
        model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
        found.append(model.predict(X, verbose=0))
    np.testing.assert_array_equal(*found)


def test_nor_does_it_count_when_they_are_measured_again():
    model = network(
        kopt.ScheduleFreeSGD(skip_nonfinite=True), "float32", layers.BatchNormalization()
    )
    model.fit(SPOILT, Y, batch_size=8, verbose=0)
    clean = ops.convert_to_numpy(model.layers[0](X[np.arange(64) % 8 != 5]))
    np.testing.assert_allclose(model.layers[1].moving_mean.numpy(), clean.mean(0), atol=1e-5)


def test_after_a_huge_gradient_adam_goes_on_as_in_exact_arithmetic():
    w, optimizer, m, v, exact = keras.Variable(np.ones(3, "float32")), kopt.Adam(0.01), 0, 0, 1
    for t in range(1, 41):
        g = np.array([1e20 if t == 2 else 1, 1, 1])
        optimizer.apply([ops.convert_to_tensor(g, "float32")], [w])
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        exact -= 0.01 * m / (1 - 0.9**t) / np.sqrt(v / (1 - 0.999**t))
    np.testing.assert_allclose(w.numpy(), exact, rtol=1e-5)


def test_an_infinite_gradient_still_shows():
    w = keras.Variable(np.ones(2, "float32"))
    kopt.Adam().apply([ops.convert_to_tensor([np.inf, 1.0])], [w])
    assert np.isfinite(w.numpy()).tolist() == [False, True]
