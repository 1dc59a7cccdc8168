"""A model's metrics: their values, their names, and which way is better."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from ..errors import KoptError, unknown
from ..records import Objective, metric_name
from .backend.keras_internals import metric_directions
from .configs import is_automatic


class Metric(NamedTuple):
    name: str
    in_keras: str
    maximize: bool | None


def scalars(logs: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of Keras's logs that are one number, with nested dicts flattened."""
    found: dict[str, Any] = {}
    for name, x in logs.items():
        if isinstance(x, Mapping):
            found |= scalars(x)
        elif isinstance(x, int | float) or set(getattr(x, "shape", [0])) <= {1}:
            found[name] = x
    return found


def numbers(logs: Mapping[str, Any]) -> dict[str, float]:
    """The `scalars` of some logs, as Python floats."""
    return {
        name: float(np.asarray(ops.convert_to_numpy(x) if ops.is_tensor(x) else x).item())
        for name, x in scalars(logs).items()
    }


def after_pass(model: keras.Model, mean: Any, last: Any) -> dict[str, Any]:
    """A pass's loss and scalar metrics, given the mean and the last of its steps' losses."""
    found = scalars(model.get_metrics_result())
    results = {name: ops.reshape(ops.convert_to_tensor(x), ()) for name, x in found.items()}
    # Keras's own steps report the running mean. A custom one may report each batch's loss.
    is_running_mean = ops.isclose(results.get("loss", np.nan), last, rtol=1e-6, atol=0)
    return results | {"loss": ops.where(is_running_mean, last, mean)}


def of(model: keras.Model) -> list[Metric]:
    """The model's scalar metrics, without the loss.

    Keras numbers a metric by how many of its class the process has made. Names here leave that out.
    """
    directions, found = metric_directions(model), []
    names = [name for name in scalars(model.get_metrics_result()) if name != "loss"]
    for name in names:
        owner = max(
            (x for x in directions if name.endswith(x.name)),
            key=lambda x: len(x.name),
            default=None,
        )
        is_numbered = owner and is_automatic(owner.name, type(owner).__name__)
        plain = re.sub(r"_\d+$", "", name) if is_numbered else name
        found.append(Metric(metric_name(plain), name, directions.get(owner)))
    # Several of one class are numbered by their order instead.
    plain_names = [x.name for x in found]
    return [
        x._replace(name=f"{x.name}_{earlier}") if (earlier := plain_names[:i].count(x.name)) else x
        for i, x in enumerate(found)
    ]


def point_monitors(callbacks: list[keras.callbacks.Callback], metrics: list[Metric]) -> None:
    """`monitor="val_auc"` suits only a process's first model: Keras calls the next `auc_1`."""
    names = {f"{p}{x.name}": f"{p}{x.in_keras}" for x in metrics for p in ("", "val_")}
    for callback in callbacks:
        if getattr(callback, "monitor", None) in names:
            callback.monitor = names[callback.monitor]


def objective(text: str | None, metrics: list[Metric]) -> Objective:
    """Parse a metric's name, with `:max` or `:min` after it if Keras doesn't know its direction."""
    asked, _, direction = str(text or "loss").strip().partition(":")
    known = {x.name.lower(): x for x in (Metric("loss", "loss", False), *metrics)}
    metric = known.get(asked.lower()) or known.get(asked.lower().removeprefix("val_"))
    if metric is None:
        raise unknown("metric", asked, [x.name for x in known.values()])
    maximize = {"max": True, "min": False, "": metric.maximize}.get(direction.lower())
    if maximize is None:
        raise KoptError(
            f"Say which way is better for {metric.name}: {metric.name}:max or {metric.name}:min."
        )
    return Objective(metric.name, maximize)
