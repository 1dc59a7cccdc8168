"""The subcommands. Each imports what it needs when it runs, so that `--help` is quick."""

import contextlib
import functools
import signal
import time
import webbrowser
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..errors import KoptError, unknown, whole_number
from ..execution import budget as budgets
from ..execution.gpus import share_gpus
from ..report.console import Console
from . import options, quiet

app = typer.Typer(
    help="Find out which optimizer suits a Keras model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _start(problem: str) -> None:
    from .. import problems

    problems.check_name(problem)
    quiet.start_keras()


def _present(comparisons: list[Any], as_json: bool) -> None:
    from ..report import terminal

    for comparison in comparisons:
        terminal.show(comparison, Console(stderr=as_json))
    if as_json:
        terminal.print_json(comparisons)


@app.command()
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
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    data_dir: options.DataDir = None,
    jobs: Annotated[int, Option(help="Local processes to use.")] = 1,
    scheduler: Annotated[str | None, Option(help="The address of a Dask scheduler.")] = None,
    tracking_uri: options.TrackingUri = None,
    experiment: options.Experiment = None,
    fresh: Annotated[bool, Option("--fresh", help="Run finished trials again.")] = False,
    output: options.Output = Path("kopt-reports"),
    picture: options.Picture = None,
    as_json: options.AsJson = False,
) -> None:
    """Tune each optimizer alike, and say which is best."""
    began, allowed = time.monotonic(), budgets.seconds_of(budget)
    was_interrupted = False
    if jobs > 1:
        share_gpus()
    table: dict[str, Any] = {"target": target, "task": task, "decimal": decimal, "dates": dates}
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
            budget=budget and f"{max(0.1, allowed - (time.monotonic() - began)):f}",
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
            output=output,
            picture=picture,
        )
        try:
            comparison = run()
        except Interrupted as stop:
            comparison, was_interrupted = stop.comparison, True
    _present([comparison], as_json)
    raise typer.Exit(130 if was_interrupted else 1 if comparison.errors else 0)


@app.command()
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
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    data_dir: options.DataDir = None,
    tracking_uri: options.TrackingUri = None,
    experiment: options.Experiment = None,
    as_json: options.AsJson = False,
) -> None:
    """Train once, at the optimizer's given settings."""
    table: dict[str, Any] = {"target": target, "task": task, "decimal": decimal, "dates": dates}
    with quiet.stdout_reserved(as_json):
        _start(problem)
        from .. import study
        from ..report import terminal

        run = study.train(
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
        raise KoptError(f"{run.entry.name} failed. {result.error}")
    terminal.show_run(run, save, Console(stderr=as_json))
    if as_json:
        terminal.print_run_json(run)
    raise typer.Exit(1 if result.diverged else 0)


@app.command()
def report(
    problems: Annotated[
        list[str] | None, Argument(help="The one compared last by default.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="Every problem in the store.")] = False,
    tracking_uri: options.TrackingUri = None,
    experiment: options.Experiment = None,
    output: options.Output = Path("kopt-reports"),
    picture: options.Picture = None,
    as_json: options.AsJson = False,
) -> None:
    """Rebuild the latest report from MLflow. Several problems get a performance profile."""
    from ..report import figures
    from ..report.comparison import Comparison
    from ..report.files import prepare_folder, write
    from ..storage import archive
    from ..storage.client import Client

    if picture:
        figures.check_picture(picture)
    store = Client(tracking_uri, create=False)
    found = archive.latest(store, problems or (), experiment)
    found = found if problems or everything else found[:1]
    curves = functools.partial(archive.with_curves, store)
    comparisons = [
        Comparison(study, archive.runs_of(store, at, study), None, curves) for at, study in found
    ]
    path = write(comparisons, prepare_folder(output))
    for comparison in comparisons:
        comparison.report = path
    if picture:
        figures.save_picture(comparisons, picture)
    _present(comparisons, as_json)


@app.command()
def ui(
    problem: Annotated[str | None, Argument(help="The one compared last by default.")] = None,
    port: Annotated[
        int | None, Option(min=1, max=65535, help="5000 by default, or any free one.")
    ] = None,
    browser: Annotated[bool, Option(help="Open the page in a browser.")] = True,
    tracking_uri: options.TrackingUri = None,
    experiment: options.Experiment = None,
) -> None:
    """Open the latest comparison in MLflow, served to this machine only."""
    from ..storage import archive, server, view
    from ..storage.client import Client

    store = Client(tracking_uri, create=False)
    place, _ = archive.latest(store, [problem] if problem else [], experiment)[0]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        server.reach(store.uri, port) as (address, process),
    ):
        print(view.link(address, place), flush=True)
        if browser:
            webbrowser.open(view.link(address, place))
        if process:
            Console(stderr=True).print("Press Ctrl-C to stop.")
            process.wait()


@app.command()
def paths(
    surface: Annotated[str, Argument(help="regression, ravine, rosenbrock or saddle.")] = "ravine",
    optimizer: options.Optimizers = None,
    steps: Annotated[int | None, Option(help="100 by default; 500 for rosenbrock.")] = None,
    output: Annotated[Path, Option(help="A PNG, SVG or PDF picture, or a GIF animation.")] = Path(
        "paths.png"
    ),
) -> None:
    """Draw optimizers' paths over a loss of two parameters. A rate that isn't given is tuned."""
    from ..problems.builtin.surfaces import SURFACES
    from ..report import contours, figures

    if surface.lower() not in SURFACES:
        raise unknown("surface", surface, SURFACES)
    chosen = SURFACES[surface.lower()]
    steps = whole_number("steps", chosen.steps if steps is None else steps, 1, 100_000)
    figures.check_picture(output, (".png", ".svg", ".pdf", ".gif"))
    quiet.start_keras()
    from kopt.backend import backend

    if backend.name != "tensorflow":
        raise KoptError(f"`kopt paths` runs on TensorFlow, but KERAS_BACKEND is {backend.name}.")
    from ..contenders.parsing import resolve
    from ..training.tensorflow.paths import follow

    found = [follow(chosen, spec, steps) for spec in resolve(optimizer or ["classic"])]
    contours.draw(chosen, found, output)
    print(f"Wrote {output}")


@app.command("list")
def list_names() -> None:
    """List the optimizers, problems and schedules."""
    quiet.start_keras()
    from .. import problems
    from ..contenders import registry, schedules

    summaries = {
        name: kind.__doc__.splitlines()[0] for name, kind in sorted(registry.BUILT_IN.items())
    }
    sections = {
        "Optimizers (and any of Keras's, as keras.Adam)": summaries,
        "Groups": {name: ", ".join(registry.GROUPS[name]) for name in ("classic", "default")}
        | {"modern": "all but the classic ones", "all": "every optimizer above"},
        "Problems": {name: entry[-1] for name, entry in problems.BUILT_IN.items()},
    }
    for title, rows in sections.items():
        print(title, *(f"  {name:<21}{text}" for name, text in rows.items()), "", sep="\n")
    print(f"Schedules\n  {', '.join(schedules.NAMES)}")
