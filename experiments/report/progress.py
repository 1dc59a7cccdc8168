"""Showing on stderr who leads a study, and how long it will take."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import Protocol

from rich.progress import BarColumn, Progress, TextColumn

from ..errors import printable
from ..protocol.racing import Round
from ..records import Run
from .console import Console
from .wording import counted, duration

_LONG_SECONDS, _MANY_RUNS = 120, 50
_LINE_EVERY_SECONDS = 15


class Limit(Protocol):
    """A budget. Each is infinite unless it was given, and `end` is on the monotonic clock."""

    fits: float
    end: float


class Tracker:
    """A bar in a terminal, and elsewhere a line now and then. `steps` has each whole fit's."""

    def __init__(
        self, bar: Progress, steps: Mapping[str, int], workers: int, budget: Limit
    ) -> None:
        self._bar, self._task = bar, bar.add_task("Compiling")
        self._steps, self._workers, self._budget = steps, workers, budget
        self._done = self._reused = self._left = self._compiled = 0
        self._training = self._compiling = self._spent_fits = self._trained_fits = 0.0
        self._leader: str | None = None
        self._has_forecast, self._last_line = False, time.monotonic()

    def announce(self, runs: int) -> None:
        """Before anything trains, only the number of fits can be told."""
        if runs >= _MANY_RUNS and self._budget.fits == self._budget.end == math.inf:
            self._bar.console.print(
                f"This study will make about {float(f'{runs:.1g}'):,.0f} fits. To cap that, give "
                "it a budget, such as --budget '10 fits' or --budget 30m."
            )

    def on_round(self, asked: Round) -> None:
        self._left = sum(map(len, asked.waves)) + asked.later
        self._leader = printable(asked.leader) if asked.leader else self._leader

    def on_run(self, run: Run, seconds: float | None) -> None:
        self._done, self._left = self._done + 1, max(0, self._left - 1)
        if run.result.error:
            self._bar.console.print(f"{run.entry.name} failed.")
        share = 1.0 if run.trial.is_whole else (run.trial.steps or 0) / self._steps[run.entry.name]
        self._spent_fits += share
        if seconds is None:
            self._reused += 1
        else:
            compiling = run.result.summary.get("compile_seconds", 0.0)
            self._training += seconds - compiling
            self._trained_fits += share
            self._compiling += compiling
            self._compiled += compiling > 0
            self._forecast()
        status = self._status()
        self._bar.update(
            self._task, completed=self._done, total=self._done + self._left, description=status
        )
        if self._bar.disable and time.monotonic() - self._last_line > _LINE_EVERY_SECONDS:
            self._last_line = time.monotonic()
            self._bar.console.print(status)

    def _seconds_left(self) -> float:
        each = self._training / (self._trained_fits or 1)
        compiling = (
            max(0, len(self._steps) - self._compiled) * self._compiling / max(1, self._compiled)
        )
        fits = min(self._left, max(0.0, self._budget.fits - self._spent_fits))
        needed = (fits * each + compiling) / self._workers
        return min(needed, max(0.0, self._budget.end - time.monotonic()))

    def _forecast(self) -> None:
        # The first runs also pay for warming up, unless they are long ones.
        if self._has_forecast or (self._done - self._reused < 8 and self._training < 10):
            return
        self._has_forecast = True
        if (needed := self._seconds_left()) > _LONG_SECONDS:
            advice = "Ctrl-C shows the standing so far, and a budget sets a limit."
            self._bar.console.print(f"The study will take about {duration(needed)} more. {advice}")

    def _status(self) -> str:
        doing = f"{self._leader} leads" if self._leader else "No leader yet"
        return f"{doing}; {counted(self._done, 'run')}, about {duration(self._seconds_left())} left"

    def summary(self) -> str:
        return counted(self._done, "run") + (f", {self._reused:,} reused" if self._reused else "")


@contextlib.contextmanager
def shown(
    steps: Mapping[str, int], workers: int, budget: Limit, visible: bool
) -> Iterator[Tracker]:
    console = Console(stderr=True, quiet=not visible, soft_wrap=True)
    bar = Progress(
        BarColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        disable=not (visible and console.is_terminal),
    )
    tracker = Tracker(bar, steps, workers, budget)
    try:
        with bar:
            yield tracker
    finally:
        console.print(tracker.summary())
