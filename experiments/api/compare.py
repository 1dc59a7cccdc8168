"""`compare`."""

import datetime
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from .. import userfiles
from ..errors import KoptError, known_keywords
from ..execution.budget import Budget
from ..execution.workers import Machines
from ..files import check_writable
from ..problems.problem import Problem
from ..report import files, terminal
from ..report.comparison import Comparison, Interrupted
from ..report.console import Console
from ..seeding import untouched_tensorflow_seed
from ..storage.client import Client
from ..tables import options as table_options
from . import loading, opening, outputs, planning, publishing, running


@known_keywords
@table_options.as_keywords(table_options.ALL)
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
    steps: int | None = None,
    equal: str = "steps",
    batch_size: Any = None,
    schedule: Any = None,
    space: Mapping[str, tuple[float, float] | list[float]] | Iterable[str] | None = None,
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
    **table: Any,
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
        budget: The most that it may spend: the training of so many fits, such as `"10 fits"`, or a
            time, such as `"5m"` or a number of seconds. It then returns its best answer so far.
        trials: Tuning trials for each contender.
        seeds: Replicates for every contender. By default, each gets from 4 to 64, as it needs.
        epochs: The problem's own by default.
        steps: How many batches a fit has, in place of `epochs`.
        equal: With `"time"`, each contender gets the steps that fit into the time of your own fit.
        batch_size: A number, `"full"`, or a list of them. The problem's own by default.
        schedule: A schedule's name, or a list of them. By default, `"warmup-cosine"` for each
            optimizer that needs one.
        space: Bounds to tune within. A tuple is a range and a list is values, as in
            `{"learning_rate": [1e-5, 3e-5], "warmup": (0.01, 0.2)}`.
        data_dir: A folder with Fashion-MNIST's IDX files.
        jobs: How many local processes to use. By default, a long study of a small model gets
            help from the cores that it leaves idle.
        scheduler: The address of a Dask scheduler to use instead.
        tracking_uri: MLflow's default store by default.
        experiment: MLflow's experiment. By default, MLflow's own choice, or else `kopt/<problem>`.
        fresh: Whether to run finished trials again.
        resume: Whether to use earlier trials even where kopt can't tell that your code is
            unchanged.
        output: The folder for the report and its tables.
        picture: A PNG, SVG or PDF file to save the curves to.
        save: A `.keras` file for the winner's model.
        json: Whether to print the result as one JSON object.
        verbose: Whether to show the problem's notes, the device, the progress and the verdict.
            `"progress"` leaves out the verdict.
        **table

    Raises:
        KeyboardInterrupt: After Ctrl-C, with the standing so far as its `comparison`.
    """
    if optimizer is not None and optimizers != "default":
        raise KoptError("Give either `optimizers` or `optimizer`, not both.")
    if fresh and resume:
        raise KoptError("Give either `fresh` or `resume`, not both.")
    wanted = optimizers if optimizer is None else optimizer
    question = planning.Question(wanted, batch_size, schedule, metric, trials, seeds, space, equal)
    limit, machines = Budget(budget), Machines(jobs, scheduler)
    picture = check_writable(picture, files.PICTURES) if picture else None
    save = check_writable(save, [".keras"]) if save else None

    problem = loading.load(problem, data_dir, **table).lasting(epochs, steps)
    plan, kinds = planning.plan(problem, question), machines.kinds()
    if verbose:
        terminal.show_start(problem.notes, kinds)
    folder = files.prepare_folder(Path(output))
    opened = opening.open_study(
        plan, kinds, Client(tracking_uri), experiment, fresh, resume, limit.end_of_hashing
    )
    comparison, was_interrupted = running.race(plan, opened, machines, limit, folder, bool(verbose))

    comparison.report = files.write([comparison], folder)
    publishing.publish(comparison, comparison.report, opened.storage)
    if picture:
        outputs.save_picture(comparison, picture)
    if save and not was_interrupted:
        outputs.save_model(comparison, plan, save)
    if json:
        terminal.print_json([comparison])
    if verbose and verbose != "progress":
        Console(stderr=json).print(comparison.verdict, style="bold", soft_wrap=True)
    if was_interrupted:
        raise Interrupted(comparison)
    return comparison
