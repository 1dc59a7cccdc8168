"""Instances, functions and `MultiOptimizer`s, and what the problem gives to every contender."""

import keras
import pytest
from keras import layers
from kopt.experiments import KoptError, Problem
from kopt.experiments.api import planning
from kopt.experiments.contenders import parsing
from kopt.experiments.records import Trial
from support.lab import X, Y, regressor, tiny

import kopt


def space_of(contender):
    return planning.sampler_for(contender, planning.Question(None, None, None, trials=25)).space


def assert_like_pasted(problem, optimizers, tuned=None, names=None, epochs=4):
    """Each contender's code, in the user's own `fit`, gives the score of its trial."""
    question = planning.Question(optimizers, "full", None)
    trainer, contenders = planning.prepare(problem.lasting(epochs, None), question, "trials")
    train, validation, *_ = problem.splits(1)
    scores = []
    for contender in contenders:
        trainer.run(contender, Trial("race", 2, {}))
        result = trainer.run(contender, Trial("race", 1, tuned or {}))
        assert result.error is None, result.error
        keras.utils.set_random_seed(1)
        model = problem.build_model()
        code = contender.code(tuned or {})
        model.compile(eval(code, globals() | (names or {})), "mse")
        model.fit(*train.data, train.examples, epochs, 0)
        scores.append(model.evaluate(*validation.data, verbose=0, return_dict=True)["loss"])
        assert result.score == pytest.approx(scores[-1], rel=1e-3)
    return contenders, scores


@pytest.mark.slow
def test_nobody_gains_from_how_batch_normalization_is_evaluated():
    problem = Problem(lambda: regressor(layers.BatchNormalization()), (3 + X, Y))
    optimizers = ["schedulefreeadamw", "adamw", "keras.SGD(use_ema=True)"]
    # At this rate nothing is learned, so only their statistics could tell them apart.
    contenders, scores = assert_like_pasted(problem, optimizers, {"learning_rate": 1e-9})
    assert scores == pytest.approx([scores[0]] * 3, rel=1e-4)
    assert ["refresh_batch_norm" in x.code({}) for x in contenders] == [False, True, True]
    _, (stale,) = assert_like_pasted(problem, "adamw", {"learning_rate": 1e-9})
    assert stale != pytest.approx(scores[0], rel=0.05)


def sparing(*names):
    optimizer = keras.optimizers.AdamW(0.1, weight_decay=3)
    optimizer.exclude_from_weight_decay(var_names=list(names))
    return optimizer


@pytest.mark.slow
def test_a_keras_optimizer_keeps_its_exclusions():
    _, scores = assert_like_pasted(tiny(), [sparing("kernel", "gamma"), sparing("bias")])
    assert len(set(scores)) == 2
    by_variable = keras.optimizers.AdamW()
    by_variable.exclude_from_weight_decay(regressor().weights)
    with pytest.raises(KoptError, match="var_names="):
        parsing.resolve([by_variable])


@pytest.mark.slow
def test_clipping_and_accumulation_belong_to_the_problem():
    def build():
        own = keras.optimizers.Adam(clipnorm=0.01, gradient_accumulation_steps=2)
        return regressor(optimizer=own)

    contenders, _ = assert_like_pasted(tiny(build), ["sgd", "keras.SGD(clipvalue=1)", plain])
    assert [x.spec.label for x in contenders] == ["sgd", "keras.SGD(clipvalue=1)", "plain"]
    made = [x.optimizer({}) for x in contenders]
    assert [(x.clipnorm, x.gradient_accumulation_steps) for x in made] == [
        (0.01, 2),
        (None, 2),
        (0.01, 2),
    ]


def plain(learning_rate=0.01):
    return kopt.Adam(learning_rate, beta_1=0.5)


def split_rates(learning_rate):
    biases = {".*bias": keras.optimizers.SGD(10 * learning_rate)}
    routes = keras.optimizers.OptimizerMap(kopt.Adam(learning_rate), biases)
    return keras.optimizers.MultiOptimizer(routes)


@pytest.mark.slow
def test_a_function_is_tuned_through_its_rate_and_scheduled_if_it_passes_that_on():
    contenders, _ = assert_like_pasted(tiny(), [plain, split_rates], {"learning_rate": 0.03})
    assert [x.schedule for x in contenders] == ["warmup-cosine", "constant"]
    assert [set(space_of(x)) for x in contenders] == [{"learning_rate"}] * 2


@pytest.mark.slow
def test_a_multi_optimizer_and_a_function_without_a_rate_run_as_they_are():
    def fixed():
        return keras.optimizers.SGD(0.1)

    contenders, _ = assert_like_pasted(tiny(), [split_rates(0.02), fixed], names={"fixed": fixed})
    assert contenders[0].name.startswith("multi(adam(learning_rate=0.02), .*bias: keras.SGD(")
    assert not any(map(space_of, contenders))


SAME = kopt.SGD()


@pytest.mark.parametrize(
    ("optimizers", "message"),
    [
        ([lambda: SAME], "a new optimizer each time"),
        ([lambda: 1 / 0], "ZeroDivisionError"),
        ([lambda: kopt.SGD(0.1), lambda: kopt.SGD(0.2)], "Two different optimizers"),
        ([keras.optimizers.MultiOptimizer(lambda v: SAME)], "pass a function"),
    ],
)
def test_what_cannot_be_made_anew_is_explained(optimizers, message):
    with pytest.raises(KoptError, match=message):
        parsing.resolve(optimizers)
