import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import torch
from keras import ops
from torch import nn

from ..base import (
    Adapter,
    Function,
    Graph,
    NativeWeight,
    Operation,
    OperationKind,
    Scope,
    Tensor,
    Variable,
    map_tree,
)
from ..keras_internals import is_stateless, native_value
from .algebra import TorchAlgebra
from .compiling import Compiled
from .program import clipped, saturate
from .recording import is_recording
from .replay import Replay

_PRODUCT = re.compile(
    r"matmul|linear|einsum|conv|tensordot|attention|lstm|gru|rnn|^(add|badd|b|_int_)?m[mv]$"
)
_LOOKUP = re.compile(r"^(embedding.*|index_select|take.*|gather|__getitem__)$")
_BY_SHAPE = re.compile(r"_like$|^new_")
_FROM_FIRST = re.compile(r"_as$|^to$")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_OUTPUTS_FIRST = (nn.Linear, nn.Bilinear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def _tensors(tree: Any) -> list[Tensor]:
    leaves = (x._value if isinstance(x, keras.Variable) else x for x in keras.tree.flatten(tree))
    return [x for x in leaves if isinstance(x, torch.Tensor)]


def _kind(name: str, inputs: list[Tensor]) -> OperationKind:
    if name.strip("_") in ("add", "iadd", "radd") and len({x.shape for x in inputs}) == 1:
        return "sum"
    is_lookup = _LOOKUP.search(name) and len(inputs) > 1
    return "product" if _PRODUCT.search(name) else "lookup" if is_lookup else "other"


class _Recorder(torch.overrides.TorchFunctionMode):
    """Records a forward pass. It keeps every tensor alive, so that no `id` is reused."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[OperationKind, list[Tensor], list[Tensor]]] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        inputs = [] if _BY_SHAPE.search(name) else _tensors([args, kwargs])
        inputs = inputs[:1] if _FROM_FIRST.search(name) else inputs
        outputs = inputs[:1] if name == "__setitem__" else _tensors(result)
        self.calls.append((_kind(name, inputs), inputs, outputs))
        return result


def _kind_and_input_axes(module: nn.Module, weight: Tensor) -> tuple[str | None, Any]:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "embedding", (0,)
    if isinstance(module, _TRANSPOSED):
        return "kernel", (0, *range(2, weight.ndim))
    if isinstance(module, _OUTPUTS_FIRST + _CONVOLUTIONS):
        return "kernel", tuple(range(1, weight.ndim))
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return "other", ()
    long_axes = [axis for axis, length in enumerate(weight.shape) if length > 1]
    return None, (long_axes[1],) if len(long_axes) == 2 else None


def _unaliased(x: Tensor) -> Tensor:
    """PyTorch assigns by overwriting, so new state must not be a view of a live variable."""
    is_live = isinstance(x, torch.nn.Parameter) or isinstance(x._base, torch.nn.Parameter)
    return x.clone() if is_live else x


def _is_direct() -> bool:
    """Whether operations run at once, on the variables' own memory, and nothing records them."""
    return not (
        torch.compiler.is_compiling() or is_stateless() or torch._C._len_torch_dispatch_stack()
    )


class Torch(TorchAlgebra, Adapter):
    replays = True

    def as_written(self, function: Function) -> Function:
        return super().as_written(lambda *args: map_tree(_unaliased, function(*args)))

    def can_replay(self) -> bool:
        return self.replays and _is_direct()

    def replay(self, kernel: Function, weights: str, scalars: set[str], by_rows: bool) -> Function:
        return Replay(kernel, self.in_place(kernel), weights, scalars, by_rows)

    def compile(self, kernel: Function, weights: str, row: int, otherwise: Function) -> Function:
        return Compiled(kernel, weights, row, otherwise)

    def read(self, x: Any) -> Tensor:
        return (
            native_value(x) if isinstance(x, keras.Variable) and _is_direct() else super().read(x)
        )

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(tensors))

    def unstack(self, x: Tensor) -> Sequence[Tensor]:
        return x.unbind()

    def assign_all(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
        if _is_direct():
            torch._foreach_copy_([*map(native_value, variables)], list(values))
        else:
            super().assign_all(variables, values)

    def add_to(self, variable: Variable, amount: Any) -> None:
        if _is_direct():
            native_value(variable).add_(amount)
        else:
            super().add_to(variable, amount)

    def as_tensor(self, x: Any, dtype: str) -> Tensor:
        is_ready = isinstance(x, keras.Variable) and x.dtype == dtype
        return self.read(x) if is_ready else super().as_tensor(x, dtype)

    def dense(self, gradient: Tensor, variable: Variable) -> Tensor:
        if type(gradient) is torch.Tensor and gradient.device == native_value(variable).device:
            return gradient if gradient.layout == torch.strided else gradient.to_dense()
        return super().dense(gradient, variable)

    def saturate(self, x: Tensor, limit: float) -> Tensor:
        is_recorded = not torch.compiler.is_compiling() and is_recording()
        return saturate(x, limit) if is_recorded else clipped(x, limit)

    def unless_infinite(self, step: Tensor, g: Tensor) -> Tensor:
        # Here `saturate` has turned an infinity into NaN.
        return step

    def shift(self, x: Tensor, places: int) -> Tensor:
        if not hasattr(x, "placements"):
            return super().shift(x, places)
        # On a sharded tensor, `<<` and `>>` give wrong numbers. These compile to slower code.
        return x.bitwise_left_shift(places) if places > 0 else x.bitwise_right_shift(-places)

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return x.view(getattr(torch, dtype))

    def unrecorded(self, method: Any) -> Any:
        return torch.no_grad()(method)

    def eagerly(self) -> Scope:
        return torch.no_grad()

    def is_variable(self, x: object) -> bool:
        return isinstance(x, keras.Variable | nn.Parameter)

    def gather(self, vector: Tensor, indices: Tensor) -> Tensor:
        # Indexing by a scalar tensor would wait for the device.
        return vector.index_select(0, indices.reshape(-1)).reshape(indices.shape)

    def trace(self, function: Function, weights: list[Variable], data: list[Tensor]) -> Graph:
        values, blanks = [w.value for w in weights], [ops.zeros(x.shape, x.dtype) for x in data]
        with _Recorder() as recorder:
            outputs = function(values, blanks)
        operations = [
            Operation(kind, [*map(id, a)], [*map(id, b)]) for kind, a, b in recorder.calls
        ]
        return Graph([*map(id, values)], [*map(id, blanks)], operations, [*map(id, outputs)])

    def native_module(self, layer: keras.Layer) -> Any:
        return layer.module if isinstance(layer, keras.layers.TorchModuleWrapper) else None

    def native_weights(self, layer: keras.Layer) -> dict[int, NativeWeight]:
        if self.native_module(layer) is None:
            return {}
        return {
            id(weight): (
                f"{path}.{name}".strip(".").replace(".", "/"),
                *_kind_and_input_axes(module, weight),
            )
            for path, module in reversed(list(layer.module.named_modules()))
            for name, weight in module.named_parameters(recurse=False)
        }

    def native_norms(self, layers: list[keras.Layer]) -> list[Any]:
        held = [x for x in map(self.native_module, layers) if x is not None]
        modules = dict.fromkeys(x for module in held for x in module.modules())
        return [x for x in modules if isinstance(x, _BATCH_NORMS) and x.track_running_stats]

    @contextlib.contextmanager
    def averaging(self, norms: list[Any]) -> Iterator[None]:
        momenta = [norm.momentum for norm in norms]
        for norm in norms:
            # Without a momentum, the n-th batch counts 1/n, so the first replaces all before it.
            norm.momentum = None
            norm.num_batches_tracked.zero_()
        try:
            yield
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.momentum = momentum

    @contextlib.contextmanager
    def staying_finite(self, norms: list[Any]) -> Iterator[None]:
        # Through `data`, since autograd has saved them, and would refuse a change.
        statistics = [(x.running_mean.data, x.running_var.data) for x in norms]
        before = [(mean.clone(), variance.clone()) for mean, variance in statistics]
        yield
        for now, then in zip(statistics, before, strict=True):
            is_finite = now[1].isfinite().all()
            for x, old in zip(now, then, strict=True):
                x.copy_(torch.where(is_finite, x, old))


ADAPTER = Torch()
