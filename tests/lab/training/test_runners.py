"""Every runner against plain `fit`. These run on every backend."""

import functools

import keras
import numpy as np
import pytest
from keras import callbacks, layers, ops
from kopt.experiments import KoptError, Problem, train
from kopt.experiments.contenders.contender import line_up
from kopt.experiments.records import Trial
from kopt.experiments.training.trainer import Trainer
from support.lab import BACKEND, COMPILED, X, Y, regressor, run_trial, tiny

import kopt
from kopt.backend.keras_internals import native_value

LABELS = (Y[:, 0] > 0.5).astype("int32")
EPOCHS = 6
# On PyTorch, all of them run on `fit`, and in a tenth of the time.
SLOW_FIT = [] if COMPILED == "fit" else [pytest.param("fit", marks=pytest.mark.slow)]
RUNNERS = [COMPILED, *SLOW_FIT]


def on(runner, make=list):
    """A callback that does nothing is enough to need `fit`."""
    return (lambda: [*make(), callbacks.Callback()]) if runner == "fit" else make


class Replay(keras.utils.PyDataset):
    """The batches of seed 1. A callback turns its epochs."""

    def __init__(self, data, size):
        super().__init__()
        self.data, self.size, self.rng = data, size, np.random.default_rng(1)
        self.order = np.arange(len(data[0]))
        self.turner = callbacks.LambdaCallback(on_epoch_begin=self.turn)

    def turn(self, *_):
        self.order = self.rng.permutation(len(self.order))

    def __len__(self):
        return -(-len(self.order) // self.size)

    def __getitem__(self, i):
        return tuple(x[self.order[i * self.size : (i + 1) * self.size]] for x in self.data)


def classifier(*middle, **options):
    parts = [keras.Input((4,)), layers.Dense(8, "tanh"), *middle, layers.Dense(1, "sigmoid")]
    model = keras.Sequential(parts)
    model.compile(**{"loss": "binary_crossentropy", "metrics": [keras.metrics.AUC()]} | options)
    return model


def normed(**options):
    # Only on JAX do a layer's random numbers depend on nothing but the layer's own state.
    dropout = layers.Dropout(0.2 if BACKEND == "jax" else 0.0)
    return classifier(layers.BatchNormalization(), dropout, **options)


def stopping():
    return [callbacks.EarlyStopping(patience=1, min_delta=0.02, restore_best_weights=True)]


def halving():
    return [callbacks.ReduceLROnPlateau(factor=0.5, patience=0, min_delta=0.05)]


CASES = {
    "a schedule": ("adam(learning_rate=0.05)", {}),
    "Keras's optimizer": ("keras.Adam(learning_rate=0.05, gradient_accumulation_steps=2)", {}),
    "class weights": ("momentum(learning_rate=0.1)", {"class_weight": {0: 0.5, 1: 4}}),
    "early stopping": ("adam(learning_rate=0.3)", {"callbacks": stopping}),
    "a plateau": ("adam(learning_rate=0.1)", {"callbacks": halving}),
    "an average": ("schedulefreeadamw(learning_rate=0.1)", {"callbacks": stopping}),
    "a running average": ("sgd(learning_rate=0.3, use_ema=True, ema_momentum=0.8)", {}),
}


QUICK_CASES = ("class weights", "early stopping")
PAIRS = {(COMPILED, case) for case in CASES} | {("fit", "a schedule"), ("fit", "an average")}


@pytest.mark.parametrize(
    ("runner", "case"),
    [
        pytest.param(*x, marks=[] if x[1] in QUICK_CASES else pytest.mark.slow)
        for x in sorted(PAIRS)
    ],
)
def test_every_runner_gives_the_result_of_fit_on_the_same_batches(runner, case):
    optimizer, options = CASES[case]
    make = options.get("callbacks", list)
    problem = Problem(normed, (X, LABELS), **options | {"callbacks": on(runner, make)})
    trainer, splits = Trainer(problem), problem.splits(1)
    (contender,) = line_up(problem, optimizer, 35 if case == "an average" else 16, None, EPOCHS)
    # An earlier trial leaves no trace, and this one compiles nothing.
    trainer.run(contender, Trial("final", 2, {}))
    result = trainer.run(contender, Trial("final", 1, {}))
    assert (result.error, result.facts["runner"]) == (None, runner)
    assert result.summary["compile_seconds"] == 0

    keras.utils.set_random_seed(1)
    model = normed(optimizer=eval(contender.code({})))
    batches = Replay(splits.train.data[:2], contender.batch_size)
    own = [kopt.AveragedWeights(batches.data[0], 35)] if case == "an average" else []
    history = model.fit(
        batches,
        epochs=EPOCHS,
        validation_data=(splits.stopping or splits.validation).data,
        class_weight=options.get("class_weight"),
        callbacks=[batches.turner, *make(), *own],
        shuffle=False,
        verbose=0,
    ).history
    near = functools.partial(pytest.approx, rel=2e-3)
    assert result.curves["train_loss"][1:] == near(history["loss"])
    for prefix, split in (("val", splits.validation), ("test", splits.test)):
        scores = [result.last(f"{prefix}_{name}") for name in ("loss", "auc")]
        assert scores == near(model.evaluate(*split.data, verbose=0))
    assert result.curves["updates"][-1] == int(ops.convert_to_numpy(model.optimizer.iterations))
    if case == "early stopping":
        assert len(history["loss"]) < EPOCHS
    if case == "a plateau":
        assert result.curves["learning_rate"][1:] == near(history["learning_rate"])
        assert contender.schedule == "constant" and history["learning_rate"][-1] < 0.05


@pytest.mark.parametrize("runner", RUNNERS)
def test_norms_and_rates_are_measured_and_a_blow_up_leaves_no_trace(runner):
    trainer = Trainer(tiny(callbacks=on(runner)))
    run = functools.partial(run_trial, trainer, "sgd", batch_size="full", schedule="exponential")
    assert run(settings={"learning_rate": 1e30}).diverged
    result = run(settings={"learning_rate": 0.1})
    rates = [0.1 * 0.01 ** (t / 3) for t in range(3)]
    assert result.curves["learning_rate"] == pytest.approx(rates[:1] + rates)
    steps = np.multiply(rates, result.curves["grad_norm"])
    assert result.curves["update_norm"] == pytest.approx(steps, rel=1e-3)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("optimizer", ["adam", "keras.Adam"])
@pytest.mark.slow
def test_a_saved_model_has_its_optimizers_state(folder, runner, optimizer, recwarn):
    problem = tiny(callbacks=on(runner))
    run = train(problem, optimizer, epochs=2, schedule="cosine", save="model.keras")
    model = keras.models.load_model("model.keras")
    assert model.evaluate(*problem.validation.data, verbose=0)[0] == pytest.approx(run.result.score)
    assert model.optimizer.iterations.numpy() == run.result.last("updates") > 0
    assert not [x for x in recwarn if "optimizer" in str(x.message)]


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.slow
def test_mixed_precision_scales_the_loss(runner):
    def losses(policy):
        keras.config.set_dtype_policy(policy)
        try:
            problem = Problem(regressor, (X, Y / 10), callbacks=on(runner))
            curves = run_trial(Trainer(problem), "sgd", schedule="cosine").curves
            return curves["val_loss"] + curves["grad_norm"]
        finally:
            keras.config.set_dtype_policy("float32")

    assert losses("mixed_float16") == pytest.approx(losses("float32"), rel=0.2)


def test_the_rows_that_choose_the_epoch_neither_train_nor_score():
    splits = tiny(callbacks=stopping, groups=np.arange(100) // 2).splits(3)
    rows = [{x.tobytes() for x in split.data[0]} for split in splits]
    assert [len(x) for x in rows] == [52, 16, 16, 16] and len(set.union(*rows)) == 100
    on_training_loss = tiny(callbacks=lambda: [callbacks.EarlyStopping("loss")])
    assert on_training_loss.splits(3).stopping is None


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_callback_can_watch_a_metric_that_keras_has_numbered(runner):
    def make():
        return [callbacks.EarlyStopping("val_auc", patience=1, min_delta=1)]

    classifier()
    problem = Problem(classifier, (X, LABELS), callbacks=on(runner, make))
    assert len(run_trial(Trainer(problem), epochs=5).curves["val_auc"]) == 3


class Halver(callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.optimizer.learning_rate = float(self.model.optimizer.learning_rate.numpy()) / 2


def test_a_users_own_callback_sets_a_constant_rate_and_is_told_so_under_a_schedule():
    trainer = Trainer(tiny(callbacks=lambda: [Halver()]))
    for _ in range(2):
        result = run_trial(trainer, "sgd(learning_rate=1)", batch_size="full")
        assert result.curves["learning_rate"] == [1, 0.5, 0.25, 0.125]
    (scheduled,) = line_up(trainer.problem, "sgd", None, None, 1)
    assert "--schedule constant" in trainer.run(scheduled, Trial("final", 1, {})).error
    with pytest.raises(KoptError, match="callbacks sets the rate"):
        line_up(tiny(callbacks=halving), "sgd", None, "cosine", 1)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("is_stream", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_trial_can_end_within_an_epoch_and_its_schedule_with_it(runner, is_stream):
    batches, steps = Replay((X, Y), 30), 6
    problem = Problem(
        regressor, batches if is_stream else (X, Y), (X, Y), (X, Y), callbacks=on(runner)
    )
    (contender,) = line_up(problem, "adam(learning_rate=0.1)", None if is_stream else 30, None, 9)
    result = Trainer(problem).run(contender, Trial("final", 1, {}, steps))

    keras.utils.set_random_seed(1)
    model = regressor(optimizer=contender.optimizer({}, steps))
    for step in range(steps):
        if step % len(batches) == 0 and not is_stream:
            batches.turn()
        model.train_on_batch(*batches[step % len(batches)])
    assert (result.curves["updates"], result.curves["examples"]) == ([0, 4, 6], [0, 100, 160])
    assert result.score == pytest.approx(model.evaluate(X, Y, verbose=0)[0], rel=1e-4)


class Freezer(callbacks.Callback):
    def on_train_end(self, logs=None):
        self.model.layers[0].trainable = False


def test_a_model_that_a_trial_has_changed_is_built_anew():
    trainer = Trainer(tiny(callbacks=lambda: [Freezer()]))
    first, again = (run_trial(trainer) for _ in range(2))
    assert first.curves["val_loss"] == again.curves["val_loss"]


class OwnStep(keras.Sequential):
    """The backend's own way to a gradient. It reports each batch's loss, and tracks nothing."""

    def error(self, prediction, data):
        return ops.mean(ops.abs(prediction - data[1]))

    if BACKEND == "jax":

        def train_step(self, state, data):
            import jax

            weights, others, slots, metrics = state
            loss, grads = jax.value_and_grad(
                lambda w: self.error(self.stateless_call(w, others, data[0])[0], data)
            )(weights)
            weights, slots = self.optimizer.stateless_apply(slots, grads, weights)
            return {"loss": loss}, (weights, others, slots, metrics)

        def test_step(self, state, data):
            return {"loss": self.error(self.stateless_call(*state[:2], data[0])[0], data)}, state

    else:

        def train_step(self, data):
            self.update(self.optimizer, self.trainable_weights, data)
            return self.test_step(data)

        def test_step(self, data):
            return {"loss": self.error(self(data[0]), data)}

    def update(self, optimizer, weights, data):
        if BACKEND == "torch":
            self.zero_grad()
            self.test_step(data)["loss"].backward()
            grads = [w.value.grad for w in weights]
        else:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = self.test_step(data)["loss"]
            grads = tape.gradient(loss, weights)
        optimizer.apply(grads, weights)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_backends_own_step_is_scored_on_all_rows(runner):
    def build():
        model = OwnStep([layers.Dense(1, kernel_initializer="zeros")])
        model.compile(steps_per_execution=1 if BACKEND == "torch" else 3)
        return model

    x, y = np.tile(X, (6, 1)), np.sort(np.tile(Y, (6, 1)), axis=0)
    problem = Problem(build, (x, y), (x, y), (x, y), callbacks=on(runner))
    result = run_trial(Trainer(problem), "sgd(learning_rate=0.5)", batch_size="full", epochs=1)
    signs = np.sign(y)
    after = np.abs(0.5 * (x @ (x.T @ signs) / len(x) + signs.mean()) - y).mean()
    assert result.curves["val_loss"] == pytest.approx([np.abs(y).mean(), after], rel=1e-4)


class TwoOptimizers(OwnStep):
    def compile(self, first, second, **options):
        super().compile(**options)
        self.first, self.second = first, second

    def train_step(self, data):
        self.update(self.first, self.layers[0].weights, data)
        self.update(self.second, self.layers[1].weights, data)
        return self.test_step(data)


@pytest.mark.skipif(BACKEND == "jax", reason="JAX's `fit` carries one optimizer's state only")
@pytest.mark.slow
def test_a_model_with_two_optimizers_is_told_how_to_name_one():
    def build(named):
        model = TwoOptimizers([keras.Input((4,)), layers.Dense(3), layers.Dense(1)])
        first, second = keras.optimizers.SGD(0.1), keras.optimizers.Adam(0.1)
        model.compile(first, second, **{"optimizer": first} if named else {})
        return model

    with pytest.raises(KoptError, match=r"\(first, second\).*super\(\).compile\(optimizer="):
        run_trial(Trainer(tiny(lambda: build(False))))
    trainer = Trainer(tiny(lambda: build(True)))
    fast, slow, again = (run_trial(trainer, f"sgd(learning_rate={x})") for x in (0.3, 0.01, 0.3))
    assert again.score == fast.score != slow.score


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_model_without_targets_gets_its_batches_as_from_fit(runner):
    class Shrinks(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.mean(ops.square(y_pred - x))

    def build():
        model = Shrinks([keras.Input((4,)), layers.Dense(4, kernel_initializer="zeros")])
        model.compile()
        return model

    problem = Problem(build, X, X, X, callbacks=on(runner))
    assert run_trial(Trainer(problem)).curves["val_loss"][0] == pytest.approx(np.square(X).mean())


def loader(shuffle=True):
    torch = pytest.importorskip("torch")
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return torch.utils.data.DataLoader(rows, batch_size=30, shuffle=shuffle)


@pytest.mark.slow
def test_a_data_loader_trains_as_in_fit_and_shuffles_by_the_seed():
    result = run_trial(Trainer(Problem(regressor, loader(False), loader(False))))
    keras.utils.set_random_seed(1)
    model = regressor(optimizer=kopt.Adam())
    history = model.fit(X, Y, 30, 3, 0, validation_data=(X, Y), shuffle=False).history
    assert result.curves["val_loss"][1:] == pytest.approx(history["val_loss"], rel=1e-5)

    trainer = Trainer(Problem(regressor, loader(), loader(False)))
    first, _, again = (run_trial(trainer, seed=seed).score for seed in (1, 2, 1))
    assert first == again != result.score


@pytest.mark.skipif(BACKEND != "torch", reason="It holds a PyTorch module")
def test_a_native_modules_statistics_do_not_reach_the_next_trial():
    import torch

    trainer = Trainer(tiny(lambda: regressor(layers.TorchModuleWrapper(torch.nn.BatchNorm1d(8)))))
    first, _, again = (run_trial(trainer, seed=seed).curves["val_loss"] for seed in (1, 2, 1))
    assert first == again


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_streams_noise_is_new_in_each_epoch_and_the_same_for_all_contenders(runner):
    tf = pytest.importorskip("tensorflow")

    def noisy():
        batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(50)
        return batches.map(lambda x, y: (x + tf.random.normal(tf.shape(x)), y))

    trainer = Trainer(Problem(regressor, noisy, (X, Y), callbacks=on(runner)))
    sgd, adam = (run_trial(trainer, f"{x}(learning_rate=1e-30)") for x in ("sgd", "adam"))
    losses = sgd.curves["train_loss"][1:]
    assert len(set(losses)) == 3 and losses == pytest.approx(adam.curves["train_loss"][1:])


@pytest.mark.parametrize("runner", RUNNERS)
def test_class_weights_reach_a_stream(runner):
    weights, data = {0: 0.5, 1: 4}, (X, LABELS)
    options = {"class_weight": weights, "callbacks": on(runner)}
    problem = Problem(classifier, Replay(data, 50), data, **options)
    keras.utils.set_random_seed(1)
    model = classifier(optimizer=kopt.Adam())
    history = model.fit(*data, 50, 3, 0, class_weight=weights, shuffle=False).history
    result = run_trial(Trainer(problem))
    assert result.curves["train_loss"][1:] == pytest.approx(history["loss"], rel=1e-5)
    assert result.score == pytest.approx(model.evaluate(*data, verbose=0)[0], rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callbacks": stopping()}, "a function that makes new ones"),
        ({"callbacks": lambda: ["stop"]}, "must return Keras callbacks"),
        ({"class_weight": "balanced"}, "map each class's number"),
        ({"class_weight": {0: -1}}, "0 or more"),
        ({"class_weights": {}}, "Did you mean class_weight"),
    ],
)
def test_wrong_options_are_explained(options, message):
    with pytest.raises(KoptError, match=message):
        tiny(**options)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.slow
def test_idle_contenders_free_their_state_and_stay_compiled(runner, monkeypatch):
    def build():
        return regressor(layers.Dense(160, "tanh"), layers.Dense(160, "tanh"))

    def in_turns(trainer):
        return [run_trial(trainer, x, epochs=1) for x in ["adam", "lion", "ftrl"] * 2]

    expected = in_turns(Trainer(tiny(build, callbacks=on(runner))))
    # Ftrl keeps a copy of the weights, which takes 110 kB and can't be freed.
    monkeypatch.setattr("kopt.experiments.training.runners.runner._KEPT_BYTES", 50_000)
    trainer = Trainer(tiny(build, callbacks=on(runner)))
    found = in_turns(trainer)
    assert [x.score for x in found] == [x.score for x in expected]
    assert [x.summary["compile_seconds"] > 0 for x in found[3:]] == [False, False, True]
    adam = trainer.runner._programs["adam"].optimizer
    assert sum(ops.convert_to_numpy(native_value(v)).nbytes for v in adam.variables) < 25_000
