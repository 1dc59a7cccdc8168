"""Getting the runs that a protocol asks for: from storage, or else from workers."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Protocol

from ..errors import OutOfTimeError
from ..protocol.allowance import History
from ..protocol.racing import Round
from ..records import Result, Run, Trial
from .placement import Placement


class Worker(Protocol):
    """Runs one trial at a time.

    Attributes:
        is_available: False while it starts up, and once another machine works in its place.
        lookahead: The seconds of work that it may be given in advance.
    """

    @property
    def is_available(self) -> bool: ...

    lookahead: float

    def submit(self, contender: str, trial: Trial) -> Future[Result | None]:
        """A result of None hands the trial back, for another worker."""


class Storage(Protocol):
    def find(self, wanted: Run) -> Result | None:
        """The result of a trial that has finished, in this study or another. It writes nothing."""

    def add(self, run: Run) -> Run:
        """Make the run part of this study, unless it is already, and return it as stored."""


class Observer(Protocol):
    def on_round(self, asked: Round) -> None: ...

    def on_run(self, run: Run, seconds: float | None) -> None:
        """`seconds` is None for a run that was reused."""


@dataclasses.dataclass(eq=False)
class _Task:
    """A run that a round asks for. It has a `future` once it has been found or given out."""

    wave: int
    run: Run
    future: Future[Result | None] | None = None
    worker: Worker | None = None
    began: float = 0.0
    seconds: float | None = None

    @property
    def name(self) -> str:
        return self.run.entry.name

    @property
    def is_running(self) -> bool:
        return self.worker is not None and self.seconds is None


class Driver:
    """Only this process logs. Which worker runs a trial changes nothing that the protocol sees.

    Workers may run ahead within a round, but runs are stored wave by wave, so that a study which
    is cut short is still fair. Until its turn, a result is only kept safe.

    Args:
        planned: For each contender, its run of a trial, without the result.
        deadline: On the clock of `time.monotonic`.
        keep: Saves a run that can't be stored yet. It is called from any thread.

    Attributes:
        history: The runs so far, also after an interruption.
    """

    def __init__(
        self,
        planned: Mapping[str, Callable[[Trial], Run]],
        storage: Storage,
        deadline: float = math.inf,
        keep: Callable[[Run], None] = lambda run: None,
    ) -> None:
        self._planned, self._storage, self._deadline, self._keep = planned, storage, deadline, keep
        self.history: dict[str, list[Run]] = {name: [] for name in planned}
        self._placement = Placement()
        self._failed: set[str] = set()

    def run(
        self, ask: Callable[[History], Round], workers: Sequence[Worker], observer: Observer
    ) -> None:
        """Until the protocol is done, or else `OutOfTimeError`."""
        while (asked := ask(self.history)).waves:
            observer.on_round(asked)
            tasks = [
                _Task(number, self._planned[name](trial))
                for number, wave in enumerate(asked.waves)
                for name, trial in wave
            ]
            for task in tasks:
                if found := self._storage.find(task.run):
                    task.future = finished(found)
            self._run_round(tasks, workers, observer)

    def _run_round(self, tasks: list[_Task], workers: Sequence[Worker], observer: Observer) -> None:
        while tasks := self._record_next(tasks, observer):
            if time.monotonic() > self._deadline:
                raise OutOfTimeError
            available = [worker for worker in workers if worker.is_available] or workers[-1:]
            for worker in available:
                self._supply(worker, tasks, available)
            patience = min(max(0.0, self._deadline - time.monotonic()), 3600.0)
            running = [task for task in tasks if task.is_running]
            wait([task.future for task in running if task.future], patience, FIRST_COMPLETED)
            for task in running:
                self._collect(task)

    def _supply(self, worker: Worker, tasks: list[_Task], available: Sequence[Worker]) -> None:
        queued = [x.name for x in tasks if x.worker is worker and x.is_running]
        waiting = [x for x in tasks if x.future is None]
        while waiting and self._placement.has_room(
            worker.lookahead, queued, [x.name for x in waiting]
        ):
            place = self._placement.choose(worker, [(x.wave, x.name) for x in waiting], available)
            if place is None:
                return
            task = waiting.pop(place)
            queued.append(task.name)
            task.worker, task.began = worker, time.monotonic()
            task.future = worker.submit(task.name, task.run.trial)
            if not task.future.done() or task is not tasks[0]:
                task.future.add_done_callback(functools.partial(self._keep_safe, task.run))

    def _keep_safe(self, run: Run, future: Future[Result | None]) -> None:
        if not future.cancelled() and not future.exception() and (result := future.result()):
            self._keep(dataclasses.replace(run, result=result))

    def _collect(self, task: _Task) -> None:
        if task.future and task.future.done():
            if (result := task.future.result()) is None:
                task.future = task.worker = None
            else:
                task.seconds = result.seconds or time.monotonic() - task.began
                self._placement.note(
                    task.name, task.seconds, result.summary.get("compile_seconds", 0)
                )

    def _record_next(self, tasks: list[_Task], observer: Observer) -> list[_Task]:
        """Store the results whose turn has come, and return the tasks that remain."""
        remaining: list[_Task] = []
        for task in tasks:
            if task.name in self._failed and not task.is_running:
                continue
            is_due = not remaining or remaining[0].wave == task.wave
            result = task.future.result() if task.future and not task.is_running else None
            if not (is_due and result):
                remaining.append(task)
                continue
            run = self._storage.add(dataclasses.replace(task.run, result=result))
            self.history[task.name].append(run)
            if result.error:
                self._failed.add(task.name)
            observer.on_run(run, task.seconds)
        return [x for x in remaining if x.is_running or x.name not in self._failed]


def finished(result: Result) -> Future[Result | None]:
    future: Future[Result | None] = Future()
    future.set_result(result)
    return future
