"""Where a study's trials run: in this process, in local ones, or on a Dask cluster."""

import contextlib
import uuid
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future

from kopt import backend

from ..contenders.contender import Contender
from ..errors import KoptError, whole_number
from ..records import Result, Trial
from ..training.backend import devices
from ..training.trainer import Trainer
from . import cluster, gpus, remote
from .driver import Worker, finished
from .processes import ProcessWorker


class LocalWorker:
    is_available, lookahead = True, 0.0

    def __init__(
        self, trainer: Trainer, contenders: Mapping[str, Contender], deadline: float
    ) -> None:
        self._trainer, self._contenders, self._deadline = trainer, contenders, deadline

    def submit(self, contender: str, trial: Trial) -> Future[Result | None]:
        chosen = self._contenders[contender]
        return finished(self._trainer.run(chosen, trial, deadline=self._deadline))


class Machines:
    """This process, or so many local ones, or the workers of a Dask scheduler."""

    def __init__(self, jobs: int | None = None, scheduler: str | None = None) -> None:
        self._jobs = 1 if jobs is None else whole_number("jobs", jobs, 1, 256)
        self._scheduler = scheduler
        if self._jobs > 1 and scheduler:
            raise KoptError("Give either jobs or a scheduler, not both.")
        if self._jobs > 1 or scheduler:
            gpus.share_gpus()

    def kinds(self) -> list[str]:
        """Their backends and devices."""
        if self._scheduler:
            return cluster.machines(self._scheduler)
        if devices.name() == "cpu" and (message := gpus.unused(backend.name)):
            warnings.warn(message, stacklevel=2)
        return [devices.machine()]

    @contextlib.contextmanager
    def workers(
        self, trainer: Trainer, contenders: Mapping[str, Contender], deadline: float
    ) -> Iterator[list[Worker]]:
        if self._jobs == 1 and not self._scheduler:
            yield [LocalWorker(trainer, contenders, deadline)]
            return
        package = remote.pack(trainer.problem)
        study = uuid.uuid4().hex, contenders, package
        with contextlib.ExitStack() as stack:
            workers: list[remote.RemoteWorker]
            if self._scheduler:
                client = stack.enter_context(contextlib.closing(cluster.connect(self._scheduler)))
                shared = client.scatter([package], broadcast=True, hash=False)
                workers = [
                    cluster.DaskWorker(*study, client=client, address=address, shared=shared)
                    for address in client.nthreads()
                ]
            else:
                # loky takes a large model for a leak, but the worker that it restarts carries on.
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "A worker (was restarted|stopped)")
                # A model that spans several cards needs to see them all.
                cards = [] if trainer.runner.shared.is_distributed else gpus.visible()
                workers = [
                    ProcessWorker(
                        *study, jobs=self._jobs, card=cards[i % len(cards)] if cards else None
                    )
                    for i in range(self._jobs)
                ]
            yield [stack.enter_context(contextlib.closing(worker)) for worker in workers]
