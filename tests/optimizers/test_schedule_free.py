"""Which weights a Schedule-Free model holds, and when."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import callbacks, layers, ops
from support.catalogue import BACKEND

import kopt
from kopt.testing.harness import (
    EXAMPLES,
    assert_same,
    distance,
    fit,
    model,
    train,
    values,
    variables,
)


def test_state_starts_from_the_weights_in_a_default_fit():
    network = keras.Sequential(
        [
            keras.Input((1,)),
            layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(5)),
        ]
    )
    network.compile(kopt.ScheduleFreeAdamW(), "mse")
    network.fit(np.ones((1, 1)), np.zeros((1, 1)), verbose=0)
    assert network.get_weights()[0].item() == pytest.approx(4.9975)


def test_training_and_averaged_weights_have_their_known_values():
    optimizer, w = kopt.ScheduleFreeAdamW(0.1), keras.Variable(1.0)
    for _ in range(20):
        optimizer.apply([ops.convert_to_tensor(w)], [w])
    assert w.numpy() == pytest.approx(0.135939, abs=1e-6)
    for _ in range(2):
        optimizer.finalize_variable_values([w])
        assert w.numpy() == pytest.approx(0.18588, abs=1e-5)


def test_a_later_fit_carries_on_from_the_average():
    network = model(kopt.ScheduleFreeAdamW())
    fit(network, EXAMPLES[:12])
    assert_same("two fits", fit(network, EXAMPLES[12:]), train(kopt.ScheduleFreeAdamW()))


def test_fit_shows_the_average_to_all_others_and_leaves_training_alone(tmp_path):
    network, path, seen = model(kopt.ScheduleFreeSGD(0.5)), tmp_path / "best.keras", []
    hooks = [
        callbacks.ModelCheckpoint(path),
        callbacks.LambdaCallback(on_test_begin=lambda _: seen.append(values(network.weights))),
    ]
    fit(network, epochs=2, callbacks=hooks, validation_data=(EXAMPLES, EXAMPLES[:, 0]))
    epochs = [train(kopt.ScheduleFreeSGD(0.5), steps=[*range(12)] * n) for n in (1, 2, 3)]
    assert_same("validation", seen[0], epochs[0])
    loaded = keras.models.load_model(path)
    assert_same("the checkpoint", values(loaded.weights), epochs[1])
    resumed = fit(loaded)
    assert distance(resumed, epochs[2]) < 1e-5
    assert_same("resumed", resumed, fit(network), exactly=True)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_variable_that_rests_after_a_fit_keeps_its_average():
    optimizer, weights = kopt.ScheduleFreeSGD(), variables()
    averaged = train(optimizer, weights)
    optimizer.apply([None if w.name == "bias_1" else ops.ones(w.shape) for w in weights], weights)
    optimizer.finalize_variable_values(weights)
    assert_same("resting", values(weights), {"bias_1": averaged["bias_1"]}, exactly=True)


def test_a_checkpoint_in_mid_epoch_has_the_average_too(tmp_path):
    network, path = model(kopt.ScheduleFreeSGD(0.5)), str(tmp_path / "{batch}.weights.h5")
    end = fit(
        network, callbacks=[callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=5)]
    )
    assert_same("the end", end, train(kopt.ScheduleFreeSGD(0.5)))
    network.load_weights(path.format(batch=10))
    assert_same("saved", values(network.weights), train(kopt.ScheduleFreeSGD(0.5), steps=range(10)))


def test_ctrl_c_leaves_the_average_in_the_model():
    def interrupt(batch, logs):
        if batch == 6:
            raise KeyboardInterrupt

    network = model(kopt.ScheduleFreeSGD(0.5))
    with pytest.raises(KeyboardInterrupt):
        fit(network, callbacks=[callbacks.LambdaCallback(on_train_batch_begin=interrupt)])
    assert_same(
        "stopped", values(network.weights), train(kopt.ScheduleFreeSGD(0.5), steps=range(6))
    )


X = np.random.default_rng(0).normal(1, 2, (128, 3)).astype("float32")


def normalized(norm=layers.BatchNormalization):
    keras.utils.set_random_seed(0)
    parts = [layers.Dense(4), norm(), layers.Dropout(0.1), layers.Dense(1)]
    network = keras.Sequential([keras.Input((3,)), *parts])
    network.compile(kopt.ScheduleFreeAdamW(0.1), "mse")
    return network


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, i):
        return X[i::4], X[i::4, :1]


def endless():
    while True:
        yield X, X[:, :1]


FEEDS = {
    "arrays": lambda: {"x": X, "y": X[:, :1]},
    "frame": lambda: {"x": pd.DataFrame(X.astype("float64")), "y": X[:, :1], "batch_size": 64},
    "split": lambda: {"x": np.vstack([X, X + 9]), "y": np.ones(256), "validation_split": 0.5},
    "dataset": lambda: {"x": Batches()},
    "generator": lambda: {"x": endless(), "steps_per_epoch": 4, "shuffle": False},
    "own": lambda: {"x": X + 1, "y": X[:, :1], "callbacks": [kopt.AveragedWeights(X)]},
}


@pytest.mark.filterwarnings("error:Batch normalization")
@pytest.mark.parametrize("feed", FEEDS)
def test_batch_normalization_is_measured_at_the_averaged_weights(feed):
    network = normalized()
    network.fit(epochs=2, verbose=0, **FEEDS[feed]())
    hidden, norm = ops.convert_to_numpy(network.layers[0](X)), network.layers[1]
    np.testing.assert_allclose(norm.moving_mean.numpy(), hidden.mean(0), atol=1e-4)
    # Training normalizes each batch by itself, so it is the mean of the batches' variances.
    count = {"frame": 2, "generator": 1}.get(feed, 4)
    within = np.mean([hidden[i::count].var(0) for i in range(count)], axis=0)
    np.testing.assert_allclose(norm.moving_variance.numpy(), within, rtol=1e-3)
    assert norm.momentum == 0.99


def test_early_stopping_restores_the_model_that_was_validated():
    network, validation = normalized(), (X[:50], -X[:50, :1])
    stop = callbacks.EarlyStopping(patience=1, restore_best_weights=True)
    history = network.fit(
        X, X[:, :1], epochs=9, verbose=0, validation_data=validation, callbacks=[stop]
    )
    assert stop.best_epoch < len(history.epoch) - 1
    assert network.evaluate(*validation, verbose=0) == pytest.approx(
        min(history.history["val_loss"])
    )
    hidden = ops.convert_to_numpy(network.layers[0](X))
    np.testing.assert_allclose(network.layers[1].moving_mean.numpy(), hidden.mean(0), atol=1e-4)


@pytest.mark.skipif(BACKEND != "torch", reason="PyTorch's modules")
def test_so_is_pytorchs_batch_normalization():
    import torch

    module = torch.nn.BatchNorm1d(4)
    network = normalized(lambda: layers.TorchModuleWrapper(module, output_shape=(None, 4)))
    network.fit(X, X[:, :1], epochs=2, verbose=0)
    hidden = ops.convert_to_numpy(network.layers[0](X))
    np.testing.assert_allclose(module.running_mean.cpu(), hidden.mean(0), atol=1e-4)
    assert module.momentum == 0.1


@pytest.mark.parametrize(
    "make", [kopt.ScheduleFreeSGD, lambda: kopt.Lookahead(kopt.SGD(0.1))], ids=["free", "lookahead"]
)
def test_a_constrained_minimum_is_found_in_fit(make):
    dense = layers.Dense(
        1, None, False, keras.initializers.Constant(0.5), kernel_constraint="non_neg"
    )
    network = keras.Sequential([keras.Input((1,)), dense])
    network.compile(make(), "mse")
    network.fit(np.ones((200, 1)), -np.ones((200, 1)), batch_size=1, verbose=0)
    assert dense.kernel.numpy().item() == pytest.approx(0, abs=1e-6)


def falling():
    return keras.Sequential([keras.Input((1,)), layers.Dense(1, None, False, "zeros")])


class Holder(keras.Model):
    """As in a GAN, a `train_step` of its own uses an optimizer that isn't `self.optimizer`."""

    def __init__(self, place):
        super().__init__()
        self.part, self.place, optimizer = falling(), place, kopt.ScheduleFreeSGD(1.0)
        if place == "dict":
            self.optimizers = {"part": [optimizer]}
        else:
            self.part.compile(optimizer)
        self.built = True

    def train_step(self, data):
        optimizer = self.optimizers["part"][0] if self.place == "dict" else self.part.optimizer
        optimizer.apply([ops.ones((1, 1))], self.part.trainable_variables)
        return {}


