"""A trial is reused only if it is proven to be the same. These run on every backend."""

import shutil
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pytest
from keras import callbacks, layers
from kopt.experiments import Problem
from kopt.experiments.api import loading
from kopt.experiments.contenders.contender import line_up
from kopt.experiments.records import Trial
from kopt.experiments.training import fingerprints
from kopt.experiments.training.trainer import Trainer
from support.lab import BACKEND, COMPILED, ROOT, X, Y, regressor, run_trial, tiny

import kopt

SLOPE = 1.0


class Scales(layers.Layer):
    def call(self, x):
        return x * SLOPE


class Twice(keras.Sequential):
    def train_step(self, *arguments):
        first = super().train_step(*arguments)
        return super().train_step(*((first[1], arguments[1]) if BACKEND == "jax" else arguments))


def wired(skip):
    inputs = keras.Input((4,))
    first = layers.Dense(4, "tanh")(inputs)
    second = layers.Dense(4, "tanh")(first)
    model = keras.Model(inputs, layers.Dense(1)(second + (first if skip else inputs)))
    model.compile(loss="mse")
    return model


def drawn_from(generator):
    model = regressor(layers.Dense(8))
    model.layers[1].kernel.assign(generator().normal(size=(8, 8)))
    return model


def stepping(kind):
    model = kind([keras.Input((4,)), layers.Dense(1)])
    model.compile(loss="mse")
    return model


def custom():
    return regressor(Scales(), layers.Dropout(0.1), metrics=[keras.metrics.MeanAbsoluteError()])


def identity(build=regressor, train=(X, Y), runner=COMPILED, epochs=3, **options):
    if runner == "fit":
        options.setdefault("callbacks", lambda: [callbacks.Callback()])
    return fingerprints.of_problem(Trainer(Problem(build, train, epochs=epochs, **options)))


def assert_never_confused(identities):
    """Those that are proven, and would be reused, all differ."""
    proven = [x.digest for x in identities if not x.unproven]
    assert len(set(proven)) == len(proven)


def with_role(kind):
    model = regressor(layers.Dense(8))
    kopt.set_role(model.layers[1].kernel, kind)
    return model


def edited(change):
    model = regressor(layers.Dense(8), layers.Dropout(0.1))
    change(model)
    return model


@pytest.mark.parametrize("runner", dict.fromkeys([COMPILED, "fit"]))
@pytest.mark.slow
def test_all_that_decides_a_result_changes_the_problems_fingerprint(runner, monkeypatch):
    other = X.copy()
    other[7, 1] += 1e-3
    of_libraries = [
        regressor,
        lambda: regressor(loss="huber"),
        lambda: regressor(loss=keras.losses.Huber(0.5)),
        lambda: regressor(loss=keras.losses.Huber(0.6)),
        lambda: regressor(metrics=[keras.metrics.MeanAbsoluteError("error")]),
        lambda: regressor(metrics=[keras.metrics.MeanAbsoluteError("miss")]),
        lambda: regressor(layers.Dense(8)),
        lambda: regressor(layers.Dense(8, name="head_1")),
        lambda: regressor(layers.Dense(8, name="head_2")),
        lambda: regressor(layers.Dense(8, trainable=False)),
        lambda: regressor(layers.Dense(8, kernel_constraint="non_neg")),
        lambda: with_role("hidden"),
        lambda: with_role("embedding"),
        lambda: edited(lambda model: None),
        lambda: edited(lambda model: setattr(model.layers[2], "rate", 0.2)),
        lambda: edited(lambda model: setattr(model.layers[1].bias, "trainable", False)),
        lambda: drawn_from(lambda: np.random),
        lambda: drawn_from(lambda: np.random.RandomState(0)),
        lambda: stepping(keras.Sequential),
        lambda: wired(skip=True),
        lambda: wired(skip=False),
    ]
    found = [identity(build, runner=runner) for build in of_libraries]
    assert identity(of_libraries[-1], runner=runner) == found[-1]
    found.append(identity(train=(other, Y), runner=runner))
    assert [x.unproven for x in found if x.unproven] == []

    own = [identity(x, runner=runner) for x in (lambda: stepping(Twice), custom)]
    assert identity(custom, runner=runner) == own[-1]
    monkeypatch.setitem(globals(), "SLOPE", 2.0)
    own.append(identity(custom, runner=runner))
    names = ["Twice", "Scales", "Scales"] if runner == "fit" else [None] * 3
    assert [x.unproven for x in own] == names
    assert_never_confused(found + own)


