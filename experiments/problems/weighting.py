"""Class weights, as the sample weights that `fit` makes of them."""

import math
from typing import Any

import keras
import numpy as np

from ..errors import KoptError


def checked(class_weight: Any) -> dict[int, float]:
    try:
        weights = {int(label): float(x) for label, x in class_weight.items()}
        if all(0 <= x < math.inf for x in weights.values()):
            return weights
    except (AttributeError, TypeError, ValueError):
        pass
    raise KoptError(
        "`class_weight` must map each class's number to a weight of 0 or more, as in "
        f"{{0: 1, 1: 9}}. Received: {class_weight!r}"
    )


def weighted(data: Any, class_weight: dict[int, float]) -> tuple[Any, Any, np.ndarray]:
    """(x, y, sample weights) for (x, y). A class that isn't named has the weight 1."""
    x, y, given = keras.utils.unpack_x_y_sample_weight(data)
    if given is not None:
        raise KoptError("Give either `class_weight` or sample weights, as for `fit`.")
    targets = None if y is None or keras.tree.is_nested(y) else np.asarray(y)
    if targets is None or targets.ndim > 2 or targets.dtype.kind not in "biuf":
        raise KoptError("`class_weight` needs one target, with a class's number for each example.")
    is_one_hot = targets.ndim == 2 and targets.shape[1] > 1
    classes = targets.argmax(1) if is_one_hot else np.round(targets.ravel().astype("float64"))
    weights = np.ones(len(classes), keras.config.floatx())
    for label, weight in class_weight.items():
        weights[classes == label] = weight
    return x, y, weights
