"""`compare`."""

import dataclasses
import datetime
import functools
import time as clock
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from . import planning, problems, publishing, userfiles
from .contenders.contender import Contender, as_compiled
from .errors import KoptError, OutOfTimeError, describe, known_keywords, whole_number
from .execution import budget as budgets
from .execution import cluster, gpus, helpers, workers
from .execution.baselines import Baselines
from .execution.driver import Driver
from .files import check_writable
from .problems.problem import Problem
from .problems.tables import options as table_options
from .protocol.racing import Racing
from .protocol.sampler import Sampler
from .records import Identity, Result, Trial, digest
from .report import files, progress, terminal
from .report.comparison import Comparison, Interrupted
from .report.console import Console
from .reuse import Reuse
from .seeding import untouched_tensorflow_seed
from .storage import archive
from .storage.client import Client
from .storage.runs import MlflowStorage
from .storage.spool import Spooled
from .training import fingerprints, metrics
from .training.trainer import Trainer


@known_keywords
@table_options.documented
@userfiles.afresh()
@untouched_tensorflow_seed()
def compare(
    problem: Problem | pd.DataFrame | str | Path = "digits",
    optimizers: Any = "default",
    *,
    optimizer: Any = None,
    metric: str | None = None,
    budget: str | float | datetime.timedelta | None = None,
    trials: int = 12,
    seeds: int | None = None,
    epochs: int | None = None,
    batch_size: Any = None,
    schedule: Any = None,
    space: Mapping[str, tuple[float, float]] | Iterable[str] | None = None,
    target: str | None = None,
    task: str | None = None,
    group: str | None = None,
    time: str | None = None,
    drop: Sequence[str] | None = None,
    keep: Sequence[str] | None = None,
    categorical: Sequence[str] | None = None,
    separator: str | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    early_stopping: bool | None = None,
    data_dir: str | Path | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    tracking_uri: str | None = None,
    experiment: str | None = None,
    fresh: bool = False,
    resume: bool = False,
    output: str | Path = files.FOLDER,
    picture: str | Path | None = None,
    save: str | Path | None = None,
    json: bool = False,
    verbose: bool | Literal["progress"] = True,
) -> Comparison:
    """Tune each optimizer alike, race their settings on shared replicates, and say which is best.

    The optimizer that the problem's model was compiled with runs too. Every trial is logged to
    MLflow, and one that has finished before is not run again if it is proven to be the same.

    Args:
        problem: A `Problem`, a built-in problem's name, `file.py:name`, or a table's path or
            DataFrame.
        optimizers: Names, groups, calls such as `"adam(beta_2=0.99)"`, classes, instances, or
            functions that make an optimizer.
        optimizer: The same, under the command's name for it.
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
        {table}
        data_dir: A folder with Fashion-MNIST's IDX files.
        jobs: How many local processes to use. By default, a long study of a small model gets
            help from the cores that it leaves idle.
        scheduler: The address of a Dask scheduler to use instead.
        tracking_uri: MLflow's default store by default.
        experiment: MLflow's experiment; `MLFLOW_EXPERIMENT_NAME` or `kopt/<problem>` by default.
        fresh: Whether to run finished trials again.
        resume: Whether to use earlier trials even where kopt can't tell that your code is
            unchanged.
        output: The folder for the report and its tables.
        picture: A PNG, SVG or PDF file to save the curves to.
        save: A `.keras` file for the winner's model, which is trained once more for that.
        json: Whether to print the result as one JSON object.
        verbose: Whether to show the problem's notes, the device, the progress and the verdict.
            `"progress"` leaves out the verdict.

    Raises:
        KeyboardInterrupt: After Ctrl-C, with the standing so far as its `comparison`.
    """
    table = table_options.among(locals())
    began, allowed = clock.monotonic(), budgets.seconds_of(budget)
    trials = whole_number("trials", trials, 1, 10_000)
    seeds = None if seeds is None else whole_number("seeds", seeds, 1, 1000)
    processes = 1 if jobs is None else whole_number("jobs", jobs, 1, 256)
    if processes > 1 and scheduler:
        raise KoptError("Give either jobs or a scheduler, not both.")
    if optimizer is not None and optimizers != "default":
        raise KoptError("Give either `optimizers` or `optimizer`, not both.")
    if fresh and resume:
        raise KoptError("Give either `fresh` or `resume`, not both.")
    if picture:
        check_writable(Path(picture), files.PICTURES)
    if processes > 1 or scheduler:
        gpus.share_gpus()
    ranges, model_file = planning.ranges(space), planning.model_file(save)
    problem = problems.load(problem, data_dir, **table)
    terminal.show_notes(problem.notes if verbose else ())
    wanted = optimizers if optimizer is None else optimizer
    trainer, contenders = planning.prepare(problem, wanted, batch_size, schedule, epochs, "trials")
    samplers, epochs = planning.samplers(contenders, trials, ranges), contenders[0].epochs
    objective, current = metrics.objective(metric, trainer.metrics), None
    if trainer.current:
        contenders.insert(0, as_compiled(problem, trainer.current, epochs))
        current = contenders[0].name
        samplers = {current: Sampler({}, trials, {})} | samplers
    folder = files.prepare_folder(Path(output))

    store = Client(tracking_uri)
    place = store.experiment(problem.name or "custom", store.chosen_experiment(experiment))
    machines = cluster.machines(scheduler) if scheduler else [planning.this_machine()]
    planning.announce(machines, bool(verbose))
    reuse, identity = Reuse(store, place, fresh, resume), fingerprints.of_problem(trainer, epochs)
    inputs = reuse.problem_key(Identity(digest(identity.digest, machines), identity.unproven))
    named = {x.name: x for x in contenders}
    entries = [
        planning.entry(x, reuse.contender_key(fingerprints.of_contender(trainer, x), inputs))
        for x in contenders
    ]
    key = digest(inputs, epochs, trials, ranges)
    study = planning.study(trainer, entries, key, epochs, trials, seeds)
    study = planning.asking(study, objective, current)
    study = dataclasses.replace(study, is_proven=reuse.is_proven)
    archive.close_half_written(store, place)
    storage = MlflowStorage(store, place, study, inputs)

    runs = {x.name: functools.partial(planning.planned, inputs, named[x.name], x) for x in entries}
    end = began + budgets.for_training(allowed, len(named))
    baselines = Baselines(problem, archive.baselines(store, place, study))
    baselines.extend(1, end)
    # A budget keeps some time back, for three more replicates of the baselines and for saving.
    deadline = end - min(3 * baselines.seconds + (5 if save else 0), allowed / 4)
    racing, spool = Racing(samplers, objective, seeds, current), Spooled(storage, folder)
    driver, was_interrupted = Driver(runs, spool, deadline, spool.keep), False
    if processes > 1 or scheduler:
        starting = workers.elsewhere(trainer, named, processes, scheduler)
    else:
        first = racing.ask(driver.history)
        is_long = jobs is None and sum(map(len, first.waves)) + first.later >= helpers.FROM_RUNS
        starting = workers.local(
            trainer, named, deadline, identity if is_long and study.is_proven else None
        )
    try:
        with (
            starting as started,
            progress.shown(len(named), len(started), deadline, bool(verbose)) as tracker,
        ):
            # Now, so that a study which is killed can be reported too.
            archive.publish(store, place, study)
            driver.run(racing.ask, started, tracker)
        study = dataclasses.replace(study, finished=True)
    except (OutOfTimeError, KeyboardInterrupt) as stop:
        was_interrupted = isinstance(stop, KeyboardInterrupt)
    spool.tidy()

    done = [run for own in driver.history.values() for run in own]
    makers = {name: contender.optimizer for name, contender in named.items()}
    comparison = Comparison(study, done, makers, storage.with_curves)
    winner = comparison.best.entry.name[:100] if comparison.best else None
    comparison.study = dataclasses.replace(study, runs=len(done), winner=winner)
    if comparison.best and baselines.scores and not was_interrupted:
        baselines.extend(comparison.best.setting.replicates, end)
    comparison.baseline_scores = baselines.scores
    comparison.report = files.write([comparison], folder)
    publishing.publish(comparison, comparison.report, storage, store, place)
    if picture:
        _save_picture(comparison, Path(picture))
    if model_file and not was_interrupted:
        _save(comparison, problem, named, model_file)
    if json:
        terminal.print_json([comparison])
    if verbose and verbose != "progress":
        terminal.show_verdict(comparison, Console(stderr=json))
    if was_interrupted:
        raise Interrupted(comparison) from None
    return comparison


def _save_picture(comparison: Comparison, path: Path) -> None:
    reason = "No contender has a curve."
    try:
        if files.save_picture([comparison], path):
            comparison.picture = path.absolute()
            return
    except OSError as error:
        reason = describe(error)
    _warn_unsaved("picture", path, reason)


def _save(
    comparison: Comparison, problem: Problem, contenders: Mapping[str, Contender], path: Path
) -> None:
    """The winner's first replicate again, since trials keep no weights."""
    reason = "No contender has a result."
    if best := comparison.best:
        trial = Trial("final", 1, best.setting.tuned)
        try:
            result = Trainer(problem, "winner").run(contenders[best.entry.name], trial, path)
        except KoptError as error:
            result = Result(error=str(error))
        if not (result.error or result.diverged):
            comparison.saved = path.absolute()
            return
        reason = result.error or "The winner diverged this time."
    _warn_unsaved("model", path, reason)


def _warn_unsaved(what: str, path: Path, reason: str) -> None:
    """An exception would cost the user the verdict."""
    old = f" {path} is still the old file." if path.exists() else ""
    warnings.warn(f"No {what} was saved. {reason}{old}", stacklevel=2)
