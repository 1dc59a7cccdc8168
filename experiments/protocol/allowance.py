"""What a study may still spend, and what a trial would cost: in fits, or in seconds."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..records import Run

History = Mapping[str, Sequence[Run]]


class Length(NamedTuple):
    """A contender's whole fit: its batches in all, and in one epoch."""

    steps: int
    epoch: int


@dataclass(frozen=True)
class Fits:
    """Counts the batches that runs have trained on, so a study repeats exactly."""

    total: float = math.inf

    def left(self, history: History, lengths: Mapping[str, Length]) -> float:
        return self.total - math.fsum(
            run.result.summary.get("batches", 0) / lengths[name].steps
            for name, runs in history.items()
            for run in runs
        )

    def cost(self, history: History, name: str, steps: int, length: Length) -> float:
        return steps / length.steps


@dataclass(frozen=True)
class Seconds:
    """Goes by the times of earlier runs. The `deadline` is on the clock of `time.monotonic`."""

    total: float
    deadline: float

    def left(self, history: History, lengths: Mapping[str, Length]) -> float:
        return self.deadline - time.monotonic()

    def cost(self, history: History, name: str, steps: int, length: Length) -> float:
        """A contender that hasn't run is taken to be like the others, and must be compiled."""
        timed = {
            k: [x for x in runs if x.result.summary.get("batches")] for k, runs in history.items()
        }
        known = [timed[name]] if timed[name] else [runs for runs in timed.values() if runs]
        if not known:
            return 0.0
        return statistics.median(_seconds(x, steps, length, not timed[name]) for x in known)


def _seconds(runs: Sequence[Run], steps: int, length: Length, with_compiling: bool) -> float:
    """The fastest of the runs counts, since a first one also pays for warming up."""
    results = [(x.result.train_seconds, x.result.summary) for x in runs]
    step = min(seconds / x["batches"] for seconds, x in results)
    look = min(x["other_seconds"] / math.ceil(x["batches"] / length.epoch) for _, x in results)
    compiling = max(x["compile_seconds"] for _, x in results) if with_compiling else 0.0
    return compiling + steps * step + math.ceil(steps / length.epoch) * look


Allowance = Fits | Seconds
