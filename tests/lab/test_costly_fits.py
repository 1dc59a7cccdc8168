"""A study of a model that is costly to fit: budgets, steps, the user's setup, and its weights."""

import itertools
import time

import keras
import pytest
import tensorflow as tf
from kopt.experiments import KoptError, Problem, cli, compare, train
from kopt.experiments.api import planning, publishing
from kopt.experiments.contenders.contender import line_up
from kopt.experiments.records import Trial
from kopt.experiments.storage import archive
from kopt.experiments.storage.client import Client
from kopt.experiments.training import keeping
from kopt.experiments.training.trainer import Trainer
from support.lab import QUICK, X, Y, logged, regressor, tiny
from typer.testing import CliRunner

import kopt


def with_adam(rate=1e-3):
    return lambda: regressor(optimizer=keras.optimizers.Adam(rate))


@pytest.mark.slow
def test_a_few_fits_repeat_exactly_and_end_in_the_winners_own_weights(folder, monkeypatch):
    monkeypatch.setattr(keeping, "COSTLY_SECONDS", 0)
    problem, options = (
        tiny(with_adam(), batch_size=4, epochs=4),
        {"budget": "5 fits", "verbose": False},
    )
    result = compare(problem, "adamw", save="best.keras", **options)
    assert 4 < sum(x.data.metrics["batches"] for x in logged()) / 72 <= 5
    assert {x.data.tags.get("kopt.steps") for x in logged()} == {None, "4", "18"}
    assert "lowers your validation loss" in result.verdict and "not confirmed" in result.verdict
    assert result.current["time_ratio"] == 1 and result.rows[0]["state_bytes"] > 8 * 49
    assert "Time and state are against your Adam" in repr(result)
    store = Client()
    assert publishing.stored(store, *archive.latest(store)[0]).verdict == result.verdict

    def score(model):
        return model.evaluate(*problem.validation.data, verbose=0)[0]

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run", None)
        models = [result.best_model(), keras.models.load_model("best.keras")]
    # Its runs are all reused, so this one has to train the winner again.
    again = compare(problem, "adamw", **options)
    assert again.study.runs == result.study.runs == len(logged())
    for model in (*models, again.best_model()):
        assert score(model) == pytest.approx(result.rows[0]["val_loss"], rel=1e-4)
        assert isinstance(model.optimizer, kopt.AdamW)


def test_the_search_starts_from_the_users_own_rate():
    def first_rates(optimizer):
        problem = tiny(lambda: regressor(optimizer=optimizer))
        plan = planning.plan(
            problem, planning.Question(["sgd", "muon", "adamw"], None, None, trials=12)
        )
        assert list(plan.racing.samplers)[1:] == ["adamw", "muon", "sgd"]
        return plan.racing.samplers["adamw"]

    for optimizer in (keras.optimizers.Adam(2e-5), kopt.AdamW(kopt.schedules.Linear(2e-5))):
        sampler = first_rates(optimizer)
        assert sampler.start == pytest.approx(2e-5) and sampler.screened[0] < 2e-5


def test_a_hopeless_run_stops_half_way():
    trainer = Trainer(tiny())
    (contender,) = line_up(trainer.problem, "sgd", None, "constant", 6)

    def epochs(rate):
        trial = Trial("tune", 0, {"learning_rate": rate}, to_beat=0.5)
        return len(trainer.run(contender, trial).curves["val_loss"]) - 1

    assert (epochs(1e-6), epochs(0.1)) == (3, 6)


@pytest.mark.slow
def test_the_warm_up_is_tuned_within_its_values_and_reaches_the_code(folder):
    space = {"learning_rate": [0.03], "warmup": [0.0, 0.5]}
    result = compare(tiny(), "adam", space=space, **QUICK | {"epochs": 4})
    screened = logged(condition="params.seed = '0'")
    assert sorted(x.data.params["warmup"] for x in screened) == ["0.0", "0.5"]
    assert len({x.data.metrics["val_loss"] for x in screened}) == 2
    assert result.best_optimizer().rate.source.warmup == result.rows[0]["tuned"]["warmup"]
    model, (_, validation, *_) = result.best_model(), tiny().splits(1)
    first = result.best.finals[0].result.score
    assert model.evaluate(*validation.data, verbose=0)[0] == pytest.approx(first, rel=1e-4)
    with pytest.raises(KoptError, match="`warmup` must be"):
        compare(tiny(), "adam", space=["warmup=0.1,2"])


class Endless(keras.utils.PyDataset):
    num_batches = None

    def __getitem__(self, index):
        return X[index % 25 * 4 :][:4], Y[index % 25 * 4 :][:4]


