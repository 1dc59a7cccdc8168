"""Constructors, attributes and weight-decay exclusions."""

import inspect

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.catalogue import NAMES

import kopt

TWINS = [name for name in NAMES if hasattr(keras.optimizers, name)]


@pytest.mark.parametrize("name", TWINS)
def test_a_twin_takes_all_of_keras_arguments(name):
    theirs = inspect.signature(getattr(keras.optimizers, name).__init__).parameters
    defaults = {k: p.default for k, p in theirs.items() if p.default is not p.empty}
    ours = getattr(kopt, name)(**defaults)
    assert all(
        getattr(ours, k) == x for k, x in defaults.items() if x is not None and k != "learning_rate"
    )
    leading = (
        list(defaults)[: list(defaults).index("weight_decay") or None]
        if name != "AdamW"
        else list(defaults)[:6]
    )
    assert list(inspect.signature(type(ours)).parameters)[: len(leading)] == leading


@pytest.mark.parametrize(
    ("given", "shown"), [(1, 1.0), (np.float32(0.1), 0.1), (0.01, 0.01), (np.array(0.5), 0.5)]
)
def test_numbers_are_numbers_and_come_back_as_typed(given, shown):
    config = kopt.Adam(given, weight_decay=given).get_config()
    assert (config["learning_rate"], config["weight_decay"]) == (shown, shown)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("learning_rate", -1, r"\[0, inf\)"),
        ("learning_rate", float("nan"), r"\[0, inf\)"),
        ("learning_rate", "0.1", "a number"),
        ("beta_1", 1, r"\[0, 1\)"),
        ("epsilon", -1e-8, r"\[0, inf\)"),
        ("weight_decay", -1, r"\[0, inf\)"),
        ("clipnorm", -1, r"\(0, inf\)"),
        ("gradient_accumulation_steps", 2.5, "an integer"),
        ("amsgrad", "no", "True or False"),
        ("exclude_from_weight_decay", ["("], "regular expressions"),
    ],
)
def test_nonsense_is_refused_with_name_range_and_value(name, value, expected):
    message = f"`{name}` must be .*{expected}.* Received: {name}="
    with pytest.raises(ValueError, match=message):
        kopt.Adam(**{name: value})
    with pytest.raises(ValueError, match=message):
        setattr(kopt.Adam(), name, value)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"Did you mean .*beta_1"):
        kopt.Adam(beta1=0.5)
    with pytest.raises(ValueError, match="Only one kind of clipping"):
        kopt.Adam(clipnorm=1, clipvalue=1)
    with pytest.raises(TypeError, match="wraps a kopt optimizer"):
        kopt.Lookahead(keras.optimizers.Adam())
    with pytest.raises(ValueError, match=r"has shape \(2,\), but its gradient has \(1,\)"):
        kopt.SGD().apply([ops.ones(1)], [keras.Variable([1.0, 2.0])])
    with pytest.raises(TypeError, match="override `rule`"):
        type("Mine", (kopt.Adam,), {"update_step": lambda *_: None})
    with pytest.raises(TypeError, match="Every optimizer has a `rate`"):
        type("Mine", (kopt.Optimizer,), {"rate": kopt.number(0.1)})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("momentum", 0.9),
        ("nesterov", True),
        ("use_ema", True),
        ("clipnorm", 1),
        ("learning_rate", lambda: 0.1),
    ],
)
def test_a_change_that_a_compiled_step_would_ignore_is_refused(name, value):
    optimizer = kopt.SGD()
    optimizer.apply([ops.ones(())], [keras.Variable(1.0)])
    with pytest.raises(ValueError, match=f"`{name}` can't"):
        setattr(optimizer, name, value)


def test_clipping_and_schedules_can_start_on_a_loaded_optimizer_and_clipping_can_end():
    optimizer, w = kopt.SGD(), keras.Variable(0.0)
    optimizer.build([w])
    optimizer.clipvalue, optimizer.learning_rate = 1, lambda: 2.0
    optimizer.apply([ops.ones(()) * 5], [w])
    optimizer.clipvalue = None
    optimizer.apply([ops.ones(()) * 5], [w])
    assert w.numpy() == -12


