"""What Keras's optimizers and metrics keep in private attributes."""

from typing import Any

import keras
from keras.optimizers import Optimizer

from kopt.backend import Variable


def copy_exclusions(source: Optimizer, target: Optimizer) -> None:
    """Those of Keras's optimizers from weight decay, which are in no config."""
    vars(target).update(
        {k: x for k, x in vars(source).items() if k.startswith("_exclude_from_weight")}
    )


def variable_key(optimizer: Optimizer, variable: Variable) -> Any:
    return optimizer._var_key(variable)


def metric_directions(model: keras.Model) -> dict[keras.Metric, bool | None]:
    """For each of a model's metrics, whether higher is better, if Keras knows."""
    metrics = [inner for x in model.metrics for inner in getattr(x, "metrics", None) or [x]]
    directions = {"up": True, "down": False}
    return {
        x: directions.get(getattr(x, "_direction", ""), False if x.name.endswith("loss") else None)
        for x in metrics
    }
