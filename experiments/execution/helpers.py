"""Processes that start unasked, to use the cores that a long study of a small model leaves idle.

They must change nothing but the time. So a helper joins only if it finds the same fingerprint for
the problem as this process did, and it hands back any trial that goes wrong.
"""

import contextlib
import math
import uuid
from collections.abc import Mapping
from typing import Any

import cloudpickle
import keras
import loky
import psutil

from ..contenders.contender import Contender
from ..errors import KoptError
from ..problems import callbacks
from ..problems.streams import Stream
from ..records import Identity, Result, Trial
from ..training import fingerprints
from ..training.backend import devices
from ..training.trainer import Trainer
from . import remote
from .processes import ProcessWorker

FROM_RUNS = 300
_MOST, _BYTES_EACH = 3, 2**31
_MOST_WEIGHTS, _MOST_DATA_BYTES = 500_000, 2**25


def _count(trainer: Trainer) -> int:
    """How many to start: none for a model that can keep the cores busy, or has side effects."""
    problem, train = trainer.problem, trainer.problem.train
    if (
        devices.name() != "cpu"
        or isinstance(train, Stream)
        or isinstance(problem.validation, Stream)
    ):
        return 0
    weights = sum(math.prod(v.shape) for v in trainer.model.weights)
    data = sum(x.nbytes for x in keras.tree.flatten(train.data) if x is not None)
    is_plain = all(map(callbacks.acts_between_epochs, callbacks.for_comparison(problem.callbacks)))
    if weights > _MOST_WEIGHTS or data > _MOST_DATA_BYTES or not is_plain:
        return 0
    return min(_MOST, loky.cpu_count() - 1, psutil.virtual_memory().available // _BYTES_EACH)


class Helper(ProcessWorker):
    # The parent can't hand out trials while it runs one.
    lookahead = 1.0

    def __init__(self, *study: Any, fingerprint: Identity) -> None:
        super().__init__(*study, jobs=1)
        # As many threads as the parent has, since their number decides the order of sums.
        self._environment = {"OMP_WAIT_POLICY": "PASSIVE"}
        self._fingerprint, self._has_joined = fingerprint, False

    def start(self) -> None:
        self._thread.submit(self._join)

    def _join(self) -> None:
        task = cloudpickle.dumps(fingerprints.of_problem)
        with contextlib.suppress(Exception):
            self._has_joined = self._run(task) == self._fingerprint

    @property
    def is_available(self) -> bool:
        return self._has_joined and not self.retired

    def _run_or_retry(self, contender: Contender, trial: Trial) -> Result | None:
        with contextlib.suppress(Exception):
            if (result := super()._run_or_retry(contender, trial)) and not result.error:
                return result
        self.retired = True
        return None


def unstarted(
    trainer: Trainer, contenders: Mapping[str, Contender], problem: Identity
) -> list[Helper]:
    if not (count := _count(trainer)):
        return []
    try:
        study = uuid.uuid4().hex, contenders, remote.pack(trainer.problem)
    except KoptError:
        return []
    return [Helper(*study, fingerprint=problem) for _ in range(count)]
