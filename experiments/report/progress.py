"""Showing on stderr who leads a study, and how long it will take."""

import contextlib
import math
import time
from collections.abc import Iterator

from rich.progress import BarColumn, Progress, TextColumn

from ..errors import printable
from ..protocol.racing import Round
from ..records import Run
from .console import Console
from .wording import counted, duration

_LONG_SECONDS = 120
_LINE_EVERY_SECONDS = 15


class Tracker:
    """A bar in a terminal, and elsewhere a line now and then."""

    def __init__(self, bar: Progress, contenders: int, workers: int, deadline: float) -> None:
        self._bar, self._task = bar, bar.add_task("Compiling")
        self._uncompiled, self._workers, self._deadline = contenders, workers, deadline
        self._done = self._reused = self._left = self._compiled = 0
        self._training = self._compiling = 0.0
        self._leader: str | None = None
        self._has_forecast, self._last_line = False, time.monotonic()

    def on_round(self, asked: Round) -> None:
        self._left = sum(map(len, asked.waves)) + asked.later
        self._leader = asked.leader and printable(asked.leader)

    def on_run(self, run: Run, seconds: float | None) -> None:
        self._done, self._left = self._done + 1, max(0, self._left - 1)
        if run.result.error:
            self._bar.console.print(f"{run.entry.name} failed.")
        if seconds is None:
            self._reused += 1
        else:
            compiling = run.result.summary.get("compile_seconds", 0.0)
            self._training += seconds - compiling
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

    def _seconds_needed(self) -> float:
        each = self._training / max(1, self._done - self._reused)
        compiling = (
            max(0, self._uncompiled - self._compiled) * self._compiling / max(1, self._compiled)
        )
        return (self._left * each + compiling) / self._workers

    def _forecast(self) -> None:
        # The first runs also pay for warming up, unless they are long ones.
        if self._has_forecast or (self._done - self._reused < 8 and self._training < 10):
            return
        self._has_forecast = True
        if (needed := self._seconds_needed()) > _LONG_SECONDS:
            advice = "Ctrl-C shows the standing so far, and a budget sets a limit."
            if math.isfinite(self._deadline):
                advice = "It stops at the budget if that comes first."
            self._bar.console.print(f"The whole study will take about {duration(needed)}. {advice}")

    def _status(self) -> str:
        left = min(self._seconds_needed(), max(0.0, self._deadline - time.monotonic()))
        doing = f"{self._leader} leads" if self._leader else "No leader yet"
        return f"{doing}; {counted(self._done, 'run')}, about {duration(left)} left"

    def summary(self) -> str:
        return counted(self._done, "run") + (f", {self._reused:,} reused" if self._reused else "")


@contextlib.contextmanager
def shown(contenders: int, workers: int, deadline: float, visible: bool) -> Iterator[Tracker]:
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
    tracker = Tracker(bar, contenders, workers, deadline)
    try:
        with bar:
            yield tracker
    finally:
        console.print(tracker.summary())
