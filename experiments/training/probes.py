"""Measurements that training doesn't report by itself, on any backend."""

import contextlib
import functools
import importlib.metadata
import math
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kopt.backend import backend
from kopt.backend.keras_internals import call_counter
from kopt.wrappers import inner_optimizer


def bytes_of(variables: Sequence[Any]) -> int:
    return sum(math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in variables)


def copies(variables: Sequence[Any]) -> list[Any]:
    """Their present values, which later steps leave alone."""
    return [*map(backend.snapshot, variables)]


def length(tensors: Sequence[Any]) -> Any:
    """The norm of several tensors together."""
    squares = [ops.sum(ops.square(ops.cast(x, "float32"))) for x in tensors]
    return ops.sqrt(sum(squares, ops.zeros((), "float32")))


class GradientProbe:
    """Notes the gradient's norm once in `period` batches, from inside the model's own step.

    Keras shows nobody the gradients but the optimizer, and a stand-in for that would spoil
    checkpoints and callbacks. So the optimizer's `apply` is wrapped while a step runs or is traced.
    """

    def __init__(self, optimizer: Any, period: int) -> None:
        self._outer, self._inner = optimizer, inner_optimizer(optimizer)
        self._period = period
        self._phase = int(ops.convert_to_numpy(call_counter(self._inner))) % period
        self._send, self.latest = backend.side_channel()

    def read(self) -> float:
        return float(self.latest())

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        before = {part: vars(part).get("apply") for part in (self._outer, self._inner)}
        for part in before:
            vars(part)["apply"] = functools.partial(self._apply, part, part.apply)
        try:
            yield
        finally:
            for part, apply in before.items():
                del vars(part)["apply"]
                if apply:
                    vars(part)["apply"] = apply

    def around(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def listened_to(*arguments: Any) -> Any:
            with self.listening():
                return step(*arguments)

        return listened_to

    @backend.unrecorded
    def _apply(self, part: Any, apply: Any, grads: Any, trainable_variables: Any = None) -> Any:
        # On JAX, loss scaling skips its own `apply`. On replicas, it hides the inner one's shares.
        if part is (self._outer if backend.replica_count() > 1 else self._inner):
            measure = functools.partial(self._measure, part)
            backend.once_for_replicas(measure, [g for g in grads if g is not None])
        return apply(grads, trainable_variables)

    def _measure(self, part: Any, gradients: Callable[[], list[Any]]) -> None:
        def norm() -> Any:
            sums = [
                backend.rows(g, True).values if backend.is_sparse(g) else g for g in gradients()
            ]
            return length(sums) / ops.cast(part.scale_loss(ops.ones(())), "float32")

        self._note(norm)

    def _note(self, norm: Callable[[], Any]) -> None:
        self._when_due(lambda: self._send(norm()))

    def _is_due(self) -> Any:
        return ops.equal(
            ops.convert_to_tensor(call_counter(self._inner)) % self._period, self._phase
        )

    def _when_due(self, action: Callable[[], Any]) -> None:
        def act() -> None:
            action()

        ops.cond(self._is_due(), act, lambda: None)


def machine() -> str:
    """What else, beside the code and the data, decides a result's digits."""
    return f"{backend.name} on {platform.machine()}, {backend.device_name()}"


@functools.cache
def versions() -> dict[str, str]:
    packages = ("keras-kopt", "mlflow", "numpy")
    found = {name: importlib.metadata.version(name) for name in packages}
    found |= {"keras": keras.__version__, "python": platform.python_version()}
    found[backend.name] = importlib.import_module(backend.name).__version__
    return {f"version.{name}": version for name, version in found.items()}
