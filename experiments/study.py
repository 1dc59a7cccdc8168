"""`compare` and `train`."""

import dataclasses
import datetime
import functools
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import problems
from .contenders import parsing
from .contenders.contender import Contender, as_compiled, line_up
from .errors import KoptError, OutOfTimeError, unknown, whole_number
from .execution import budget as budgets
from .execution import workers
from .execution.driver import Driver
from .problems.problem import Problem
from .protocol.racing import Racing
from .protocol.sampler import Sampler, space_of
from .records import Entry, Objective, Range, Result, Run, Study, Trial, digest
from .report import files, progress
from .report.comparison import Comparison, Interrupted
from .storage import archive
from .storage.client import Client
from .storage.runs import MlflowStorage
from .storage.spool import Spooled
from .training import fingerprints, metrics
from .training.trainer import Trainer


def compare(
    problem: Problem | str = "digits",
    optimizers: Any = "default",
    *,
    metric: str | None = None,
    budget: str | float | datetime.timedelta | None = None,
    trials: int = 12,
    seeds: int | None = None,
    epochs: int | None = None,
    batch_size: Any = None,
    schedule: Any = None,
    space: Mapping[str, tuple[float, float]] | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    tracking_uri: str | None = None,
    fresh: bool = False,
    output: str | Path = files.FOLDER,
    verbose: bool = True,
) -> Comparison:
    """Tune each optimizer alike, race their settings on shared replicates, and say which is best.

    The optimizer that the problem's model was compiled with runs too. Every trial is logged to
    MLflow, and one that has finished before is not run again.

    Args:
        problem: A `Problem`, a built-in problem's name, or `file.py:name`.
        optimizers: Names, groups, calls such as `"adam(beta_2=0.99)"`, classes or instances.
        metric: The model's metric that decides, such as `"auc"`; the loss by default. Add `":max"`
            or `":min"` if Keras doesn't know which way is better.
        budget: The longest that it may take, such as `"5m"`, or in seconds. It then returns the
            standing so far.
        trials: Tuning trials for each contender.
        seeds: Replicates for every contender. By default, each gets from 4 to 64, as it needs.
        epochs: The problem's own by default.
        batch_size: A number, `"full"`, or a list of them. The problem's own by default.
        schedule: A schedule's name, or a list of them. By default, `"warmup-cosine"` for each
            optimizer that needs one.
        space: Ranges to tune, such as `{"learning_rate": (1e-4, 1e-2)}`.
        jobs: How many local processes to use.
        scheduler: The address of a Dask scheduler to use instead.
        tracking_uri: MLflow's default store by default.
        fresh: Whether to run finished trials again.
        output: The folder for the report and its tables.
        verbose: Whether to show progress.

    Raises:
        KeyboardInterrupt: After Ctrl-C, with the standing so far as its `comparison`.
    """
    began, allowed = time.monotonic(), budgets.seconds_of(budget)
    trials = whole_number("trials", trials, 1, 10_000)
    seeds = None if seeds is None else whole_number("seeds", seeds, 1, 1000)
    if whole_number("jobs", jobs, 1, 256) > 1 and scheduler:
        raise KoptError("Give either jobs or a scheduler, not both.")
    problem = problems.load(problem)
    contenders = _contenders(problem, optimizers, batch_size, schedule, epochs)
    ranges = {name: parsing.check_range(name, ends) for name, ends in (space or {}).items()}
    samplers = _samplers(contenders, trials, ranges)
    trainer = Trainer(problem)
    objective, current = metrics.objective(metric, trainer.metrics), None
    if trainer.current:
        contenders.insert(0, as_compiled(problem, trainer.current, contenders[0].epochs))
        current = contenders[0].name
        samplers = {current: Sampler({}, trials, {})} | samplers
    folder = files.prepare_folder(Path(output))

    store = Client(tracking_uri)
    experiment = store.experiment(problem.name or "custom")
    inputs, named = _inputs(trainer, store, experiment, fresh), {x.name: x for x in contenders}
    entries, epochs = [_entry(contender, trainer) for contender in contenders], contenders[0].epochs
    study = _study(trainer, entries, digest(inputs, epochs, trials, ranges), epochs, trials, seeds)
    study = _asking(study, objective, current)
    archive.close_half_written(store, experiment)
    storage = MlflowStorage(store, experiment, study, inputs)

    planned = {x.name: functools.partial(_planned, inputs, named[x.name], x) for x in entries}
    deadline = began + budgets.for_training(allowed, len(named))
    driver, was_interrupted = Driver(planned, Spooled(storage), deadline), False
    try:
        with (
            workers.started(trainer, named, jobs, scheduler, deadline) as started,
            progress.shown(len(named), len(started), deadline, verbose) as tracker,
        ):
            # Now, so that a study which is killed can be reported too.
            archive.publish(store, experiment, study)
            driver.run(Racing(samplers, objective, seeds, current).ask, started, tracker)
        study = dataclasses.replace(study, finished=True)
    except (OutOfTimeError, KeyboardInterrupt) as stop:
        was_interrupted = isinstance(stop, KeyboardInterrupt)

    runs = [run for own in driver.history.values() for run in own]
    makers = {name: contender.optimizer for name, contender in named.items()}
    comparison = Comparison(study, runs, makers, storage.with_curves)
    storage.label(comparison)
    archive.publish(store, experiment, study)
    comparison.report = files.write([comparison], folder)
    for leader in comparison.standings[:1]:
        if not store.attach(leader.finals[0].id, comparison.report):
            message = "The store has been moved from its artifacts, so the report isn't logged."
            warnings.warn(message, stacklevel=2)
    if was_interrupted:
        raise Interrupted(comparison) from None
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
    problem = problems.load(problem).on_one_split()
    contender, *others = _contenders(problem, optimizer, batch_size, schedule, epochs)
    if others or contender.spec.ranges:
        raise KoptError("`train` takes one optimizer and tunes nothing. Use `compare` for more.")
    trainer, store, inputs = Trainer(problem), Client(tracking_uri), fingerprints.unique()
    experiment, entry = store.experiment(problem.name or "custom"), _entry(contender, trainer)
    study = _study(trainer, [entry], inputs, contender.epochs, trials=0, seeds=1)
    archive.close_half_written(store, experiment)
    storage = Spooled(MlflowStorage(store, experiment, study, inputs))
    run = Run(digest(inputs), entry, trial, Result(), contender.code({}, fixed=path is not None))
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


