import random
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers, ops
from kopt.experiments import KoptError, Problem, problems, train
from kopt.experiments.contenders import schedules
from kopt.experiments.contenders.contender import line_up
from kopt.experiments.problems.builtin import synthetic
from kopt.experiments.records import Trial
from kopt.experiments.training.trainer import Trainer
from support import lab
from support.lab import X, Y, regressor, run_trial

import kopt


def tiny(*build):
    return lab.tiny(*build).on_one_split()


def fit_alike(problem, optimizer, batch_size, epochs=3, seed=1, callbacks=(), **compile_options):
    """Plain `fit` from the trial's first weights, on the trial's batches."""
    keras.utils.set_random_seed(seed)
    model, rng = problem.build_model(), np.random.default_rng(seed)
    model.compile(optimizer, **{"loss": model.loss} | compile_options)
    parts = []
    for _ in range(epochs):
        order = rng.permutation(problem.train.examples)
        rows = problem.train.map(lambda x, order=order: x[order])
        parts.append(tf.data.Dataset.from_tensor_slices(rows).batch(batch_size))
    batches = tf.data.Dataset.from_tensor_slices(parts).flat_map(lambda part: part).repeat()
    history = model.fit(
        batches,
        epochs=epochs,
        steps_per_epoch=len(parts[0]),
        shuffle=False,
        verbose=0,
        callbacks=list(callbacks),
    )
    return model, history.history["loss"]


def assert_like_fit(problem, result, model, train_losses, tolerance=1e-4):
    def loss(split):
        return model.evaluate(
            tf.data.Dataset.from_tensors(split.data), verbose=0, return_dict=True
        )["loss"]

    assert result.curves["train_loss"][1:] == pytest.approx(train_losses, rel=tolerance)
    assert result.score == pytest.approx(loss(problem.validation), rel=tolerance)
    assert result.summary["test_loss"] == pytest.approx(loss(problem.test), rel=tolerance)


