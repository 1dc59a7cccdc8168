"""What the epoch loop needs of a backend."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ..contenders.contender import Contender
from ..contenders.specs import OptimizerSpec
from ..records import Trial


class Training(Protocol):
    """One trial, from its first step."""

    optimizer: Any
    hyperparameters: dict[str, Any]
    first_rate: float
    compiled_as: str

    def epochs(self, seed: int) -> Iterator[Callable[[], dict[str, float]]]:
        """For each epoch, a function that trains it. The seed alone orders the batches."""

    def weights_to_use(self, keep: bool) -> AbstractContextManager[None]:
        """Put in place what `fit` would leave in the model if it ended now."""


class Runner(Protocol):
    """Trains and evaluates one model."""

    def load(self, values: list[Any]) -> None:
        """Set the trainable variables and then the others, and reset the metrics."""

    def evaluate(self, split: Any) -> dict[str, float]:
        """The loss and the metrics."""

    def start(
        self, contender: Contender, trial: Trial, split: Any, saved: bool
    ) -> tuple[Training, float]:
        """A new optimizer, and the seconds spent compiling. A `saved` one holds its schedule."""

    def describe_steps(self) -> list[Any] | None:
        """All that the model's steps compute, to be hashed; None if that can't be told."""

    def describe_update(self, spec: OptimizerSpec) -> str | None:
        """The same for an optimizer's step."""
