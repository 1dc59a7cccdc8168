"""Batch normalization's statistics, which change in the forward pass and not in a step."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.layers import BatchNormalization

from ..backend import dtype_of, stepping, tracing
from ..backend.base import Function
from ..backend.keras_internals import all_layers

# Near enough to 1 that all calls of a shared layer count alike.
_MOMENTUM = 1 - 2.0**-8
_HUGE = 2.0**100


def batch_norm_layers(model: keras.Model) -> list[BatchNormalization]:
    return [x for x in all_layers(model) if isinstance(x, BatchNormalization) and x.trainable]


def has_batch_norm(model: keras.Model) -> bool:
    return bool(batch_norm_layers(model) or tracing.native_norms(all_layers(model)))


def keep_statistics_finite(model: keras.Model) -> None:
    """From now on, a batch that would leave a layer's statistics NaN leaves them as they were."""
    for layer in all_layers(model):
        is_norm = isinstance(layer, BatchNormalization) or tracing.native_norms([layer])
        if is_norm and "call" not in vars(layer):
            vars(layer)["call"] = _guarded(layer, layer.call)


def _guarded(layer: keras.Layer, call: Function) -> Function:
    @functools.wraps(call)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(layer, BatchNormalization):
            with tracing.staying_finite(tracing.native_norms([layer])):
                return call(*args, **kwargs)
        if not (layer.trainable and kwargs.get("training")):
            return call(*args, **kwargs)
        before = [(v, ops.copy(v.value)) for v in layer.non_trainable_weights]
        outputs = call(*args, **kwargs)
        is_finite = ops.all(ops.isfinite(layer.moving_variance.value))
        for variable, value in before:
            variable.assign(ops.where(is_finite, variable.value, value))
        return outputs

    return guarded


@stepping.unrecorded
def refresh_batch_norm(
    model: keras.Model, batches: Iterable[Any], forward: Function | None = None
) -> None:
    """Set batch normalization's statistics to their mean over some batches of inputs.

    A layer that is called several times gets the mean over those calls too. A batch with a NaN is
    left out. Nothing else in the model changes, not even the random state of its dropout layers.

    Args:
        model: The model, at the weights that the statistics should suit.
        batches: Batches of training inputs.
        forward: Replaces `model(x, training=True)`, for instance by a compiled version.
    """
    if not has_batch_norm(model):
        return
    layers, forward = batch_norm_layers(model), forward or functools.partial(model, training=True)
    statistics = [v for layer in layers for v in (layer.moving_mean, layer.moving_variance)]
    zeros, seen = [ops.zeros(v.shape, v.dtype) for v in statistics], []
    batches = filter(_is_finite, batches)
    if (first := next(batches, None)) is None:
        raise ValueError("No batches to measure batch normalization's statistics on.")
    with _measuring(model, layers):
        shares = _shares(layers, functools.partial(forward, first))
        with tracing.averaging(tracing.native_norms(all_layers(model))):
            for x in itertools.chain([first], batches):
                for variable, zero in zip(statistics, zeros, strict=True):
                    variable.assign(ops.copy(zero))
                forward(x)
                seen.append([ops.copy(v.value) for v in statistics])
    for place, (variable, *values) in enumerate(zip(statistics, *seen, strict=True)):
        if share := shares[place // 2]:
            variable.assign(ops.mean(ops.stack(values), axis=0) / share)


def _is_finite(batch: Any) -> bool:
    tensors = [x for x in keras.tree.flatten(batch) if x is not None and "float" in dtype_of(x)]
    return all(ops.all(ops.isfinite(x)) for x in tensors)


@contextlib.contextmanager
def _measuring(model: keras.Model, layers: list[BatchNormalization]) -> Iterator[None]:
    before = [(v, ops.copy(v.value)) for v in model.non_trainable_variables]
    momenta = [layer.momentum for layer in layers]
    try:
        for layer in layers:
            # The others keep their last call, since their statistics can't hold a plain sum.
            is_plain = dtype_of(layer.moving_mean) in ("float32", "float64") and not layer.renorm
            layer.momentum = _MOMENTUM if is_plain else 0.0
        yield
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum
        for variable, value in before:
            variable.assign(value)


def _shares(layers: list[BatchNormalization], run: Function) -> list[float]:
    """For each layer, the share of its statistics that one forward pass replaces."""
    for layer in layers:
        if layer.momentum:
            # So large that nothing else shows in what is left of it.
            layer.moving_mean.assign(np.full(layer.moving_mean.shape, _HUGE, "float32"))
    run()
    return [1 - float(x.moving_mean.numpy()[0]) / _HUGE if x.momentum else 1.0 for x in layers]
