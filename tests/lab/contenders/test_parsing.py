"""Naming optimizers, and lining them up."""

import re

import keras
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kopt.experiments import KoptError
from kopt.experiments.api import planning
from kopt.experiments.contenders import parsing, registry, schedules
from kopt.experiments.contenders.contender import line_up
from kopt.experiments.contenders.specs import settings_of
from support.lab import tiny

import kopt


def space(optimizer, trials=12, **users):
    (contender,) = line_up(tiny(), optimizer, None, "constant", 1)
    question = planning.Question(optimizer, None, None, trials=trials, space=users)
    return planning.sampler_for(contender, question).space


def test_keras_has_its_twins_ranges_and_what_was_given_is_not_tuned():
    assert space("adam") == space("keras.Adam") != space("sgd") == space("keras.sgd")
    assert set(space("adam(beta_2=0.99, weight_decay=0)", 25)) == {"learning_rate", "beta_1"}
    assert space("adam(learning_rate=0.01)") == space(kopt.Adam(1e-3)) == {}
    assert space(keras.optimizers.Adam(learning_rate=1e-3)) == {}
    assert space("adam(beta_1=(0.5, 0.6))", beta_1=(0.1, 0.2))["beta_1"] == (0.5, 0.6)


@pytest.mark.parametrize("name", registry.GROUPS["all"])
def test_every_optimizer_accepts_both_ends_of_its_space(name):
    assert {"learning_rate", "weight_decay"} <= space(name, 25).keys()


ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "learning_rate": st.floats(1e-9, 10),
        "weight_decay": st.none() | st.floats(0, 1),
        "use_ema": st.booleans(),
        "gradient_accumulation_steps": st.integers(2, 99),
        "exclude_from_weight_decay": st.lists(st.text("ab_/ ,'\"=.py:", min_size=1), max_size=2),
    },
)


@given(st.sampled_from(sorted(registry.BUILT_IN)), ARGUMENTS, st.booleans())
def test_a_call_its_label_and_its_code_make_the_same_optimizer(name, arguments, shout):
    text = ", ".join(f"{key} = {x!r}" for key, x in arguments.items())
    (spec,) = parsing.resolve([f" {name.upper() if shout else name}({text})"])
    assert parsing.resolve([spec.label]) == [spec] and spec.given == arguments
    expected = settings_of(registry.BUILT_IN[name](**arguments))
    assert settings_of(eval(spec.code({}), {"kopt": kopt})) == expected


@given(st.lists(st.sampled_from([*"(),=*'[]{}-\0 ", "adam", "lookahead", "beta_1", "0.5", "**"])))
def test_any_text_is_an_optimizer_or_is_explained(pieces):
    try:
        specs = parsing.resolve(["".join(pieces)])
    except KoptError as error:
        assert re.match("Can't|Unknown|Name the|The range", str(error))
    else:
        assert isinstance(specs[0].make({}), kopt.Optimizer)


@pytest.mark.parametrize(
    ("asked", "label"),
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
        (keras.optimizers.Adam(1e-3), "keras.Adam(learning_rate=0.001)"),
        (kopt.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9)), None),
    ],
)
def test_labels_and_code(asked, label):
    (spec,) = parsing.resolve([asked])
    assert label in (None, spec.label)
    pasted = eval(spec.code({}), {"kopt": kopt, "keras": keras})
    assert settings_of(pasted) == settings_of(spec.make({}))


@pytest.mark.parametrize(
    ("asked", "message"),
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
def test_a_wrong_optimizer_is_explained(asked, message):
    with pytest.raises(KoptError, match=message):
        parsing.resolve([asked])


def test_contenders_get_warm_up_and_decay_unless_they_need_none():
    optimizers = ["adam", "keras.Adam", "schedulefreesgd", kopt.SGD(kopt.schedules.Linear(0.1))]
    assert [x.code({}) for x in line_up(tiny(), optimizers, None, None, 2)] == [
        "kopt.Adam(learning_rate=kopt.schedules.WarmupCosine(0.001))",
        "keras.optimizers.Adam(learning_rate=kopt.schedules.WarmupCosine(0.001, steps=6))",
        "kopt.ScheduleFreeSGD()",
        "kopt.SGD(learning_rate=kopt.schedules.Linear(0.1))",
    ]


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
