"""What a trial needs of a backend, and the epoch loop of those that compile their epochs."""

import gc
import time
from typing import Any

import keras

from kopt.backend import tracing
from kopt.integration.averaging import AveragedWeights, needs_averaged_weights
from kopt.integration.wrappers import within
from kopt.model.norms import has_batch_norm

from ...contenders.contender import Contender
from ...problems.callbacks import Callback
from ...problems.streams import Split, Stream
from ...records import Identity, Trial
from ...seeding import seed_all
from .. import configs
from ..backend import operations
from ..shared_model import SharedModel
from .program import EpochProgram, Program, Row

_KEPT_BYTES = 2**26


class Runner:
    """Trains and evaluates one model, which is compiled once for each contender.

    Attributes:
        name: What the runs are tagged with.
        is_random: Whether the model's step draws numbers that were seeded when it was traced.
    """

    name: str
    program_kind: type[Program]
    is_random = False

    def __init__(self, shared: SharedModel) -> None:
        self.shared, self.model = shared, shared.model
        self.variables = self.model.trainable_variables + self.model.non_trainable_variables
        self._programs: dict[str, Any] = {}
        self._forward = tracing.training_pass(self.model)

    def identity(self) -> Identity:
        """Identifies everything that the model computes."""
        raise NotImplementedError

    def trace_optimizer(self, contender: Contender) -> str | None:
        """A hash of all that its optimizer computes, if this runner traces that."""
        return None

    def evaluate(self, split: Split, batch_size: int) -> Row:
        """The loss and the metrics, by Keras's names. A stream has its own batches."""
        raise NotImplementedError

    def _compile(self, contender: Contender, trial: Trial) -> Program:
        return self.program_kind(self.shared, contender, trial)

    def needs_new_model(self) -> bool:
        """Whether a trial has changed the model in a way that `load` doesn't undo."""
        return False

    def load(self, values: list[Any]) -> None:
        """Set the trainable variables and then the others, and reset the metrics."""
        raise NotImplementedError

    def start(self, contender: Contender, trial: Trial) -> tuple[Program, float]:
        """The contender's program, reset for this trial, and the seconds spent compiling it."""
        program, seconds = self._programs.pop(contender.name, None), 0.0
        self.model.train_function = None
        self.shared.use(None)
        has_dropped = self._free_idle_state()
        if program and (self.is_random or not program.reuse_for(contender, trial)):
            program, has_dropped = None, True
        if has_dropped:
            # Their state and graphs refer to each other, and must go before more are made.
            gc.collect()
        if program is None:
            start = time.perf_counter()
            program = self._compile(contender, trial)
            seconds = time.perf_counter() - start
        program.begin(trial)
        if program.state_bytes > _KEPT_BYTES // 8:
            operations.return_freed_memory()
        self._programs[contender.name] = program
        return program, seconds

    def _free_idle_state(self) -> bool:
        """Free the idle contenders' state if it is large. True if a program also had to go.

        That is the last resort, since TensorFlow never frees what XLA has compiled.
        """

        def is_crowded() -> bool:
            return sum(x.held_bytes for x in self._programs.values()) > _KEPT_BYTES

        count = len(self._programs)
        if is_crowded():
            for program in self._programs.values():
                program.free_state()
        while is_crowded():
            del self._programs[max(self._programs, key=lambda x: self._programs[x].held_bytes)]
        return len(self._programs) < count

    def _averaging(self, program: Program, callback: AveragedWeights) -> list[Callback]:
        """The callback if `fit` would add one, with its forward pass compiled already."""
        if not needs_averaged_weights(self.model):
            return []
        if has_batch_norm(self.model):
            split, size = program.split, program.batch_length
            inputs = split.open() if isinstance(split, Stream) else split.data[0]
            callback.attach({"self": self.model, "x": inputs, "batch_size": size}, [])
            callback.forward = self._forward
        return [callback]

    def fit(self, program: Program, watched: Split | None, callbacks: list[Callback]) -> None:
        """Do what `model.fit` does, with `watched` for its validation data."""
        raise NotImplementedError


class EpochRunner(Runner):
    """A runner whose programs train a whole epoch in one call."""

    has_slow_loop = False

    def _hash_steps(self) -> str | None:
        """A hash of the traced steps and metrics. None if they call back into Python."""
        raise NotImplementedError

    def _hash_program(self, program: EpochProgram) -> str | None:
        """A hash of a step with this program's optimizer, and of `_after_steps`."""
        raise NotImplementedError

    def identity(self) -> Identity:
        self.model.reset_metrics()
        traced = self._hash_steps()
        return Identity(traced) if traced else configs.of_model(self.model)

    def trace_optimizer(self, contender: Contender) -> str | None:
        try:
            return self._hash_program(EpochProgram(self.shared, contender, Trial("final", 0, {})))
        except Exception:
            # Its first trial will fail too, and report why.
            return None

    @staticmethod
    def _after_steps(program: EpochProgram) -> None:
        program.swap_weights(averaged=True)
        program.swap_weights(averaged=False)
        program.finish()

    def fit(self, program: Program, watched: Split | None, callbacks: list[Callback]) -> None:
        assert isinstance(program, EpochProgram)
        # A stream's batches for batch normalization are opened before those to train on.
        if self.is_random or isinstance(program.split, Stream):
            seed_all(program.seed)
        hooks = keras.callbacks.CallbackList(
            [*self._averaging(program, _CompiledSwaps(program)), *callbacks],
            model=self.model,
            epochs=len(program.epoch_lengths),
            steps=program.batches,
        )
        self.model.stop_training = False
        hooks.on_train_begin()
        epochs = program.split.epochs(program.seed)
        for epoch, length in enumerate(program.epoch_lengths):
            hooks.on_epoch_begin(epoch)
            logs = program.train_epoch(epochs, length)
            if watched:
                hooks.on_test_begin()
                scores = self.evaluate(watched, program.evaluation_batch_size)
                logs |= {f"val_{name}": x for name, x in scores.items()}
                hooks.on_test_end()
            hooks.on_epoch_end(epoch, logs)
            if self.model.stop_training:
                break
        program.finish()
        hooks.on_train_end()


class _CompiledSwaps(AveragedWeights):
    """Run op by op, two swaps would take longer than a small model's epoch."""

    def __init__(self, program: EpochProgram) -> None:
        super().__init__()
        self._program = program

    def swap(self, averaged: bool) -> None:
        if any(x.keeps_average for x in within(self._program.inner)):
            self._program.swap_weights(averaged)