def from_generator():
    shapes = tf.TensorSpec((4, 4)), tf.TensorSpec((4, 1))
    return tf.data.Dataset.from_generator(
        lambda: map(Endless().__getitem__, itertools.count()), output_signature=shapes
    )


@pytest.mark.parametrize(
    ("stream", "callbacks"),
    [
        (from_generator, None),
        pytest.param(Endless, None, marks=pytest.mark.slow),
        pytest.param(
            Endless,
            lambda: [keras.callbacks.Callback()],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            from_generator,
            lambda: [keras.callbacks.Callback()],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_steps_on_an_endless_stream_are_those_of_fit(folder, stream, callbacks):
    problem = Problem(regressor, stream, (X, Y), steps=21, callbacks=callbacks, name="tiny")
    run = train(problem, "sgd(learning_rate=0.1)", verbose=False)
    keras.utils.set_random_seed(1)
    model = regressor(optimizer=keras.optimizers.SGD(0.1))
    model.fit(Endless(), steps_per_epoch=21, shuffle=False, verbose=0)
    assert run.result.curves["updates"] == [0, 3, 6, 9, 12, 15, 18, 21]
    assert run.result.score == pytest.approx(model.evaluate(X, Y, verbose=0)[0], rel=1e-4)


def test_steps_stand_in_place_of_epochs(folder):
    command = ["train", "diabetes", "--steps=13", "--json"]
    assert '"updates": 13.0' in CliRunner().invoke(cli.app, command).stdout
    with pytest.raises(KoptError, match="either `epochs` or `steps`"):
        compare(tiny(), epochs=2, steps=5)
    with pytest.raises(KoptError, match="Give `steps`"):
        compare(Problem(regressor, Endless, (X, Y)))


def test_contenders_get_the_users_groups_decay_and_exclusions():
    def contenders(optimizer, wanted):
        question = planning.Question(wanted, None, "constant")
        return planning.prepare(tiny(lambda: regressor(optimizer=optimizer())), question, "trials")[
            1
        ]

    def mine():
        group = kopt.Group("bias", rate_scale=0.1, beta_2=0.5)
        return kopt.AdamW(
            groups=[group], layer_decay=0.8, state_dtype="int8", exclude_from_weight_decay=["bias"]
        )

    with pytest.warns(
        UserWarning, match="keras.AdamW runs without your groups, layer_decay, state_dtype"
    ):
        sgd, own, theirs = contenders(mine, ["sgd", "adam(layer_decay=0.5)", "keras.AdamW"])
    made = eval(sgd.code({}), {"kopt": kopt})
    assert (made.layer_decay, made.state_dtype) == (0.8, "int8")
    assert made.get_config() == sgd.optimizer({}).get_config() | {"name": made.name}
    assert made.get_config()["groups"] == [{"patterns": ["bias"], "rate_scale": 0.1}]
    assert (own.optimizer({}).layer_decay, own.optimizer({}).groups[0].beta_2) == (0.5, 0.5)
    assert "exclude_from_weight_decay=['bias']" in theirs.code({})

    def of_keras():
        optimizer = keras.optimizers.AdamW()
        optimizer.exclude_from_weight_decay(var_names=["bias", "gamma"])
        return optimizer

    (muon,) = contenders(of_keras, "muon")
    assert muon.optimizer({}).get_config()["exclude_from_weight_decay"] == ["bias"]


@pytest.mark.slow
def test_at_equal_time_each_contender_has_its_own_steps(folder):
    result = compare(
        tiny(with_adam()),
        ["sgd(learning_rate=0.1)", "soap(learning_rate=0.01)"],
        equal="time",
        **QUICK | {"epochs": 20},
    )
    for standing, row in zip(result.standings, result.rows, strict=True):
        assert {x.result.last("updates") for x in standing.finals} == {row["steps"]}
    assert result.current["steps"] == 60 and "the time of 20 epochs" in repr(result)


def test_a_slow_stream_is_not_hashed_beyond_its_share_and_no_result_is_a_failure(
    folder, monkeypatch
):
    # The clock ticks once for each batch that is read.
    now = [0.0]

    class Slow(keras.utils.PyDataset):
        num_batches = 10

        def __getitem__(self, index):
            now[0] += 1
            return X[:4], Y[:4]

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    result = compare(
        Problem(regressor, Slow, (X, Y), epochs=30),
        "sgd(learning_rate=0.1)",
        budget=100,
        verbose=False,
    )
    assert now[0] <= 110 and not result.study.is_proven
    assert "That takes one whole fit" in result.verdict
    with pytest.raises(KoptError, match="no best optimizer"):
        result.best_model()
