"""Drawing splits: stratified where there are classes, and never through a group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..errors import KoptError

HELD_OUT = 0.15
MIN_EXAMPLES, MIN_GROUPS = 10, 5
_MAX_CLASSES = 1000


def classes_of(y: Any) -> np.ndarray | None:
    """Each row's class, if the targets are one-hot, or a few whole numbers or words."""
    if not isinstance(y, np.ndarray) or y.ndim > 2:
        return None
    if y.ndim == 2 and y.shape[1] > 1:
        is_one_hot = (
            y.dtype.kind in "biuf" and np.all((y == 0) | (y == 1)) and np.all(y.sum(1) == 1)
        )
        return y.argmax(1) if is_one_hot else None
    if y.dtype.kind == "f" and np.any(y != np.round(y)):
        return None
    codes, distinct = pd.factorize(y.ravel())
    return codes if len(distinct) <= min(_MAX_CLASSES, len(y) / 2) else None


def _group_codes(groups: Any, examples: int) -> np.ndarray:
    groups = np.asarray(groups)
    if groups.shape not in ((examples,), (examples, 1)):
        raise KoptError(
            f"`groups` needs one value for each of the {examples:,} examples, "
            f"but has shape {groups.shape}."
        )
    codes = pd.factorize(groups.ravel())[0]
    if np.any(codes < 0):
        raise KoptError(f"`groups` has no value for example {np.argmin(codes)}.")
    if codes.max() + 1 < MIN_GROUPS:
        raise KoptError(f"{codes.max() + 1} groups are too few to split; {MIN_GROUPS} are needed.")
    return codes


class Resampler:
    """Sets the test rows apart once, if asked to, and draws any number of splits from the rest.

    Attributes:
        seen: All rows but the test rows.
        is_even: Whether every split has the same sizes.
    """

    def __init__(
        self, examples: int, classes: Any = None, groups: Any = None, with_test: bool = True
    ) -> None:
        if examples < MIN_EXAMPLES:
            raise KoptError(f"{examples} examples are too few to split; {MIN_EXAMPLES} are needed.")
        self.units = np.arange(examples) if groups is None else _group_codes(groups, examples)
        sizes = np.bincount(self.units)
        self.is_even = bool(np.all(sizes == sizes[0]))
        self._count = max(1, round(HELD_OUT * len(sizes)))
        # A group of mixed classes stands between those that have only one.
        self._strata = (
            np.zeros(len(sizes)) if classes is None else np.bincount(self.units, classes) / sizes
        )
        self.seen, self.test = np.arange(examples), np.arange(0)
        if with_test:
            self.seen, self.test = self._hold_out(self.seen, np.random.default_rng(0))

    def _hold_out(
        self, rows: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Evenly spaced picks from a shuffle that is sorted by class give each class its share."""
        units = rng.permutation(np.unique(self.units[rows]))
        units = units[np.argsort(self._strata[units], kind="stable")]
        picks = (np.arange(self._count) + rng.random()) * len(units) / self._count
        is_held_out = np.isin(self.units[rows], units[picks.astype(int)])
        return rows[~is_held_out], rows[is_held_out]

    def draw(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The training and the validation rows."""
        return self._hold_out(self.seen, np.random.default_rng([seed, 1]))

    def set_aside(self, train: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The training rows that remain, and as many others as there are validation rows."""
        return self._hold_out(train, np.random.default_rng([seed, 2]))


@dataclass(frozen=True)
class Pool:
    """Data that kopt splits afresh for each replicate.

    Attributes:
        prepare: All rows as (x, y), with any preprocessing fitted on the training rows given.
        source: A hash of whatever `prepare` reads that its result may not show.
    """

    resampler: Resampler
    prepare: Callable[[np.ndarray], Any]
    source: str = ""
