"""Starting the workers for a study."""

import contextlib
import uuid
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future

from ..contenders.contender import Contender
from ..records import Result, Trial
from ..training.trainer import Trainer
from . import cluster, remote
from .driver import Worker, finished
from .processes import ProcessWorker


class LocalWorker:
    retired = False

    def __init__(
        self, trainer: Trainer, contenders: Mapping[str, Contender], deadline: float
    ) -> None:
        self._trainer, self._contenders, self._deadline = trainer, contenders, deadline

    def submit(self, contender: str, trial: Trial) -> Future[Result]:
        return finished(
            self._trainer.run(self._contenders[contender], trial, deadline=self._deadline)
        )


@contextlib.contextmanager
def started(
    trainer: Trainer,
    contenders: Mapping[str, Contender],
    jobs: int,
    scheduler: str | None,
    deadline: float,
) -> Iterator[list[Worker]]:
    if jobs == 1 and scheduler is None:
        yield [LocalWorker(trainer, contenders, deadline)]
        return
    package = remote.pack(trainer.problem)
    study = uuid.uuid4().hex, contenders, package
    with contextlib.ExitStack() as stack:
        workers: list[remote.RemoteWorker]
        if scheduler is None:
            # A large model is no leak, and a worker that loky replaces for it carries on.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "A worker (was restarted|stopped)")
            workers = [ProcessWorker(*study, jobs=jobs) for _ in range(jobs)]
        else:
            client = stack.enter_context(contextlib.closing(cluster.connect(scheduler)))
            shared = client.scatter([package], broadcast=True, hash=False)
            workers = [
                cluster.DaskWorker(*study, client=client, address=address, shared=shared)
                for address in client.nthreads()
            ]
        yield [stack.enter_context(contextlib.closing(worker)) for worker in workers]
