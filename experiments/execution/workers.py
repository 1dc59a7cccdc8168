"""Where a study's trials run: in this process, in local ones, or on a Dask cluster."""

import contextlib
import uuid
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future

from kopt import backend

from ..contenders.contender import Contender
from ..errors import KoptError, whole_number
from ..records import Identity, Result, Trial
from ..training.backend import devices
from ..training.trainer import Trainer
from . import cluster, gpus, helpers, remote
from .driver import Worker, finished
from .processes import ProcessWorker


class LocalWorker:
    """This process. Its first trial starts the helpers, so a study that reuses all needs none."""

    is_available, lookahead = True, 0.0

    def __init__(
        self,
        trainer: Trainer,
        contenders: Mapping[str, Contender],
        deadline: float,
        unstarted: list[helpers.Helper],
    ) -> None:
        self._trainer, self._contenders, self._deadline = trainer, contenders, deadline
        self._unstarted = list(unstarted)

    def submit(self, contender: str, trial: Trial) -> Future[Result | None]:
        while self._unstarted:
            self._unstarted.pop().start()
        chosen = self._contenders[contender]
        return finished(self._trainer.run(chosen, trial, deadline=self._deadline))


class Machines:
    """This process, or so many local ones, or the workers of a Dask scheduler."""

    def __init__(self, jobs: int | None = None, scheduler: str | None = None) -> None:
        self._jobs = 1 if jobs is None else whole_number("jobs", jobs, 1, 256)
        self._scheduler, self._allows_helpers = scheduler, jobs is None
        if self._jobs > 1 and scheduler:
            raise KoptError("Give either jobs or a scheduler, not both.")
        if self._jobs > 1 or scheduler:
            gpus.share_gpus()

    def kinds(self) -> list[str]:
        """The machines' backends and devices."""
        if self._scheduler:
            return cluster.machines(self._scheduler)
        if devices.name() == "cpu" and (message := gpus.unused(backend.name)):
            warnings.warn(message, stacklevel=2)
        return [devices.machine()]

    @contextlib.contextmanager
    def workers(
        self,
        trainer: Trainer,
        contenders: Mapping[str, Contender],
        deadline: float,
        for_helpers: Identity | None = None,
    ) -> Iterator[list[Worker]]:
        """`for_helpers` is the problem's fingerprint, if the study is long enough to want any."""
        with contextlib.ExitStack() as stack:
            # loky takes a large model for a leak, but the worker that it restarts carries on.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "A worker (was restarted|stopped)")
            if self._jobs > 1 or self._scheduler:
                started = self._elsewhere(trainer, contenders, stack)
                yield [stack.enter_context(contextlib.closing(x)) for x in started]
                return
            wanted = for_helpers if self._allows_helpers else None
            others = helpers.unstarted(trainer, contenders, wanted) if wanted else []
            for helper in others:
                stack.callback(helper.close)
            # This process comes last, since the others get no trial while it runs one.
            yield [*others, LocalWorker(trainer, contenders, deadline, others)]

    def _elsewhere(
        self, trainer: Trainer, contenders: Mapping[str, Contender], stack: contextlib.ExitStack
    ) -> list[remote.RemoteWorker]:
        package = remote.pack(trainer.problem)
        study = uuid.uuid4().hex, contenders, package
        if self._scheduler:
            client = stack.enter_context(contextlib.closing(cluster.connect(self._scheduler)))
            shared = client.scatter([package], broadcast=True, hash=False)
            return [
                cluster.DaskWorker(*study, client=client, address=address, shared=shared)
                for address in client.nthreads()
            ]
        # A model that spans several cards needs to see them all.
        cards = [] if trainer.runner.shared.is_distributed else gpus.visible()
        return [
            ProcessWorker(*study, jobs=self._jobs, card=cards[i % len(cards)] if cards else None)
            for i in range(self._jobs)
        ]
