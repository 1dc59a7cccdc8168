"""Running a comparison's trials until the race, the budget or the user ends it."""

import dataclasses
import functools
from pathlib import Path

from ..errors import OutOfTimeError
from ..execution import helpers
from ..execution.baselines import Baselines
from ..execution.budget import Budget
from ..execution.driver import Driver
from ..execution.workers import Machines
from ..report import progress
from ..report.comparison import Comparison
from ..storage import archive
from ..storage.spool import Spooled
from .opening import OpenStudy
from .planning import Plan


def race(
    plan: Plan,
    opened: OpenStudy,
    machines: Machines,
    budget: Budget,
    folder: Path,
    saves_model: bool,
    verbose: bool,
) -> tuple[Comparison, bool]:
    """The standing at the end, and whether that end was Ctrl-C."""
    storage, study, contenders = opened.storage, opened.storage.study, plan.contenders
    end = budget.end_of_training(len(contenders))
    known = archive.baselines(storage.store, storage.experiment, study)
    baselines = Baselines(plan.trainer.problem, known)
    baselines.extend(1, end)
    # A budget keeps some time back, for three more replicates of the baselines and for saving.
    deadline = end - min(3 * baselines.seconds + (5 if saves_model else 0), budget.seconds / 4)
    runs = {name: functools.partial(opened.run_of, x) for name, x in contenders.items()}
    spool = Spooled(storage, folder)
    driver, was_interrupted = Driver(runs, spool, deadline, spool.keep), False
    first = plan.racing.ask(driver.history)
    is_long = sum(map(len, first.waves)) + first.later >= helpers.FROM_RUNS
    for_helpers = opened.problem if is_long and study.is_proven else None
    try:
        with (
            machines.workers(plan.trainer, contenders, deadline, for_helpers) as workers,
            progress.shown(len(contenders), len(workers), deadline, verbose) as tracker,
        ):
            # Now, so that a study which is killed can be reported too.
            archive.publish(storage.store, storage.experiment, study)
            driver.run(plan.racing.ask, workers, tracker)
        study = dataclasses.replace(study, finished=True)
    except (OutOfTimeError, KeyboardInterrupt) as stop:
        was_interrupted = isinstance(stop, KeyboardInterrupt)
    spool.tidy()

    done = [run for own in driver.history.values() for run in own]
    comparison = Comparison(study, done, storage.with_curves)
    comparison.makers = {name: contender.optimizer for name, contender in contenders.items()}
    winner = comparison.best.entry.name[:100] if comparison.best else None
    comparison.study = dataclasses.replace(study, runs=len(done), winner=winner)
    if comparison.best and baselines.scores and not was_interrupted:
        baselines.extend(comparison.best.setting.replicates, end)
    comparison.baseline_scores = baselines.scores
    return comparison, was_interrupted