@pytest.mark.skipif(BACKEND == "jax", reason="its `fit` carries the state of one optimizer")
@pytest.mark.parametrize("place", ["dict", "part"])
def test_an_optimizer_is_found_wherever_the_model_keeps_it(place):
    network, seen = Holder(place), []
    network.compile()
    watch = callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: seen.append(network.get_weights()[0].item()),
        on_train_batch_begin=lambda batch, logs: (
            batch or seen.append(network.get_weights()[0].item())
        ),
    )
    network.fit(np.ones((10, 1)), batch_size=1, epochs=2, verbose=0, callbacks=[watch])
    assert seen == pytest.approx([0, -5.5, -5.95, -10.5])


def test_the_optimizer_that_pretrained_a_part_leaves_it_alone():
    class Own(keras.Sequential):
        def train_step(self, *arguments):
            return super().train_step(*arguments)

    part, seen = falling(), []
    part.compile(kopt.ScheduleFreeSGD(0.1), "mse")
    part.fit(np.ones((5, 1)), np.ones((5, 1)), batch_size=1, verbose=0)
    network, before = Own([keras.Input((1,)), part]), part.get_weights()
    network.compile(keras.optimizers.SGD(0.1), "mse")
    watch = callbacks.LambdaCallback(on_epoch_begin=lambda *_: seen.append(part.get_weights()))
    network.fit(np.zeros((2, 1)), np.zeros((2, 1)), epochs=2, verbose=0, callbacks=[watch])
    assert seen == [before, before]


