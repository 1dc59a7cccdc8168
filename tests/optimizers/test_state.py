"""Settings aren't state, by any route that reads or writes an optimizer's variables."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.catalogue import BACKEND, NAMES, make, packing, tensorflow_only

import kopt
from kopt.testing.harness import START, assert_same, load, model, train, variables


def zero(optimizer):
    for variable in optimizer.variables:
        if variable.name != "learning_rate":
            variable.assign(ops.zeros(variable.shape, variable.dtype))


@pytest.mark.parametrize("forget", [zero, kopt.Adam.reset])
def test_adam_starts_again_between_folds(forget):
    optimizer, w = kopt.Adam(0.1, clipnorm=5), keras.Variable(1.0)
    for _ in range(2):
        for g in (1, -0.5, 0.2):
            optimizer.apply([ops.ones(()) * g], [w])
        assert w.numpy() == pytest.approx(0.8418, abs=1e-4)
        forget(optimizer)
        w.assign(1)


@pytest.mark.parametrize("name", NAMES)
def test_zeroed_state_is_new_state(name):
    optimizer, weights = make(name), variables()
    expected = train(optimizer, weights, steps=range(3))
    zero(optimizer)
    load(weights, START)
    assert_same("zeroed", train(optimizer, weights, steps=range(3)), expected)


def decaying(weight_decay):
    network = keras.Sequential(
        [keras.Input((1,)), layers.Dense(1, None, False, "ones", name="a")], name="b"
    )
    network.compile(kopt.AdamW(0.1, weight_decay, name="adamw"), "mse")
    network.optimizer.build(network.weights)
    return network


def by_checkpoint(source, target, folder):
    import tensorflow as tf

    path = tf.train.Checkpoint(optimizer=source.optimizer).save(folder / "checkpoint")
    tf.train.Checkpoint(optimizer=target.optimizer).restore(path).assert_consumed()


def by_file(source, target, folder):
    source.save_weights(folder / "a.weights.h5")
    target.load_weights(folder / "a.weights.h5")


@pytest.mark.parametrize(
    "move",
    [
        pytest.param(by_checkpoint, marks=tensorflow_only),
        by_file,
        lambda source, target, _: target.set_state_tree(source.get_state_tree()),
        lambda source, target, _: target.optimizer.set_weights(
            [v.numpy() for v in source.optimizer.variables]
        ),
    ],
)
@pytest.mark.parametrize(("theirs", "ours"), [(0.5, 0), (0, 0.5)])
def test_what_it_reports_is_what_it_applies(move, theirs, ours, tmp_path):
    source, target = decaying(theirs), decaying(ours)
    source.optimizer.iterations.assign(7)
    move(source, target, tmp_path)
    target.train_on_batch(np.zeros((1, 1)), np.zeros((1, 1)))
    assert (target.optimizer.weight_decay, target.optimizer.iterations.numpy()) == (ours, 8)
    assert target.get_weights()[0].item() == pytest.approx(1 - 0.1 * ours)


@packing
def test_a_state_tree_of_another_layout_names_the_way_that_works(monkeypatch):
    networks = [model(kopt.Adam(name="adam")) for _ in range(2)]
    networks[0].optimizer.build(networks[0].weights)
    monkeypatch.setattr(kopt.backend.stepping, "packs", False)
    networks[1].optimizer.build(networks[1].weights)
    for source, target in (networks, networks[::-1]):
        with pytest.raises(ValueError, match=r"model\.save_weights"):
            target.set_state_tree(source.get_state_tree())


@pytest.mark.parametrize("name", ["learning_rate", "weight_decay", "beta_1", "clipnorm"])
def test_a_variable_is_refused_with_the_way_to_change_a_setting(name):
    variable = keras.Variable(0.5)
    for given in [variable] if BACKEND == "jax" else [variable, variable.value]:
        with pytest.raises(ValueError, match=f"can't be a variable.*optimizer.{name} ="):
            kopt.Adam(**{name: given})


def test_a_copy_is_a_new_optimizer(tmp_path):
    def copy(optimizer):
        return keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))

    source, target = model(kopt.Adam(1e-2)), model(copy(kopt.Adam(1e-5)))
    train(source.optimizer, source.weights, steps=range(3))
    with pytest.warns(UserWarning, match="another learning rate"):
        by_file(source, target, tmp_path)
    assert target.optimizer.get_config()["learning_rate"] == 1e-5
    with pytest.raises(ValueError, match="'bais' matches no variable"):
        copy(kopt.Adam(exclude_from_weight_decay=["bais"])).build(variables())


def test_load_weights_leaves_other_exclusions_as_they_were_given(tmp_path):
    source, target = (
        model(kopt.SGD(1, weight_decay=0.5, exclude_from_weight_decay=[x]))
        for x in ("matrix", "scalar")
    )
    source.optimizer.build(source.weights)
    by_file(source, target, tmp_path)
    target.optimizer.apply([ops.zeros(w.shape) for w in target.weights], target.weights)
    assert [w.name for w in target.weights if np.any(w.numpy() == START[w.name])] == ["scalar"]


@packing
@pytest.mark.parametrize("kind", [kopt.Adam, kopt.Prodigy, kopt.ScheduleFreeAdamW, kopt.Muon])
def test_more_small_variables_need_no_more_state_variables(kind):
    def count(biases):
        optimizer = kind()
        optimizer.build([keras.Variable(np.ones(n + 1), name="bias") for n in range(biases)])
        return len(optimizer.variables)

    assert count(3) == count(9)


@packing
@pytest.mark.parametrize(("declared", "count"), [(False, 3), (True, 1)])
def test_a_rule_is_packed_if_it_says_so(declared, count):
    class Own(kopt.Optimizer):
        elementwise, packable = True, declared

        def init(self, w, h):
            return kopt.rules.zeros(w, "m")

    optimizer = Own()
    optimizer.build([keras.Variable(np.ones(2)) for _ in range(3)])
    assert sum(v.name.endswith("_m") for v in optimizer.variables) == count
