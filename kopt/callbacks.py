"""Validating and saving a Schedule-Free model at its averaged weights."""

import collections
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from .backend import backend
from .backend.keras_internals import all_layers, saves_after_batch, trained_by
from .options import refreshes_batch_norm
from .wrappers import optimizers_of, parts_of

_ENOUGH_EXAMPLES = 1600


def batch_norm_layers(model: keras.Model) -> list[keras.layers.BatchNormalization]:
    layers = all_layers(model)
    return [x for x in layers if isinstance(x, keras.layers.BatchNormalization) and x.trainable]


def has_batch_norm(model: keras.Model) -> bool:
    return bool(batch_norm_layers(model) or backend.native_norms(all_layers(model)))


def needs_averaged_weights(model: keras.Model) -> bool:
    """Whether its `fit` gets the `AveragedWeights` callback."""
    keeps_average = any(x.keeps_average for x in optimizers_of(model))
    return keeps_average or refreshes_batch_norm(model.optimizer)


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
    if not has_batch_norm(model):
        return
    layers = batch_norm_layers(model)
    statistics = [v for layer in layers for v in (layer.moving_mean, layer.moving_variance)]
    before = [(v, ops.copy(v.value)) for v in model.non_trainable_variables]
    momenta = [layer.momentum for layer in layers]
    seen = []
    try:
        for layer in layers:
            layer.momentum = 0.0
        with backend.averaging(backend.native_norms(all_layers(model))):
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

    Validation, checkpoints and early stopping then see the weights that you will use. `fit` adds
    this callback by itself. Pass your own only to measure batch normalization on other inputs.

    Args:
        inputs: Inputs for batch normalization, whose statistics were gathered at the training
            weights. Arrays, or a dataset of batches. By default, those that `fit` trains on.
        batch_size: The size of a batch cut from `inputs`, if those are arrays.
        batches: How many batches to measure the statistics on, at most.
    """

    def __init__(self, inputs: Any = None, batch_size: int = 32, batches: int = 50) -> None:
        super().__init__()
        self.inputs, self.batch_size, self.batches = inputs, batch_size, batches
        self._training, self._share, self._enough = False, 1.0, float("inf")
        self._savers: list[keras.callbacks.Callback] = []
        self._forward: Callable[[Any], Any] | None = None

    def _join(self, arguments: dict[str, Any], others: Sequence[keras.callbacks.Callback]) -> None:
        """Learn from the arguments of `fit`. A generator among them is replaced, to listen in."""
        self._savers = [x for x in others if getattr(x, "save_freq", "epoch") != "epoch"]
        # Otherwise Keras would wait for each batch to end before it starts the next.
        self.async_safe = not self._savers
        model = arguments["self"]
        if self.inputs is not None or (model.built and not has_batch_norm(model)):
            return
        self.inputs, self._enough = arguments.get("x"), _ENOUGH_EXAMPLES
        self.batch_size = arguments.get("batch_size") or 32
        if arguments.get("validation_data") is None:
            self._share = 1 - (arguments.get("validation_split") or 0)
        if isinstance(self.inputs, Iterator):
            arguments["x"], self.inputs = self._remembering(self.inputs), collections.deque()

    def _remembering(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self.inputs.append(batch)
            size = len(keras.tree.flatten(batch)[0])
            if len(self.inputs) > min(self.batches, max(1, self._enough // size)):
                self.inputs.popleft()
            yield batch

    def _input_batches(self) -> Iterator[Any]:
        is_nested = isinstance(self.inputs, dict | list | tuple)
        arrays = keras.tree.flatten(self.inputs) if is_nested else [self.inputs]
        if hasattr(arrays[0], "shape"):
            # Strided, so that each batch spans the data even if that is sorted.
            rows = int(arrays[0].shape[0] * self._share)
            stride = max(1, rows // self.batch_size)
            cuts = ([x[first:rows:stride] for x in arrays] for first in range(stride))
            batches = (
                keras.tree.pack_sequence_as(self.inputs, x) if is_nested else x[0] for x in cuts
            )
        else:
            # A generator's batches may be arriving in another thread.
            source = (
                self.inputs.copy() if isinstance(self.inputs, collections.deque) else self.inputs
            )
            batches = (keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in source)
        examples = 0
        for batch in itertools.islice(batches, self.batches):
            yield keras.tree.map_structure(_as_input, batch)
            if (examples := examples + keras.tree.flatten(batch)[0].shape[0]) >= self._enough:
                return

    def _swap(self, averaged: bool) -> None:
        self._training = not averaged
        trainable = {id(v) for v in self.model.trainable_variables}
        for optimizer in optimizers_of(self.model):
            optimizer.swap_weights(
                averaged, [v for v in trained_by(optimizer) if id(v) in trainable]
            )

    def _leave_training(self) -> None:
        if not self._training:
            return
        self._swap(averaged=True)
        self._refresh()

    def _refresh(self) -> None:
        if not has_batch_norm(self.model):
            return
        try:
            self._forward = self._forward or backend.training_pass(self.model)
            refresh_batch_norm(self.model, self._input_batches(), self._forward)
        except Exception as error:
            # A model with its own `train_step` may not be callable on what `fit` is given.
            warnings.warn(
                "Batch normalization's statistics don't suit the averaged weights, since calling "
                f"the model on its inputs failed ({type(error).__name__}: {error}). Pass inputs "
                "that it takes to `kopt.AveragedWeights`, or use `kopt.refresh_batch_norm`.",
                stacklevel=1,
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._swap(averaged=False)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._training:
            self._swap(averaged=False)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if any(saves_after_batch(saver, batch) for saver in self._savers):
            self._leave_training()

    def on_test_begin(self, logs: Any = None) -> None:
        self._leave_training()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._leave_training()

    def on_train_end(self, logs: Any = None) -> None:
        # Only now has `fit` put the running average of `use_ema` into the model.
        if self.model.optimizer and any(x.use_ema for x in parts_of(self.model.optimizer)):
            self._refresh()


def _as_input(x: Any) -> Any:
    """A DataFrame, or another framework's tensor, as `fit` would hand it to the model."""
    if x is None or ops.is_tensor(x):
        return x
    x = np.asarray(x.toarray() if hasattr(x, "toarray") else x)
    return ops.convert_to_tensor(x, keras.config.floatx() if x.dtype.kind == "f" else None)
