"""A worker in a local process."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import keras
import loky

from .remote import NewWorkerError, RemoteWorker, work

_THREAD_LIMITS = ("TF_NUM_INTRAOP", "TF_NUM_INTEROP", "OMP_NUM", "OPENBLAS_NUM")


def _usual_environment() -> dict[str, str]:
    # loky replaces a worker that has grown by 300 MB, as one does by compiling a few contenders.
    growth = os.environ.get("LOKY_MAX_MEMORY_LEAK_SIZE", str(4 * 10**9))
    return {"KERAS_BACKEND": keras.backend.backend(), "LOKY_MAX_MEMORY_LEAK_SIZE": growth}


def _initializer() -> Callable[[int], None]:
    """What a worker runs first. As a local function it travels by value, and imports no kopt."""

    def start(parent: int) -> None:
        import signal
        import threading
        import time

        import psutil

        def die_with_parent() -> None:
            # On Windows, `os.getppid` goes on naming a parent that has died.
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(parent)
                while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.5)
            os._exit(1)

        threading.Thread(target=die_with_parent, daemon=True).start()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # Errors come back as results, and stdout may be reserved for JSON.
        sink = os.open(os.devnull, os.O_WRONLY)
        os.dup2(sink, 1)
        os.dup2(sink, 2)

    return start


class ProcessWorker(RemoteWorker):
    def __init__(self, *study: Any, jobs: int, card: str | None = None) -> None:
        super().__init__(*study)
        threads = max(1, loky.cpu_count() // jobs)
        self._environment = {f"{name}_THREADS": str(threads) for name in _THREAD_LIMITS}
        if card is not None:
            self._environment["CUDA_VISIBLE_DEVICES"] = card
        self._process: Any = None

    def _run(self, task: bytes) -> Any:
        if self.retired:
            return None
        self._process = self._process or loky.ProcessPoolExecutor(
            1,
            initializer=_initializer(),
            initargs=(os.getpid(),),
            env=self._environment | _usual_environment(),
        )
        try:
            # loky replaces a process that has grown, so any may be a new one.
            with contextlib.suppress(NewWorkerError):
                return self._process.submit(work, self._study, None, task).result()
            return self._process.submit(work, self._study, self._package, task).result()
        except loky.BrokenProcessPool:
            self._process = None
            return None

    def close(self) -> None:
        super().close()
        if self._process is not None:
            self._process.shutdown(kill_workers=True)
