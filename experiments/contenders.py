"""A contender: one optimizer with one batch size and one schedule."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import recipes, schedules
from .errors import KoptError, unknown, whole_number
from .problems.problem import Problem
from .recipes import Recipe

MAX_CONTENDERS = 200


@dataclass(frozen=True)
class Contender:
    name: str
    recipe: Recipe
    batch_size: int | str
    schedule: str
    epochs: int
    batches: int
    """In one epoch."""

    def hyperparameters(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """All of them, with the peak rate for `learning_rate`."""
        return self._defaults | dict(settings)

    @functools.cached_property
    def _defaults(self) -> dict[str, Any]:
        return recipes.settings_of(self.recipe.make({}))

    def scheduled(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings, with the schedule for `learning_rate`."""
        if self.schedule == "constant":
            return dict(settings)
        values = self.hyperparameters(settings)
        rate = schedules.build(self.schedule, values["learning_rate"], self.updates(values))
        return {**settings, "learning_rate": rate}

    def updates(self, hyperparameters: Mapping[str, Any]) -> int:
        """How far a schedule counts. Keras's optimizers show it batches, and kopt's updates."""
        counts_updates = hasattr(self.recipe.kind, "rule")
        group = hyperparameters.get("gradient_accumulation_steps") if counts_updates else None
        return max(1, self.epochs * self.batches // (group or 1))

    def optimizer(self, settings: Mapping[str, Any]) -> Any:
        return self.recipe.make(self.scheduled(settings))

    def code(self, settings: Mapping[str, Any]) -> str:
        return self.recipe.code(self.scheduled(settings))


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
    for recipe, size, shape in itertools.product(
        recipes.resolve(_several(optimizers)), sizes, shapes
    ):
        if shape != "constant" and callable(recipe.given.get("learning_rate")):
            raise KoptError(f"{recipe.label} has a schedule of its own, so it can't take {shape}.")
        parts = [recipe.label]
        parts += [f"batch {size}"] * (size not in (problem.batch_size, "stream"))
        parts += [shape] * (shape != "constant")
        batches = problem.train.batch_count(size)
        contenders.append(Contender(", ".join(parts), recipe, size, shape, epochs, batches))
    if len(contenders) > MAX_CONTENDERS:
        raise KoptError(f"That makes {len(contenders)} contenders; the limit is {MAX_CONTENDERS}.")
    return contenders
