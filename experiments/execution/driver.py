"""Getting the runs that a protocol asks for: from storage, or else from workers."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Protocol

from ..records import Result, Run, Trial
from ..storage.interface import Storage

History = Mapping[str, Sequence[Run]]


class Worker(Protocol):
    """Runs one trial at a time. Once it is `retired`, another machine does that for it."""

    retired: bool

    def submit(self, contender: str, trial: Trial) -> Future[Result]: ...


def carry_out(
    ask: Callable[[History], Mapping[str, Trial]],
    planned: Mapping[str, Callable[[Trial], Run]],
    workers: Sequence[Worker],
    storage: Storage,
    on_run: Callable[[Run, bool], None],
) -> list[Run]:
    """A worker stays with a contender while it has trials, so that it compiles once.

    `planned` gives each contender's run of a trial, without the result. Only this process logs.
    """
    history: dict[str, list[Run]] = {name: [] for name in planned}
    last: dict[Worker, str] = {}
    busy: dict[Worker, tuple[Future[Result], Run, bool]] = {}
    while wanted := dict(ask(history)):
        for worker in busy:
            wanted.pop(last[worker], None)
        # Two contenders that shared a surviving machine would compile at every turn.
        usable = [worker for worker in workers if not worker.retired] or workers[:1]
        for worker in sorted(usable, key=lambda worker: last.get(worker) not in wanted):
            if worker not in busy and wanted:
                name = last[worker] if last.get(worker) in wanted else next(iter(wanted))
                last[worker] = name
                run = planned[name](wanted.pop(name))
                found = storage.find(run.key)
                future = finished(found) if found else worker.submit(name, run.trial)
                busy[worker] = future, run, found is not None
        wait([future for future, _, _ in busy.values()], return_when=FIRST_COMPLETED)
        worker = next(worker for worker in busy if busy[worker][0].done())
        future, run, was_found = busy.pop(worker)
        history[last[worker]].append(storage.add(dataclasses.replace(run, result=future.result())))
        on_run(history[last[worker]][-1], was_found)
    return [run for runs in history.values() for run in runs]


def finished(result: Result) -> Future[Result]:
    future: Future[Result] = Future()
    future.set_result(result)
    return future
