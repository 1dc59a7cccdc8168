"""Saved state beyond the contract: its names, other optimizers' files, MLflow, checkpoints."""

import json
import pickle

import h5py
import keras
import numpy as np
import pytest
from support.catalogue import NAMES, make, tensorflow_only

import kopt
from kopt.testing.harness import (
    EXAMPLES,
    assert_same,
    fit,
    model,
    snapshot,
    stepper,
    train,
    variables,
)


def trained(optimizer, **options):
    network = model(optimizer, **options)
    train(network.optimizer, network.weights, steps=range(3))
    return network


def assert_identical(a, b):
    for (name, x), y in zip(snapshot(a).items(), snapshot(b).values(), strict=True):
        assert np.array_equal(x, y), name


def test_state_is_saved_by_name_whatever_its_layout(tmp_path):
    trained(kopt.Adam()).save_weights(tmp_path / "a.weights.h5")
    with h5py.File(tmp_path / "a.weights.h5") as file:
        saved = file["optimizer/vars"]
        assert set(saved) == {
            "header",
            "calls",
            "missed",
            "learning_rate",
            *(f"{i}.{x}" for i in range(6) for x in "mv"),
        }
        assert saved["3.m"].shape == (4,)
        assert json.loads(saved["header"][()].tobytes())["format"] == 3


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(kopt.state.saving, "FORMAT", 4)
        trained(kopt.Adam()).save_weights(tmp_path / "a.weights.h5")
    with pytest.raises(ValueError, match="Upgrade kopt"):
        model(kopt.Adam()).load_weights(tmp_path / "a.weights.h5")


@pytest.mark.parametrize("saver", [keras.optimizers.Adam, kopt.Lion, kopt.Adam])
def test_weights_load_without_state_that_does_not_fit(saver, tmp_path):
    source, target = trained(saver(0.5)), model(kopt.Adam(0.5, amsgrad=True))
    source.save_weights(tmp_path / "a.weights.h5")
    with pytest.warns(UserWarning, match="starts afresh"):
        target.load_weights(tmp_path / "a.weights.h5")
        target.optimizer.build(target.weights)
    assert np.array_equal(target.weights[0].numpy(), source.weights[0].numpy())
    assert (target.optimizer.iterations.numpy(), target.optimizer.learning_rate.numpy()) == (0, 0.5)


def test_a_new_optimizer_resumes_at_the_same_first_rate_and_fine_tunes_at_another(tmp_path):
    source, same, other = trained(kopt.Adam(0.1)), model(kopt.Adam(0.1)), model(kopt.Adam(0.5))
    source.optimizer.learning_rate = 0.25
    source.save_weights(tmp_path / "a.weights.h5")
    same.load_weights(tmp_path / "a.weights.h5")
    with pytest.warns(UserWarning, match="another learning rate"):
        other.load_weights(tmp_path / "a.weights.h5")
    progress = [
        (x.optimizer.iterations.numpy(), x.optimizer.learning_rate.numpy()) for x in (same, other)
    ]
    assert progress == [(3, 0.25), (0, 0.5)]


def test_an_optimizer_pickled_alone_carries_on():
    optimizer, weights = kopt.Adam(), variables()
    train(optimizer, weights, steps=range(5))
    assert_same(
        "resumed",
        train(pickle.loads(pickle.dumps(optimizer)), weights, steps=range(5, 12)),
        train(kopt.Adam()),
        exactly=True,
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "mixed_float16"])
def test_narrow_models_resume_bit_for_bit(dtype, tmp_path):
    network, hooks = model(kopt.Adam(use_ema=True), dtype), [keras.callbacks.SwapEMAWeights()]
    fit(network, EXAMPLES / 4, callbacks=hooks, validation_data=(EXAMPLES, EXAMPLES[:, 0]))
    network.save(tmp_path / "a.keras")
    assert_identical(keras.models.load_model(tmp_path / "a.keras"), network)


def test_state_moves_between_models_with_and_without_loss_scaling(tmp_path):
    scaled, plain = trained(kopt.Adam(), dtype="mixed_float16"), model(kopt.Adam())
    scaled.optimizer.dynamic_scale.assign(64)
    scaled.save_weights(tmp_path / "scaled.weights.h5")
    with pytest.warns(UserWarning, match="trained with loss scaling"):
        plain.load_weights(tmp_path / "scaled.weights.h5")
    plain.save_weights(tmp_path / "plain.weights.h5")
    for name, scale in (("plain", 2**15), ("scaled", 64)):
        network = model(kopt.Adam(), "mixed_float16")
        network.load_weights(tmp_path / f"{name}.weights.h5")
        network.optimizer.build(network.weights)
        assert network.optimizer.dynamic_scale.numpy() == scale
        pairs = (x.optimizer.inner_optimizer.variables for x in (network, scaled))
        assert all(np.array_equal(a.numpy(), b.numpy()) for a, b in zip(*pairs, strict=True))


@tensorflow_only
def test_tensorflow_checkpoints_hold_the_state(tmp_path):
    import tensorflow as tf

    first, second = trained(kopt.Adam()), model(kopt.Adam())
    second.optimizer.build(second.weights)
    path = tf.train.Checkpoint(model=first, optimizer=first.optimizer).save(tmp_path / "checkpoint")
    tf.train.Checkpoint(model=second, optimizer=second.optimizer).restore(path)
    assert_identical(second, first)


@tensorflow_only
@pytest.mark.slow
def test_every_optimizer_resumes_from_an_mlflow_model(tmp_path):
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/mlflow.db")
    try:
        experiment = mlflow.create_experiment("models", str(tmp_path / "artifacts"))
        with mlflow.start_run(experiment_id=experiment):
            for name in NAMES:
                network = trained(make(name))
                logged = mlflow.keras.log_model(network, name=name, pip_requirements=[])
                loaded = mlflow.keras.load_model(logged.model_uri)
                for each in (network, loaded):
                    train(each.optimizer, each.weights, steps=[3])
                assert_identical(loaded, network)
    finally:
        mlflow.set_tracking_uri(None)


class PullsToDoubleTheStart(kopt.Optimizer):
    def init(self, w, h):
        return kopt.State(goal=2 * w, start=w)

    def rule(self, g, w, state, h):
        return w - state.goal - state.start, state


def test_state_starts_from_the_weights_of_the_first_step():
    optimizer, w = PullsToDoubleTheStart(), keras.Variable(0.0)
    optimizer.build([w])
    w.assign(5.0)
    step = stepper(optimizer, [w], "graph")
    for _ in range(2):
        step([keras.ops.ones(())])
    assert w.numpy() == 15
