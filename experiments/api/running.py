"""Running a comparison's trials until the race, the budget or the user ends it."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path

from ..errors import OutOfTimeError
from ..execution import helpers
from ..execution.baselines import Baselines
from ..execution.budget import Budget
from ..execution.driver import Driver
from ..execution.workers import Machines
from ..protocol import equal_time
from ..protocol.allowance import Allowance, Fits, History, Seconds
from ..protocol.racing import Round
from ..report import progress
from ..report.comparison import Comparison
from ..storage import archive
from ..storage.spool import Spooled
from . import outputs
from .opening import OpenStudy
from .planning import Plan

# What a budget keeps back for a table's baselines and for saving: a twentieth, up to these seconds.
_MOST_KEPT_BACK = 60


def _protocol(plan: Plan, allowance: Allowance) -> Callable[[History], Round]:
    racing = dataclasses.replace(plan.racing, allowance=allowance)
    if plan.question.equal == "steps":
        return racing.ask
    # The user's own comes first, if there is one, and then the likeliest winner.
    return functools.partial(equal_time.ask, racing, next(iter(racing.samplers)))


def race(
    plan: Plan, opened: OpenStudy, machines: Machines, budget: Budget, folder: Path, verbose: bool
) -> tuple[Comparison, bool]:
    """The standing at the end, and whether that end was Ctrl-C."""
    storage, study, contenders = opened.storage, opened.storage.study, plan.contenders
    end = budget.end_of_training(len(contenders))
    deadline = end - min(budget.seconds / 20, _MOST_KEPT_BACK)
    is_timed = deadline < math.inf
    ask = _protocol(
        plan, Seconds(deadline - time.monotonic(), deadline) if is_timed else Fits(budget.fits)
    )
    runs = {name: functools.partial(opened.run_of, x) for name, x in contenders.items()}
    spool = Spooled(storage, folder)
    driver, was_interrupted = Driver(runs, spool, deadline, spool.keep), False
    expected = min(plan.racing.expected_runs, budget.fits)
    for_helpers = opened.problem if expected >= helpers.FROM_RUNS and study.is_proven else None
    steps = {name: contender.steps for name, contender in contenders.items()}
    try:
        with (
            machines.workers(plan.trainer, contenders, deadline, for_helpers) as workers,
            progress.shown(steps, len(workers), budget, verbose) as tracker,
        ):
            # Now, so that a study which is killed can be reported too.
            archive.publish(storage.store, storage.experiment, study)
            tracker.announce(plan.racing.expected_runs)
            driver.run(ask, workers, tracker)
        study = dataclasses.replace(study, finished=True)
    except (OutOfTimeError, KeyboardInterrupt) as stop:
        was_interrupted = isinstance(stop, KeyboardInterrupt)
    spool.tidy()

    done = [run for own in driver.history.values() for run in own]
    comparison = Comparison(study, done, storage.with_curves)
    comparison.makers = {name: contender.optimizer for name, contender in contenders.items()}
    comparison.model_maker = functools.partial(outputs.trained_model, plan)
    winner = comparison.best.entry.name[:100] if comparison.best else None
    comparison.study = dataclasses.replace(study, runs=len(done), winner=winner)
    baselines = Baselines(
        plan.trainer.problem, archive.baselines(storage.store, storage.experiment, study)
    )
    if comparison.best and not was_interrupted:
        baselines.extend(comparison.best.finals[-1].trial.seed, end)
    comparison.baseline_scores = baselines.scores
    return comparison, was_interrupted
