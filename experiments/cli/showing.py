"""The subcommands that show results, pictures and names."""

import contextlib
import signal
import webbrowser
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..errors import KoptError, StoreError, unknown, whole_number
from ..files import check_writable
from ..report.console import Console
from . import options, quiet


def present(comparisons: list[Any], as_json: bool) -> None:
    from ..report import brief, terminal

    for comparison in comparisons:
        brief.show(comparison, comparison.report, comparison.saved, Console(stderr=as_json))
    if as_json:
        terminal.print_json(comparisons)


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
    from ..api import publishing
    from ..report.files import PICTURES, prepare_folder, save_picture, write
    from ..storage import archive
    from ..storage.client import Client

    if picture:
        check_writable(picture, PICTURES)
    store = Client(tracking_uri, create=False)
    found = archive.latest(store, problems or (), experiment)
    found = found if problems or everything else found[:1]
    comparisons = [publishing.stored(store, at, study) for at, study in found]
    path = write(comparisons, prepare_folder(output))
    for comparison in comparisons:
        comparison.report = path
    if picture:
        save_picture(comparisons, picture)
    present(comparisons, as_json)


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
    from ..api import publishing
    from ..storage import archive, server, view
    from ..storage.client import Client

    store = Client(tracking_uri, create=False)
    place, study = archive.latest(store, [problem] if problem else [], experiment)[0]
    publishing.prepare_view(store, place, study)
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
            raise StoreError(f"MLflow's server has stopped, with exit code {process.wait()}.")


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
    from ..report import contours, files

    if surface.lower() not in SURFACES:
        raise unknown("surface", surface, SURFACES)
    chosen = SURFACES[surface.lower()]
    steps = whole_number("steps", chosen.steps if steps is None else steps, 1, 100_000)
    check_writable(output, (*files.PICTURES, ".gif"))
    quiet.start_keras()
    from kopt import backend

    if backend.name != "tensorflow":
        raise KoptError(f"`kopt paths` runs on TensorFlow, but KERAS_BACKEND is {backend.name}.")
    from ..contenders.parsing import resolve
    from ..training.runners.tensorflow.paths import follow

    found = [follow(chosen, spec, steps) for spec in resolve(optimizer or ["classic"])]
    contours.draw(chosen, found, output)
    print(f"Wrote {output}")


def list_names() -> None:
    """List the optimizers, problems and schedules."""
    from .. import problems
    from ..contenders import names

    sections = {
        "Optimizers (and any of Keras's, as keras.Adam)": names.summaries(),
        "Groups": {"classic": ", ".join(names.CLASSIC), "default": ", ".join(names.DEFAULT)}
        | {"modern": "all but the classic ones", "all": "every optimizer above"},
        "Problems": {name: entry[-1] for name, entry in problems.BUILT_IN.items()},
    }
    for title, rows in sections.items():
        print(title, *(f"  {name:<21}{text}" for name, text in rows.items()), "", sep="\n")
    print(f"Schedules\n  {', '.join(names.SCHEDULES)}")
