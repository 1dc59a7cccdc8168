"""Showing on stderr how far a study has come."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ..records import Run


@contextlib.contextmanager
def shown(expected: Mapping[str, int], visible: bool) -> Iterator[Callable[[Run, bool], None]]:
    """A bar in a terminal, and a line for each contender that has finished."""
    console = Console(stderr=True, quiet=not visible, markup=False, emoji=False, highlight=False)
    title = TextColumn("{task.description}", markup=False)
    columns = title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    done, reused = collections.Counter[str](), collections.Counter[str]()
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        disable=not (visible and console.is_terminal),
    )
    with bar:
        task = bar.add_task("compiling", total=sum(expected.values()))

        def on_run(run: Run, was_reused: bool) -> None:
            name = run.entry.name
            steps = expected[name] - done[name] if run.result.error else 1
            done[name] += steps
            reused[name] += was_reused
            bar.update(task, advance=steps, description=f"{name}: {run.trial.phase}")
            if done[name] == expected[name]:
                outcome = f"{done[name]} runs"
                outcome += f", {reused[name]} reused" if reused[name] else ""
                so_far = f"[{done.total()}/{sum(expected.values())}]"
                console.print(f"{so_far} {name}: {'failed' if run.result.error else outcome}")

        yield on_run
