"""The subcommands that train a model or use one."""

import functools
import shlex
import sys
import time as clock
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..errors import TrainingError
from ..execution import budget as budgets
from ..execution.gpus import share_gpus
from ..problems.tables import options as table_options
from ..report.console import Console
from ..storage import uris
from . import options, quiet
from .showing import present


def _start(problem: str) -> None:
    from .. import problems

    problems.check_name(problem)
    quiet.start_keras()


def compare(
    problem: options.ProblemName = "digits",
    optimizer: options.Optimizers = None,
    metric: Annotated[
        str | None,
        Option(help="The metric that decides, such as auc or score:max; the loss by default."),
    ] = None,
    budget: Annotated[
        str | None, Option(help="The longest that it may take, such as 90s or 5m.")
    ] = None,
    trials: Annotated[int, Option(help="Tuning trials for each contender.")] = 12,
    seeds: Annotated[
        int | None, Option(help="Replicates for every contender; as needed by default.")
    ] = None,
    epochs: options.Epochs = None,
    batch_size: Annotated[
        list[str] | None, Option(help="A number or full. Repeat for more.")
    ] = None,
    schedule: Annotated[
        list[str] | None,
        Option(help="warmup-cosine by default; `kopt list` has the others. Repeat for more."),
    ] = None,
    space: Annotated[
        list[str] | None, Option(help="A range to tune, as NAME=LOW:HIGH. Repeat for more.")
    ] = None,
    target: options.Target = None,
    task: options.Task = None,
    group: options.Group = None,
    time: options.Time = None,
    drop: options.Drop = None,
    keep: options.Keep = None,
    categorical: options.Categorical = None,
    separator: options.Separator = None,
    sheet: options.Sheet = None,
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    early_stopping: options.EarlyStopping = None,
    data_dir: options.DataDir = None,
    jobs: Annotated[
        int | None, Option(help="Local processes to use; by default, idle cores help a long study.")
    ] = None,
    scheduler: Annotated[str | None, Option(help="The address of a Dask scheduler.")] = None,
    tracking_uri: options.TrackingUri = None,
    experiment: options.Experiment = None,
    fresh: Annotated[bool, Option("--fresh", help="Run finished trials again.")] = False,
    resume: Annotated[
        bool,
        Option(
            "--resume",
            help="Use earlier trials even if kopt can't tell that your code is unchanged.",
        ),
    ] = False,
    output: options.Output = Path("kopt-reports"),
    picture: options.Picture = None,
    save: Annotated[
        Path | None, Option(help="Write the winner's model to this .keras file.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Tune each optimizer alike, and say which is best."""
    began, allowed = clock.monotonic(), budgets.seconds_of(budget)
    was_interrupted = False
    if scheduler or (jobs and jobs > 1):
        share_gpus()
    table = table_options.among(locals())
    with quiet.stdout_reserved(as_json):
        _start(problem)
        from .. import study
        from ..report.comparison import Interrupted

        run = functools.partial(
            study.compare,
            problem,
            optimizer or "default",
            metric=metric,
            # Starting up has used some of it.
            budget=budget and f"{max(0.1, allowed - (clock.monotonic() - began)):f}",
            trials=trials,
            seeds=seeds,
            epochs=epochs,
            batch_size=batch_size,
            schedule=schedule,
            space=space,
            jobs=jobs,
            scheduler=scheduler,
            tracking_uri=tracking_uri,
            experiment=experiment,
            data_dir=data_dir,
            **table,
            fresh=fresh,
            resume=resume,
            output=output,
            picture=picture,
            save=save,
            verbose="progress",
        )
        try:
            comparison = run()
        except Interrupted as stop:
            comparison, was_interrupted = stop.comparison, True
    present([comparison], as_json)
    if was_interrupted:
        command = _resuming(comparison.study.is_proven, tracking_uri)
        Console(stderr=True).print(f"\nTo carry on, run: {command}", soft_wrap=True)
        raise typer.Exit(130)
    is_unsaved = (save and not comparison.saved) or (picture and not comparison.picture)
    raise typer.Exit(1 if comparison.errors or is_unsaved else 0)


def _resuming(is_proven: bool, tracking_uri: str | None) -> str:
    words = [x for x in sys.argv if x != "--fresh"]
    if tracking_uri and uris.may_hold_secret(tracking_uri):
        words = [x.replace(tracking_uri, "YOUR_URI") for x in words]
    return shlex.join(words if is_proven or "--resume" in words else [*words, "--resume"])


def train(
    problem: options.ProblemName = "digits",
    optimizer: Annotated[
        list[str] | None, Option("--optimizer", "-o", help=f"{options.OPTIMIZER_FORMS}.")
    ] = None,
    epochs: options.Epochs = None,
    batch_size: Annotated[str | None, Option(help="A number or full.")] = None,
    schedule: Annotated[str, Option(help="As for compare.")] = "constant",
    seed: Annotated[int, Option(help="Decides the first weights and the batch order.")] = 1,
    save: Annotated[Path | None, Option(help="Write the model to this .keras file.")] = None,
    target: options.Target = None,
    task: options.Task = None,
    group: options.Group = None,
    time: options.Time = None,
    drop: options.Drop = None,
    keep: options.Keep = None,
    categorical: options.Categorical = None,
    separator: options.Separator = None,
    sheet: options.Sheet = None,
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    early_stopping: options.EarlyStopping = None,
    data_dir: options.DataDir = None,
    tracking_uri: options.TrackingUri = None,
    experiment: options.Experiment = None,
    as_json: options.AsJson = False,
) -> None:
    """Train once, at the optimizer's given settings."""
    table = table_options.among(locals())
    with quiet.stdout_reserved(as_json):
        _start(problem)
        from .. import one_run
        from ..report import terminal

        run = one_run.train(
            problem,
            optimizer or "adam",
            epochs=epochs,
            batch_size=batch_size,
            schedule=schedule,
            seed=seed,
            save=save,
            tracking_uri=tracking_uri,
            experiment=experiment,
            data_dir=data_dir,
            **table,
        )
    result = run.result
    if result.error:
        raise TrainingError(f"{run.entry.name} failed. {result.error}")
    terminal.show_run(run, save, Console(stderr=as_json))
    if as_json:
        terminal.print_run_json(run)
    raise typer.Exit(1 if result.diverged else 0)


def predict(
    model: Annotated[Path, Argument(help="A .keras file that --save wrote from a table.")],
    file: Annotated[Path, Argument(help="A table with the same columns, in any order.")],
    separator: options.Separator = None,
    sheet: options.Sheet = None,
    decimal: options.Decimal = None,
    dates: options.Dates = None,
) -> None:
    """Print a prediction for each row of a table, as CSV."""
    quiet.start_keras()
    from .. import prediction
    from ..report import terminal

    reading = {"separator": separator, "sheet": sheet, "decimal": decimal, "dates": dates}
    terminal.print_csv(prediction.predict(model, file, **reading))
