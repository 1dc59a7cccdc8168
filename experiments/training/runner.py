"""What a trial needs of a backend, and the epoch loop of those that compile their epochs."""

import gc
import time
from typing import Any

import keras
from keras import ops

from kopt.backend import tracing
from kopt.integration.callbacks import AveragedWeights, has_batch_norm, needs_averaged_weights
from kopt.integration.wrappers import within

from ..contenders.contender import Contender
from ..problems.callbacks import Callback
from ..records import Identity, Trial
from ..seeding import seed_all
from . import configs, heap
from .setup import Setup
from .training import CompiledTraining, Row, Training

_KEPT_BYTES = 2**26


class Runner:
    """Trains and evaluates one model, which is compiled once for each contender.

    Attributes:
        name: What the runs are tagged with.
    """

    name: str

    def __init__(self, setup: Setup) -> None:
        self.setup, self.model = setup, setup.model
        self.variables = self.model.trainable_variables + self.model.non_trainable_variables
        self._trainings: dict[str, Any] = {}
        self._forward = tracing.training_pass(self.model)

    def identity(self) -> Identity:
        """That of all that the model computes."""
        raise NotImplementedError

    def trace_optimizer(self, contender: Contender) -> str | None:
        """A hash of all that its optimizer computes, if this runner traces that."""
        return None

    def evaluate(self, split: Any, batch_size: int) -> Row:
        """The loss and the metrics, by Keras's names. A stream has its own batches."""
        raise NotImplementedError

    def _compile(self, contender: Contender, trial: Trial, split: Any) -> Training:
        raise NotImplementedError

    def is_spent(self) -> bool:
        """Whether a trial has changed the model in a way that `load` doesn't undo."""
        return False

    def load(self, values: list[Any]) -> None:
        """Set the trainable variables and then the others, and reset the metrics."""
        for variable, value in zip(self.variables, values, strict=True):
            # JAX's `fit` overwrites the arrays that it is given.
            variable.assign(ops.copy(value))
        self.model.reset_metrics()

    def start(self, contender: Contender, trial: Trial, split: Any) -> tuple[Training, float]:
        """An optimizer as new, and the seconds spent compiling."""
        training, seconds = self._trainings.pop(contender.name, None), 0.0
        self.model.train_function = None
        self.setup.use(None)
        is_stale = self._make_room()
        if training and not training.adopt(contender, trial):
            training, is_stale = None, True
        if is_stale:
            # Their state and graphs refer to each other, and must go before more are made.
            gc.collect()
        if training is None:
            start = time.perf_counter()
            training = self._compile(contender, trial, split)
            seconds = time.perf_counter() - start
        training.begin(split)
        if training.state_bytes > _KEPT_BYTES // 8:
            heap.trim()
        self._trainings[contender.name] = training
        return training, seconds

    def _make_room(self) -> bool:
        """Shelve the idle contenders if their state is large. True if one also had to be dropped.

        That is the last resort, since TensorFlow never frees what XLA has compiled.
        """

        def is_crowded() -> bool:
            return sum(x.held_bytes for x in self._trainings.values()) > _KEPT_BYTES

        count = len(self._trainings)
        if is_crowded():
            for training in self._trainings.values():
                training.shelve()
        while is_crowded():
            del self._trainings[max(self._trainings, key=lambda x: self._trainings[x].held_bytes)]
        return len(self._trainings) < count

    def _averaged_weights(self, training: Training) -> AveragedWeights:
        return AveragedWeights()

    def _averaging(self, training: Training) -> list[Callback]:
        """The callback that `fit` would add, if any, with its forward pass compiled already."""
        if not needs_averaged_weights(self.model):
            return []
        callback, split = self._averaged_weights(training), training.split
        if has_batch_norm(self.model):
            inputs = split.open() if split.is_stream else split.data[0]
            size = None if split.is_stream else split.batch_length(training.contender.batch_size)
            callback.attach({"self": self.model, "x": inputs, "batch_size": size}, [])
            callback.forward = self._forward
        return [callback]

    def fit(self, training: Training, seed: int, watched: Any, callbacks: list[Callback]) -> None:
        """Do what `model.fit` does, with `watched` for its validation data."""
        raise NotImplementedError


class CompiledRunner(Runner):
    """One whose trainings run a whole epoch in one call."""

    has_slow_loop = False

    def _hash_steps(self) -> str | None:
        """That of the traced steps and metrics. None if they call back into Python."""
        raise NotImplementedError

    def _hash_training(self, training: CompiledTraining) -> str | None:
        """The same for a step with this optimizer, and for its `_after_steps`."""
        raise NotImplementedError

    def identity(self) -> Identity:
        program = self._hash_steps()
        return Identity(program) if program else configs.of_model(self.model)

    def trace_optimizer(self, contender: Contender) -> str | None:
        trial, split = Trial("final", 0, {}), self.setup.problem.train
        try:
            return self._hash_training(CompiledTraining(self.setup, contender, trial, split))
        except Exception:
            # Its first trial will fail too, and report why.
            return None

    @staticmethod
    def _after_steps(training: CompiledTraining) -> None:
        training.swap_weights(averaged=True)
        training.swap_weights(averaged=False)
        training.finish()

    def _averaged_weights(self, training: Training) -> AveragedWeights:
        assert isinstance(training, CompiledTraining)
        return _CompiledSwaps(training)

    def fit(self, training: Training, seed: int, watched: Any, callbacks: list[Callback]) -> None:
        assert isinstance(training, CompiledTraining)
        if training.split.is_stream:
            # The batches for batch normalization are opened before those to train on.
            seed_all(seed)
        hooks = keras.callbacks.CallbackList(
            [*self._averaging(training), *callbacks],
            model=self.model,
            epochs=training.contender.epochs,
            steps=training.batches,
        )
        self.model.stop_training = False
        hooks.on_train_begin()
        for epoch, train in enumerate(training.epochs(seed)):
            hooks.on_epoch_begin(epoch)
            logs = train()
            if watched:
                hooks.on_test_begin()
                scores = self.evaluate(watched, training.evaluation_batch_size)
                logs |= {f"val_{name}": x for name, x in scores.items()}
                hooks.on_test_end()
            hooks.on_epoch_end(epoch, logs)
            if self.model.stop_training:
                break
        training.finish()
        hooks.on_train_end()


class _CompiledSwaps(AveragedWeights):
    """Run op by op, two swaps would take longer than a small model's epoch."""

    def __init__(self, training: CompiledTraining) -> None:
        super().__init__()
        self._move = (
            training.swap_weights if any(x.keeps_average for x in within(training.inner)) else None
        )

    def swap(self, averaged: bool) -> None:
        if self._move:
            self._move(averaged)
