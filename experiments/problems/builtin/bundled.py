"""Problems on the UCI and other public data sets that scikit-learn bundles."""

import functools
from typing import Any

import numpy as np
from sklearn import datasets

from ..models import mlp
from ..problem import Problem, held_out_rows


def _standardize(x: np.ndarray, train: np.ndarray, axis: int | None = 0) -> np.ndarray:
    return (x - x[train].mean(axis)) / x[train].std(axis)


def _problem(data: Any, width: int, classes: int | None, axis: int | None = 0) -> Problem:
    rows = held_out_rows(len(data.data))
    x = _standardize(data.data, rows[0], axis)
    y = data.target if classes else _standardize(data.target, rows[0])
    y = y if classes and classes > 2 else y[:, None].astype("float32")
    build = functools.partial(mlp, x.shape[1], (width,), classes)
    return Problem(build, *((x[split], y[split]) for split in rows))


def digits() -> Problem:
    # One scale for all pixels, since those at the border are almost constant.
    return _problem(datasets.load_digits(), 64, 10, axis=None)


def breast_cancer() -> Problem:
    return _problem(datasets.load_breast_cancer(), 32, 2)


def diabetes() -> Problem:
    return _problem(datasets.load_diabetes(), 32, None)
