"""The values that flow from a contender to the leaderboard."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Phase = Literal["timing", "short", "tune", "final", "default", "race"]
Range = tuple[float, float]
Span = Range | list[Any]
"""What to tune a hyperparameter over: a range, or a list of values."""
RATE, WARMUP = "learning_rate", "warmup"
FIXED_LENGTH, FRESH_STATISTICS = "kopt.fixed_length", "kopt.fresh_statistics"
"""Facts about a run: its schedule can't fit itself to a `fit`; its batch norms were refreshed."""
FORMAT = 3
"""The format number of runs in the store."""


def metric_name(name: str) -> str:
    """A name that MLflow accepts."""
    return re.sub(r"[^\w\- ]", "_", name)[:250]


def has_diverged(epoch: Mapping[str, float]) -> bool:
    watched = ("train_loss", "val_loss", "update_norm")
    return not all(math.isfinite(epoch.get(name, 0)) for name in watched)


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Identity:
    """A hash of values that decide a result.

    Attributes:
        unproven: What else of the user's decides it, if anything, such as a callback's name.
    """

    digest: str
    unproven: str | None = None


@dataclass(frozen=True)
class Trial:
    """One training run of a contender. `tuned` has the hyperparameters that tuning chose.

    The seed decides the first weights, the batches' order and, where kopt makes it, the split.

    Attributes:
        steps: The number of batches to train on, if that isn't the contender's own.
        to_beat: A validation loss. The trial stops if it is hopelessly far from that.
    """

    phase: Phase
    seed: int
    tuned: Mapping[str, Any]
    steps: int | None = None
    to_beat: float | None = field(default=None, compare=False)

    @property
    def is_whole(self) -> bool:
        """Whether it is as long as the fits that are compared."""
        return self.phase not in ("timing", "short")

    @property
    def sees_test(self) -> bool:
        return self.phase in ("race", "final")


@dataclass(frozen=True)
class Result:
    """What a trial measured.

    Attributes:
        curves: Values by epoch. Those that exist before training start at step 0.
        summary: Values of the whole run, such as `test_loss`.
        facts: Text about how it ran, such as whether XLA compiled it.
        seconds: The trial's whole time, if a worker measured it. It isn't stored.
    """

    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    curves: Mapping[str, list[float]] = field(default_factory=dict)
    summary: Mapping[str, float] = field(default_factory=dict)
    facts: Mapping[str, str] = field(default_factory=dict)
    diverged: bool = False
    error: str | None = None
    seconds: float = field(default=0.0, compare=False)

    @property
    def score(self) -> float:
        """The last epoch's validation loss."""
        return math.inf if self.diverged or self.error else self.curves["val_loss"][-1]

    @property
    def train_seconds(self) -> float:
        """Also of a run that diverged."""
        return self.curves.get("train_seconds", [math.nan])[-1]

    def last(self, name: str) -> float:
        values = self.curves.get(name) or [self.summary.get(name, math.nan)]
        return math.nan if self.diverged else values[-1]


@dataclass(frozen=True)
class Objective:
    """What decides tuning and ranking: a metric on the validation rows, at the last epoch."""

    metric: str = "loss"
    maximize: bool = False

    def cost(self, result: Result) -> float:
        """Lower is better. A run that has no finite value costs infinitely much."""
        value = math.nan if result.error else result.last(f"val_{self.metric}")
        return (-value if self.maximize else value) if math.isfinite(value) else math.inf


@dataclass(frozen=True)
class Entry:
    """A contender as the store knows it. `key` covers its code and its settings."""

    key: str
    name: str
    optimizer: str
    batch_size: int | str
    schedule: str


@dataclass(frozen=True)
class Run:
    """A trial with its result. `key` covers all that decides the result."""

    key: str
    entry: Entry
    trial: Trial
    result: Result
    code: str
    """Python that makes this run's optimizer."""
    id: str = ""


@dataclass(frozen=True)
class Study:
    """One comparison. `key` covers all but its contenders, seeds and objective, which share runs.

    Attributes:
        seeds: The replicates for every contender, or None for as many as each needs.
        metric: The one that is shown beside the loss.
        ranks_by: The metric that decides.
        current: The name of the contender that the user's model was compiled with.
        runs: How many it had when it stopped, so that a report can miss those that were deleted.
        winner: The contender that was best by all of those.
        is_proven: Whether its runs are reused without `resume`.
        steps: How many batches a fit has, if that was given in place of epochs.
        equal: What all contenders get as much of: "steps", or "time".
    """

    key: str
    problem: str
    epochs: int
    trials: int
    seeds: int | None
    contenders: list[str]
    metric: str | None
    description: str
    ranks_by: str = "loss"
    maximize: bool = False
    fresh_splits: bool = False
    current: str | None = None
    finished: bool = True
    runs: int = 0
    winner: str | None = None
    is_proven: bool = True
    format: int = FORMAT
    steps: int | None = None
    equal: str = "steps"

    @property
    def objective(self) -> Objective:
        return Objective(self.ranks_by, self.maximize)

    @property
    def comparison(self) -> str:
        objective = [self.ranks_by, self.maximize] if self.format > 1 else []
        return digest(self.key, self.seeds, self.contenders, *objective)
