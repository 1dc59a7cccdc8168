"""From the arguments of `compare` and `train` to what they will run."""

import dataclasses
import math
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kopt.integration.callbacks import has_batch_norm

from ..contenders import parsing
from ..contenders.contender import Contender, as_compiled, line_up, treated_alike
from ..contenders.specs import as_arguments
from ..errors import KoptError, unknown, whole_number
from ..problems.problem import Problem
from ..problems.streams import Stream
from ..protocol.racing import Racing
from ..protocol.sampler import Sampler, space_of
from ..records import Range, Study
from ..training import metrics
from ..training.shared_model import Purpose
from ..training.trainer import Trainer


@dataclass
class Question:
    """What the user wants compared, as `compare` takes it."""

    optimizers: Any
    epochs: int | None
    batch_size: Any
    schedule: Any
    metric: str | None = None
    trials: int = 1
    seeds: int | None = None
    space: Mapping[str, Any] | Iterable[str] | None = None

    def __post_init__(self) -> None:
        self.trials = whole_number("trials", self.trials, 1, 10_000)
        self.seeds = None if self.seeds is None else whole_number("seeds", self.seeds, 1, 1000)
        space = self.space
        if not isinstance(space, Mapping):
            space = dict(map(_parse_range, [space] if isinstance(space, str) else space or []))
        self.ranges = {name: parsing.check_range(name, ends) for name, ends in space.items()}


@dataclass(frozen=True)
class Plan:
    """All that a comparison needs in order to train. `contenders` has them by name."""

    question: Question
    trainer: Trainer
    contenders: dict[str, Contender]
    racing: Racing
    epochs: int


def _parse_range(text: str) -> tuple[str, Range]:
    name, _, ends = str(text).partition("=")
    try:
        low, high = map(float, ends.split(":"))
        return name.strip(), (low, high)
    except ValueError:
        raise KoptError(f"Write --space as NAME=LOW:HIGH. Received: {text!r}") from None


def prepare(
    problem: Problem, question: Question, purpose: Purpose
) -> tuple[Trainer, list[Contender]]:
    epochs = problem.epochs if question.epochs is None else question.epochs
    epochs = whole_number("epochs", epochs, 1, 100_000)
    for split in (problem.train, problem.validation, problem.test):
        if isinstance(split, Stream):
            split.forget()
    lined_up = line_up(problem, question.optimizers, question.batch_size, question.schedule, epochs)
    trainer = Trainer(problem, purpose)
    contenders = treated_alike(lined_up, trainer.settings, has_batch_norm(trainer.model))
    for contender in contenders:
        parsing.check(contender.spec)
    return trainer, contenders


def plan(problem: Problem, question: Question) -> Plan:
    trainer, contenders = prepare(problem, question, "trials")
    samplers = samplers_for(contenders, question.trials, question.ranges)
    epochs, current = contenders[0].epochs, None
    if trainer.current:
        contenders.insert(0, as_compiled(problem, trainer.current, epochs))
        current = contenders[0].name
        samplers = {current: Sampler({}, question.trials, {})} | samplers
    objective = metrics.objective(question.metric, trainer.metrics)
    racing = Racing(samplers, objective, question.seeds, current)
    return Plan(question, trainer, {x.name: x for x in contenders}, racing, epochs)


def samplers_for(
    contenders: list[Contender], trials: int, ranges: Mapping[str, Range]
) -> dict[str, Sampler]:
    found, known = {}, set[str]()
    for contender in contenders:
        spec, defaults = contender.spec, contender.hyperparameters({})
        known |= defaults.keys()
        space = space_of(spec.rate_range, defaults, trials, ranges, spec.fixed)
        space |= spec.ranges
        parsing.check(dataclasses.replace(spec, ranges=space))
        found[contender.name] = Sampler(space, trials, defaults)
    for name in ranges.keys() - known:
        raise unknown("hyperparameter", name, sorted(known))
    return found


def new_study(trainer: Trainer, key: str, epochs: int, contenders: list[str]) -> Study:
    """One run of each contender. A comparison adds its question."""
    problem = trainer.problem
    splits = {"training": problem.train, "callbacks' validation": problem.stopping}
    splits |= {"validation": problem.validation, "test": problem.test}
    sizes = ", ".join(f"{split.examples:,} {name}" for name, split in splits.items() if split)
    weights = sum(math.prod(v.shape) for v in trainer.model.weights)
    notes = [f"{weights:,} weights; {sizes} examples."]
    if trainer.settings:
        notes.append(f"All contenders get your {', '.join(as_arguments(trainer.settings))}.")
    shown = next((x.name for x in trainer.metrics if not x.name.endswith("loss")), None)
    # With 200 contenders, all of it must still fit into one of MLflow's tags.
    description = textwrap.shorten(" ".join([*notes, *problem.notes]), 420, placeholder=" ...")
    name = (problem.name or "custom")[:200]
    is_pool = bool(problem.pool and problem.pool.resampler.is_fresh)
    return Study(key, name, epochs, 0, 1, contenders, shown, description, fresh_splits=is_pool)
