"""Copying and freeing variables, and getting measurements out of a compiled step."""

import contextlib
import ctypes
import functools
import importlib
import math
import platform
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras import ops

from kopt import backend
from kopt.backend import Shape, Tensor, Variable, replicas, stepping, storage

from ...problems.splits import Arrays
from ...problems.streams import Split

_native = importlib.import_module(backend.name)
_ON_DEVICE: "weakref.WeakKeyDictionary[Arrays, Any]" = weakref.WeakKeyDictionary()


def on_device(split: Split) -> Any:
    """Its arrays as tensors, which are kept for as long as the split is."""
    assert isinstance(split, Arrays), "A stream is read batch by batch."
    if split not in _ON_DEVICE:
        _ON_DEVICE[split] = split.map(ops.convert_to_tensor)
    return _ON_DEVICE[split]


@contextlib.contextmanager
def unpacked() -> Iterator[None]:
    """Build optimizers that keep each variable's state apart."""
    before, stepping.packs = stepping.packs, False
    try:
        yield
    finally:
        stepping.packs = before


def copies(variables: Sequence[Variable]) -> list[Tensor]:
    """Their present values, which later steps leave alone."""
    if backend.name == "tensorflow":
        # TensorFlow makes a copy only once the variable is written to.
        return [storage.read(v) for v in variables]
    return [ops.copy(ops.stop_gradient(v)) for v in variables]


def resize(variable: Variable, shape: Shape) -> None:
    """Replace its memory by zeros of any shape. It can only be used in its declared shape."""
    if backend.name == "tensorflow":
        for copy in getattr(variable.value, "values", [variable.value]):
            with storage.on(copy.device):
                zeros = _native.zeros(shape, copy.dtype)
                _native.raw_ops.AssignVariableOp(resource=copy.handle, value=zeros)
    elif backend.name == "torch":
        variable._value.data = variable._value.new_zeros(shape)
    else:
        variable._value = ops.zeros(shape, variable.dtype)


def side_channel() -> tuple[Callable[[Tensor], object], Callable[[], Tensor]]:
    """A function that sends a number out of a compiled step, and one that reads the latest."""
    if backend.name == "tensorflow":
        with stepping.eagerly():
            variable = _native.Variable(math.nan, trainable=False)
        return variable.assign, variable.read_value
    latest = {"value": math.nan}
    send: Callable[[Tensor], object] = functools.partial(latest.__setitem__, "value")
    if backend.name == "jax":
        send = functools.partial(_native.debug.callback, send)
    return send, lambda: latest["value"]


def once_for_replicas(function: Callable[..., None], tensors: list[Tensor]) -> None:
    """Call `function(sums)` once, where `sums()` adds each tensor up over the replicas."""

    def merged(strategy: Any, shares: list[Tensor]) -> None:
        function(lambda: [strategy.reduce("SUM", x, axis=None) for x in shares])

    if replicas.replica_count() == 1:
        return function(lambda: tensors)
    _native.distribute.get_replica_context().merge_call(merged, (tensors,))


def return_freed_memory() -> None:
    """glibc keeps freed tensors of up to 32 MB, and on JAX rarely reuses their memory."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
