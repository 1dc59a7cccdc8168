"""The callbacks that kopt adds to `fit`: for the rate, and for averaged weights."""

import collections
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from ..backend import stepping, tracing
from ..backend.keras_internals import all_layers, saves_after_batch, trained_by
from ..optimizer import Optimizer
from .inputs import input_batches
from .options import refreshes_batch_norm
from .wrappers import optimizers_of, parts_of

_ENOUGH_EXAMPLES = 1600


class RateKeeper(keras.callbacks.Callback):
    """Fits schedules to this `fit`, and warns of a rate that stays at 0."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        super().__init__()
        self._optimizers, self._is_first_batch = optimizers, False
        self._began_at_zero: list[Optimizer] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # At every epoch, since only then is it known where `BackupAndRestore` resumes.
        self._is_first_batch, batches = True, self.params.get("steps") or 0
        for optimizer in self._optimizers:
            optimizer.rate.fit_to(epoch * batches, self.params.get("epochs", 0) * batches)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # By now, other callbacks have set the epoch's rate.
        if self._is_first_batch:
            self._is_first_batch = False
            self._began_at_zero = [x for x in self._optimizers if _rate_is_zero(x, ahead=1)]
            for optimizer in self._began_at_zero:
                if optimizer.rate.is_scheduled:
                    _warn_of_zero_rate(optimizer)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for optimizer in self._optimizers:
            # Another callback may move a number through 0, so it must be 0 at both ends.
            is_suspect = optimizer.rate.is_scheduled or optimizer in self._began_at_zero
            if is_suspect and _rate_is_zero(optimizer, ahead=-1):
                _warn_of_zero_rate(optimizer)


def _rate_is_zero(optimizer: Optimizer, ahead: int) -> bool:
    """A schedule must be 0 for two updates in a row, since a warm-up may start at 0."""
    if not optimizer.rate.is_scheduled:
        return optimizer.rate.as_typed() == 0
    update = int(ops.convert_to_numpy(optimizer.iterations)) + ahead
    return update > 0 and all(float(optimizer.rate.at(x)) == 0 for x in (update, update - 1))


def _warn_of_zero_rate(optimizer: Optimizer) -> None:
    advice = "Set `optimizer.learning_rate` to train."
    if optimizer.rate.is_scheduled:
        advice = (
            "If its schedule has ended, call `optimizer.reset()` to start it again, or use one "
            "from `kopt.schedules`, which fit themselves to each `fit`."
        )
    name = type(optimizer).__name__
    warnings.warn(f"{name} is training at a learning rate of 0. {advice}", stacklevel=1)


def batch_norm_layers(model: keras.Model) -> list[keras.layers.BatchNormalization]:
    layers = all_layers(model)
    return [x for x in layers if isinstance(x, keras.layers.BatchNormalization) and x.trainable]


def has_batch_norm(model: keras.Model) -> bool:
    return bool(batch_norm_layers(model) or tracing.native_norms(all_layers(model)))


def needs_averaged_weights(model: keras.Model) -> bool:
    """Whether its `fit` gets the `AveragedWeights` callback."""
    keeps_average = any(x.keeps_average for x in optimizers_of(model))
    return keeps_average or refreshes_batch_norm(model.optimizer)


@stepping.unrecorded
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
        with tracing.averaging(tracing.native_norms(all_layers(model))):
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

    Attributes:
        forward: Replaces `model(x, training=True)` for those measurements.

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
        self.forward: Callable[[Any], Any] | None = None

    def attach(self, arguments: dict[str, Any], others: Sequence[keras.callbacks.Callback]) -> None:
        """Take the inputs from the `arguments` of `fit`, which calls this by itself.

        A generator among them is replaced by one that remembers its latest batches.
        """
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
        # A generator's batches may be arriving in another thread.
        data = self.inputs.copy() if isinstance(self.inputs, collections.deque) else self.inputs
        batches, examples = input_batches(data, self.batch_size, self._share), 0
        for batch in itertools.islice(batches, self.batches):
            yield batch
            if (examples := examples + keras.tree.flatten(batch)[0].shape[0]) >= self._enough:
                return

    def swap(self, averaged: bool) -> None:
        """Move the model to its averaged or its training weights."""
        trainable = {id(v) for v in self.model.trainable_variables}
        for optimizer in optimizers_of(self.model):
            optimizer.swap_weights(
                averaged, [v for v in trained_by(optimizer) if id(v) in trainable]
            )

    def leave_training(self) -> None:
        """Move to the averaged weights, and measure batch normalization for them."""
        if self._training:
            self._training = False
            self.swap(averaged=True)
            self._refresh()

    def _refresh(self) -> None:
        if not has_batch_norm(self.model):
            return
        try:
            self.forward = self.forward or tracing.training_pass(self.model)
            refresh_batch_norm(self.model, self._input_batches(), self.forward)
        except Exception as error:
            # A model with its own `train_step` may not be callable on what `fit` is given.
            warnings.warn(
                "Batch normalization's statistics don't suit the averaged weights, since calling "
                f"the model on its inputs failed ({type(error).__name__}: {error}). Pass inputs "
                "that it takes to `kopt.AveragedWeights`, or use `kopt.refresh_batch_norm`.",
                stacklevel=1,
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._training = True
        self.swap(averaged=False)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._training:
            self._training = True
            self.swap(averaged=False)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if any(saves_after_batch(saver, batch) for saver in self._savers):
            self.leave_training()

    def on_test_begin(self, logs: Any = None) -> None:
        self.leave_training()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.leave_training()

    def on_train_end(self, logs: Any = None) -> None:
        # Only now has `fit` put the running average of `use_ema` into the model.
        if self.model.optimizer and any(x.use_ema for x in parts_of(self.model.optimizer)):
            self._refresh()
