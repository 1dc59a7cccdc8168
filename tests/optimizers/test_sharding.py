"""JAX's `DataParallel` and `ModelParallel`, in a process with four devices that runs this file."""

import math
import os
import re
import subprocess
import sys
import tempfile

import keras
import numpy as np
import pytest
from keras import distribution, layers

import kopt
from kopt.engine import grouping

X = np.random.default_rng(0).normal(size=(32, 8)).astype("float32")
OPTIMIZERS = (
    lambda: kopt.Shampoo(precondition_frequency=2, matrix_epsilon=0.01),
    lambda: kopt.Muon(kopt.schedules.Linear(0.01), layer_decay=0.9),
    kopt.ScheduleFreeAdamW,
)


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="a JAX feature")
@pytest.mark.parametrize("check", ["data_parallel", "model_parallel"])
def test_on_four_devices(check):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(
        [sys.executable, __file__, check],
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr


def built(optimizer, width=8, depth=3):
    keras.utils.set_random_seed(0)
    parts = [layers.Dense(width, "tanh", name=f"wide_{i}") for i in range(depth)]
    model = keras.Sequential(
        [keras.Input((width,)), *parts, layers.BatchNormalization(), layers.Dense(2)]
    )
    model.compile(optimizer(), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def trained(model):
    model.fit(X, X[:, :2], batch_size=8, epochs=2, verbose=0, shuffle=False)
    return model.get_weights()[0]


def assert_trains_as_one_device_does(parallel):
    for optimizer in OPTIMIZERS:
        whole = built(optimizer)
        with tempfile.TemporaryDirectory() as folder, parallel.scope():
            model = built(optimizer)
            found = trained(model)
            model.save_weights(f"{folder}/a.weights.h5")
            resumed = built(optimizer)
            resumed.load_weights(f"{folder}/a.weights.h5")
            later = trained(resumed)
        np.testing.assert_allclose(found, trained(whole), atol=1e-5)
        np.testing.assert_allclose(later, trained(whole), atol=1e-5)


def compiled_step(optimizer):
    """For one device, with the weights and state kept in their layouts, as in `fit`."""
    import jax

    model = built(optimizer, width=64, depth=16)
    weights = [v.value for v in model.trainable_variables]
    state = [v.value for v in model.optimizer.variables]
    layouts = jax.tree.map(lambda x: x.sharding, (weights, state))
    step = jax.jit(
        model.optimizer.stateless_apply,
        out_shardings=layouts if distribution.distribution() else None,
    )
    return step.lower(state, weights, weights).compile()


def gathered(step):
    """How many numbers each of its gathers gives a device."""
    shapes = re.findall(r"= f32\[([\d,]+)\]\S* all-gather", step.as_text())
    return [math.prod(map(int, shape.split(","))) for shape in shapes]


def data_parallel():
    parallel = distribution.DataParallel(devices=distribution.list_devices("cpu"))
    assert_trains_as_one_device_does(parallel)
    for kind in (kopt.Muon, kopt.SOAP):
        alone = compiled_step(kind).cost_analysis()["flops"]
        with parallel.scope():
            step = compiled_step(kind)
        assert step.cost_analysis()["flops"] < 0.3 * alone
        # The new weights, and none of the state.
        assert gathered(step) == [16 * 64 * 64]


def model_parallel():
    mesh = distribution.DeviceMesh((2, 2), ["batch", "model"], distribution.list_devices("cpu"))
    layout = distribution.LayoutMap(mesh)
    layout[".*wide.*kernel.*"] = (None, "model")
    parallel = distribution.ModelParallel(layout_map=layout, batch_dim_name="batch")
    assert_trains_as_one_device_does(parallel)
    grouping.STACK_LIMIT = 4 * 64 * 64
    with parallel.scope():
        momenta = [v.value for v in built(kopt.Muon).optimizer.variables if v.ndim == 3]
        assert [x.addressable_shards[0].data.shape for x in momenta] == [(3, 8, 4)]
        for kind in (kopt.Muon, kopt.SOAP, kopt.Shampoo):
            assert max(gathered(compiled_step(kind)), default=0) <= grouping.STACK_LIMIT


if __name__ == "__main__":
    globals()[sys.argv[1]]()