def test_a_changed_loss_scale_scales_and_unscales_alike():
    optimizer, w = kopt.SGD(1, loss_scale_factor=8), keras.Variable(0.0)
    optimizer.build([w])
    optimizer.loss_scale_factor = 32
    scaled = optimizer.scale_loss(ops.ones(()))
    optimizer.apply([scaled], [w])
    assert (float(scaled), w.numpy()) == (32, -1)


def test_lookahead_and_its_inner_optimizer_share_their_settings():
    inner = kopt.Adam()
    outer = kopt.Lookahead(inner, weight_decay=0.5)
    outer.beta_1, inner.learning_rate = 0.5, 0.25
    copy = kopt.Lookahead.from_config(outer.get_config())
    assert (inner.beta_1, copy.beta_1, copy.weight_decay, copy.learning_rate.numpy()) == (
        0.5,
        0.5,
        0.5,
        0.25,
    )
    with pytest.raises(ValueError, match="nothing wraps yet"):
        kopt.Lookahead(inner)


def test_a_schedule_reaches_a_wrapper_through_its_inner_optimizer():
    outer, w = kopt.Lookahead(kopt.SGD(0.1)), keras.Variable(0.0)
    outer.optimizer.learning_rate = lambda: 2.0
    outer.apply([ops.ones(())], [w])
    assert w.numpy() == -2


def test_kopts_loss_scale_wrapper_passes_hyperparameters_on():
    wrapper = kopt.LossScaleOptimizer(kopt.Adam(weight_decay=0.5))
    assert wrapper.weight_decay == 0.5
    wrapper.beta_1, wrapper.weight_decay = 0.1, 0.25
    assert (wrapper.inner_optimizer.beta_1, wrapper.inner_optimizer.weight_decay) == (0.1, 0.25)
    assert wrapper.beta_1 == 0.1


def named_model():
    inputs = keras.Input((2, 2))
    x = layers.MultiHeadAttention(1, 2, use_bias=False, name="multi_head")(inputs, inputs)
    x = layers.LayerNormalization(center=False, name="final_norm")(x)
    return keras.Model(inputs, layers.Dense(1, name="head")(x))


def spared(optimizer, weights):
    for w in weights:
        w.assign(ops.ones(w.shape))
    optimizer.apply([ops.zeros(w.shape) for w in weights], weights)
    return [w.path for w in weights if np.all(w.numpy() == 1)]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["head"], ["head/kernel", "head/bias"]),
        (["bias", "^gam"], ["final_norm/gamma", "head/bias"]),
        (".*norm", ["final_norm/gamma"]),
        (["multi_head/query"], ["multi_head/query/kernel"]),
    ],
)
def test_exclusions_find_what_users_name(patterns, expected):
    by_method = kopt.SGD(weight_decay=1)
    by_method.exclude_from_weight_decay(var_names=patterns)
    for optimizer in (by_method, kopt.SGD(weight_decay=1, exclude_from_weight_decay=patterns)):
        assert spared(optimizer, named_model().weights) == expected


@pytest.mark.parametrize("has_input", [False, True])
@pytest.mark.parametrize("is_built", [False, True])
def test_excluded_variables_of_nested_models_survive_saving(has_input, is_built, tmp_path):
    parts = [keras.Input((2,))] * has_input + [layers.Dense(2), keras.Sequential([layers.Dense(2)])]
    model, optimizer = keras.Sequential(parts), kopt.SGD(weight_decay=1)
    model(np.ones((1, 2)))
    optimizer.exclude_from_weight_decay(model.weights[1:3])
    model.compile(optimizer, "mse")
    if is_built:
        optimizer.build(model.weights)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert spared(loaded.optimizer, loaded.weights) == [w.path for w in loaded.weights[1:3]]


def test_a_wrapped_optimizers_exclusions_hold():
    inner, weights = kopt.SGD(weight_decay=1), named_model().weights
    inner.exclude_from_weight_decay(weights[-1:])
    assert spared(kopt.Lookahead(inner), weights) == ["head/bias"]


def test_excluded_variables_survive_saving_and_freezing(tmp_path):
    model, optimizer = named_model(), kopt.SGD(weight_decay=1)
    optimizer.exclude_from_weight_decay([model.weights[1], model.weights[-1]], ["final_norm"])
    model.compile(optimizer, "mse")
    optimizer.build(model.weights)
    model.get_layer("final_norm").trainable = False
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert spared(loaded.optimizer, loaded.trainable_weights) == [
        "multi_head/key/kernel",
        "head/bias",
    ]
