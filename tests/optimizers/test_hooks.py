"""The wrap of `compile` and `fit`, beside all else that touches them."""

import inspect
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers
from support.catalogue import make, tensorflow_only

import kopt
from kopt.testing.harness import EXAMPLES, fit, model

X = np.ones((8, 1), "float32")


def test_other_optimizers_get_nothing():
    network, seen = model(keras.optimizers.SGD(), "mixed_float16"), []

    class Spy(keras.callbacks.CallbackList):
        def on_train_begin(self, logs=None):
            seen.append(self)
            super().on_train_begin(logs)

    given = Spy(add_history=True, model=network)
    fit(network, callbacks=given)
    assert type(network.optimizer) is keras.optimizers.LossScaleOptimizer
    assert seen == [given] and len(given.callbacks) == 1
    assert "validation_split" in inspect.signature(network.fit).parameters


def test_under_mixed_float16_the_wrapper_is_kopts_and_is_saved(tmp_path):
    network = model(kopt.Adam(), "mixed_float16")
    network.optimizer.beta_1 = 0.8
    fit(network)
    network.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras").optimizer
    assert type(loaded) is kopt.LossScaleOptimizer and loaded.inner_optimizer.beta_1 == 0.8
    assert (loaded.step_counter.numpy(), loaded.iterations.numpy()) == (
        network.optimizer.step_counter.numpy(),
        network.optimizer.iterations.numpy(),
    )
    texts = []
    loaded.summary(print_fn=texts.append)
    assert "matrix" in texts[0] and loaded.skipped_steps == 0
    loaded.reset()
    assert (loaded.dynamic_scale.numpy(), loaded.iterations.numpy()) == (2**15, 0)


@pytest.mark.parametrize("is_built", [False, True])
def test_compile_replaces_the_wrappers_that_it_is_given_and_keeps_their_state(is_built):
    adam, network = kopt.Adam(), model(None, "mixed_float16")
    multi = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(adam))
    network.spare = given = keras.optimizers.LossScaleOptimizer(multi, 64.0, 7)
    if is_built:
        given.build(network.trainable_variables)
        given.dynamic_scale.assign(16)
    network.compile(given, network.loss)
    ours = network.optimizer
    assert type(given) is keras.optimizers.LossScaleOptimizer and network.spare is ours
    assert type(ours) is kopt.LossScaleOptimizer and ours.inner_optimizer.optimizers == [adam]
    fit(network, EXAMPLES[:4])
    assert (ours.dynamic_scale.numpy(), adam.iterations.numpy()) == (16 if is_built else 64, 2)
    ours.inner_optimizer.reset()
    assert ours.dynamic_growth_steps == 7 and adam.iterations.numpy() == 0


class Own(keras.Sequential):
    def compile(self, rate):
        super().compile(kopt.SGD(kopt.schedules.Linear(rate, warmup=0)), lambda _, output: output)

    def fit(self, x, hooks):
        return super().fit(x, x, 2, 1, 0, hooks)


@pytest.mark.parametrize("as_list", [False, True])
def test_a_subclass_that_overrides_both_and_passes_callbacks_by_position(as_list):
    network, hooks = Own([keras.Input((1,)), layers.Dense(1, None, False, "zeros")]), []
    network.compile(1)
    if as_list:
        hooks = keras.callbacks.CallbackList(add_history=True, model=network, epochs=1, steps=4)
    assert "loss" in network.fit(X, hooks).history
    assert network.get_weights()[0].item() == -2.5
    assert len(getattr(hooks, "callbacks", hooks)) == as_list


AUTOLOG = """
import keras, mlflow, numpy as np

mlflow.set_tracking_uri("sqlite:///mlflow.db")
{first}
{second}
for is_logged in (True, False):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(kopt.SGD(kopt.schedules.Linear(1, warmup=0)), lambda _, output: output)
    model.fit(np.ones((8, 1)), np.ones((8, 1)), batch_size=2, verbose=0)
    assert model.get_weights()[0].item() == -2.5
    (run,) = mlflow.search_runs(output_format="list")
    assert "loss" in run.data.metrics
    mlflow.keras.autolog(disable=True)
"""


@pytest.mark.slow
@tensorflow_only
@pytest.mark.parametrize("order", [1, -1])
def test_it_coexists_with_autolog_in_either_order_and_outlasts_it(folder, order):
    first, second = ["import kopt", "mlflow.keras.autolog(log_models=False)"][::order]
    code = AUTOLOG.format(first=first, second=second)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"state_dtype": "int8", "layer_decay": 0.5}),
        ("Muon", {}),
        ("Prodigy", {"use_ema": True}),
    ],
)
def test_a_model_that_its_first_batch_builds_trains_like_one_built_before(name, options):
    def trained(inputs):
        start = keras.initializers.GlorotUniform(seed=0)
        dense = [layers.Dense(n, kernel_initializer=start) for n in (512, 1)]
        model = keras.Sequential([*inputs, *dense])
        model.compile(make(name, **options), "mse")
        for x in np.random.default_rng(0).normal(size=(3, 4, 2)):
            model.train_on_batch(x, x[:, :1])
        return [v.numpy() for v in model.weights]

    for late, early in zip(trained([]), trained([keras.Input((2,))]), strict=True):
        np.testing.assert_allclose(late, early, rtol=1e-5, atol=1e-7)
