"""State in bfloat16 and int8: its size, its rounding, slow averages, and saving it."""

import math
import os
import subprocess
import sys
from unittest import mock

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops
from support.catalogue import BACKEND, tensorflow_only

import kopt
from kopt.engine import replaying, rounding
from kopt.testing import harness

DTYPES = pytest.mark.parametrize("dtype", ["bfloat16", "int8"])


def stored(x, dtype, step=0):
    found = rounding.encode(
        "x", ops.convert_to_tensor(x), dtype, ops.convert_to_tensor(step, "int32")
    )
    return ops.convert_to_numpy(rounding.decode(found["x"], found.get("x_scale")))


def state_of(optimizer, name):
    saved = {}
    optimizer.save_own_variables(saved)
    if f"0.{name}_scale" not in saved:
        return saved[f"0.{name}"]
    parts = (ops.convert_to_tensor(saved[f"0.{name}{end}"]) for end in ("", "_scale"))
    return ops.convert_to_numpy(rounding.decode(*parts))


@settings(max_examples=20)
@given(st.integers(0, 2**31 - 1), st.integers(-25, 25), st.sampled_from([(3, 64), (2, 7, 5)]))
def test_rounding_keeps_signs_and_zeros_and_stays_near(seed, power, shape):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=shape) * 10.0 ** (power - rng.integers(0, 13, shape))
    x = (x * (rng.random(shape) > 0.2)).astype("float32")
    x[np.abs(x) < 1e-30] = 0
    assert np.all(np.abs(stored(x, "bfloat16", seed) - x) <= np.abs(x) / 128)
    found = stored(x, "int8", seed)
    largest = np.abs(x).reshape(len(x), -1).max(1).reshape(-1, *[1] * (x.ndim - 1))
    allowed = np.where(np.abs(x) > largest / 500, np.abs(x) / 8, np.abs(x) / 2 + largest / 2**31)
    assert np.all(np.sign(found) == np.sign(x)) and np.all(np.abs(found - x) <= allowed)


@DTYPES
def test_rounding_is_right_on_average(dtype):
    x = np.geomspace(2e-3, 0.9, 32).astype("float32")[None] * [[1], [-1]]
    mean = np.mean([stored(x.astype("float32"), dtype, step) for step in range(89)], axis=0)
    np.testing.assert_allclose(mean, x, rtol=5e-3 if dtype == "int8" else 2e-4)


@pytest.mark.parametrize(("dtype", "share"), [("bfloat16", 0.5), ("int8", 0.26)])
def test_large_averages_shrink_and_the_rest_stays(dtype, share):
    def built(kind, **settings):
        optimizer = kind(**settings)
        optimizer.build(
            [keras.Variable(np.ones(x, "float32"), name=f"w{len(x)}") for x in [(256, 256), (64,)]]
        )
        return {
            v.name: math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in optimizer.variables
        }

    assert sum(built(kopt.Adam, state_dtype=dtype).values()) < 1.01 * share * sum(
        built(kopt.Adam).values()
    )
    for kind, changed in ((kopt.SOAP, "mv"), (kopt.Shampoo, "mv"), (kopt.Prodigy, "mvs")):
        small, full = built(kind, state_dtype=dtype), built(kind)
        assert {k for k in full if small[k] != full[k] and k[0] == "w"} == {
            f"w2_{x}" for x in changed
        }


@DTYPES
def test_a_slow_average_neither_stalls_nor_drifts_even_in_rows_that_are_seldom_touched(dtype):
    """The gradient falls tenfold midway, and each row has one only once in its own period."""
    rng, periods = np.random.default_rng(0), np.tile([1, 1, 30, 700], 16)[:, None]
    pool = (rng.normal(size=(97, 64, 64)) * np.geomspace(1, 0.1, 64)).astype("float32")
    table, v = keras.Variable(np.zeros((64, 64), "float32")), 0
    optimizer = kopt.Adam(state_dtype=dtype)
    step = harness.stepper(optimizer, [table], "xla")
    m = w = 0
    for t in range(1, 4001):
        g = pool[t % 97] * (t % periods == 0) * np.float32(1 if t < 1500 else 0.1)
        step([ops.convert_to_tensor(g)])
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        w -= 1e-3 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    for period in (1, 30, 700):
        rows = periods[:, 0] == period
        ratios = (state_of(optimizer, "v") / v)[rows]
        gap = np.linalg.norm((table.numpy() - w)[rows]) / np.linalg.norm(w[rows])
        found = abs(ratios.mean() - 1), ratios.std(), gap
        np.testing.assert_array_less(
            found, (0.05, 0.2, 0.1) if dtype == "int8" else (0.01, 0.05, 0.02)
        )


@tensorflow_only
@DTYPES
def test_lazy_rows_keep_their_bits(dtype):
    import tensorflow as tf

    def run(as_dense):
        table = keras.Variable(np.ones((128, 48), "float32"), name="embeddings")
        optimizer = kopt.Adam(lazy=True, state_dtype=dtype)
        for step in range(4):
            values, rows = harness.sixty_fourths(step, 3, 48), [step, 9, 9]
            g = tf.IndexedSlices(tf.constant(values), tf.constant(rows), tf.constant([128, 48]))
            with harness.op_by_op():
                optimizer.apply([tf.convert_to_tensor(g) if as_dense else g], [table])
        return state_of(optimizer, "v")

    assert np.array_equal(run(False), run(True))


X = np.random.default_rng(0).normal(size=(8, 64)).astype("float32")


def trained(dtype):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((64,)), layers.Dense(64, name="wide")], name="net")
    model.compile(kopt.AdamW(0.01, state_dtype=dtype), "mse")
    return more(model)