def _inputs(trainer: Trainer, store: Client, experiment: str, fresh: bool) -> str:
    """A hash of all that the trials of every contender depend on."""
    if (inputs := fingerprints.of_problem(trainer)) is None:
        inputs = fingerprints.unique()
        message = "The model runs code that kopt can't see into, so no earlier trial is reused."
        warnings.warn(message, stacklevel=3)
    return digest(inputs, archive.generation(store, experiment, inputs, fresh))


def _entry(contender: Contender, trainer: Trainer) -> Entry:
    key = fingerprints.of_contender(contender, trainer)
    return Entry(
        key, contender.name, contender.spec.label, contender.batch_size, contender.schedule
    )


def _planned(inputs: str, contender: Contender, entry: Entry, trial: Trial) -> Run:
    key = digest(inputs, entry.key, contender.epochs, dataclasses.asdict(trial))
    return Run(key, entry, trial, Result(), contender.code(trial.tuned))


def _study(
    trainer: Trainer, entries: list[Entry], key: str, epochs: int, trials: int, seeds: int | None
) -> Study:
    problem = trainer.problem
    splits = {"training": problem.train, "validation": problem.validation, "test": problem.test}
    sizes = ", ".join(f"{split.examples:,} {name}" for name, split in splits.items() if split)
    notes = [f"{trainer.model.count_params():,} weights; {sizes} examples.", *problem.notes]
    name, keys = (problem.name or "custom")[:200], [entry.key for entry in entries]
    shown = next((x.name for x in trainer.metrics if not x.name.endswith("loss")), None)
    study = Study(key, name, epochs, trials, seeds, keys, shown, " ".join(notes)[:550])
    return dataclasses.replace(study, fresh_splits=problem.pool is not None)


def _asking(study: Study, objective: Objective, current: str | None) -> Study:
    """The study as it begins, with the user's question."""
    return dataclasses.replace(
        study,
        metric=study.metric if objective.metric == "loss" else objective.metric,
        ranks_by=objective.metric,
        maximize=objective.maximize,
        current=current,
        finished=False,
    )
