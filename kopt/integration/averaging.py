"""Showing a Schedule-Free model's averaged weights to everything but its training."""

import collections
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from ..backend import tracing
from ..backend.keras_internals import saves_after_batch, trained_by
from ..model.norms import has_batch_norm, refresh_batch_norm
from ..optimizer import Optimizer
from .inputs import input_batches, training_share
from .options import refreshes_batch_norm
from .wrappers import optimizers_of, own_optimizers, parts_of

_ENOUGH_EXAMPLES = 1600
_borrowed: "weakref.WeakKeyDictionary[keras.Model, dict[Optimizer, int]]" = (
    weakref.WeakKeyDictionary()
)
"""For the optimizers of the models within a model: their steps when that first began to train."""


def needs_averaged_weights(model: keras.Model) -> bool:
    """Whether its `fit` gets the `AveragedWeights` callback."""
    keeps_average = any(x.keeps_average for x in optimizers_of(model))
    return keeps_average or refreshes_batch_norm(model.optimizer)


def swap_weights(model: keras.Model, averaged: bool) -> None:
    """Move it to its averaged or its training weights.

    The optimizer of a model within it may be left over from pretraining. So that one only leaves
    its average once it has been seen to take steps.
    """
    trainable, own = {id(v) for v in model.trainable_variables}, own_optimizers(model)
    for optimizer in optimizers_of(model):
        if optimizer.keeps_average and (
            averaged or optimizer in own or _is_in_use(optimizer, model)
        ):
            variables = [v for v in trained_by(optimizer) if id(v) in trainable]
            optimizer.swap_weights(averaged, variables)


def _is_in_use(optimizer: Optimizer, model: keras.Model) -> bool:
    calls = optimizer.rate.calls()
    return _borrowed.setdefault(model, {}).setdefault(optimizer, calls) != calls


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
        self.batch_size, self._share = arguments.get("batch_size") or 32, training_share(arguments)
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
        swap_weights(self.model, averaged)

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
