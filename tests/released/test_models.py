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


def saved_models():
    """The quick tests take one of each kind of state from the latest release."""
    quick = {"mid-update", "wrapped", "shared", "groups", "int8-state", "muon-matrices"}
    for version, path in record.RELEASES.items():
        with zipfile.ZipFile(path) as archive:
            names = [x for x in record.CASES if f"{x}.keras" in archive.namelist()]
        for name in names:
            is_quick = version == max(record.RELEASES) and name in quick
            yield pytest.param(version, name, marks=[] if is_quick else pytest.mark.slow)


def assert_all_is_loaded(optimizer, saved):
    if hasattr(optimizer, "inner_optimizer"):
        return assert_all_is_loaded(optimizer.inner_optimizer, saved["inner_optimizer"])
    if hasattr(optimizer, "optimizers"):
        for part in optimizer.optimizers:
            assert_all_is_loaded(part, saved["optimizers"][type(part).__name__.lower()])
        return None
    loaded, arrays = {}, saved["vars"]
    optimizer.save_own_variables(loaded)
    for key in arrays.keys() - {"header"}:
        assert np.array_equal(loaded[key], arrays[key]), key


@pytest.mark.filterwarnings("error:.*(starts afresh|Skipping variable loading)")
@pytest.mark.parametrize(("version", "name"), [*saved_models()])
def test_a_saved_model_loads_whole_and_resumes(release, version, name, monkeypatch):
    monkeypatch.setattr(kopt.settings.values.Settings, "precision", kopt.backend.base.FULL)
    dtype, expected = record.CASES[name].policy, np.load(f"{name}.npy")
    with record.policy(dtype):
        model = keras.models.load_model(f"{name}.keras")
    with zipfile.ZipFile(f"{name}.keras").open("model.weights.h5") as raw, h5py.File(raw) as file:
        assert_all_is_loaded(model.optimizer, file["optimizer"])
    if (version, name) == ("0.1.0", "adan"):
        pytest.skip("0.1.0 gave the difference of gradients another weight than the paper does")
    assert np.abs(record.weights_of(model) - expected).max() > 5 * TOLERANCES[dtype]
    with full_precision():
        np.testing.assert_allclose(record.train(model), expected, atol=TOLERANCES[dtype])


@pytest.mark.parametrize("version", ["0.1.0"])
def test_an_old_file_keeps_its_routing_when_it_is_saved_again(release):
    then = {"heads/kernel": "muon 8x2", "first/kernel": "muon 4x2", "second/kernel": "adamw"}
    keras.models.load_model("muon.keras").save("again.keras")
    model = keras.models.load_model("again.keras")
    assert model.optimizer.routing().items() >= then.items()
    model.compile(kopt.Muon())
    now = {"heads/kernel": "muon 4x4", "first/kernel": "adamw", "second/kernel": "adamw"}
    assert model.optimizer.routing(model.weights).items() >= now.items()
