"""Schedules that fit the `fit`, and rates that stay at 0."""

import math
import warnings

import keras
import numpy as np
import pytest
from keras import callbacks, layers, ops
from keras.optimizers.schedules import CosineDecay, PolynomialDecay
from support.catalogue import BACKEND, tensorflow_only

import kopt
from kopt.schedules import Linear, WarmupCosine, WarmupStableDecay

pytestmark = pytest.mark.filterwarnings("error:.*learning rate of 0")
X = np.ones((20, 1), "float32")


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (
            WarmupCosine(2, steps=120),
            {0: 2 / 7, 5: 12 / 7, 6: 2, 25: 1 + math.cos(math.pi / 6), 63: 1, 120: 0, 999: 0},
        ),
        (Linear(2, steps=10, warmup=0, end=1), {0: 2, 5: 1.5, 10: 1, 11: 1}),
        (WarmupStableDecay(2, steps=100), {0: 1 / 3, 5: 2, 80: 2, 90: 1, 100: 0}),
        (WarmupCosine(2, steps=1), {0: 2, 1: 0}),
    ],
)
def test_their_shapes_and_configs(schedule, rates):
    copy = keras.optimizers.schedules.deserialize(keras.optimizers.schedules.serialize(schedule))
    assert {step: float(copy(step)) for step in rates} == pytest.approx(rates, abs=1e-6)


@pytest.mark.parametrize("wrong", [{"steps": 0}, {"warmup": 100}, {"end": 2}, {"decay": 0.96}])
def test_nonsense_is_refused(wrong):
    with pytest.raises(ValueError, match=f"`{next(iter(wrong))}` must be"):
        WarmupStableDecay(1, **wrong)


@keras.saving.register_keras_serializable("tests")
def mean_output(_, output):
    return output


def falling(rate, steps_per_execution=1, **settings):
    """One weight whose gradient is 1, so that it falls by the sum of the rates."""
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, None, False, "zeros")])
    model.compile(kopt.SGD(rate, **settings), mean_output, steps_per_execution=steps_per_execution)
    return model


def fallen(model, x=X, **options):
    before = model.get_weights()[0].item()
    model.fit(x, *([x] if x is X else []), verbose=0, **options)
    return before - model.get_weights()[0].item()


def total(steps, first=0, kind=WarmupCosine):
    return sum(float(kind(1, steps=steps)(step)) for step in range(first, steps))


@pytest.mark.parametrize(
    ("settings", "options", "steps"),
    [
        ({}, {"epochs": 3, "batch_size": 3}, 21),
        ({}, {"epochs": 2, "batch_size": 2, "validation_split": 0.5}, 10),
        ({"gradient_accumulation_steps": 4}, {"epochs": 4, "batch_size": 3}, 7),
        ({"steps_per_execution": 4}, {"epochs": 2, "batch_size": 2}, 20),
    ],
)
def test_each_fit_gets_one_whole_cycle(settings, options, steps):
    model = falling(WarmupCosine(1), **settings)
    assert [fallen(model, **options) for _ in range(2)] == pytest.approx(
        [total(steps)] * 2, rel=1e-5
    )


def test_initial_epoch_continues_the_cycle():
    model = falling(WarmupCosine(1))
    fallen(model, epochs=3, batch_size=5)
    rest = fallen(model, epochs=5, initial_epoch=3, batch_size=5)
    assert rest == pytest.approx(total(20, 12), rel=1e-5)


def test_a_new_optimizer_gets_a_whole_cycle_at_any_epoch_and_resumes_that(tmp_path):
    model, saving = falling(WarmupCosine(1)), callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    whole = fallen(model, epochs=25, initial_epoch=20, batch_size=5, callbacks=[saving])
    loaded = keras.models.load_model(tmp_path / "22.keras")
    rest = fallen(loaded, epochs=25, initial_epoch=22, batch_size=5)
    assert (whole, rest) == pytest.approx((total(20), total(20, 8)), rel=1e-5)


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize(
    ("rows", "per_execution", "steps"),
    [(None, 4, 8 + 8 + 8), (20, 4, 8 + 8 + 4), (6, 4, 18), (8, 1, 14)],
)
def test_it_ends_with_the_last_batch_that_steps_per_epoch_gives(rows, per_execution, steps):
    model = falling(WarmupCosine(1), per_execution)
    data = ((X, X) for _ in range(99)) if rows is None else X[:rows]
    options = {"shuffle": False} if rows is None else {"y": data, "batch_size": 1}
    found = fallen(model, data, epochs=3, steps_per_epoch=6, **options)
    assert model.optimizer.iterations.numpy() == steps
    assert found == pytest.approx(total(steps), rel=1e-5)


class Repeats(keras.Sequential):
    def train_step(self, *arguments):
        for _ in range(5):
            result = super().train_step(*arguments)
            if BACKEND == "jax":
                arguments = result[1], arguments[1]
        return result


