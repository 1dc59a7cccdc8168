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

from kopt.backend import backend


def state_bytes(optimizer: Any) -> int:
    return sum(math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in optimizer.variables)


def length(tensors: Sequence[Any]) -> Any:
    """The norm of several tensors together."""
    squares = [ops.sum(ops.square(ops.cast(x, "float32"))) for x in tensors]
    return ops.sqrt(sum(squares, ops.zeros(())))


class GradientProbe:
    """Notes the gradient's norm every `period` updates, from inside the model's own step."""

    def __init__(self, optimizer: Any, period: int) -> None:
        self.optimizer, self.period = optimizer, period
        self._note, self.read = backend.side_channel()

    def measure(self, grads: Sequence[Any]) -> None:
        def note() -> None:
            found = [g for g in grads if g is not None]
            parts = [backend.summed_rows(g).sums if backend.is_sparse(g) else g for g in found]
            self._note(length(parts) / self.optimizer.scale_loss(ops.ones(())))

        # On replicas, each sees only its own share of the gradient.
        if backend.replica_count() == 1:
            count = ops.convert_to_tensor(self.optimizer.iterations)
            ops.cond(ops.equal(count % self.period, 0), note, lambda: None)


class ProbedOptimizer(GradientProbe):
    """Stands in for a model's optimizer, and passes everything on."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("optimizer"), name)

    @backend.unrecorded
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        self.measure(grads)
        self.optimizer.apply(grads, trainable_variables)

    def apply_gradients(self, grads_and_vars: Any) -> Any:
        self.apply(*zip(*grads_and_vars, strict=True))
        return self.optimizer.iterations


@functools.cache
def versions() -> dict[str, str]:
    packages = ("keras-kopt", "mlflow", "numpy")
    found = {name: importlib.metadata.version(name) for name in packages}
    found |= {"keras": keras.__version__, "python": platform.python_version()}
    found[backend.name] = importlib.import_module(backend.name).__version__
    return {f"version.{name}": version for name, version in found.items()}