def test_so_do_callbacks_class_weights_and_keras_settings():
    options = [
        {},
        {"callbacks": lambda: [callbacks.EarlyStopping(patience=1)]},
        {"callbacks": lambda: [callbacks.EarlyStopping(patience=2)]},
        {"class_weight": {0: 2}},
    ]
    found = [identity(**x) for x in options]
    keras.config.set_epsilon(1e-3)
    try:
        found.append(identity())
    finally:
        keras.config.set_epsilon(1e-7)
    assert len({x.digest for x in found}) == len(found) and not any(x.unproven for x in found)


@pytest.mark.slow
def test_the_numbers_that_keras_gives_to_names_do_not_count():
    def build():
        inputs = keras.Input((4,))
        steps = layers.Reshape((2, 2))(inputs)
        steps = steps + layers.MultiHeadAttention(1, 2)(steps, steps)
        model = keras.Model(inputs, layers.Bidirectional(layers.GRU(1), "sum")(2 * steps))
        model.compile(loss="mse", metrics=[keras.metrics.R2Score()])
        return model

    first, again = (identity(build, runner="fit") for _ in range(2))
    assert first == again and first.unproven is None


def test_a_tables_target_counts_in_its_own_units():
    def of_table(factor):
        frame = pd.DataFrame(X).assign(y=factor * Y[:, 0])
        return fingerprints.of_problem(Trainer(loading.load(frame, target="y")))

    # A power of two leaves the standardized target exactly as it was.
    plain, scaled = of_table(1), of_table(1024)
    assert plain.digest != scaled.digest and plain.unproven is None


class Lowest(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(y_pred)

    def reset_state(self):
        self.total.assign(SLOPE)
        self.count.assign(0)


@pytest.mark.slow
def test_a_metrics_reset_counts(monkeypatch):
    before = identity(lambda: regressor(metrics=[Lowest()]))
    monkeypatch.setitem(globals(), "SLOPE", 2.0)
    assert_never_confused([before, identity(lambda: regressor(metrics=[Lowest()]))])
    assert before.unproven == ("Lowest" if COMPILED == "fit" else None)


def gelu(x):
    return x * SLOPE


class Quiet(callbacks.Callback):
    pass


def patched(model):
    model.layers[1].call = lambda x, training=None: SLOPE * x


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Quiet", {"callbacks": lambda: [Quiet()]}),
        ("gelu", {"callbacks": lambda: [callbacks.LearningRateScheduler(gelu)]}),
        ("gelu", {"callbacks": lambda: [callbacks.LambdaCallback(on_train_end=gelu)]}),
        ("gelu", {"build": lambda: regressor(layers.Dense(8, gelu))}),
        ("gelu", {"build": lambda: regressor(layers.Lambda(gelu))}),
        ("<lambda>", {"build": lambda: regressor(loss=lambda y, z: SLOPE * (y - z) ** 2)}),
        ("<lambda>", {"build": lambda: edited(patched)}),
    ],
)
def test_the_users_python_that_runs_untraced_is_named(name, options):
    assert identity(runner="fit", **options).unproven == name


def test_what_follows_no_seed_is_unproven_and_can_still_be_resumed():
    def noisy():
        return Batches(np.inf, np.random.default_rng())

    for options, words in (
        ({"build": lambda: drawn_from(np.random.default_rng)}, "first weights"),
        ({"train": noisy, "validation": (X, Y)}, "a stream"),
    ):
        first, again = identity(**options), identity(**options)
        assert first == again and words in first.unproven


@pytest.mark.skipif(BACKEND != "tensorflow", reason="Only TensorFlow's models take strings")
@pytest.mark.slow
def test_an_adapted_vocabulary_counts():
    def build(words):
        text = layers.TextVectorization(5, output_mode="count", pad_to_max_tokens=True)
        text.adapt(words)
        model = keras.Sequential([keras.Input((), dtype="string"), text, layers.Dense(1)])
        model.compile(loss="mse")
        return model

    data = ["a b", "b c"] * 50, Y
    found = [identity(lambda x=x: build([x]), data) for x in ("a a b", "a b b", "a b b")]
    assert found[0] != found[1] == found[2] and found[0].unproven is None