@pytest.mark.parametrize(
    ("batch_size", "schedule"), [(32, "warmup-cosine"), ("full", "constant"), (1, "step")]
)
@pytest.mark.slow
def test_it_ends_with_the_weights_of_fit_and_the_saved_model_resumes(folder, batch_size, schedule):
    problem = tiny(
        lambda: regressor(layers.BatchNormalization()) if batch_size != 1 else regressor()
    )
    length = problem.train.batch_length(batch_size)
    updates = 3 * problem.train.batch_count(batch_size)
    model, train_losses = fit_alike(
        problem, kopt.Momentum(schedules.build(schedule, 0.01, updates)), length
    )
    result = run_trial(Trainer(problem), "momentum", batch_size=batch_size, schedule=schedule)
    assert_like_fit(problem, result, model, train_losses)
    assert (result.curves["examples"][-1], result.curves["updates"][-1]) == (210, updates)
    assert result.facts["compiled_as"] == "xla"

    train(
        problem, "momentum", epochs=3, batch_size=batch_size, schedule=schedule, save="model.keras"
    )
    saved = keras.models.load_model("model.keras")
    for _ in range(2):
        for ours, theirs in zip(saved.get_weights(), model.get_weights(), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
        saved.train_on_batch(X, Y), model.train_on_batch(X, Y)


@pytest.mark.parametrize("optimizer", ["adam", "keras.Adam", "schedulefreeadamw"])
@pytest.mark.slow
def test_a_trial_depends_on_its_seed_and_not_on_earlier_trials(optimizer):
    problem = tiny(lambda: regressor(layers.BatchNormalization(), layers.Dropout(0.5)))
    wanted = {"learning_rate": 0.02, "beta_1": 0.8}
    alone, trainer = run_trial(Trainer(problem), optimizer, 2, wanted), Trainer(problem)
    other = run_trial(trainer, optimizer, 3, {"learning_rate": 1e30, "beta_1": 0.5})
    later = run_trial(trainer, optimizer, 2, wanted)
    assert (
        other.diverged and len(other.curves["val_loss"]) == 2 and "test_loss" not in other.summary
    )
    assert other.curves["val_loss"][0] != later.curves["val_loss"][0]
    assert {**later.curves, "train_seconds": 0} == {**alone.curves, "train_seconds": 0}
    assert (later.summary["compile_seconds"] == 0) == (optimizer != "keras.Adam")


@pytest.mark.parametrize("groups", [None, np.arange(100) ** 2 // 400])
@pytest.mark.slow
def test_each_replicate_trains_on_its_own_split_as_fit_does_without_compiling_again(groups):
    problem, compilations = lab.tiny(groups=groups), []
    trainer, sizes = Trainer(problem), set()
    for seed in (1, 2, 3):
        split, schedule = problem.on_one_split(seed), kopt.schedules.WarmupCosine(1e-3)
        compilations.append(run_trial(trainer, "sgd", seed).summary["compile_seconds"] > 0)
        result = run_trial(trainer, "adam", seed, schedule=None)
        compilations.append(result.summary["compile_seconds"] > 0)
        assert_like_fit(split, result, *fit_alike(split, kopt.Adam(schedule), 32, seed=seed))
        sizes.add(split.train.examples)
    assert compilations == [True] * 2 + [False] * 4 and (len(sizes) > 1) == (groups is not None)


@pytest.mark.slow
def test_a_keras_optimizer_is_not_handed_to_xla_for_each_point_of_a_wide_search():
    trainer = Trainer(tiny())
    (contender,) = line_up(trainer.problem, "keras.Adam", None, "constant", 2)
    tune, final = (trainer.run(contender, Trial(x, 0, {"beta_1": 0.5})) for x in ("tune", "final"))
    assert (tune.facts["compiled_as"], final.facts["compiled_as"]) == ("graph", "xla")
    assert tune.score == pytest.approx(final.score, rel=1e-5)


def test_another_threads_random_numbers_leave_a_seeds_weights_alone():
    def disturbed():
        with ThreadPoolExecutor() as other:
            other.submit(random.random)
        return regressor()

    calm, busy = (Trainer(tiny(build)).first_values(1) for build in (regressor, disturbed))
    assert all(map(np.array_equal, calm, busy))


def test_an_initializer_that_draws_from_tensorflow_follows_the_seed():
    def build():
        return regressor(
            layers.Dense(8, kernel_initializer=lambda shape, dtype: tf.random.normal(shape))
        )

    early, late = Trainer(tiny(build)), Trainer(tiny(build))
    late.first_values(2)
    assert all(map(np.array_equal, early.first_values(1), late.first_values(1)))


def test_the_states_size_is_measured():
    assert run_trial(Trainer(tiny())).summary["state_bytes"] == pytest.approx(2 * 4 * 49, abs=100)


@pytest.mark.slow
def test_frames_dicts_several_outputs_and_sample_weights():
    def build():
        left, right = keras.Input((3,), name="left"), keras.Input((1,), name="right")
        hidden = layers.Dense(4)(layers.Concatenate()([left, right]))
        model = keras.Model(
            {"left": left, "right": right}, [layers.Dense(1)(hidden) for _ in range(2)]
        )
        model.compile(loss=["mse", "mae"])
        return model

    frame = pd.DataFrame(X.astype("float64"))
    problem = Problem(
        build, ({"left": frame[[0, 1, 2]], "right": frame[[3]]}, [Y, -Y], np.abs(X[:, 0]))
    ).on_one_split()
    assert_like_fit(problem, run_trial(Trainer(problem)), *fit_alike(problem, kopt.Adam(), 32))


def test_shared_pretrained_layers_start_each_trial_as_loaded_and_are_left_so():
    frozen, tuned = layers.Dense(8, trainable=False), layers.Dense(8)
    for layer in (frozen, tuned):
        layer.build((None, 8))
    loaded, trainer = tuned.get_weights()[0], Trainer(tiny(lambda: regressor(frozen, tuned)))
    first = run_trial(trainer, seed=1, settings={"learning_rate": 0.1})
    assert np.array_equal(tuned.get_weights()[0], loaded)
    assert sum(np.array_equal(x, loaded) for x in trainer.first_values(2)) == 1
    assert run_trial(trainer, seed=1, settings={"learning_rate": 0.1}).score == first.score


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x + tf.stop_gradient(0 * tf.strings.to_number(tf.strings.as_string(x))),
        lambda x: x + tf.random.normal(tf.shape(x)),
    ],
)
@pytest.mark.slow
def test_layers_that_xla_cannot_run_get_a_graph_and_stay_reproducible(operation):
    trainer = Trainer(tiny(lambda: regressor(layers.Lambda(operation, output_shape=(8,)))))
    first, _, again = (run_trial(trainer, seed=seed) for seed in (1, 2, 1))
    assert first.facts["compiled_as"] == "graph"
    assert first.curves["val_loss"] == again.curves["val_loss"]


def test_keras_random_without_a_seed_follows_the_trials_seed():
    noise = layers.Lambda(lambda x: x + keras.random.normal(ops.shape(x)), output_shape=(8,))
    trainer = Trainer(tiny(lambda: regressor(noise)))
    first, _, again = (run_trial(trainer, seed=seed).curves["val_loss"] for seed in (1, 2, 1))
    assert first == again


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, i):
        return X[30 * i : 30 * i + 30].astype("float64"), Y[30 * i : 30 * i + 30]


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(30)


