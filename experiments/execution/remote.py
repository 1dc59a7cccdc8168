"""A worker in another process. It keeps its trainer between trials, and only results come back."""

import dataclasses
import functools
import gc
import sys
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import cloudpickle

from .. import problems, userfiles
from ..contenders.contender import Contender
from ..errors import KoptError, describe
from ..problems.problem import Problem
from ..records import Result, Trial
from ..training.backend import keras_settings
from ..training.trainer import Trainer


def pack(problem: Problem) -> bytes:
    # A worker can't import the user's files, so their contents travel too.
    for name in userfiles.loaded_modules():
        cloudpickle.register_pickle_by_value(sys.modules[name])
    settings = keras_settings.current()
    try:
        return cloudpickle.dumps((settings, problem))
    except Exception as error:
        if problem.source:
            return cloudpickle.dumps((settings, (problem.source, problem.epochs, problem.steps)))
        raise KoptError(
            "The problem can't be sent to other processes. Give a `tf.data` stream as a function "
            f"that makes it. ({describe(error)})"
        ) from error


class NewWorkerError(Exception):
    """The worker has yet to be sent the problem."""


# A worker's state: one study's trainer.
_lock = threading.Lock()
_current: dict[str, tuple[Any, Trainer]] = {}


def work(study: str, package: bytes | None, task: bytes) -> Any:
    """`task` holds a function of the trainer."""
    with _lock:
        if study not in _current:
            if package is None:
                raise NewWorkerError
            _current.clear()
            gc.unfreeze()
            userfiles.forget()
            settings, problem = cloudpickle.loads(package)
            keras_settings.apply(settings)
            if isinstance(problem, tuple):
                source, epochs, steps = problem
                problem = problems.load(source).lasting(None if steps else epochs, steps)
            _current[study] = settings, Trainer(problem)
            # Otherwise each full collection walks the million objects that the imports made.
            gc.collect()
            gc.freeze()
        settings, trainer = _current[study]
        # Keras keeps some for each thread, and Dask has several.
        keras_settings.apply(settings)
        return cloudpickle.loads(task)(trainer)


def _timed(contender: Contender, trial: Trial, trainer: Trainer) -> Result:
    start, result = time.monotonic(), trainer.run(contender, trial)
    return dataclasses.replace(result, seconds=time.monotonic() - start)


class RemoteWorker:
    """Waits for its process in a thread, so that the parent is free to log."""

    retired = False
    # Enough that it has its next trial while the parent logs the last.
    lookahead = 0.25

    def __init__(self, study: str, contenders: Mapping[str, Contender], package: bytes) -> None:
        self._study, self._contenders, self._package = study, contenders, package
        self._thread = ThreadPoolExecutor(1)

    @property
    def is_available(self) -> bool:
        return not self.retired

    def submit(self, contender: str, trial: Trial) -> Future[Result | None]:
        return self._thread.submit(self._run_or_retry, self._contenders[contender], trial)

    def _run_or_retry(self, contender: Contender, trial: Trial) -> Result | None:
        task = cloudpickle.dumps(functools.partial(_timed, contender, trial))
        for _ in range(2):
            if (result := self._run(task)) is not None:
                return dataclasses.replace(result, facts={**result.facts, "timing": "side by side"})
        error = "Its worker died twice on one trial. It may have run out of memory."
        return Result(contender.hyperparameters(trial.tuned), error=error)

    def _run(self, task: bytes) -> Any:
        """None if the worker died."""
        raise NotImplementedError

    def close(self) -> None:
        self.retired = True
        self._thread.shutdown(wait=False, cancel_futures=True)