def test_it_counts_the_updates_in_a_batch(tmp_path):
    def repeating():
        model = Repeats([keras.Input((1,)), layers.Dense(1, None, False, "zeros")])
        model.compile(kopt.SGD(WarmupCosine(1, warmup=0)), mean_output)
        return model

    rates = [float(WarmupCosine(1, steps=300, warmup=0)(step)) for step in range(300)]
    path = str(tmp_path / "{epoch}.weights.h5")
    saving = callbacks.ModelCheckpoint(path, save_weights_only=True)
    model, resumed = repeating(), repeating()
    whole = fallen(model, epochs=3, batch_size=1, callbacks=[saving])
    # The first batch is over before its updates are counted.
    assert whole == pytest.approx(sum(rates), abs=0.03)
    resumed.load_weights(path.format(epoch=1))
    fallen(resumed, epochs=3, initial_epoch=1, batch_size=1)
    assert resumed.get_weights() == model.get_weights()


def test_backup_and_restore_continues_the_cycle(tmp_path):
    def interrupt(epoch, _):
        if epoch == 2:
            raise InterruptedError

    options = {"epochs": 5, "batch_size": 5}
    with pytest.raises(InterruptedError):
        hooks = [callbacks.BackupAndRestore(str(tmp_path)), callbacks.LambdaCallback(interrupt)]
        fallen(falling(WarmupCosine(1)), callbacks=hooks, **options)
    hooks = [callbacks.BackupAndRestore(str(tmp_path))]
    assert fallen(falling(WarmupCosine(1)), callbacks=hooks, **options) == pytest.approx(
        total(20), rel=1e-5
    )


def test_a_loaded_a_wrapped_and_a_reset_optimizer_fit_their_next_fit(tmp_path):
    model = falling(0.1)
    model.compile(kopt.Lookahead(kopt.SGD(Linear(1)), slow_step_size=1), mean_output)
    fallen(model, batch_size=5)
    model.save(tmp_path / "model.keras")
    model.optimizer.reset()
    for each in (model, keras.models.load_model(tmp_path / "model.keras")):
        assert fallen(each, batch_size=2) == pytest.approx(total(10, kind=Linear))


def test_where_the_length_cannot_be_known_the_error_asks_for_steps():
    def batches():
        while True:
            yield X, X

    model = falling(WarmupCosine(1))
    assert float(model.optimizer.learning_rate) == 1
    with pytest.raises(ValueError, match="steps="):
        fallen(model, batches())
    assert fallen(model, batches(), steps_per_epoch=6) == pytest.approx(total(6))
    with pytest.raises(ValueError, match="steps="):
        model.train_on_batch(X, X)
    for optimizer in (kopt.SGD(Linear(1)), keras.optimizers.SGD(Linear(1))):
        with pytest.raises(ValueError, match="steps="):
            optimizer.apply([ops.ones(())], [keras.Variable(1.0)])


ZERO = pytest.mark.filterwarnings("default:.*learning rate of 0")


@ZERO
@pytest.mark.parametrize("rate", [0.0, CosineDecay(1.0, 7), Linear(1, steps=7), lambda: 0.0])
def test_a_fit_at_a_rate_of_zero_says_so(rate):
    with pytest.warns(UserWarning, match="SGD is training at a learning rate of 0"):
        fallen(falling(rate), batch_size=2)


@ZERO
def test_so_does_a_later_fit():
    model = falling(CosineDecay(1.0, 4))
    with warnings.catch_warnings(action="error", category=UserWarning):
        fallen(model, batch_size=5)
    with pytest.warns(UserWarning, match="learning rate of 0"):
        fallen(model, batch_size=20)


def test_a_warm_up_from_zero_says_nothing():
    assert fallen(falling(CosineDecay(0.0, 8, warmup_target=1.0, warmup_steps=2)), batch_size=2) > 0
    model = falling(0.0)
    rising = callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: setattr(model.optimizer, "learning_rate", batch)
    )
    assert fallen(model, batch_size=5, callbacks=[rising]) == 6


@pytest.mark.parametrize(
    "schedule", [CosineDecay(1.0, 4), PolynomialDecay(1.0, 4, 0.01), Linear(1, steps=4)]
)
def test_fine_tuning_after_a_schedule_has_ended_starts_afresh(schedule, tmp_path):
    first, second = falling(schedule), falling(schedule)
    distance = fallen(first, batch_size=5)
    first.save_weights(tmp_path / "a.weights.h5")
    with pytest.warns(UserWarning, match="starts afresh.*schedule had ended"):
        second.load_weights(tmp_path / "a.weights.h5")
    assert fallen(second, batch_size=5) == pytest.approx(distance)


@tensorflow_only
def test_a_schedule_fits_a_dataset():
    import tensorflow as tf

    batches = tf.data.Dataset.from_tensor_slices((X, X)).batch(6)
    assert fallen(falling(WarmupCosine(1)), batches, epochs=3, shuffle=False) == pytest.approx(
        total(12)
    )
