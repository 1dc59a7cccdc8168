"""Validating and saving a Schedule-Free model at its averaged weights."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from keras import ops

from .backend import backend
from .backend.keras_internals import all_layers, trained_by
from .loss_scale import inner_optimizer
from .optimizer import Optimizer


def batch_norm_layers(model: keras.Model) -> list[keras.layers.BatchNormalization]:
    layers = all_layers(model)
    return [x for x in layers if isinstance(x, keras.layers.BatchNormalization) and x.trainable]


@backend.unrecorded
def refresh_batch_norm(
    model: keras.Model, batches: Iterable[Any], forward: Callable[[Any], Any] | None = None
) -> None:
    """Set batch normalization's statistics to their mean over some batches of inputs.

    Nothing else in the model changes, not even the random state of its dropout layers.

    Args:
        model: The model, at the weights that the statistics should suit.
        batches: Batches of training inputs.
        forward: Replaces `model(x, training=True)`, for instance by a compiled version.
    """
    layers = batch_norm_layers(model)
    if not layers:
        return
    statistics = [v for layer in layers for v in (layer.moving_mean, layer.moving_variance)]
    before = [(v, ops.copy(v.value)) for v in model.non_trainable_variables]
    momenta = [layer.momentum for layer in layers]
    seen = []
    try:
        for layer in layers:
            layer.momentum = 0.0
        for x in batches:
            forward(x) if forward else model(x, training=True)
            seen.append([ops.copy(v.value) for v in statistics])
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum
        for variable, value in before:
            variable.assign(value)
    if not seen:
        raise ValueError("No batches to measure batch normalization's statistics on.")
    for variable, values in zip(statistics, zip(*seen, strict=True), strict=True):
        variable.assign(ops.mean(ops.stack(list(values)), axis=0))


class AveragedWeights(keras.callbacks.Callback):
    """Keeps a Schedule-Free model at its averaged weights, except while it trains.

    Validation, checkpoints and early stopping then see the weights that you will use.

    Args:
        inputs: Training inputs, for a model with batch normalization, whose statistics were
            gathered at the training weights. Arrays, or a dataset of batches.
        batch_size: The size of a batch cut from arrays.
        batches: How many batches to measure the statistics on.
    """

    def __init__(self, inputs: Any = None, batch_size: int = 32, batches: int = 50) -> None:
        super().__init__()
        self.inputs, self.batch_size, self.batches = inputs, batch_size, batches
        self._training = False

    def _swap(self, averaged: bool) -> None:
        outer = inner_optimizer(self.model.optimizer)
        trainable = {id(v) for v in self.model.trainable_variables}
        for optimizer in getattr(outer, "optimizers", [outer]):
            if isinstance(optimizer, Optimizer):
                variables = [v for v in trained_by(optimizer) if id(v) in trainable]
                optimizer.swap_weights(averaged, variables)

    def _input_batches(self) -> Iterator[Any]:
        arrays = keras.tree.flatten(self.inputs)
        if not hasattr(arrays[0], "shape"):
            for batch in itertools.islice(self.inputs, self.batches):
                yield keras.utils.unpack_x_y_sample_weight(batch)[0]
            return
        # Strided, so that each batch spans the data even if that is sorted.
        stride = max(1, len(arrays[0]) // self.batch_size)
        for first in range(min(self.batches, stride)):
            yield keras.tree.pack_sequence_as(self.inputs, [x[first::stride] for x in arrays])

    def _leave_training(self) -> None:
        if self._training:
            self._training = False
            self._swap(averaged=True)
            if self.inputs is not None:
                refresh_batch_norm(self.model, self._input_batches())

    def on_train_begin(self, logs: Any = None) -> None:
        if self.inputs is None and batch_norm_layers(self.model):
            warnings.warn(
                "This model has batch normalization, whose statistics won't suit the averaged "
                "weights. Pass training inputs: `AveragedWeights(x_train)`.",
                stacklevel=2,
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._swap(averaged=False)
        self._training = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Before any `on_epoch_end`, so that the order of callbacks doesn't matter.
        if self.params.get("steps") and batch + 1 >= self.params["steps"]:
            self._leave_training()

    def on_test_begin(self, logs: Any = None) -> None:
        self._leave_training()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._leave_training()