@pytest.mark.parametrize("stream", [Batches, dataset, lambda: dataset])
def test_streams_train_as_fit_does(stream):
    result = run_trial(Trainer(Problem(regressor, stream(), stream())))
    keras.utils.set_random_seed(1)
    history = regressor(optimizer=kopt.Adam()).fit(
        dataset(), validation_data=dataset(), epochs=3, verbose=0, shuffle=False
    )
    assert result.curves["val_loss"][1:] == pytest.approx(history.history["val_loss"], rel=1e-5)
    assert result.curves["examples"][-1] == 300


SAME = regressor()


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (lambda: Problem(SAME, (X, Y)), "must be a function"),
        (lambda: tiny(lambda: SAME), "a new model each time"),
        (lambda: tiny(lambda: keras.Sequential([layers.Dense(1)])), "has been compiled"),
        (lambda: Problem(regressor, (X, Y[1:])), r"one length .* \[99, 100\]"),
        (lambda: Problem(regressor, (X[:5], Y[:5])), "too few to split"),
        (lambda: Problem(regressor, (X[:, :2], Y)), "can't be trained on this data"),
        (lambda: Problem(regressor, (X * np.nan, Y)), "NaN or inf in the data"),
        (lambda: Problem(regressor, (pd.DataFrame({"city": ["a"] * 100}), Y)), "city"),
        (lambda: Problem(regressor, dataset()), "give `validation=`"),
        (lambda: Problem(regressor, dataset().repeat(), dataset()), "never ends"),
    ],
)
def test_a_wrong_problem_is_explained(problem, message):
    with pytest.raises(KoptError, match=message):
        run_trial(Trainer(problem()))


@pytest.fixture(scope="module")
def linear():
    problem = problems.load("linear").on_one_split()
    x, y = (a.astype("float64") for a in problem.train.data)
    design = np.column_stack([x, np.ones(len(x))])
    assert np.linalg.cond(design.T @ design) == pytest.approx(synthetic.CONDITION_NUMBER, rel=1e-4)
    return Trainer(problem), np.mean((design @ np.linalg.lstsq(design, y)[0] - y) ** 2)


RATES = {
    "sgd": 0.9,
    "momentum": 0.3,
    "debiasedmomentum": 1,
    "adagrad": 2,
    "rmsprop": 0.03,
    "adam": 0.1,
}


@pytest.mark.parametrize(("optimizer", "rate"), RATES.items())
def test_each_classic_optimizer_reaches_least_squares(linear, optimizer, rate):
    trainer, least = linear
    result = run_trial(
        trainer, optimizer, 1, {"learning_rate": rate}, "full", "cosine", epochs=1000
    )
    assert result.curves["train_loss"][-1] == pytest.approx(least, rel=1e-3)


def test_a_step_that_xla_compiles_is_traced_as_such(monkeypatch):
    def build():
        model = keras.Sequential(
            [
                keras.Input((2,), dtype="int32"),
                layers.Embedding(5000, 4),
                layers.Flatten(),
                layers.Dense(1),
            ]
        )
        model.compile(loss="mse")
        return model

    # XLA would make `unique` a loop over the tokens.
    monkeypatch.setattr(tf, "unique", None)
    data = np.arange(len(Y) * 2).reshape(-1, 2), Y
    result = run_trial(Trainer(Problem(build, data, data, data)), "adagrad")
    assert result.error is None and result.facts["compiled_as"] == "xla"
