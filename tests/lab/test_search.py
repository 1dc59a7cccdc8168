"""Naming optimizers, and choosing their settings."""

import math

import keras
import pytest
from kopt.experiments import KoptError, recipes, schedules, search
from kopt.experiments.contenders import line_up
from kopt.experiments.trials import edge
from support.lab import tiny

import kopt


def searched(optimizer, trials=12, best_rate=3e-3, users=None):
    (recipe,) = recipes.resolve([optimizer])
    defaults = recipes.settings_of(recipe.make({}))
    found = search.Search(search.space_of(recipe, defaults, trials, users or {}), trials, defaults)
    for _ in range(found.trials):
        point = found.propose()
        recipe.make(point)
        found.record(point, abs(math.log(point.get("learning_rate", 1) / best_rate)))
    return found


def test_equal_spaces_get_equal_points_and_keras_has_its_twins():
    assert searched("adam").points == searched("keras.Adam").points == searched("rmsprop").points
    assert searched("sgd", best_rate=0.1).points == searched("keras.sgd", best_rate=0.1).points
    assert len({x["learning_rate"] for x in searched("adam").points}) == 12


def test_larger_budgets_tune_more_but_never_what_was_given():
    assert set(searched("adam", 24).space) == {"learning_rate"}
    assert set(searched("adam", 25).space) == {"learning_rate", "beta_1", "beta_2", "weight_decay"}
    assert set(searched("adam(beta_2=0.99, weight_decay=0)", 25).space) == {
        "learning_rate",
        "beta_1",
    }
    assert set(searched("sgd", 25).space) == {"learning_rate", "weight_decay"}
    assert searched("adam(learning_rate=0.01)").points == searched(kopt.Adam(1e-3)).points == []


@pytest.mark.parametrize("name", recipes.GROUPS["all"])
def test_every_optimizer_accepts_its_whole_space(name):
    assert len(searched(name, 25).points) == 25


def test_users_give_their_own_space():
    found = searched(
        "adam(beta_1=(0.5, 0.6))", users={"learning_rate": (1e-3, 1e-2), "rho": (0.1, 0.2)}
    )
    assert all(
        0.5 <= x["beta_1"] <= 0.6 and 1e-3 <= x["learning_rate"] <= 1e-2 for x in found.points
    )
    assert all(
        type(x["warmup_steps"]) is int
        for x in searched("schedulefreesgd(warmup_steps=(0, 50))").points
    )


@pytest.mark.parametrize(
    ("best_rate", "flag"), [(0.2, None), (5e-5, None), (1e4, "high"), (1e-9, "low")]
)
def test_the_search_goes_beyond_an_edge_and_flags_it_if_it_stays(best_rate, flag):
    found = searched("adam", best_rate=best_rate)
    assert len(found.points) == 12
    assert not 1e-4 < found.best()["learning_rate"] < 0.1
    assert edge([x["learning_rate"] for x in found.points], found.scores) == flag


@pytest.mark.parametrize(
    ("given", "label"),
    [
        ("ADAM( beta_2 = .99 )", "adam(beta_2=0.99)"),
        ("schedule-free_AdamW", "schedulefreeadamw"),
        ("Keras.optimizers.rmsprop", "keras.RMSprop"),
        (
            "lookahead(sgd(momentum=0.5), sync_period=3)",
            "lookahead(sgd(momentum=0.5), sync_period=3)",
        ),
        (kopt.Lion, "lion"),
        (kopt.Adam(beta_1=0.5), "adam(beta_1=0.5)"),
        (keras.optimizers.SGD(0.1), "keras.SGD(learning_rate=0.1)"),
        (kopt.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9)), None),
    ],
)
def test_labels_and_code(given, label):
    (recipe,) = recipes.resolve([given])
    assert label in (None, recipe.label)
    pasted = eval(recipe.code({}), {"kopt": kopt, "keras": keras})
    assert recipes.settings_of(pasted) == recipes.settings_of(recipe.make({}))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("adm", "Did you mean adam"),
        ("adam(beta1=0.5)", "Did you mean .*beta_1"),
        ("adam(beta_1=2)", r"\[0, 1\)"),
        ("adam(beta_1=__import__('os').getpid())", "names and literals"),
        ("adam(0.1)", "Name the argument"),
        ("adam(", "Can't read"),
        ("adam(learning_rate=(1, 0.1))", "low < high"),
        ("nowhere.py:Mine", "no file nowhere.py"),
    ],
)
def test_a_wrong_optimizer_is_explained(given, message):
    with pytest.raises(KoptError, match=message):
        recipes.resolve([given])


def test_repeated_options_multiply():
    contenders = line_up(tiny(), ["sgd", "SGD", "adam"], ["32", "FULL"], ["constant", "cosine"], 2)
    assert [x.name for x in contenders][:4] == [
        "sgd",
        "sgd, cosine",
        "sgd, batch full",
        "sgd, batch full, cosine",
    ]
    assert len(contenders) == 8


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("exponential", {0: 1, 60: 0.1, 120: 0.01}),
        ("step", {39: 1, 40: 0.1, 119: 0.01}),
        ("cosine", {0: 1, 60: 0.5, 120: 0}),
        ("warmup-cosine", {0: 1 / 7, 6: 1, 63: 0.5, 120: 0}),
    ],
)
def test_schedules(name, rates):
    schedule = schedules.build(name, 2.0, 120)
    assert {t: float(schedule(t)) / 2 for t in rates} == pytest.approx(rates, abs=1e-6)
