"""Every runner gives the numbers of `evaluate`, in the user's batches, on every backend."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops
from kopt.experiments import KoptError, Problem
from kopt.experiments.training.trainer import Trainer
from support.lab import BACKEND, COMPILED, ROOT, X, Y, regressor, run_trial, tiny

import kopt


class Total(keras.Metric):
    def __init__(self, name="own"):
        super().__init__(name=name)
        self.total = self.add_variable((), "zeros", name="total")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.total.assign_add(ops.sum(ops.abs(y_true - y_pred)))

    def result(self):
        return self.total.value


class Least(Total):
    def update_state(self, y_true, y_pred, sample_weight=None):
        self.total.assign(ops.minimum(self.total, ops.mean(ops.abs(y_true - y_pred))))

    def reset_state(self):
        self.total.assign(1e9)


class Several(Total):
    def result(self):
        count = ops.cast(self.total, "int32")
        return {"own": self.total * 2, "whole": count, "vector": ops.stack([count, count])}


class ResetsInNumpy(Total):
    def reset_state(self):
        self.total.assign(np.minimum(self.total.numpy(), 0.0))


class NeverResets(Total):
    def reset_state(self):
        pass


class NamedLikeAMeasurement(Total):
    def __init__(self):
        super().__init__("grad_norm")


@pytest.mark.parametrize(
    ("metric", "runner"),
    [
        (Total, COMPILED),
        (Least, COMPILED),
        pytest.param(Several, COMPILED, marks=pytest.mark.slow),
        pytest.param(NamedLikeAMeasurement, COMPILED, marks=pytest.mark.slow),
        pytest.param(ResetsInNumpy, "fit" if BACKEND != "jax" else "jax", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_metric_of_the_users_has_the_value_that_fit_gives_it(metric, runner):
    def build(**options):
        return regressor(metrics=[metric()], **options)

    data, validation = (X[:24], Y[:24]), (X[24:], Y[24:])
    trainer = Trainer(Problem(build, data, validation, validation, batch_size=24))
    run_trial(trainer, seed=2)
    result = run_trial(trainer, "sgd(learning_rate=0.1)")
    keras.utils.set_random_seed(1)
    model = build(optimizer=kopt.SGD(0.1))
    # TensorFlow builds a metric in its first step, which comes after the first reset.
    model.evaluate(*data, verbose=0)
    assert result.facts["runner"] == runner
    for epoch in (1, 2, 3):
        trained = model.fit(*data, batch_size=24, verbose=0).history
        scores = model.evaluate(*validation, batch_size=24, verbose=0, return_dict=True)
        for name in scores.keys() - {"vector"}:
            found = [result.curves[f"{split}_{name}"][epoch] for split in ("train", "val")]
            assert found == pytest.approx([trained[name][0], scores[name]], rel=1e-4), name


@pytest.mark.slow
def test_a_metric_that_outlasts_its_reset_goes_to_fit_and_not_into_the_next_trial():
    trainer = Trainer(tiny(lambda: regressor(metrics=[NeverResets()])))
    first, _, again = (run_trial(trainer, seed=seed) for seed in (1, 2, 1))
    assert first.facts["runner"] == "fit" and first.curves["val_own"] == again.curves["val_own"]
    assert np.all(np.diff(first.curves["val_own"][1:]) > 0)


class Largest(Total):
    def update_state(self, y_true, y_pred, sample_weight=None):
        self.total.assign(ops.maximum(self.total, ops.sum(ops.ones_like(y_pred))))


class Eights(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, i):
        return X[8 * i : 8 * i + 8], Y[8 * i : 8 * i + 8]


@pytest.mark.parametrize(
    ("options", "asked"),
    [
        ({"train": (X, Y), "batch_size": 8}, None),
        pytest.param({"train": (X, Y)}, 8, marks=pytest.mark.slow),
        pytest.param({"train": Eights()}, None, marks=pytest.mark.slow),
    ],
)
def test_no_evaluation_takes_larger_batches_than_the_users(options, asked):
    problem = Problem(
        lambda: regressor(metrics=[Largest()]), validation=(X, Y), test=(X, Y), **options
    )
    result = run_trial(Trainer(problem), batch_size=asked, epochs=1)
    assert {*result.curves["train_own"], *result.curves["val_own"], result.last("test_own")} == {8}


def test_the_data_are_not_blamed_for_a_call_that_kopt_makes():
    class Narrow(keras.Sequential):
        def evaluate(self, x, y, verbose=0):
            return super().evaluate(x, y, verbose=verbose)

    def build():
        model = Narrow([keras.Input((4,)), layers.Dense(1)])
        model.compile(loss="mse")
        return model

    with pytest.raises(KoptError, match="its `evaluate` works on the data"):
        Trainer(tiny(build))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="a TensorFlow feature")
@pytest.mark.slow
def test_it_runs_with_deterministic_operations_and_then_without_xla(folder):
    code = """
import tensorflow as tf
from keras import callbacks, layers
from kopt.experiments import Problem, compare
from support.lab import QUICK, X, Y, regressor, tiny

def stream():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(100).batch(50)

def build():
    return regressor(layers.Dropout(0.1), layers.GaussianNoise(0.1))

for problem in (tiny(build), Problem(build, stream, stream, callbacks=callbacks.Callback)):
    result = compare(problem, "adam(learning_rate=0.1)", **QUICK)
    assert not result.errors and result.best.finals[0].result.facts["compiled_as"] == "graph"
"""
    environment = os.environ | {"TF_DETERMINISTIC_OPS": "1", "PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch has no XLA")
def test_a_model_that_is_compiled_without_xla_gets_none():
    facts = run_trial(Trainer(tiny(lambda: regressor(jit_compile=False))), epochs=1).facts
    assert facts["compiled_as"] != "xla" and "jit_compile=False" in facts["kopt.compile"]
