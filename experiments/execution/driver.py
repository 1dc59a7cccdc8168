"""Getting the runs that a protocol asks for: from storage, or else from workers."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Protocol

from ..errors import OutOfTimeError
from ..protocol.racing import History, Round, Wave
from ..records import Result, Run, Trial
from ..storage.interface import Storage


class Worker(Protocol):
    """Runs one trial at a time. Once it is `retired`, another machine does that for it."""

    retired: bool

    def submit(self, contender: str, trial: Trial) -> Future[Result]: ...


class Observer(Protocol):
    def on_round(self, asked: Round) -> None: ...

    def on_run(self, run: Run, seconds: float | None) -> None:
        """`seconds` is None for a run that was reused."""


class Driver:
    """Only this process logs. Which worker runs a trial changes nothing that the protocol sees.

    Args:
        planned: For each contender, its run of a trial, without the result.
        deadline: On the clock of `time.monotonic`.

    Attributes:
        history: The runs so far, also after an interruption.
    """

    def __init__(
        self,
        planned: Mapping[str, Callable[[Trial], Run]],
        storage: Storage,
        deadline: float = math.inf,
    ) -> None:
        self._planned, self._storage, self._deadline = planned, storage, deadline
        self.history: dict[str, list[Run]] = {name: [] for name in planned}
        self._compiled_on: dict[str, list[Worker]] = {name: [] for name in planned}
        self._is_slow: dict[str, bool] = {}
        self._failed: set[str] = set()

    def run(
        self, ask: Callable[[History], Round], workers: Sequence[Worker], observer: Observer
    ) -> None:
        """Until the protocol is done, or else `OutOfTimeError`."""
        while (asked := ask(self.history)).waves:
            observer.on_round(asked)
            for wave in asked.waves:
                self._run_wave(wave, workers, observer)

    def _run_wave(self, wave: Wave, workers: Sequence[Worker], observer: Observer) -> None:
        waiting: list[Run] = []
        for name, trial in wave:
            run = self._planned[name](trial)
            if name not in self._failed and (found := self._storage.find(run.key)):
                observer.on_run(self._record(run, found), None)
            else:
                waiting.append(run)
        busy: dict[Worker, tuple[Future[Result], Run, float]] = {}
        while (waiting := [x for x in waiting if x.entry.name not in self._failed]) or busy:
            if time.monotonic() > self._deadline:
                raise OutOfTimeError
            usable = [worker for worker in workers if not worker.retired] or workers[:1]
            for worker in usable:
                if worker not in busy and (chosen := self._choose(worker, waiting, usable)):
                    waiting.remove(chosen)
                    start = time.monotonic()
                    busy[worker] = worker.submit(chosen.entry.name, chosen.trial), chosen, start
            patience = min(max(0.0, self._deadline - time.monotonic()), 3600.0)
            wait([future for future, _, _ in busy.values()], patience, FIRST_COMPLETED)
            for worker in [x for x in busy if busy[x][0].done()]:
                future, run, start = busy.pop(worker)
                observer.on_run(self._record(run, future.result()), time.monotonic() - start)

    def _choose(self, worker: Worker, waiting: list[Run], usable: Sequence[Worker]) -> Run | None:
        """A contender stays where it was compiled, unless a trial takes longer than that did."""

        def is_free(name: str) -> bool:
            return self._is_slow.get(name) or not any(x in usable for x in self._compiled_on[name])

        own = [run for run in waiting if worker in self._compiled_on[run.entry.name]]
        chosen = next(iter(own or (run for run in waiting if is_free(run.entry.name))), None)
        if chosen and not own:
            self._compiled_on[chosen.entry.name].append(worker)
        return chosen

    def _record(self, run: Run, result: Result) -> Run:
        name, run = run.entry.name, self._storage.add(dataclasses.replace(run, result=result))
        self.history[name].append(run)
        if result.error:
            self._failed.add(name)
        elif compiling := result.summary.get("compile_seconds"):
            self._is_slow[name] = result.last("train_seconds") > compiling
        return run


def finished(result: Result) -> Future[Result]:
    future: Future[Result] = Future()
    future.set_result(result)
    return future
