"""A contender: one optimizer with one batch size and one schedule."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import KoptError, unknown, whole_number
from ..problems.problem import Problem
from . import parsing, schedules
from .specs import OptimizerSpec, settings_of

MAX_CONTENDERS = 200


@dataclass(frozen=True)
class Contender:
    name: str
    spec: OptimizerSpec
    batch_size: int | str
    schedule: str
    epochs: int
    batches: int
    """In one epoch."""

    def hyperparameters(self, tuned: Mapping[str, Any]) -> dict[str, Any]:
        """All of them, with the peak rate for `learning_rate`."""
        return self._defaults | dict(tuned)

    @functools.cached_property
    def _defaults(self) -> dict[str, Any]:
        return settings_of(self.spec.make({}))

    def scheduled(self, tuned: Mapping[str, Any], fixed: bool = False) -> dict[str, Any]:
        """The tuned values, with the schedule for `learning_rate`.

        It fits itself to any `fit`, unless it is `fixed` or Keras's optimizer needs it to be.
        """
        if self.schedule == "constant":
            return dict(tuned)
        values = self.hyperparameters(tuned)
        updates = self.updates(values, self.batches) if fixed or not self.spec.is_kopts else None
        return {
            **tuned,
            "learning_rate": schedules.build(self.schedule, values["learning_rate"], updates),
        }

    def updates(self, hyperparameters: Mapping[str, Any], batches: int) -> int:
        """How far a schedule counts. Keras's optimizers show it batches, and kopt's updates."""
        group = hyperparameters.get("gradient_accumulation_steps") if self.spec.is_kopts else None
        return max(1, self.epochs * batches // (group or 1))

    def optimizer(self, tuned: Mapping[str, Any], fixed: bool = False) -> Any:
        return self.spec.make(self.scheduled(tuned, fixed))

    def code(self, tuned: Mapping[str, Any], fixed: bool = False) -> str:
        return self.spec.code(self.scheduled(tuned, fixed))


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def _batch_size(problem: Problem, value: Any) -> int | str:
    if problem.train.is_stream:
        if value is not None:
            raise KoptError("A stream brings its own batches, so leave the batch size out.")
        return "stream"
    if value is None:
        return problem.batch_size
    if isinstance(value, str):
        if value.strip().lower() == "full":
            return "full"
        value = int(value) if value.strip().isdecimal() else value
    return whole_number('The batch size, unless it is "full",', value, 1, 10**9)


def _schedule(name: Any) -> str | None:
    if name is None:
        return None
    spelled = str(name).strip().lower().replace("_", "-")
    if spelled not in schedules.NAMES:
        raise unknown("schedule", str(name), schedules.NAMES)
    return spelled


def line_up(
    problem: Problem, optimizers: Any, batch_size: Any, schedule: Any, epochs: int
) -> list[Contender]:
    """Every combination of the optimizers, batch sizes and schedules."""
    sizes = dict.fromkeys(_batch_size(problem, x) for x in _several(batch_size) or [None])
    shapes = dict.fromkeys(_schedule(x) for x in _several(schedule) or [None])
    contenders = []
    for spec, size, shape in itertools.product(
        parsing.resolve(_several(optimizers)), sizes, shapes
    ):
        if shape not in (None, "constant") and spec.has_schedule:
            raise KoptError(f"{spec.label} has a schedule of its own, so it can't take {shape}.")
        parts = [spec.label]
        if size not in (problem.batch_size, "stream"):
            parts.append(f"batch {size}")
        if shape and shape != "constant":
            parts.append(shape)
        needs_none = spec.has_schedule or getattr(spec.kind, "keeps_average", False)
        shape = shape or ("constant" if needs_none else schedules.DEFAULT)
        batches = problem.train.batch_count(size)
        contenders.append(Contender(", ".join(parts), spec, size, shape, epochs, batches))
    if len(contenders) > MAX_CONTENDERS:
        raise KoptError(f"That makes {len(contenders)} contenders; the limit is {MAX_CONTENDERS}.")
    return contenders


def as_compiled(problem: Problem, spec: OptimizerSpec, epochs: int) -> Contender:
    """The user's own optimizer, on the problem's own batches, and with nothing added."""
    size = _batch_size(problem, None)
    return Contender(spec.label, spec, size, "constant", epochs, problem.train.batch_count(size))