class Batches(keras.utils.PyDataset):
    def __init__(self, shuffles_from, rng=None):
        super().__init__()
        self.shuffles_from, self.epoch = shuffles_from, 0
        self.order = rng.permutation(100) if rng else np.arange(100)

    def __len__(self):
        return 2

    def __getitem__(self, i):
        return X[self.order[i::2]], Y[self.order[i::2]]

    def on_epoch_end(self):
        self.epoch += 1
        if self.epoch >= self.shuffles_from:
            np.random.shuffle(self.order)


def test_every_epoch_of_a_stream_counts():
    prints = [identity(train=lambda x=x: Batches(x), validation=(X, Y)) for x in (1, 2, 3, 3)]
    assert len(set(prints)) == 3


@pytest.mark.slow
def test_another_process_finds_the_same_until_kopts_source_changes(tmp_path):
    code = """
import sys, keras
from kopt.experiments import problems
from kopt.experiments.contenders.contender import line_up
from kopt.experiments.training import fingerprints
from kopt.experiments.training.trainer import Trainer

for _ in range(int(sys.argv[1])):
    keras.layers.Dense(1), keras.metrics.AUC(), keras.optimizers.Adam(), keras.Input((1,))
trainer = Trainer(problems.load("breast-cancer"))
contenders = line_up(trainer.problem, ["keras.Adam", "lookahead"], None, None, 2)
print(fingerprints.of_problem(trainer))
print([fingerprints.of_contender(trainer, x) for x in contenders])
"""
    shutil.copytree(ROOT / "kopt", tmp_path / "kopt")
    shutil.copytree(ROOT / "experiments", tmp_path / "kopt" / "experiments")

    def printed(earlier_layers):
        command = [sys.executable, "-c", code, str(earlier_layers)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout

    first = printed(0)
    assert printed(3) == first and first.count(b"unproven=None") == 3
    rule = tmp_path / "kopt" / "algorithms" / "lion.py"
    rule.write_text(rule.read_text() + "\nCHANGED = True\n")
    assert printed(0) != first


class Damped(kopt.Optimizer):
    def rule(self, g, w, state, h):
        return h.learning_rate * SLOPE * g, state


class KerasDamped(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient * SLOPE, variable, learning_rate)


def sloped(learning_rate):
    return kopt.SGD(learning_rate, weight_decay=SLOPE)


@pytest.mark.parametrize("optimizer", [Damped, KerasDamped, sloped, kopt.SGD(lambda: SLOPE / 9)])
@pytest.mark.slow
def test_an_optimizer_of_the_users_is_proven_by_its_config_or_its_trace(optimizer, monkeypatch):
    def current():
        trainer = Trainer(tiny())
        (contender,) = line_up(trainer.problem, optimizer, None, None, 2)
        found = fingerprints.of_contender(trainer, contender)
        run_trial(trainer, optimizer, schedule=None, epochs=1)
        return found

    before = current()
    assert current() == before
    assert (before.unproven is None) == (COMPILED != "fit" or optimizer is sloped)
    monkeypatch.setitem(globals(), "SLOPE", 2.0)
    assert_never_confused([before, current()])


def test_a_function_is_evaluated_at_each_rate(monkeypatch):
    def capped(learning_rate):
        return kopt.SGD(min(learning_rate, SLOPE))

    def keys():
        (contender,) = line_up(tiny(), capped, None, None, 2)
        trials = [Trial("tune", 0, {"learning_rate": x}) for x in (0.1, 1.5)]
        return [fingerprints.of_trial(contender, x) for x in trials]

    before = keys()
    monkeypatch.setitem(globals(), "SLOPE", 2.0)
    assert [a == b for a, b in zip(before, keys(), strict=True)] == [True, False]


@pytest.mark.parametrize("callback", [callbacks.Callback, Quiet])
def test_plain_training_leaves_a_model_of_library_parts_fit_for_the_next_trial(callback):
    def build():
        parts = layers.BatchNormalization(), layers.Dropout(0.1)
        return regressor(*parts, metrics=[keras.metrics.MeanAbsoluteError()])

    trainer = Trainer(tiny(build, callbacks=lambda: [callback()]))
    run_trial(trainer, "schedulefreeadamw")
    assert not trainer.runner.needs_new_model()
