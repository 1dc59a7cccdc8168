"""`compare` and `train`."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import problems
from .contenders import parsing
from .contenders.contender import Contender, line_up
from .errors import KoptError, unknown, whole_number
from .execution import driver, workers
from .problems.problem import Problem
from .protocol.sampler import Sampler, space_of
from .protocol.tuning import TuneThenConfirm
from .records import Entry, Range, Result, Run, Study, Trial, digest
from .report import files, progress
from .report.comparison import Comparison
from .storage import archive
from .storage.client import Client
from .storage.runs import MlflowStorage
from .storage.spool import Spooled
from .training import fingerprints
from .training.trainer import Trainer


def compare(
    problem: Problem | str = "digits",
    optimizers: Any = "default",
    *,
    trials: int = 12,
    seeds: int = 5,
    epochs: int | None = None,
    batch_size: Any = None,
    schedule: Any = "constant",
    space: Mapping[str, tuple[float, float]] | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    tracking_uri: str | None = None,
    fresh: bool = False,
    output: str | Path = files.FOLDER,
    verbose: bool = True,
) -> Comparison:
    """Tune each optimizer alike, run the choices on shared seeds, and say which is best.

    Every trial is logged to MLflow, and one that has finished before is not run again.

    Args:
        problem: A `Problem`, a built-in problem's name, or `file.py:name`.
        optimizers: Names, groups, calls such as `"adam(beta_2=0.99)"`, classes or instances.
        trials: Tuning trials for each contender.
        seeds: Final runs for each contender, and as many at its defaults.
        epochs: The problem's own by default.
        batch_size: A number, `"full"`, or a list of them. The problem's own by default.
        schedule: A schedule's name, or a list of them.
        space: Ranges to tune, such as `{"learning_rate": (1e-4, 1e-2)}`.
        jobs: How many local processes to use.
        scheduler: The address of a Dask scheduler to use instead.
        tracking_uri: MLflow's default store by default.
        fresh: Whether to run finished trials again.
        output: The folder for the report and its tables.
        verbose: Whether to show progress.
    """
    trials, seeds = whole_number("trials", trials, 1, 10_000), whole_number("seeds", seeds, 1, 1000)
    if whole_number("jobs", jobs, 1, 256) > 1 and scheduler:
        raise KoptError("Give either jobs or a scheduler, not both.")
    problem = problems.load(problem)
    contenders = _contenders(problem, optimizers, batch_size, schedule, epochs)
    ranges = {name: parsing.check_range(name, ends) for name, ends in (space or {}).items()}
    protocol = TuneThenConfirm(_samplers(contenders, trials, ranges), seeds)
    folder = files.prepare_folder(Path(output))

    trainer, store = Trainer(problem), Client(tracking_uri)
    experiment = store.experiment(problem.name or "custom")
    if (inputs := fingerprints.of_problem(trainer)) is None:
        inputs = fingerprints.unique()
        message = "The model runs code that kopt can't see into, so no earlier trial is reused."
        warnings.warn(message, stacklevel=2)
    inputs = digest(inputs, archive.generation(store, experiment, inputs, fresh))
    entries = [_entry(contender, trainer) for contender in contenders]
    epochs = contenders[0].epochs
    study = _study(trainer, entries, digest(inputs, epochs, trials, ranges), epochs, trials, seeds)
    archive.close_half_written(store, experiment)
    storage = Spooled(MlflowStorage(store, experiment, study, inputs))

    named = {contender.name: contender for contender in contenders}
    planned = {x.name: functools.partial(_planned, inputs, named[x.name], x) for x in entries}
    with (
        workers.started(trainer, named, min(jobs, len(named)), scheduler) as started,
        progress.shown({name: protocol.budget(name) for name in named}, verbose) as on_run,
    ):
        runs = driver.carry_out(protocol.ask, planned, started, storage, on_run)
    archive.conclude(store, experiment, study)

    comparison = Comparison(study, runs, {name: x.optimizer for name, x in named.items()})
    comparison.report = files.write([comparison], folder)
    for leader in comparison.standings[:1]:
        if not store.attach(leader.finals[0].id, comparison.report):
            message = "The store has been moved from its artifacts, so the report isn't logged."
            warnings.warn(message, stacklevel=2)
    return comparison


def train(
    problem: Problem | str,
    optimizer: Any = "adam",
    *,
    epochs: int | None = None,
    batch_size: int | str | None = None,
    schedule: str = "constant",
    seed: int = 1,
    save: str | Path | None = None,
    tracking_uri: str | None = None,
) -> Run:
    """Train once, without tuning, and log the run.

    Args:
        problem: A `Problem`, a built-in problem's name, or `file.py:name`.
        optimizer: A name, a call such as `"adam(learning_rate=0.01)"`, a class or an instance.
        epochs: The problem's own by default.
        batch_size: A number or `"full"`. The problem's own by default.
        schedule: A schedule's name.
        seed: Decides the first weights and the order of the batches.
        save: A `.keras` file to write the model to.
        tracking_uri: MLflow's default store by default.
    """
    path = None if save is None else Path(save)
    if path and (path.suffix != ".keras" or not path.parent.is_dir() or path.is_dir()):
        raise KoptError(f"Can't save to {path}: name a .keras file in a folder that exists.")
    trial = Trial("final", whole_number("seed", seed, 0, 2**31 - 1), {})
    problem = problems.load(problem)
    contender, *others = _contenders(problem, optimizer, batch_size, schedule, epochs)
    if others or contender.spec.ranges:
        raise KoptError("`train` takes one optimizer and tunes nothing. Use `compare` for more.")
    trainer, store, inputs = Trainer(problem), Client(tracking_uri), fingerprints.unique()
    experiment, entry = store.experiment(problem.name or "custom"), _entry(contender, trainer)
    study = _study(trainer, [entry], inputs, contender.epochs, trials=0, seeds=1)
    archive.close_half_written(store, experiment)
    storage = Spooled(MlflowStorage(store, experiment, study, inputs))
    run = _planned(inputs, contender, entry, trial)
    return storage.add(dataclasses.replace(run, result=trainer.run(contender, trial, path)))


def _contenders(
    problem: Problem, optimizers: Any, batch_size: Any, schedule: Any, epochs: int | None
) -> list[Contender]:
    epochs = whole_number("epochs", problem.epochs if epochs is None else epochs, 1, 100_000)
    for split in (problem.train, problem.validation, problem.test):
        if split and split.is_stream:
            split.forget()
    return line_up(problem, optimizers, batch_size, schedule, epochs)


def _samplers(
    contenders: list[Contender], trials: int, ranges: Mapping[str, Range]
) -> dict[str, Sampler]:
    samplers, known = {}, set[str]()
    for contender in contenders:
        spec, defaults = contender.spec, contender.hyperparameters({})
        known |= defaults.keys()
        space = space_of(spec.rate_range, defaults, trials, ranges, spec.fixed) | dict(spec.ranges)
        parsing.check(dataclasses.replace(spec, ranges=space))
        samplers[contender.name] = Sampler(space, trials, defaults)
    for name in ranges.keys() - known:
        raise unknown("hyperparameter", name, sorted(known))
    return samplers


def _entry(contender: Contender, trainer: Trainer) -> Entry:
    key = fingerprints.of_contender(contender, trainer)
    return Entry(
        key, contender.name, contender.spec.label, contender.batch_size, contender.schedule
    )


def _planned(inputs: str, contender: Contender, entry: Entry, trial: Trial) -> Run:
    key = digest(inputs, entry.key, contender.epochs, dataclasses.asdict(trial))
    return Run(key, entry, trial, Result(), contender.code(trial.tuned))


def _study(
    trainer: Trainer, entries: list[Entry], key: str, epochs: int, trials: int, seeds: int
) -> Study:
    problem = trainer.problem
    splits = {"training": problem.train, "validation": problem.validation, "test": problem.test}
    sizes = ", ".join(f"{split.examples:,} {name}" for name, split in splits.items() if split)
    notes = [f"{trainer.model.count_params():,} weights; {sizes} examples.", *problem.notes]
    name, keys = (problem.name or "custom")[:200], [entry.key for entry in entries]
    return Study(key, name, epochs, trials, seeds, keys, trainer.metric, " ".join(notes)[:700])
