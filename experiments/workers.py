"""Where trials run: in this process, in local processes, or on a Dask cluster.

A lane runs one trial at a time, and keeps its trainer between them. Only results come back.
"""

import contextlib
import dataclasses
import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import cloudpickle
import keras
import loky

from . import problems, quiet, userfiles
from .contenders import Contender
from .errors import KoptError, describe
from .problems.problem import Problem
from .trainer import Trainer
from .trials import Result, Trial

_PATIENCE_SECONDS = 60


class Lane(Protocol):
    retired: bool

    def submit(self, contender: Contender, trial: Trial) -> "Future[Result]": ...


class HereLane:
    retired = False

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def submit(self, contender: Contender, trial: Trial) -> "Future[Result]":
        future: Future[Result] = Future()
        future.set_result(self._trainer.run(contender, trial))
        return future


def _dumps(value: Any) -> bytes:
    # A worker can't import the user's files, so their contents travel too.
    for name in userfiles.loaded_modules():
        cloudpickle.register_pickle_by_value(sys.modules[name])
    return cloudpickle.dumps(value)


def _pack(problem: Problem) -> bytes:
    context = (keras.config.floatx(), keras.config.dtype_policy().name)
    try:
        return _dumps((context, problem))
    except Exception as error:
        if problem.source:
            return _dumps((context, problem.source))
        raise KoptError(
            "The problem can't be sent to other processes. Give a `tf.data` stream as a function "
            f"that makes it. ({describe(error)})"
        ) from error


# A worker's state: one study's trainer.
_lock = threading.Lock()
_current: dict[str, tuple[Any, Trainer]] = {}


def _work(study: str, package: bytes | None, task: bytes) -> Result:
    with _lock:
        if study not in _current:
            assert package is not None
            _current.clear()
            context, problem = cloudpickle.loads(package)
            _enter(*context)
            _current[study] = context, Trainer(problems.load(problem))
        context, trainer = _current[study]
        _enter(*context)
        return trainer.run(*cloudpickle.loads(task))


def _enter(floatx: str, policy: str) -> None:
    # Keras keeps the policy for each thread, and Dask has several.
    keras.config.set_floatx(floatx)
    keras.config.set_dtype_policy(policy)


def _side_by_side(result: Result) -> Result:
    return dataclasses.replace(result, facts={**result.facts, "timing": "side by side"})


class _RemoteLane:
    """Waits for its worker in a thread, so that the parent is free to log."""

    retired = False

    def __init__(self, study: str) -> None:
        self._study, self._thread = study, ThreadPoolExecutor(1)

    def submit(self, contender: Contender, trial: Trial) -> "Future[Result]":
        return self._thread.submit(self._run_or_retry, contender, trial, _dumps((contender, trial)))

    def _run_or_retry(self, contender: Contender, trial: Trial, task: bytes) -> Result:
        for _ in range(2):
            if (result := self._run(task)) is not None:
                return _side_by_side(result)
        error = "Its worker died twice on one trial. It may have run out of memory."
        return Result(contender.hyperparameters(trial.settings), error=error)

    def _run(self, task: bytes) -> Result | None:
        """None if the worker died."""
        raise NotImplementedError

    def close(self) -> None:
        self.retired = True
        self._thread.shutdown(wait=False)


class ProcessLane(_RemoteLane):
    def __init__(self, study: str, package: bytes, threads: int) -> None:
        super().__init__(study)
        self._package, self._process = package, None
        limits = (
            "TF_NUM_INTRAOP_THREADS",
            "TF_NUM_INTEROP_THREADS",
            "OMP_NUM_THREADS",
            "OPENBLAS_NUM_THREADS",
        )
        self._environment = dict.fromkeys(limits, str(threads))

    def _run(self, task: bytes) -> Result | None:
        package = None
        if self._process is None and not self.retired:
            start = quiet.worker_start()
            self._process = loky.ProcessPoolExecutor(
                1, initializer=start, initargs=(os.getpid(),), env=self._environment
            )
            package = self._package
        try:
            return (
                self._process and self._process.submit(_work, self._study, package, task).result()
            )
        except loky.BrokenProcessPool:
            self._process = None
            return None

    def close(self) -> None:
        super().close()
        if self._process is not None:
            self._process.shutdown(kill_workers=True)


class DaskLane(_RemoteLane):
    def __init__(
        self, study: str, client: Any, worker: str, package: bytes, shared: list[Any]
    ) -> None:
        super().__init__(study)
        self._client, self._worker, self._package, self._shared = client, worker, package, shared

    def _run(self, task: bytes) -> Result | None:
        from distributed import KilledWorker
        from distributed.client import FutureCancelledError

        if self._shared[0].status != "finished":
            self._shared[0] = self._client.scatter(
                [self._package], broadcast=True, hash=False, timeout=_PATIENCE_SECONDS
            )[0]
        future = self._client.submit(
            _work,
            self._study,
            self._shared[0],
            task,
            workers=[self._worker],
            allow_other_workers=True,
            pure=False,
        )
        last_seen = time.monotonic()
        while time.monotonic() - last_seen < _PATIENCE_SECONDS:
            workers = self._client.nthreads()
            # Its trial moves to another worker, whose own lane takes the contenders that remain.
            self.retired = self._worker not in workers
            last_seen = time.monotonic() if workers else last_seen
            try:
                return future.result(timeout=2)
            except TimeoutError:
                continue
            except (KilledWorker, FutureCancelledError):
                return None
        raise KoptError("The Dask cluster has no workers left. Run again to resume.")

    def _run_or_retry(self, contender: Contender, trial: Trial, task: bytes) -> Result:
        try:
            return super()._run_or_retry(contender, trial, task)
        except KoptError:
            raise
        except Exception as error:
            raise KoptError(
                f"The Dask cluster failed. Run again to resume. {describe(error)}"
            ) from error


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise KoptError('--scheduler needs Dask: pip install "dask[distributed]"') from None
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise KoptError(f"No Dask scheduler answers at {address}. {describe(error)}") from error
    try:
        client.wait_for_workers(1, timeout=_PATIENCE_SECONDS)
    except TimeoutError:
        client.close()
        raise KoptError(f"The Dask scheduler at {address} has no workers.") from None
    return client


@contextlib.contextmanager
def lanes(trainer: Trainer, jobs: int, scheduler: str | None) -> Iterator[list[Lane]]:
    if jobs == 1 and scheduler is None:
        yield [HereLane(trainer)]
        return
    study, package = uuid.uuid4().hex, _pack(trainer.problem)
    with contextlib.ExitStack() as stack:
        remote: list[Any]
        if scheduler is None:
            threads = max(1, loky.cpu_count() // jobs)
            remote = [ProcessLane(study, package, threads) for _ in range(jobs)]
        else:
            client = stack.enter_context(contextlib.closing(_connect(scheduler)))
            shared = client.scatter([package], broadcast=True, hash=False)
            remote = [
                DaskLane(study, client, worker, package, shared) for worker in client.nthreads()
            ]
        yield [stack.enter_context(contextlib.closing(lane)) for lane in remote]
