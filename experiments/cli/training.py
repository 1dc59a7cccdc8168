"""The subcommands that train a model or use one."""

import math
import shlex
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..api import loading
from ..errors import TrainingError
from ..execution.budget import Budget
from ..execution.gpus import share_gpus
from ..report.console import Console
from ..storage import uris
from ..tables import options as table_options
from . import options, quiet
from .showing import present


def _for_python(given: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments as the function's. The command prints the JSON itself."""
    arguments = given | given["table"]
    return {k: x for k, x in arguments.items() if x is not None and k not in ("table", "json")}


def _start(problem: str) -> None:
    loading.check_name(problem)
    quiet.start_keras()


@options.with_table_options(table_options.ALL)
def compare(
    problem: options.ProblemName = "digits",
    optimizer: options.Optimizers = None,
    metric: Annotated[
        str | None,
        Option(help="The metric that decides, such as auc or score:max; the loss by default."),
    ] = None,
    budget: Annotated[
        str | None, Option(help="The most that it may spend, such as '10 fits', 90s or 5m.")
    ] = None,
    trials: Annotated[int, Option(help="Tuning trials for each contender.")] = 12,
    seeds: Annotated[
        int | None, Option(help="Replicates for every contender; as needed by default.")
    ] = None,
    epochs: options.Epochs = None,
    steps: options.Steps = None,
    equal: Annotated[
        str, Option(help="steps, or time: each contender gets the steps that take as long.")
    ] = "steps",
    batch_size: Annotated[
        list[str] | None, Option(help="A number or full. Repeat for more.")
    ] = None,
    schedule: Annotated[
        list[str] | None,
        Option(help="warmup-cosine by default; `kopt list` has the others. Repeat for more."),
    ] = None,
    space: Annotated[
        list[str] | None,
        Option(help="Bounds to tune within: NAME=LOW:HIGH or NAME=A,B,C. Repeat for more."),
    ] = None,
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
    json: options.AsJson = False,
    **table: Any,
) -> None:
    """Tune each optimizer alike, and say which is best."""
    arguments = _for_python(locals())
    limit, was_interrupted = Budget(budget), False
    if scheduler or (jobs and jobs > 1):
        share_gpus()
    with quiet.stdout_reserved(json):
        _start(problem)
        from ..api.compare import compare
        from ..report.comparison import Interrupted

        if limit.end < math.inf:
            # Starting up has used some of the budget.
            arguments["budget"] = f"{max(0.1, limit.end - time.monotonic()):f}"
        try:
            comparison = compare(**arguments, verbose="progress")
        except Interrupted as stop:
            comparison, was_interrupted = stop.comparison, True
    present([comparison], json)
    if was_interrupted:
        command = _resuming(comparison.study.is_proven, tracking_uri)
        Console(stderr=True).print(f"\nTo carry on, run: {command}", soft_wrap=True)
        raise typer.Exit(130)
    is_unsaved = (save and not comparison.saved) or (picture and not comparison.picture)
    is_empty = not (comparison.finished or comparison.best)
    raise typer.Exit(1 if comparison.errors or is_unsaved or is_empty else 0)


def _resuming(is_proven: bool, tracking_uri: str | None) -> str:
    words = [x for x in sys.argv if x != "--fresh"]
    if tracking_uri and uris.may_hold_secret(tracking_uri):
        words = [x.replace(tracking_uri, "YOUR_URI") for x in words]
    return shlex.join(words if is_proven or "--resume" in words else [*words, "--resume"])


@options.with_table_options(table_options.ALL)
def train(
    problem: options.ProblemName = "digits",
    optimizer: Annotated[
        list[str] | None, Option("--optimizer", "-o", help=f"{options.OPTIMIZER_FORMS}.")
    ] = None,
    epochs: options.Epochs = None,
    steps: options.Steps = None,
    batch_size: Annotated[str | None, Option(help="A number or full.")] = None,
    schedule: Annotated[str, Option(help="As for compare.")] = "constant",
    seed: Annotated[int, Option(help="Decides the first weights and the batch order.")] = 1,
    save: Annotated[Path | None, Option(help="Write the model to this .keras file.")] = None,
    data_dir: options.DataDir = None,
    tracking_uri: options.TrackingUri = None,
    experiment: options.Experiment = None,
    json: options.AsJson = False,
    **table: Any,
) -> None:
    """Train once, at the optimizer's given settings."""
    arguments = _for_python(locals())
    with quiet.stdout_reserved(json):
        _start(problem)
        from ..api.train import train
        from ..report import terminal

        run = train(**arguments)
    result = run.result
    if result.error:
        raise TrainingError(f"{run.entry.name} failed. {result.error}")
    terminal.show_run(run, save, Console(stderr=json))
    if json:
        terminal.print_run_json(run)
    raise typer.Exit(1 if result.diverged else 0)


@options.with_table_options(table_options.FOR_READING)
def predict(
    model: Annotated[Path, Argument(help="A .keras file that --save wrote from a table.")],
    file: Annotated[Path, Argument(help="A table with the same columns, in any order.")],
    **table: Any,
) -> None:
    """Print a prediction for each row of a table, as CSV."""
    quiet.start_keras()
    from ..api.predict import predict
    from ..report import terminal

    terminal.print_csv(predict(model, file, **table))
