"""Problems on the UCI and other public data sets that scikit-learn bundles."""

import functools
from typing import Any

import numpy as np
from sklearn import datasets

from ..models import mlp
from ..problem import Problem
from ..resampling import Pool, Resampler


def _standardize(x: np.ndarray, train: np.ndarray, axis: int | None = 0) -> np.ndarray:
    return (x - x[train].mean(axis)) / x[train].std(axis)


def _problem(data: Any, width: int, classes: int | None, axis: int | None = 0) -> Problem:
    def prepare(train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y = data.target if classes else _standardize(data.target, train)
        y = y if classes and classes > 2 else y[:, None].astype("float32")
        return _standardize(data.data, train, axis), y

    resampler = Resampler(len(data.data), data.target if classes else None)
    build = functools.partial(mlp, data.data.shape[1], (width,), classes)
    return Problem(build, Pool(resampler, prepare))


def digits() -> Problem:
    # One scale for all pixels, since those at the border are almost constant.
    return _problem(datasets.load_digits(), 64, 10, axis=None)


def breast_cancer() -> Problem:
    return _problem(datasets.load_breast_cancer(), 32, 2)


def diabetes() -> Problem:
    return _problem(datasets.load_diabetes(), 32, None)