def more(model):
    for _ in range(3):
        model.train_on_batch(X, X)
    return model


@DTYPES
def test_it_resumes_bit_for_bit(dtype, tmp_path):
    model = trained(dtype)
    model.save(tmp_path / "model.keras")
    resumed = more(keras.models.load_model(tmp_path / "model.keras"))
    assert np.array_equal(resumed.get_weights()[0], more(model).get_weights()[0])


@pytest.mark.parametrize(("saved", "loaded"), [("float32", "int8"), ("int8", "bfloat16")])
def test_state_moves_to_another_dtype(saved, loaded, tmp_path):
    source, target = trained(saved), trained(loaded)
    source.save_weights(tmp_path / "model.weights.h5")
    target.optimizer.reset()
    target.load_weights(tmp_path / "model.weights.h5")
    expected = state_of(source.optimizer, "m")
    np.testing.assert_allclose(state_of(target.optimizer, "m"), expected, rtol=0.5)
    assert (target.optimizer.state_dtype, target.optimizer.iterations.numpy()) == (loaded, 3)


@pytest.mark.slow
@tensorflow_only
@pytest.mark.parametrize("other", ["jax", "torch"])
def test_it_resumes_on_another_backend(other, tmp_path):
    pytest.importorskip(other)
    models = {dtype: trained(dtype) for dtype in ("bfloat16", "int8")}
    np.save(tmp_path / "x.npy", X)
    for dtype, model in models.items():
        model.save(tmp_path / f"{dtype}.keras")
    code = f"""import keras, kopt, numpy as np
for dtype in {list(models)}:
    model, x = keras.models.load_model(dtype + ".keras"), np.load("x.npy")
    model.train_on_batch(x, x)
    np.save(dtype, model.get_weights()[0])"""
    environment = os.environ | {"KERAS_BACKEND": other}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    for dtype, model in models.items():
        model.train_on_batch(X, X)
        np.testing.assert_allclose(
            np.load(tmp_path / f"{dtype}.npy"), model.get_weights()[0], atol=1e-5
        )


def test_a_skipped_batch_takes_no_part_in_an_accumulated_update():
    optimizer = kopt.SGD(1.0, skip_nonfinite=True, gradient_accumulation_steps=2)
    w = keras.Variable(0.0)
    step = harness.stepper(optimizer, [w], "xla")
    for g in (1.0, np.nan, 3.0, np.inf, 7.0):
        step([ops.convert_to_tensor(g)])
    assert (w.numpy(), optimizer.skipped_steps, int(optimizer.iterations)) == (-2, 2, 1)
    optimizer.reset()
    assert optimizer.skipped_steps == 0


@tensorflow_only
@DTYPES
def test_outside_xla_a_gpu_gets_no_int32_arithmetic_and_the_same_codes(dtype, monkeypatch):
    import tensorflow as tf

    x = np.random.default_rng(0).normal(size=(5, 64)).astype("float32") ** 9
    expected = stored(x, dtype, step=12_345)
    monkeypatch.setattr("kopt.backend.tensorflow.has_gpu", lambda: True)
    assert np.array_equal(stored(x, dtype, step=12_345), expected)

    def round_trip(x, step):
        found = rounding.encode("x", x, dtype, step)
        return rounding.decode(found["x"], found.get("x_scale"))

    graph = tf.function(round_trip, autograph=False).get_concrete_function(x, tf.constant(1)).graph
    outputs = [(op.type, y) for op in graph.get_operations() for y in op.outputs]
    on_int32 = {kind for kind, y in outputs if y.dtype == "int32" and y.shape.rank == 2}
    assert on_int32 <= {"Bitcast", "Cast"}


torch_only = pytest.mark.skipif(BACKEND != "torch", reason="the others always compile")


def after_three_steps(optimizer):
    shapes = [(32, 32), (64, 96), (3, 3, 16, 32), (5,)]
    weights = [keras.Variable(harness.sixty_fourths(i, *x)) for i, x in enumerate(shapes)]
    for t in range(3):
        optimizer.apply(
            [ops.convert_to_tensor(harness.sixty_fourths(t, *x)) for x in shapes], weights
        )
    return np.concatenate([w.numpy().ravel() for w in weights])


@torch_only
@pytest.mark.slow
@pytest.mark.filterwarnings("error:PyTorch can't compile")
@pytest.mark.parametrize(("dtype", "programs"), [("int8", 1), ("bfloat16", 2)])
def test_pytorch_compiles_the_step_once_much_state_is_rounded(dtype, programs, monkeypatch):
    import torch

    monkeypatch.setattr(torch, "compile", mock.Mock(wraps=torch.compile))
    expected = after_three_steps(kopt.AdamW(0.1, state_dtype=dtype))
    assert torch.compile.call_count == 0
    monkeypatch.setattr(replaying, "COMPILE_FROM", 10_000)
    found = after_three_steps(kopt.AdamW(0.1, state_dtype=dtype))
    assert torch.compile.call_count == programs
    # A fused product may round the other way, and then so may a code.
    assert np.mean(np.abs(found - expected) > 1e-6) < 0.001


@torch_only
@pytest.mark.slow
def test_without_a_compiler_pytorch_warns_and_steps_the_same(monkeypatch):
    from torch._inductor import config

    expected = after_three_steps(kopt.Lion(0.1, state_dtype="int8"))
    monkeypatch.setattr(replaying, "COMPILE_FROM", 0)
    no_compiler = config.patch(
        {"cpp.cxx": (None, "no-such-compiler"), "force_disable_caches": True}
    )
    with no_compiler, pytest.warns(UserWarning, match="can't compile the step"):
        assert np.array_equal(after_three_steps(kopt.Lion(0.1, state_dtype="int8")), expected)
