"""Models that a release saved, on TensorFlow, train on as they did then, on every backend."""

import keras
import numpy as np
import pytest

from released import record

TOLERANCES = {"float32": 2e-5, "mixed_float16": 1e-3, "bfloat16": 8e-3}


@pytest.mark.filterwarnings("error:.*(starts afresh|Skipping variable loading)")
@pytest.mark.parametrize("name", record.CASES)
def test_a_saved_model_resumes(release, name):
    if "loss-scale" in name and keras.backend.backend() == "jax":
        pytest.xfail("Keras's wrapper loads by position, and JAX stacks no state")
    dtype, expected = record.CASES[name][1], np.load(f"{name}.npy")
    with record.policy(dtype):
        model = keras.models.load_model(f"{name}.keras")
    assert np.abs(record.weights_of(model) - expected).max() > 5 * TOLERANCES[dtype]
    np.testing.assert_allclose(record.train(model), expected, atol=TOLERANCES[dtype])
