"""Measurements that training doesn't report by itself, on any backend."""

import functools
import importlib.metadata
import math
import platform
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kopt import backend
from kopt.loss_scale import inner_optimizer


def state_bytes(optimizer: Any) -> int:
    bits = {"float16": 16, "bfloat16": 16}
    return sum(
        math.prod(v.shape) * (bits.get(v.dtype) or np.dtype(v.dtype).itemsize * 8) // 8
        for v in optimizer.variables
    )


def length(tensors: Sequence[Any]) -> Any:
    """The norm of several tensors together."""
    squares = [ops.sum(ops.square(ops.cast(x, "float32"))) for x in tensors]
    return ops.sqrt(sum(squares, ops.zeros(())))


class GradientProbe:
    """Notes the gradient's norm every `period` updates, from inside the model's own step."""

    def __init__(self, optimizer: Any, period: int) -> None:
        self.optimizer, self.period = inner_optimizer(optimizer), period
        self._note, self.read = backend.side_channel()
        self._apply = self.optimizer.apply

        def apply(*args: Any, **kwargs: Any) -> Any:
            return self._measure_and_apply(*args, **kwargs)

        vars(self.optimizer)["apply"] = backend.unrecorded(apply)
        self.optimizer.apply.probe = self

    @staticmethod
    def of(optimizer: Any) -> "GradientProbe | None":
        return getattr(optimizer.apply, "probe", None)

    def _measure_and_apply(self, grads: Any, trainable_variables: Any = None) -> Any:
        def measure() -> None:
            found = [
                backend.Rows.of(g).sums if backend.is_sparse(g) else g
                for g in grads
                if g is not None
            ]
            self._note(length(found) / (self.optimizer.loss_scale_factor or 1))

        # On replicas, each sees only its own share of the gradient.
        if backend.replica_count() == 1:
            count = ops.convert_to_tensor(self.optimizer.iterations)
            ops.cond(ops.equal(count % self.period, 0), measure, lambda: None)
        return self._apply(grads, trainable_variables)

    def remove(self) -> None:
        del vars(self.optimizer)["apply"]


@functools.cache
def versions() -> dict[str, str]:
    packages = ("keras-kopt", "mlflow", "numpy")
    found = {name: importlib.metadata.version(name) for name in packages}
    found |= {"keras": keras.__version__, "python": platform.python_version()}
    found[backend.NAME] = importlib.import_module(backend.NAME).__version__
    return {f"version.{name}": version for name, version in found.items()}
