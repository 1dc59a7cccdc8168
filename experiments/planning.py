"""From the arguments of `compare` and `train` to what a study will run."""

import dataclasses
import math
import textwrap
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kopt import backend
from kopt.integration.callbacks import has_batch_norm

from .contenders import parsing
from .contenders.contender import Contender, line_up, treated_alike
from .contenders.specs import as_arguments
from .errors import KoptError, unknown, whole_number
from .execution import gpus
from .files import check_writable
from .problems.problem import Problem
from .protocol.sampler import Sampler, space_of
from .records import Entry, Objective, Range, Result, Run, Study, Trial, digest
from .report import terminal
from .training import fingerprints
from .training.backend import devices
from .training.setup import Purpose
from .training.trainer import Trainer


def prepare(
    problem: Problem,
    optimizers: Any,
    batch_size: Any,
    schedule: Any,
    epochs: int | None,
    purpose: Purpose,
) -> tuple[Trainer, list[Contender]]:
    epochs = whole_number("epochs", problem.epochs if epochs is None else epochs, 1, 100_000)
    for split in (problem.train, problem.validation, problem.test):
        if split and split.is_stream:
            split.forget()
    contenders = line_up(problem, optimizers, batch_size, schedule, epochs)
    trainer = Trainer(problem, purpose)
    contenders = treated_alike(contenders, trainer.settings, has_batch_norm(trainer.model))
    for contender in contenders:
        parsing.check(contender.spec)
    return trainer, contenders


def model_file(save: str | Path | None) -> Path | None:
    path = None if save is None else Path(save)
    if path:
        check_writable(path, [".keras"])
    return path


def announce(machines: list[str], verbose: bool) -> None:
    """Say what the trials run on."""
    terminal.show_notes([f"Training with {' and '.join(machines)}."] if verbose else [])


def this_machine() -> str:
    if devices.name() == "cpu" and (message := gpus.unused(backend.name)):
        warnings.warn(message, stacklevel=2)
    return devices.machine()


def ranges(space: Mapping[str, Any] | Iterable[str] | str | None) -> dict[str, Range]:
    """From a dict, or from texts such as `beta_1=0.5:0.9`."""
    if not isinstance(space, Mapping):
        space = dict(map(_parse_range, [space] if isinstance(space, str) else space or []))
    return {name: parsing.check_range(name, ends) for name, ends in space.items()}


def _parse_range(text: str) -> tuple[str, Range]:
    name, _, ends = str(text).partition("=")
    try:
        low, high = map(float, ends.split(":"))
        return name.strip(), (low, high)
    except ValueError:
        raise KoptError(f"Write --space as NAME=LOW:HIGH. Received: {text!r}") from None


def samplers(
    contenders: list[Contender], trials: int, ranges: Mapping[str, Range]
) -> dict[str, Sampler]:
    found, known = {}, set[str]()
    for contender in contenders:
        spec, defaults = contender.spec, contender.hyperparameters({})
        known |= defaults.keys()
        space = space_of(spec.rate_range, defaults, trials, ranges, spec.fixed) | dict(spec.ranges)
        parsing.check(dataclasses.replace(spec, ranges=space))
        found[contender.name] = Sampler(space, trials, defaults)
    for name in ranges.keys() - known:
        raise unknown("hyperparameter", name, sorted(known))
    return found


def entry(contender: Contender, key: str) -> Entry:
    return Entry(
        key, contender.name, contender.spec.label, contender.batch_size, contender.schedule
    )


def planned(inputs: str, contender: Contender, entry: Entry, trial: Trial) -> Run:
    key = digest(inputs, entry.key, fingerprints.of_trial(contender, trial))
    return Run(key, entry, trial, Result(), contender.code(trial.tuned))


def study(
    trainer: Trainer, entries: list[Entry], key: str, epochs: int, trials: int, seeds: int | None
) -> Study:
    problem = trainer.problem
    splits = {"training": problem.train, "callbacks' validation": problem.stopping}
    splits |= {"validation": problem.validation, "test": problem.test}
    sizes = ", ".join(f"{split.examples:,} {name}" for name, split in splits.items() if split)
    weights = sum(math.prod(v.shape) for v in trainer.model.weights)
    notes = [f"{weights:,} weights; {sizes} examples."]
    if trainer.settings:
        notes.append(f"All contenders get your {', '.join(as_arguments(trainer.settings))}.")
    name, keys = (problem.name or "custom")[:200], [entry.key for entry in entries]
    shown = next((x.name for x in trainer.metrics if not x.name.endswith("loss")), None)
    # With 200 contenders, all of it must still fit into one of MLflow's tags.
    description = textwrap.shorten(" ".join([*notes, *problem.notes]), 420, placeholder=" ...")
    is_pool = bool(problem.pool and problem.pool.resampler.is_fresh)
    return Study(key, name, epochs, trials, seeds, keys, shown, description, fresh_splits=is_pool)


def asking(study: Study, objective: Objective, current: str | None) -> Study:
    """The study as it begins, with the user's question."""
    return dataclasses.replace(
        study,
        metric=study.metric if objective.metric == "loss" else objective.metric,
        ranks_by=objective.metric,
        maximize=objective.maximize,
        current=current,
        finished=False,
    )
