"""The runner that compiles whole epochs for TensorFlow."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ....contenders.contender import Contender
from ....problems.splits import leaves
from ....problems.streams import Split, Stream
from ....records import Trial, digest
from ....seeding import seed_all
from ...backend import operations
from ...shared_model import SharedModel, StandInOptimizer
from ..program import EpochProgram, Program
from ..runner import EpochRunner
from . import datasets, graphs, loops
from .compiled import SEEDED_WHEN_TRACED, TensorFlowProgram, suits_xla


class TensorFlowRunner(EpochRunner):
    name = "tensorflow"

    def __init__(self, shared: SharedModel) -> None:
        super().__init__(shared)
        self._signature = datasets.signature(shared.problem.train.first_batch())
        self._traced = self._trace()
        operations = set.union(*map(graphs.operations, self._traced))
        self.is_random = any(op.startswith(SEEDED_WHEN_TRACED) for op in operations)
        self._suits_xla = suits_xla(self.model, operations) and not isinstance(
            shared.problem.train, Stream
        )
        self._evaluators: dict[Any, Callable[[Any], dict[str, float]]] = {}
        # As a method, TensorFlow would count each study's trace as a retracing, and warn.
        self._load = tf.function(functools.partial(self._assign), autograph=False)

    def _trace(self) -> list[Any]:
        """The two steps, which also build the loss and metrics, and the end of a pass."""
        stand_in, split = StandInOptimizer(self.model), self.shared.problem.train
        self.shared.use(stand_in)
        steps = (
            loops.counting_losses(x, split) for x in (self.model.train_step, self.model.test_step)
        )
        traced = [tf.function(x).get_concrete_function(self._signature) for x in steps]
        if not stand_in.has_updated:
            raise self.shared.never_applied()
        finish = tf.function(functools.partial(loops.finish, self.model))
        return [*traced, finish.get_concrete_function(tf.TensorSpec([3]))]

    def _hash_steps(self) -> str | None:
        steps = [graphs.fingerprint(step, self.model.variables) for step in self._traced]
        return None if None in steps else digest(steps)

    def _hash_program(self, program: EpochProgram) -> str | None:
        def run(batch: Any) -> None:
            loops.counting_losses(self.model.train_step, program.split)(batch)
            self._after_steps(program)

        self.model.reset_metrics()
        traced = tf.function(run).get_concrete_function(self._signature)
        return graphs.fingerprint(traced, self.model.variables)

    def _compile(self, contender: Contender, trial: Trial) -> Program:
        seed_all(trial.seed)
        # Inside one XLA loop, a variable has no price that packing would save.
        with operations.unpacked() if self._suits_xla else contextlib.nullcontext():
            return TensorFlowProgram(self.shared, contender, trial, self._suits_xla)

    def _assign(self, values: list[Any]) -> None:
        loops.assign([v.value for v in self.variables], values)
        self.model.reset_metrics()

    def load(self, values: list[Any]) -> None:
        self._load(values)

    def _evaluator(self, split: Split, size: int) -> Callable[[Any], dict[str, float]]:
        step = loops.counting_losses(self.model.test_step, split)
        finish = functools.partial(loops.finish, self.model)
        if isinstance(split, Stream):
            tally, report = loops.over_stream(step), loops.packed(finish, tf.zeros(3))
            return lambda split: report(tally(split.one_pass(split.open())))
        sample, rows = split.first_batch(), None if self.shared.is_uneven else split.examples
        is_traced = datasets.signature(sample) == self._signature
        step = self._traced[1] if is_traced else tf.function(step)

        def evaluate(data: Any) -> loops.Logs:
            length = rows or tf.shape(leaves(data)[0])[0]
            return finish(loops.over_arrays(step, data, tf.range(length), size, length))

        compiled = loops.packed(evaluate, datasets.signature(sample, rows))
        return lambda split: compiled(operations.on_device(split))

    def evaluate(self, split: Split, batch_size: int) -> dict[str, float]:
        length = self.shared.is_uneven or split.examples
        key = split if isinstance(split, Stream) else (split.layout, length, batch_size)
        if key not in self._evaluators:
            self._evaluators[key] = self._evaluator(split, batch_size)
        return self._evaluators[key](split)