def test_a_shared_batch_normalization_gets_the_mean_of_its_calls():
    inputs, norm = keras.Input((1,)), layers.BatchNormalization()
    network = keras.Model(inputs, norm(inputs) + norm(3 * inputs + 10))
    x = (X[:, :1] - X[:, :1].mean()) / X[:, :1].std()
    network.compile(kopt.ScheduleFreeSGD(), "mse")
    network.fit(x, x, batch_size=128, verbose=0)
    found = norm.moving_mean.numpy().item(), norm.moving_variance.numpy().item()
    assert found == pytest.approx((5, 5), rel=0.01)


class Sorted(keras.utils.PyDataset):
    def __len__(self):
        return 150

    def __getitem__(self, i):
        return np.full((32, 1), 10.0 * (i >= 75), "float32"), np.zeros((32, 1), "float32")


def test_the_statistics_span_a_sorted_dataset():
    network = keras.Sequential([keras.Input((1,)), layers.BatchNormalization()])
    network.compile(kopt.ScheduleFreeSGD(), "mse")
    network.fit(Sorted(), verbose=0)
    assert network.layers[0].moving_mean.numpy().item() == pytest.approx(5, abs=0.3)


@pytest.mark.parametrize("kind", [kopt.SGD, keras.optimizers.SGD])
def test_a_loaded_model_still_refreshes_its_statistics(kind, tmp_path):
    network = normalized()
    network.compile(kopt.with_options(kind(0.1), refresh_batch_norm=True), "mse")
    network.save(tmp_path / "model.keras")
    network = keras.models.load_model(tmp_path / "model.keras")
    network.fit(X, X[:, :1], verbose=0)
    hidden = ops.convert_to_numpy(network.layers[0](X))
    np.testing.assert_allclose(network.layers[1].moving_mean.numpy(), hidden.mean(0), atol=1e-4)


def test_a_custom_loop_resumes_with_an_optimizer_that_is_not_built():
    first, second, weights, store = kopt.ScheduleFreeSGD(), kopt.ScheduleFreeSGD(), variables(), {}
    train(first, weights, steps=range(5))
    first.save_own_variables(store)
    second.load_own_variables(store)
    second.swap_weights(averaged=False)
    second.build(weights)
    assert_same(
        "resumed", train(second, weights, steps=range(5, 12)), train(kopt.ScheduleFreeSGD())
    )
