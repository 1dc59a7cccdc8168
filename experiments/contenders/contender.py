"""A contender: one optimizer with one batch size and one schedule."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kopt.integration.wrappers import within

from ..errors import KoptError, unknown, whole_number
from ..problems.problem import Problem
from ..problems.streams import Stream
from ..records import FIXED_LENGTH, FRESH_STATISTICS, RATE, WARMUP, Entry
from . import names, parsing, schedules
from .specs import OptimizerSpec

MAX_CONTENDERS = 200


@dataclass(frozen=True)
class Contender:
    name: str
    spec: OptimizerSpec
    batch_size: int | str
    schedule: str
    epochs: int
    batches: int
    """The number of batches in one epoch."""
    length: int | None = None
    """The number of batches to train on, if that is given in place of epochs."""

    @property
    def steps(self) -> int:
        return self.length or self.epochs * self.batches

    def entry(self, key: str) -> Entry:
        return Entry(key, self.name, self.spec.label, self.batch_size, self.schedule)

    def hyperparameters(self, tuned: Mapping[str, Any]) -> dict[str, Any]:
        """Every hyperparameter, with the peak rate for `learning_rate`."""
        return self._defaults | dict(tuned)

    @functools.cached_property
    def _defaults(self) -> dict[str, Any]:
        return self.spec.defaults()

    @property
    def warmup(self) -> float | None:
        """That of the schedule that kopt gives it, if any."""
        is_its_own = self.schedule == "constant" or WARMUP in self._defaults
        return None if is_its_own else schedules.build(self.schedule, 1.0).warmup

    def arguments(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that are the optimizer's, and not its schedule's."""
        return {k: x for k, x in settings.items() if k != WARMUP or self.warmup is None}

    def scheduled(self, tuned: Mapping[str, Any], steps: int | None = None) -> dict[str, Any]:
        """The tuned values, with the schedule for `learning_rate`.

        It fits itself to any `fit`, unless it is given its `steps`, or the optimizer is Keras's.
        """
        if self.schedule == "constant":
            return dict(tuned)
        values = self.hyperparameters(tuned)
        is_fixed = steps or not self.spec.is_kopts
        updates = self.updates(values, steps or self.steps) if is_fixed else None
        arguments = self.arguments(tuned)
        options = {name: x for name, x in tuned.items() if name not in arguments}
        return arguments | {RATE: schedules.build(self.schedule, values[RATE], updates, **options)}

    def updates(self, hyperparameters: Mapping[str, Any], steps: int) -> int:
        """How far a schedule counts. Keras's optimizers show it batches, and kopt's updates."""
        group = hyperparameters.get("gradient_accumulation_steps") if self.spec.is_kopts else None
        return max(1, steps // (group or 1))

    def optimizer(self, tuned: Mapping[str, Any], steps: int | None = None) -> Any:
        return self.spec.make(self.scheduled(tuned, steps))

    def code(self, tuned: Mapping[str, Any], steps: int | None = None) -> str:
        return self.spec.code(self.scheduled(tuned, steps))

    @property
    def facts(self) -> dict[str, str]:
        """What a report needs to know about its `code`."""
        rate = self.scheduled({}).get(RATE, self.spec.given.get(RATE))
        length = getattr(rate, "steps", None) or getattr(rate, "decay_steps", None)
        facts = {
            "kopt.imports": "\n".join(dict.fromkeys(self.spec.imports)),
            FIXED_LENGTH: "true" if length else "",
            FRESH_STATISTICS: "true" if self.spec.options.get("refresh_batch_norm") else "",
        }
        return {name: x for name, x in facts.items() if x}


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def _batch_size(problem: Problem, value: Any) -> int | str:
    if isinstance(problem.train, Stream):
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
    if spelled not in names.SCHEDULES:
        raise unknown("schedule", str(name), names.SCHEDULES)
    return spelled


def _check_schedule(problem: Problem, spec: OptimizerSpec, shape: str | None) -> None:
    is_asked = shape not in (None, "constant")
    if is_asked and spec.has_schedule:
        raise KoptError(f"{spec.label} has a schedule of its own, so it can't take {shape}.")
    if is_asked and not spec.takes_rate:
        raise KoptError(f"{spec.label} runs as it was made, so it can't take {shape}.")
    if problem.sets_rate and (is_asked or spec.has_schedule):
        raise KoptError(
            f"One of the problem's callbacks sets the rate, so {spec.label} can't have a schedule."
        )


def _contender(
    problem: Problem, name: str, spec: OptimizerSpec, size: int | str, shape: str, epochs: int
) -> Contender:
    batches = problem.train.batch_count(size)
    epochs = math.ceil(problem.steps / batches) if problem.steps else epochs
    return Contender(name, spec, size, shape, epochs, batches, problem.steps)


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
        _check_schedule(problem, spec, shape)
        parts = [spec.label]
        if size not in (problem.batch_size, "stream"):
            parts.append(f"batch {size}")
        if shape and shape != "constant":
            parts.append(shape)
        keeps_average = getattr(spec.kind, "keeps_average", False)
        needs_none = keeps_average or problem.sets_rate or not spec.takes_rate
        shape = shape or ("constant" if needs_none else schedules.DEFAULT)
        contenders.append(_contender(problem, ", ".join(parts), spec, size, shape, epochs))
    if len(contenders) > MAX_CONTENDERS:
        raise KoptError(f"That makes {len(contenders)} contenders; the limit is {MAX_CONTENDERS}.")
    return contenders


def as_compiled(problem: Problem, spec: OptimizerSpec, epochs: int) -> Contender:
    """The user's own optimizer, on the problem's own batches, and with nothing added."""
    return _contender(problem, spec.label, spec, _batch_size(problem, None), "constant", epochs)


def treated_alike(
    contenders: list[Contender], settings: Mapping[str, Any], has_batch_norm: bool
) -> list[Contender]:
    """Give all contenders the problem's settings, and fresh batch-norm statistics if any has them.

    Schedule-Free needs those, but they help any optimizer, and mustn't be why it wins.
    """
    specs = [x.spec.inheriting(settings) if settings else x.spec for x in contenders]
    if has_batch_norm:
        averages = [any(x.keeps_average for x in within(spec.make({}))) for spec in specs]
        for i, keeps_average in enumerate(averages):
            if any(averages) and not keeps_average:
                specs[i] = specs[i].with_options(refresh_batch_norm=True)
    return [dataclasses.replace(x, spec=spec) for x, spec in zip(contenders, specs, strict=True)]
