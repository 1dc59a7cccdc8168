"""Turning a column into features, with all statistics taken from the training rows.

Only the number of features comes from all the rows that training may see, so that it is the same in
every split.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd

from . import columns

MAX_LEVELS = 100
Encoder = Callable[[pd.Series], np.ndarray]


def encoder(train: pd.Series, seen: pd.Series) -> Encoder:
    encoders = {"numeric": _numeric, "date": _date, "categorical": _categorical}
    return encoders[columns.kind(train)](train, seen)


def _numeric(train: pd.Series, seen: pd.Series) -> Encoder:
    """Standardized. A missing value becomes the mean, with a feature that marks it."""
    mean, deviation, marks = train.mean(), train.std(ddof=0) or 1.0, seen.hasnans

    def encode(column: pd.Series) -> np.ndarray:
        scaled = ((column - mean) / deviation).fillna(0)
        return np.stack([scaled, column.isna()] if marks else [scaled], axis=1, dtype="float32")

    return encode


def _date(train: pd.Series, seen: pd.Series) -> Encoder:
    """The trend, and the place in the year, the week and the day."""

    def days(column: pd.Series) -> pd.Series:
        return (column - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)

    trend = _numeric(days(train), days(seen))
    periods = (365.25, 7, 1) if (days(seen) % 1).nunique() > 1 else (365.25, 7)

    def encode(column: pd.Series) -> np.ndarray:
        angles = 2 * np.pi * days(column).to_numpy()[:, None] / periods
        waves = np.nan_to_num(np.hstack([np.sin(angles), np.cos(angles)]))
        return np.hstack([trend(days(column)), waves], dtype="float32")

    return encode


def _categorical(train: pd.Series, seen: pd.Series) -> Encoder:
    """One feature for each common level, missing among them, and one for all others."""
    counts = train.fillna("").value_counts(sort=False)
    levels = counts.sort_values(ascending=False, kind="stable").index[:MAX_LEVELS]
    one_hot = np.eye(min(seen.nunique(dropna=False), MAX_LEVELS) + 1, dtype="bool")
    return lambda column: one_hot[levels.get_indexer(column.fillna(""))]
