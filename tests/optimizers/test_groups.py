"""Groups, `layer_decay` and `summary`, with known values. The contract has them for every rule."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import record, trajectories
from support.catalogue import tensorflow_only

import kopt
from kopt import Group
from kopt.testing import harness


def network():
    backbone = keras.Sequential(
        [keras.Input((3,)), layers.Dense(3, name="a"), layers.Dense(3, name="b")], name="backbone"
    )
    return keras.Sequential([keras.Input((3,)), backbone, layers.Dense(2, name="head")], name="net")


def moves(optimizer, model, step=None):
    """How far a gradient of ones takes each variable."""
    optimizer.bind(model)
    weights = model.trainable_variables
    before = [w.numpy().copy() for w in weights]
    (step or harness.stepper(optimizer, weights, "eager"))([ops.ones(w.shape) for w in weights])
    return [round(float(np.mean(x - w.numpy())), 5) for x, w in zip(before, weights, strict=True)]


def test_the_last_group_that_gives_a_setting_wins():
    groups = [Group("backbone", rate_scale=0.1, clipvalue=0.5), Group("bias", rate_scale=2)]
    assert moves(kopt.SGD(1.0, groups=groups), network()) == [0.05, 1, 0.05, 1, 1, 2]


def test_global_clipnorm_spans_all_groups():
    optimizer = kopt.SGD(32**0.5, global_clipnorm=1, groups=[Group("head", rate_scale=3)])
    assert moves(optimizer, network()) == [1, 1, 1, 1, 3, 3]


def test_a_group_changes_without_compiling_and_refuses_what_would_need_that():
    model, group = network(), Group("head", rate_scale=0.5)
    optimizer = kopt.SGD(1.0, groups=[group])
    optimizer.bind(model)
    step = harness.stepper(optimizer, model.trainable_variables, "graph")
    assert moves(optimizer, model, step)[-3:] == [1, 0.5, 0.5]
    group.rate_scale, optimizer.learning_rate = 3, 0.1
    assert moves(optimizer, model, step)[-3:] == [0.1, 0.3, 0.3]
    for name, value in (("momentum", 0.9), ("rate_scale", -1), ("clipnorm", 1)):
        with pytest.raises(ValueError, match=name):
            setattr(group, name, value)
    assert group.settings == {"rate_scale": 3} and moves(optimizer, model, step)[-1] == 0.3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kopt.Adam(groups=[Group("a", learning_rate=1)]), "takes `rate_scale`"),
        (lambda: kopt.Adam(groups=[Group("a", rate_scal=1)]), "Did you mean rate_scale"),
        (lambda: kopt.Adam(groups=[Group("a", beta_1=2)]), "`beta_1` must be"),
        (lambda: kopt.Adam(groups=[Group("a", amsgrad=True)]), "can't have its own `amsgrad`"),
        (lambda: kopt.Adam(groups=[Group("a", global_clipnorm=1)]), "can't have its own"),
        (lambda: kopt.Prodigy(groups=[Group("a", d_coef=2)]), "can't have its own"),
        (lambda: kopt.Adam(groups=["backbone"]), "a list of `kopt.Group`"),
        (lambda: Group(role="bias"), "`role` must be one of"),
        (
            lambda: kopt.Adam(groups=[Group(role="output")]).build(network().weights),
            r"bind\(model\)",
        ),
        (lambda: Group([], rate_scale=1), "needs one or more names"),
        (lambda: moves(kopt.Adam(groups=[Group("bakbone")]), network()), "matches no variable"),
        (lambda: moves(kopt.Yogi(groups=[Group("head", beta_2=0)]), network()), "at least 0.01"),
        (lambda: kopt.Adam(layer_decay=0.9).build(harness.variables()), r"bind\(model\)"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_groups_and_depths_are_saved_as_they_stand(tmp_path):
    model, groups = network(), [Group("head", rate_scale=2, sync_period=9)]
    model.compile(kopt.Lookahead(kopt.SGD(1.0, layer_decay=0.5), groups=groups), "mse")
    moves(model.optimizer, model)
    groups[0].rate_scale = 3
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert moves(loaded.optimizer, loaded) == [0.25, 0.25, 0.5, 0.5, 3, 3]
    assert repr(pickle.loads(pickle.dumps(groups))) == repr(list(loaded.optimizer.groups))


def test_a_rate_callback_acts_on_every_group():
    model = network()
    model.compile(kopt.SGD(0.1, groups=[Group("backbone", rate_scale=0.1)]), "mse")
    halve = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
    model.fit(np.ones((2, 3)), np.ones((2, 2)), callbacks=[halve], verbose=0)
    assert moves(model.optimizer, model)[-3:] == [0.005, 0.05, 0.05]


@tensorflow_only
@pytest.mark.parametrize("settings", [{"momentum": 0.5}, {"weight_decay": 0.5}, {"clipvalue": 1.5}])
def test_a_groups_setting_holds_for_sparse_gradients(settings):
    import tensorflow as tf

    def run(as_dense):
        table = keras.Variable(np.ones((3, 2), "float32"), name="table")
        optimizer = kopt.SGD(0.1, groups=[Group("table", **settings)])
        for row in (0, 1):
            g = tf.IndexedSlices(tf.ones((2, 2)), tf.constant([row, row]), tf.constant([3, 2]))
            optimizer.apply([tf.convert_to_tensor(g) if as_dense else g], [table])
        return table.numpy()

    np.testing.assert_allclose(run(False), run(True), rtol=1e-6)


def test_prodigy_shares_one_estimate_among_groups_as_its_authors_do():
    groups = [Group([1], weight_decay=0.3, epsilon=0.1), Group([2], rate_scale=0)]
    path = trajectories.follow_keras(kopt.Prodigy(d0=0.01, groups=groups), shapes=record.WIDE)
    trajectories.assert_follows(path, np.load(trajectories.RECORDED)["prodigy-groups"], 1e-4)


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        (Group(role="vector", rate_scale=2), [1, 1, 2, 2, 2, 1, 2]),
        (Group(role="embedding", rate_scale=2), [2, 1, 1, 1, 1, 1, 1]),
        (Group(role="hidden", rate_scale=2), [1, 2, 1, 1, 1, 1, 1]),
        (Group(role="output", rate_scale=2), [1, 1, 1, 1, 1, 2, 1]),
        (Group("norm", role="vector", rate_scale=2), [1, 1, 1, 2, 2, 1, 1]),
    ],
    ids=repr,
)
def test_a_group_selects_by_role_and_is_saved_so(group, expected, tmp_path):
    parts = [layers.Embedding(5, 3), layers.Dense(3), layers.LayerNormalization(name="norm")]
    model = keras.Sequential([keras.Input((2,), dtype="int32"), *parts, layers.Dense(1)])
    model.compile(kopt.SGD(1.0, groups=[eval(repr(group))]), "mse")
    model.save(tmp_path / "model.keras")
    for each in (model, keras.models.load_model(tmp_path / "model.keras")):
        assert moves(each.optimizer, each) == expected


def test_a_group_gives_muons_vectors_their_decay_unless_it_names_both():
    def after(**settings):
        bias, groups = (
            keras.Variable(np.ones(2, "float32"), name="bias"),
            [Group("bias", **settings)],
        )
        optimizer = kopt.Muon(1.0, weight_decay=0.1, adam_weight_decay=0.1, groups=groups)
        optimizer.apply([ops.zeros(2)], [bias])
        return bias.numpy()[0]

    found = after(), after(weight_decay=0), after(weight_decay=0, adam_weight_decay=0.5)
    assert found == pytest.approx((0.9, 1, 0.5))


@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_train_batch_end"])
def test_a_batch_callback_changes_the_next_step(hook):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, None, False, "zeros")])
    group = Group("kernel", rate_scale=1)
    model.compile(kopt.SGD(1.0, groups=[group]), lambda _, output: output)
    change = {hook: lambda batch, logs: setattr(group, "rate_scale", 10**batch)}
    hooks = [keras.callbacks.LambdaCallback(**change)]
    model.fit(np.ones((3, 1)), np.ones((3, 1)), batch_size=1, callbacks=hooks, verbose=0)
    assert model.get_weights()[0].item() == (-111 if hook.endswith("begin") else -12)


def test_summary_shows_what_is_applied_and_builds_nothing():
    inputs = keras.Input((128,))
    model = keras.Model(inputs, layers.Dense(2, name="head")(layers.Dense(64, name="wide")(inputs)))
    groups = [Group("wide", rate_scale=0.1, weight_decay=0.2)]
    optimizer = kopt.Muon(0.01, adam_lr_ratio=2, groups=groups, layer_decay=0.5, state_dtype="int8")
    model.compile(optimizer, "mse")
    texts = []
    optimizer.summary(print_fn=texts.append)
    assert not optimizer.built
    optimizer.build(model.trainable_variables)
    optimizer.summary(print_fn=texts.append)
    assert texts[0] == texts[1] and [" ".join(x.split()) for x in texts[0].splitlines()] == [
        "Variable Shape Rule Rate Decay State",
        "wide/kernel 128x64 Muon 128x64 0.0005 0.2 8.45 kB int8",
        "wide/bias 64 AdamW 0.001 0.2 512 B float32",
        "head/kernel 64x2 AdamW 0.02 0 1.02 kB float32",
        "head/bias 2 AdamW 0.02 0 16 B float32",
        "The state takes 10 kB in all.",
    ]


@pytest.mark.parametrize("name", ["Adan", "Muon", "Prodigy"])
def test_cautious_leaves_weight_decay_alone(name):
    def after(cautious):
        w = keras.Variable(np.ones((2, 2), "float32"))
        settings = {"d0": 1.0} if name == "Prodigy" else {}
        optimizer = getattr(kopt, name)(0.1, weight_decay=1, cautious=cautious, **settings)
        optimizer.apply([ops.zeros((2, 2))], [w])
        return w.numpy()

    assert np.all(after(True) == after(False)) and np.all(after(True) < 0.95)
