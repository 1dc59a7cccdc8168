"""JAX's `ModelParallel`, in a process with two devices that runs this file."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import distribution, layers

import kopt

X = np.random.default_rng(0).normal(size=(32, 8)).astype("float32")


def trained(optimizer):
    keras.utils.set_random_seed(0)
    parts = [layers.Dense(8, name="wide"), layers.BatchNormalization(), layers.Dense(2)]
    model = keras.Sequential([keras.Input((8,)), *parts])
    model.compile(optimizer(), "mse")
    model.fit(X, X[:, :2], batch_size=8, epochs=3, verbose=0, shuffle=False)
    return model.get_weights()[0]


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="a JAX feature")
def test_a_sharded_model_trains_as_a_whole_one_does():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    done = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    mesh = distribution.DeviceMesh((1, 2), ["batch", "model"], distribution.list_devices("cpu"))
    layout = distribution.LayoutMap(mesh)
    layout[".*wide.*kernel.*"] = (None, "model")
    for optimizer in (
        lambda: kopt.Shampoo(precondition_frequency=2, matrix_epsilon=0.01),
        lambda: kopt.Muon(kopt.schedules.Linear(0.01)),
        kopt.ScheduleFreeAdamW,
    ):
        expected = trained(optimizer)
        with distribution.ModelParallel(layout_map=layout, batch_dim_name="batch").scope():
            np.testing.assert_allclose(trained(optimizer), expected, atol=1e-5)
