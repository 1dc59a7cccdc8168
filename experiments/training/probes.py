"""Measurements that training doesn't report by itself, on any backend."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from keras import ops

from kopt.backend import replicas, sparsity, stepping
from kopt.backend.keras_internals import call_counter
from kopt.integration.wrappers import inner_optimizer

from .backend import operations


def bytes_of(variables: Sequence[Any]) -> int:
    return sum(math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in variables)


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
        self._send, self.latest = operations.side_channel()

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

    @stepping.unrecorded
    def _apply(self, part: Any, apply: Any, grads: Any, trainable_variables: Any = None) -> Any:
        # On JAX, loss scaling skips its own `apply`. On replicas, it hides the inner one's shares.
        if part is (self._outer if replicas.replica_count() > 1 else self._inner):
            measure = functools.partial(self._measure, part)
            operations.once_for_replicas(measure, [g for g in grads if g is not None])
        return apply(grads, trainable_variables)

    def _measure(self, part: Any, gradients: Callable[[], list[Any]]) -> None:
        def norm() -> Any:
            sums = [
                sparsity.rows(g, True).values if sparsity.is_sparse(g) else g for g in gradients()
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
