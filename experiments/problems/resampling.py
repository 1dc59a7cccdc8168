"""Drawing splits: stratified where there are classes, and never through a group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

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


def standard_split(classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The training and the validation rows of a built-in data set, with each class in its share.

    They are part of the benchmark, so no library's shuffling, which may change, chooses them.
    """
    rng, count = np.random.default_rng([0, 1]), round(HELD_OUT * len(classes))
    rows = rng.permutation(len(classes))
    by_class = rows[np.argsort(classes[rows], kind="stable")]
    validation = by_class[((np.arange(count) + rng.random()) * len(rows) / count).astype(int)]
    return np.setdiff1d(rows, validation), np.sort(validation)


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
        is_fresh: Whether the splits differ from seed to seed.
    """

    is_fresh = True
    notes: tuple[str, ...] = ()

    def __init__(
        self, examples: int, classes: Any = None, groups: Any = None, with_test: bool = True
    ) -> None:
        if examples < MIN_EXAMPLES:
            raise KoptError(f"{examples} examples are too few to split; {MIN_EXAMPLES} are needed.")
        self.units = np.arange(examples) if groups is None else _group_codes(groups, examples)
        sizes = np.bincount(self.units)
        self.is_even = bool(np.all(sizes == sizes[0]))
        self._count = max(1, round(HELD_OUT * len(sizes)))
        self._strata = np.zeros(len(sizes), "int64")
        if classes is not None:
            # A group of mixed classes counts as its rarest.
            rarity = np.argsort(np.argsort(-np.bincount(classes), kind="stable"))
            np.maximum.at(self._strata, self.units, rarity[classes])
        self.seen, self.test = np.arange(examples), np.arange(0)
        if with_test:
            self.seen, self.test = self._hold_out(self.seen, (0, 0))

    def _hold_out(self, rows: np.ndarray, seed: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        units = np.unique(self.units[rows])
        strata = self._strata[units]
        # A class needs two to be split, and each split needs room for one of every class.
        sizes = np.bincount(strata)
        strata = np.where(sizes[strata] < 2, sizes.argmax(), strata)
        can_stratify = np.bincount(strata).max() > 1 and len(np.unique(strata)) <= self._count
        _, held_out = train_test_split(
            units,
            test_size=self._count,
            stratify=strata if can_stratify else None,
            random_state=np.random.RandomState(seed),
        )
        is_held_out = np.isin(self.units[rows], held_out)
        return rows[~is_held_out], rows[is_held_out]

    def draw(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The training and the validation rows."""
        return self._hold_out(self.seen, (seed, 1))

    def set_aside(self, train: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The training rows that remain, and as many others as there are validation rows."""
        return self._hold_out(train, (seed, 2))


class Timeline(Resampler):
    """One split for all seeds: the past trains, and the future scores. A moment isn't divided.

    A row is left out if an earlier split has its group.
    """

    is_fresh, is_even = False, True

    def __init__(self, times: np.ndarray, groups: np.ndarray | None, name: str) -> None:
        cuts = np.quantile(times, 1 - HELD_OUT * np.arange(3, 0, -1), method="higher")
        moments = np.unique(times)
        if len(moments) < 4:
            raise KoptError(f"{name!r} has {len(moments)} values, and splitting by time needs 4.")
        # However many rows share a moment, each of the four periods gets one.
        least = np.arange(1, 4)
        spare = np.clip(np.searchsorted(moments, cuts) - least, 0, len(moments) - 4)
        starts = moments[np.maximum.accumulate(spare) + least]
        self.units = np.searchsorted(starts, times, side="right")
        self.notes = (f"The earliest rows by {name!r} train the model, and the latest score it.",)
        if groups is not None:
            first = np.full(groups.max() + 1, 3)
            np.minimum.at(first, groups, self.units)
            is_late = self.units > first[groups]
            self.units[is_late] = -1
            if len(np.unique(self.units[~is_late])) < 4:
                raise KoptError(
                    f"No new groups appear late by {name!r}. Split by only one of them."
                )
            if is_late.any():
                self.notes += (
                    f"{is_late.sum():,} rows aren't used, as an earlier split has their group.",
                )
        self.seen, self.test = self._in(0, 1, 2), self._in(3)

    def _in(self, *periods: int) -> np.ndarray:
        return np.flatnonzero(np.isin(self.units, periods))

    def draw(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        return self._in(0, 1), self._in(2)

    def set_aside(self, train: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        return self._in(0), self._in(1)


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
