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

    def scheduled(self, tuned: Mapping[str, Any]) -> dict[str, Any]:
        """The tuned values, with the schedule for `learning_rate`."""
        if self.schedule == "constant":
            return dict(tuned)
        values = self.hyperparameters(tuned)
        rate = schedules.build(self.schedule, values["learning_rate"], self.updates(values))
        return {**tuned, "learning_rate": rate}

    def updates(self, hyperparameters: Mapping[str, Any]) -> int:
        """How far a schedule counts. Keras's optimizers show it batches, and kopt's updates."""
        counts_updates = hasattr(self.spec.kind, "rule")
        group = hyperparameters.get("gradient_accumulation_steps") if counts_updates else None
        return max(1, self.epochs * self.batches // (group or 1))

    def optimizer(self, tuned: Mapping[str, Any]) -> Any:
        return self.spec.make(self.scheduled(tuned))

    def code(self, tuned: Mapping[str, Any]) -> str:
        return self.spec.code(self.scheduled(tuned))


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


def _schedule(name: Any) -> str:
    spelled = str(name).strip().lower().replace("_", "-")
    if spelled not in schedules.NAMES:
        raise unknown("schedule", str(name), schedules.NAMES)
    return spelled


def line_up(
    problem: Problem, optimizers: Any, batch_size: Any, schedule: Any, epochs: int
) -> list[Contender]:
    """Every combination of the optimizers, batch sizes and schedules."""
    sizes = dict.fromkeys(_batch_size(problem, x) for x in _several(batch_size) or [None])
    shapes = dict.fromkeys(_schedule(x) for x in _several(schedule) or ["constant"])
    contenders = []
    for spec, size, shape in itertools.product(
        parsing.resolve(_several(optimizers)), sizes, shapes
    ):
        if shape != "constant" and callable(spec.given.get("learning_rate")):
            raise KoptError(f"{spec.label} has a schedule of its own, so it can't take {shape}.")
        parts = [spec.label]
        if size not in (problem.batch_size, "stream"):
            parts.append(f"batch {size}")
        if shape != "constant":
            parts.append(shape)
        batches = problem.train.batch_count(size)
        contenders.append(Contender(", ".join(parts), spec, size, shape, epochs, batches))
    if len(contenders) > MAX_CONTENDERS:
        raise KoptError(f"That makes {len(contenders)} contenders; the limit is {MAX_CONTENDERS}.")
    return contenders
