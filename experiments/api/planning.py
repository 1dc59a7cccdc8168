"""From the arguments of `compare` and `train` to what they will run."""

import ast
import dataclasses
import functools
import math
import textwrap
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kopt.model.norms import has_batch_norm

from ..contenders import parsing
from ..contenders.contender import Contender, as_compiled, line_up, treated_alike
from ..contenders.current import rate_of
from ..contenders.names import FAVOURITES
from ..contenders.specs import as_arguments
from ..errors import KoptError, unknown, whole_number
from ..problems.problem import Problem
from ..protocol.allowance import Length
from ..protocol.racing import Racing
from ..protocol.sampler import Sampler, space_of
from ..records import WARMUP, Range, Span, Study
from ..training import metrics
from ..training.keeping import Keeper
from ..training.shared_model import Purpose
from ..training.trainer import Trainer

_INSIDE = 2.4


@dataclass
class Question:
    """What the user wants compared, as `compare` takes it."""

    optimizers: Any
    batch_size: Any
    schedule: Any
    metric: str | None = None
    trials: int = 1
    seeds: int | None = None
    space: Mapping[str, Any] | Iterable[str] | None = None
    equal: str = "steps"

    def __post_init__(self) -> None:
        self.trials = whole_number("trials", self.trials, 1, 10_000)
        self.seeds = None if self.seeds is None else whole_number("seeds", self.seeds, 1, 1000)
        if self.equal not in ("steps", "time"):
            raise KoptError(f'`equal` must be "steps" or "time". Received: {self.equal!r}')
        space = self.space
        if not isinstance(space, Mapping):
            space = dict(map(_parse_span, [space] if isinstance(space, str) else space or []))
        self.spans = {name: parsing.check_span(name, span) for name, span in space.items()}


@dataclass(frozen=True)
class Plan:
    """All that a comparison needs in order to train. `contenders` has them by name."""

    question: Question
    trainer: Trainer
    contenders: dict[str, Contender]
    racing: Racing


def _parse_span(text: str) -> tuple[str, Span]:
    name, _, given = str(text).partition("=")
    try:
        if ":" not in given:
            return name.strip(), [ast.literal_eval(x.strip()) for x in given.split(",")]
        low, high = map(float, given.split(":"))
        return name.strip(), (low, high)
    except (ValueError, SyntaxError):
        raise KoptError(
            f"Write --space as NAME=LOW:HIGH or NAME=A,B,C. Received: {text!r}"
        ) from None


def prepare(
    problem: Problem, question: Question, purpose: Purpose
) -> tuple[Trainer, list[Contender]]:
    lined_up = line_up(
        problem, question.optimizers, question.batch_size, question.schedule, problem.epochs
    )
    trainer = Trainer(problem, purpose)
    contenders = treated_alike(lined_up, trainer.settings, has_batch_norm(trainer.model))
    for contender in contenders:
        parsing.check(contender.spec)
        if lacking := contender.spec.cannot_take(trainer.settings):
            message = (
                f"{contender.name} runs without your {', '.join(lacking)}, which it can't take."
            )
            warnings.warn(message, stacklevel=2)
    return trainer, contenders


def plan(problem: Problem, question: Question) -> Plan:
    trainer, contenders = prepare(problem, question, "trials")
    own, rate = trainer.current, trainer.current and rate_of(trainer.current)
    users = (rate, own.rate_range) if own and rate else None
    ordered = sorted(contenders, key=lambda x: likely_first(x.spec.kind))
    samplers = {x.name: sampler_for(x, question, users) for x in ordered}
    known = {name for x in contenders for name in _defaults(x)}
    for name in question.spans.keys() - known:
        raise unknown("hyperparameter", name, sorted(known))
    if own:
        contenders.insert(0, as_compiled(problem, own, problem.epochs))
        samplers = {contenders[0].name: Sampler({}, question.trials, {})} | samplers
    racing = Racing(
        samplers,
        metrics.objective(question.metric, trainer.metrics),
        question.seeds,
        contenders[0].name if own else None,
        lengths={x.name: Length(x.steps, x.batches) for x in contenders},
    )
    trainer.keeper = Keeper(racing.objective)
    return Plan(question, trainer, {x.name: x for x in contenders}, racing)


def likely_first(kind: type) -> int:
    """A key that puts first the optimizers that win most often."""
    name = kind.__name__.lower()
    return FAVOURITES.index(name) if name in FAVOURITES else len(FAVOURITES)


def rates_for(usual: Range, users: tuple[float, Range] | None) -> tuple[Range, float | None]:
    """The rates to screen, and the one to start from.

    Args:
        usual: An optimizer's own range.
        users: The user's rate, and the range of their optimizer. If the rate lies outside that, as
            a pretrained model's may, every range moves by as much as brings it inside.
    """
    if users is None:
        return usual, None
    rate, (low, high) = users
    shift = rate / (_INSIDE * low) if rate < low else rate * _INSIDE / high if rate > high else 1.0
    start = rate * math.sqrt(usual[0] * usual[1] / (low * high))
    return (usual[0] * shift, usual[1] * shift), start


def _defaults(contender: Contender) -> dict[str, Any]:
    warmup = {} if contender.warmup is None else {WARMUP: contender.warmup}
    return contender.hyperparameters({}) | warmup


def sampler_for(
    contender: Contender, question: Question, users: tuple[float, Range] | None = None
) -> Sampler:
    spec, defaults = contender.spec, _defaults(contender)
    rates, start = rates_for(spec.rate_range, users)
    space = space_of(rates, defaults, question.trials, question.spans, spec.fixed) | dict(
        spec.ranges
    )
    for name, span in space.items():
        for value in span:
            parsing.check(spec, functools.partial(contender.optimizer, {name: value}))
    return Sampler(space, question.trials, defaults, {*question.spans, *spec.ranges}, start)


def new_study(trainer: Trainer, key: str, contenders: Mapping[str, Contender]) -> Study:
    """One run of each contender, given by its key. A comparison adds its question."""
    problem = trainer.problem
    splits = {"training": problem.train, "callbacks' validation": problem.stopping}
    splits |= {"validation": problem.validation, "test": problem.test}
    sizes = ", ".join(f"{split.examples:,} {name}" for name, split in splits.items() if split)
    weights = sum(math.prod(v.shape) for v in trainer.model.weights)
    notes = [f"{weights:,} weights; {sizes} examples."]
    if trainer.settings:
        notes.append(f"All contenders get your {', '.join(as_arguments(trainer.settings))}.")
    notes += [x for x in problem.notes if x not in problem.private_notes]
    shown = next((x.name for x in trainer.metrics if not x.name.endswith("loss")), None)
    # With 200 contenders, all of it must still fit into one of MLflow's tags.
    description = textwrap.shorten(" ".join(notes), 420, placeholder=" ...")
    name = (problem.name or "custom")[:200]
    is_pool = bool(problem.pool and problem.pool.resampler.is_fresh)
    epochs = next(iter(contenders.values())).epochs
    study = Study(key, name, epochs, 0, 1, list(contenders), shown, description)
    return dataclasses.replace(study, fresh_splits=is_pool, steps=problem.steps)
