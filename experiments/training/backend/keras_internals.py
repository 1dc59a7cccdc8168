"""What Keras's models, optimizers and metrics keep in private attributes."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
from keras.optimizers import Optimizer

from kopt.backend import Tensor, Variable


def copy_exclusions(source: Optimizer, target: Optimizer) -> None:
    """Copy a Keras optimizer's exclusions from weight decay, which its config lacks."""
    vars(target).update(
        {k: x for k, x in vars(source).items() if k.startswith("_exclude_from_weight")}
    )


def metric_directions(model: keras.Model) -> dict[keras.Metric, bool | None]:
    """For each of a model's metrics, whether higher is better, if Keras knows."""
    metrics = [inner for x in model.metrics for inner in getattr(x, "metrics", None) or [x]]
    directions = {"up": True, "down": False}
    return {
        x: directions.get(getattr(x, "_direction", ""), False if x.name.endswith("loss") else None)
        for x in metrics
    }


def new_train_function(model: keras.Model, adapt: Callable[[Any], Any]) -> Any:
    """What `fit` calls, made anew for the model's present optimizer, with `adapt` on each batch."""
    step, attributes = model.train_step, vars(model)
    before = {name: attributes[name] for name in ("train_step",) if name in attributes}
    # Being a new function, it also keeps JAX from reusing a trace that holds an older optimizer.
    attributes["train_step"] = lambda *args: step(*args[:-1], adapt(args[-1]))
    original = model.train_function
    try:
        model.make_train_function(force=True)
        return model.train_function
    finally:
        del attributes["train_step"]
        attributes.update(before)
        model.train_function = original


def function_arguments(part: Any) -> dict[str, Any]:
    """The arguments of a loss's or metric's function. A config may lack some: Huber's delta."""
    return getattr(part, "_fn_kwargs", {})


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    return model._compile_config.config


def build_metrics(model: keras.Model, batch: Any) -> None:
    """Make the variables of the model's loss and metrics, as `fit` does before JAX's first step."""
    model._symbolic_build(data_batch=batch)


def put_values(variables: Iterable[Variable], values: Iterable[Tensor]) -> None:
    """Store JAX arrays directly, since `assign` would take longer than a small epoch."""
    for variable, value in zip(variables, values, strict=True):
        variable._value = value
