"""Starting the workers for a study."""

import contextlib
import uuid
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future

from ..contenders.contender import Contender
from ..errors import KoptError
from ..records import Identity, Result, Trial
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
        return finished(
            self._trainer.run(self._contenders[contender], trial, deadline=self._deadline)
        )


@contextlib.contextmanager
def local(
    trainer: Trainer,
    contenders: Mapping[str, Contender],
    deadline: float,
    fingerprint: Identity | None,
) -> Iterator[list[Worker]]:
    """This process, and helpers that find this `fingerprint` for the problem, if there is one."""
    others, epochs = [], next(iter(contenders.values())).epochs
    if fingerprint and (count := helpers.count(trainer)):
        with contextlib.suppress(KoptError):
            study = uuid.uuid4().hex, contenders, remote.pack(trainer.problem)
            others = [
                helpers.Helper(*study, epochs=epochs, fingerprint=fingerprint) for _ in range(count)
            ]
    with _without_loky_warnings(), contextlib.ExitStack() as stack:
        for helper in others:
            stack.callback(helper.close)
        # It comes last, since the others get no trial while it runs one.
        yield [*others, LocalWorker(trainer, contenders, deadline, others)]


@contextlib.contextmanager
def _without_loky_warnings() -> Iterator[None]:
    """A large model is no leak, and a worker that loky replaces for it carries on."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A worker (was restarted|stopped)")
        yield


@contextlib.contextmanager
def elsewhere(
    trainer: Trainer, contenders: Mapping[str, Contender], jobs: int, scheduler: str | None
) -> Iterator[list[Worker]]:
    """So many local processes, or a Dask cluster's workers."""
    package = remote.pack(trainer.problem)
    study = uuid.uuid4().hex, contenders, package
    with contextlib.ExitStack() as stack:
        workers: list[remote.RemoteWorker]
        if scheduler is None:
            stack.enter_context(_without_loky_warnings())
            # A model that spans several cards needs to see them all.
            cards = [] if trainer.runner.setup.is_distributed else gpus.visible()
            workers = [
                ProcessWorker(*study, jobs=jobs, card=cards[i % len(cards)] if cards else None)
                for i in range(jobs)
            ]
        else:
            client = stack.enter_context(contextlib.closing(cluster.connect(scheduler)))
            shared = client.scatter([package], broadcast=True, hash=False)
            workers = [
                cluster.DaskWorker(*study, client=client, address=address, shared=shared)
                for address in client.nthreads()
            ]
        yield [stack.enter_context(contextlib.closing(worker)) for worker in workers]
