"""`compare` and `train`."""

import dataclasses
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import fingerprints, problems, progress, protocol, recipes, report, search, workers
from .contenders import Contender, line_up
from .errors import KoptError, unknown, whole_number
from .leaderboard import Comparison
from .problems.problem import Problem
from .records import Ledger
from .tracking import Store
from .trainer import Trainer
from .trials import Entry, Run, Study, Trial, digest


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
    output: str | Path = report.FOLDER,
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
    ranges = {name: recipes.check_range(name, ends) for name, ends in (space or {}).items()}
    searches = _searches(contenders, trials, ranges)
    folder = report.prepare_folder(Path(output))

    trainer = Trainer(problem)
    ledger = Ledger(Store(tracking_uri), problem.name or "custom")
    inputs = fingerprints.of_problem(trainer)
    if inputs is None:
        inputs = uuid.uuid4().hex[:16]
        warnings.warn(
            "The model runs code that kopt can't see into, so no earlier trial is reused.",
            stacklevel=2,
        )
    inputs = digest(inputs, ledger.generation(inputs, fresh))
    campaigns = [
        protocol.Campaign(
            contender, _entry(contender, trainer), protocol.plan(found, seeds), inputs
        )
        for contender, found in zip(contenders, searches, strict=True)
    ]
    study = _study(
        trainer, campaigns, digest(inputs, contenders[0].epochs, trials, ranges), trials, seeds
    )
    ledger.recall(inputs, study)
    expected = {
        c.name: found.trials + 2 * seeds for c, found in zip(contenders, searches, strict=True)
    }
    with (
        workers.lanes(trainer, min(jobs, len(contenders)), scheduler) as lanes,
        progress.shown(expected, verbose) as on_run,
    ):
        protocol.carry_out(campaigns, lanes, ledger, study, on_run)
    ledger.conclude(study)

    runs = [run for campaign in campaigns for run in campaign.runs]
    comparison = Comparison(study, runs, {c.name: c.optimizer for c in contenders})
    comparison.report = report.write([comparison], folder)
    if comparison.standings and not ledger.store.attach(
        comparison.standings[0].finals[0].id, comparison.report
    ):
        warnings.warn(
            "The store has been moved from its artifacts, so the report isn't logged.", stacklevel=2
        )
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
    """Train once, without tuning, and log the run. `save` names a `.keras` file to write."""
    path = None if save is None else Path(save)
    if path and (path.suffix != ".keras" or not path.parent.is_dir() or path.is_dir()):
        raise KoptError(f"Can't save to {path}: name a .keras file in a folder that exists.")
    trial = Trial("final", whole_number("seed", seed, 0, 2**31 - 1), {})
    problem = problems.load(problem)
    contender, *others = _contenders(problem, optimizer, batch_size, schedule, epochs)
    if others or contender.recipe.ranges:
        raise KoptError("`train` takes one optimizer and tunes nothing. Use `compare` for more.")
    trainer = Trainer(problem)
    ledger = Ledger(Store(tracking_uri), problem.name or "custom")
    campaign = protocol.Campaign(
        contender, _entry(contender, trainer), protocol.single(trial), uuid.uuid4().hex[:16]
    )
    study = _study(trainer, [campaign], campaign.inputs, trials=0, seeds=1)
    ledger.recall(campaign.inputs, study)
    run = campaign.next_run()
    assert run is not None
    return ledger.add(study, dataclasses.replace(run, result=trainer.run(contender, trial, path)))


def _contenders(
    problem: Problem, optimizers: Any, batch_size: Any, schedule: Any, epochs: int | None
) -> list[Contender]:
    epochs = whole_number("epochs", problem.epochs if epochs is None else epochs, 1, 100_000)
    for split in (problem.train, problem.validation, problem.test):
        if split and split.is_stream:
            split.forget()
    return line_up(problem, optimizers, batch_size, schedule, epochs)


def _searches(
    contenders: list[Contender], trials: int, ranges: Mapping[str, recipes.Range]
) -> list[search.Search]:
    searches, known = [], set[str]()
    for contender in contenders:
        defaults = contender.hyperparameters({})
        known |= defaults.keys()
        space = search.space_of(contender.recipe, defaults, trials, ranges)
        recipes.check(dataclasses.replace(contender.recipe, ranges=space))
        searches.append(search.Search(space, trials, defaults))
    for name in ranges.keys() - known:
        raise unknown("hyperparameter", name, sorted(known))
    return searches


def _entry(contender: Contender, trainer: Trainer) -> Entry:
    key = fingerprints.of_contender(contender, trainer)
    return Entry(
        key, contender.name, contender.recipe.label, contender.batch_size, contender.schedule
    )


def _study(
    trainer: Trainer, campaigns: list[protocol.Campaign], key: str, trials: int, seeds: int
) -> Study:
    problem = trainer.problem
    splits = {"training": problem.train, "validation": problem.validation, "test": problem.test}
    sizes = ", ".join(f"{split.examples:,} {name}" for name, split in splits.items() if split)
    description = " ".join(
        [f"{trainer.model.count_params():,} weights; {sizes} examples.", *problem.notes]
    )
    return Study(
        key,
        (problem.name or "custom")[:200],
        campaigns[0].contender.epochs,
        trials,
        seeds,
        [campaign.entry.key for campaign in campaigns],
        trainer.metric,
        description[:700],
    )
