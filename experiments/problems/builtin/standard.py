"""The validation rows of the data sets that come with only a training and a test set."""

import numpy as np

from ..resampling import HELD_OUT


def split(classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The training and the validation rows, with each class in its share.

    They are part of the benchmark, so no library's shuffling, which may change, chooses them.
    """
    rng, count = np.random.default_rng([0, 1]), round(HELD_OUT * len(classes))
    rows = rng.permutation(len(classes))
    by_class = rows[np.argsort(classes[rows], kind="stable")]
    validation = by_class[((np.arange(count) + rng.random()) * len(rows) / count).astype(int)]
    return np.setdiff1d(rows, validation), np.sort(validation)
