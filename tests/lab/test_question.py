"""The user's question: their metric, their optimizer, their time, and their own `fit`."""

import time

import keras
import numpy as np
import pytest
from keras import layers
from kopt.experiments import KoptError, Problem, compare
from kopt.experiments.contenders.contender import as_compiled
from kopt.experiments.records import Trial
from kopt.experiments.training import metrics
from kopt.experiments.training.trainer import Trainer
from support.lab import QUICK, logged, regressor, tiny

import kopt

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 4)).astype("float32")
Y = X[:, :1] * X[:, 1:2] + RNG.normal(0, 0.3, (400, 1)).astype("float32")


@pytest.mark.slow
def test_the_recommendation_gives_its_score_in_the_users_own_fit(folder):
    def build():
        return regressor(optimizer=keras.optimizers.Adam(1e-3))

    problem = Problem(build, (X, Y), name="tiny", epochs=8)
    result = compare(problem, ["adam", "schedulefreeadamw"], trials=4, seeds=8, verbose=False)
    top = result.rows[0]
    assert "lowers your validation loss by" in result.verdict
    assert "against your Adam(0.001)." in result.verdict and "validation set" not in result.verdict
    assert result.current["verdict"] == "worse" and result.to_json()["current"]["tuned"] == {}
    schedules = dict(zip(result.leaderboard.contender, result.leaderboard.schedule, strict=True))
    assert schedules == {
        "adam": "warmup-cosine",
        "schedulefreeadamw": "constant",
        "your Adam(0.001)": "constant",
    }

    def fitted(code, seed, **options):
        keras.utils.set_random_seed(seed)
        model, (train, validation, *_) = build(), problem.splits(seed)
        optimizer = eval(code, {"kopt": kopt}) if code else result.best_optimizer()
        model.compile(optimizer, "mse")
        options = {"epochs": 8, "validation_data": validation.data, "verbose": 0} | options
        return model.fit(*train.data, **options).history

    for code, seed in ((None, 101), (top["code"], 102)):
        assert top["score_low"] < fitted(code, seed)["val_loss"][-1] < top["score_high"]
    # With twice the epochs and half the batch, it must still be moving in the last but one.
    (adam,) = (row for row in result.rows if row["contender"] == "adam")
    longer = fitted(adam["code"], 103, epochs=16, batch_size=16)["val_loss"]
    assert longer[-3] != longer[-2] and longer[-1] < adam["score_high"]


def excluding():
    optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.1, 5), 3.0)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def several():
    routes = keras.optimizers.OptimizerMap(kopt.Muon(0.1), {".*bias": keras.optimizers.SGD(0.1)})
    return keras.optimizers.MultiOptimizer(routes)


@pytest.mark.parametrize(
    ("optimizer", "label"),
    [
        (lambda: "rmsprop", "your RMSprop(0.001)"),
        (excluding, "your AdamW"),
        (lambda: kopt.Lookahead(kopt.SGD(kopt.schedules.Linear(0.1))), "your Lookahead"),
        (lambda: keras.optimizers.SGD(lambda: 0.1), "your SGD"),
        (several, "your MultiOptimizer"),
    ],
)
@pytest.mark.slow
def test_the_users_optimizer_runs_untouched(optimizer, label):
    problem = tiny(lambda: regressor(optimizer=optimizer()), batch_size=100)
    trainer, (train, validation, *_) = Trainer(problem), problem.splits(1)
    contender = as_compiled(problem, trainer.current, 3)
    assert contender.name.startswith(label)
    keras.utils.set_random_seed(1)
    history = problem.build_model().fit(*train.data, 100, 3, 0, validation_data=validation.data)
    for _ in range(2):
        result = trainer.run(contender, Trial("race", 1, {}))
        assert result.error is None, result.error
        assert result.curves["val_loss"][1:] == pytest.approx(history.history["val_loss"], rel=1e-4)


def test_keras_unasked_default_is_not_theirs():
    assert Trainer(tiny()).current is None


def spread(y_true, y_pred):
    return keras.ops.std(y_pred)


def classifier():
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, "tanh"), layers.Dense(1, "sigmoid")]
    )
    tracked = [keras.metrics.AUC(), keras.metrics.AUC(curve="PR"), "accuracy", "mse", spread]
    model.compile(loss="binary_crossentropy", metrics=tracked)
    return model


@pytest.mark.slow
def test_metrics_keep_their_names_and_have_their_directions():
    for _ in range(2):
        found = Trainer(Problem(classifier, (X, Y > 0))).metrics
        directions = {"accuracy": True, "auc": True, "auc_1": True, "mse": False, "spread": None}
        assert {x.name: x.maximize for x in found} == directions
    assert metrics.objective("VAL_AUC", found) == metrics.objective("auc:max", found)
    assert not metrics.objective("spread:min", found).maximize
    with pytest.raises(KoptError, match="spread:max or spread:min"):
        metrics.objective("spread", found)


@pytest.mark.slow
def test_a_metric_decides_and_a_given_validation_set_is_named(folder):
    problem = Problem(classifier, (X[:300], Y[:300] > 0), (X[300:], Y[300:] > 0), name="tiny")
    result = compare(problem, ["adam", "sgd"], metric="auc", **QUICK)
    means = {}
    for run in logged(condition="params.seed != '0'"):
        setting = run.data.params["contender"], run.data.tags["kopt.tuned"]
        means[setting] = means.get(setting, 0) + run.data.metrics["val_auc"] / 2
    assert result.rows[0]["score"] == pytest.approx(max(means.values()))
    assert "highest validation auc" in result.verdict and "one validation set" in result.verdict


@pytest.mark.slow
def test_a_budget_cuts_a_study_short_and_the_same_call_carries_on(folder, monkeypatch):
    # A clock that ticks once for each trial, so that no test depends on the machine's speed.
    now, run = [0.0], Trainer.run

    def ticking(*arguments, **options):
        result = run(*arguments, **options)
        now[0] += 1
        return result

    monkeypatch.setattr(Trainer, "run", ticking)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    options = QUICK | {"seeds": 4}
    cut = compare(tiny(), ["sgd", "adam"], budget="25s", **options)
    # Nearly four seconds are kept back for the report and for saving.
    assert now[0] == 22 and not cut.finished and len(cut.rows) == 2
    assert cut.verdict.startswith("Unfinished") and "unfinished" in cut.report.read_text()
    assert compare(tiny(), ["sgd", "adam"], budget="1h", **options).finished
    assert len(logged()) == now[0]
