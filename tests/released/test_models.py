"""Models that a release saved, on TensorFlow, train on as they did then, on every backend."""

import contextlib
import zipfile

import h5py
import keras
import numpy as np
import pytest

import kopt
from released import record

TOLERANCES = {"float32": 2e-5, "mixed_float16": 1e-3, "bfloat16": 8e-3}


def full_precision():
    """On a GPU, JAX rounds the model's own products to ten bits. The records come from a CPU."""
    if keras.backend.backend() != "jax":
        return contextlib.nullcontext()
    import jax

    return jax.default_matmul_precision("highest")


@pytest.mark.filterwarnings("error:.*(starts afresh|Skipping variable loading)")
@pytest.mark.parametrize("name", record.CASES)
def test_a_saved_model_resumes(release, name):
    dtype, expected = record.CASES[name][1], np.load(f"{name}.npy")
    with record.policy(dtype):
        model = keras.models.load_model(f"{name}.keras")
    if name == "adan":
        pytest.skip("0.1.0 gave the difference of gradients another weight than the paper does")
    assert np.abs(record.weights_of(model) - expected).max() > 5 * TOLERANCES[dtype]
    with full_precision():
        np.testing.assert_allclose(record.train(model), expected, atol=TOLERANCES[dtype])


@pytest.mark.parametrize("name", record.CASES)
def test_every_saved_array_is_loaded(release, name):
    with record.policy(record.CASES[name][1]):
        optimizer, loaded = keras.models.load_model(f"{name}.keras").optimizer, {}
    getattr(optimizer, "inner_optimizer", optimizer).save_own_variables(loaded)
    with zipfile.ZipFile(f"{name}.keras").open("model.weights.h5") as raw, h5py.File(raw) as file:
        saved = file["optimizer"].get("inner_optimizer", file["optimizer"])["vars"]
        assert all(np.array_equal(loaded[key], saved[key]) for key in saved.keys() - {"header"})


def test_an_old_file_keeps_its_routing_when_it_is_saved_again(release):
    then = {"heads/kernel": "muon 8x2", "first/kernel": "muon 4x2", "second/kernel": "adamw"}
    keras.models.load_model("muon.keras").save("again.keras")
    model = keras.models.load_model("again.keras")
    assert model.optimizer.routing().items() >= then.items()
    model.compile(kopt.Muon())
    now = {"heads/kernel": "muon 4x4", "first/kernel": "adamw", "second/kernel": "adamw"}
    assert model.optimizer.routing(model.weights).items() >= now.items()
