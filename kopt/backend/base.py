"""What kopt asks of a backend, with the answers that plain Keras gives."""

import contextlib
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

Tensor: TypeAlias = Any
Variable: TypeAlias = Any
Function: TypeAlias = Callable[..., Any]


def dtype_of(x: Tensor) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def working_dtype(x: Tensor) -> str:
    return "float64" if dtype_of(x) == "float64" else "float32"


def map_tree(function: Function, tree: Any, *others: Any) -> Any:
    """Over nested lists and dicts. `keras.tree` takes several times as long."""
    if isinstance(tree, dict):
        return {key: map_tree(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, list):
        return [map_tree(function, *leaves) for leaves in zip(tree, *others, strict=True)]
    return function(tree, *others)


@dataclass(frozen=True)
class Rows:
    """A sparse gradient.

    With `slots`, repeats are summed, and row `indices[i]` has the gradient `values[slots[i]]`.
    Spare values are 0, so that no shape depends on how many rows are distinct, and their norm is
    that of the dense gradient. Without, `values[i]` is a part of the gradient of row `indices[i]`.
    """

    indices: Tensor
    values: Tensor
    slots: Tensor | None = None


class Graph(NamedTuple):
    """A traced function. A key stands for a tensor, until a later operation gives it to another.

    Attributes:
        operations: In order: whether each may multiply by a matrix, its inputs and its outputs.
    """

    weights: Sequence[Hashable]
    data: Sequence[Hashable]
    operations: Sequence[tuple[bool, Sequence[Hashable], Sequence[Hashable]]]
    outputs: Sequence[Hashable]


class Backend:
    name: str = keras.backend.backend()
    compiles = False
    """Whether `in_place` compiles its function."""
    packs = False
    """Whether each variable that a step touches has a price that is worth copying to avoid."""

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[None]:
        """Build optimizers that keep each variable's state apart."""
        before, self.packs = self.packs, False
        try:
            yield
        finally:
            self.packs = before

    def is_variable(self, x: Any) -> bool:
        return isinstance(x, keras.Variable)

    def device_name(self) -> str:
        """The kind of device that training runs on."""
        return "cpu"

    def device_of(self, variable: Variable) -> str | None:
        """Its one device, where the backend lets each variable have its own."""
        return None

    def on(self, device: str | None) -> contextlib.AbstractContextManager[Any]:
        """Create variables and run operations on this device."""
        return contextlib.nullcontext()

    def handle(self, variable: Variable) -> Variable:
        """The object to read and assign on the current replica."""
        return variable

    def read(self, x: Any) -> Tensor:
        return x.value if isinstance(x, keras.Variable) else x

    def first_value(self, variable: Variable) -> Tensor:
        """Its value for `build`, or zeros if it has none yet."""
        return self.read(variable)

    def snapshot(self, variable: Variable) -> Tensor:
        """Its present value, which later steps leave alone."""
        return ops.copy(ops.stop_gradient(variable))

    def assign(self, target: Any, value: Tensor) -> Tensor | None:
        """Store the value if the target is a variable, and hand it back if not."""
        if not isinstance(target, keras.Variable):
            return value
        target.assign(value)
        return None

    def resize(self, variable: Variable, shape: tuple[int, ...]) -> None:
        """Replace its memory by zeros of any shape. It can only be used in the declared one."""
        variable._value = ops.zeros(shape, variable.dtype)

    def add_to(self, variable: Variable, amount: Any) -> None:
        self.assign(variable, self.read(variable) + amount)

    def as_tensor(self, x: Any, dtype: str) -> Tensor:
        if isinstance(x, int | float | list):
            # On JAX, Keras passes Python floats through float32 on their way to float64.
            x = ops.convert_to_tensor(np.asarray(x, dtype), dtype)
        return ops.cast(self.read(x), dtype)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return ops.stack(list(tensors))

    def pack(self, tensors: Sequence[Tensor], width: int) -> Tensor:
        """One matrix of this width, in which each tensor starts a row, and zeros fill its last."""
        raise NotImplementedError

    def unpack(self, matrix: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        raise NotImplementedError

    def rehearse(self, function: Function, *tensors: Any) -> None:
        """Raise what `function(*tensors)` raises. Its result isn't needed."""
        function(*tensors)

    def is_in_xla(self) -> bool:
        """Whether XLA is going to compile what runs now."""
        return False

    def in_order(
        self, first: dict[str, Tensor], x: Tensor, others: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], Tensor, dict[str, Tensor]]:
        """The same, such that whatever is made from x and the others waits for the first."""
        x, *rest = self.settled([x, *first.values(), *others.values()])
        found = dict(zip([*first, *others], rest, strict=True))
        return {k: found[k] for k in first}, x, {k: found[k] for k in others}

    def settled(self, tensors: list[Tensor]) -> list[Tensor]:
        """The same tensors, all of them computed before any is used.

        XLA computes a cheap value anew for each use. If that is from a variable which it also
        updates, it has to copy that variable first.
        """
        return tensors

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        """The same bits, as another type of the same width."""
        return ops.view(x, dtype)

    def shift(self, x: Tensor, places: int) -> Tensor:
        """An integer's bits to the left, or to the right if `places` is negative."""
        return x << places if places > 0 else x >> -places

    def bits_and(self, x: Tensor, mask: int) -> Tensor:
        return x & mask

    def gather(self, vector: Tensor, indices: Tensor) -> Tensor:
        return vector[indices]

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """At full precision. A GPU's ten-bit products would swamp small eigenvalues."""
        return a @ b

    def in_place(self, function: Function, fuse: bool = True) -> Function:
        """Turn the pure `function(values, *inputs) -> new values` into one on variables.

        The arguments nest lists and dicts. Among the values, variables are assigned, and the new
        version of a plain tensor is returned.
        """

        def run(targets: Any, *inputs: Any) -> Any:
            new = function(*map_tree(self.read, [targets, *inputs]))
            return map_tree(self.assign, targets, new)

        return run

    def can_replay(self) -> bool:
        """Whether `replay` is the way to run a kernel now."""
        return False

    def replay(self, kernel: Function, weights: str, scalars: set[str], by_rows: bool) -> Function:
        """Turn `kernel(old, given, common) -> new` into a function that steps many variables.

        That function takes a list of (weights, state, given), and `common`.

        Args:
            weights: The name of the weights in `old`, beside the state.
            scalars: The state that is a single number.
            by_rows: Whether the kernel may be run on some of the rows at a time.
        """
        raise NotImplementedError

    def unrecorded(self, method: Function) -> Function:
        """Keep a method away from AutoGraph and from autograd."""
        return method

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        """Step out of tracing, where a value computed now would be lost."""
        return contextlib.nullcontext()

    def is_sparse(self, gradient: Tensor) -> bool:
        return False

    def rows(self, gradient: Tensor, summed: bool) -> Rows:
        raise NotImplementedError

    def update_rows(self, function: Function, variables: Any, rows: Rows) -> None:
        """Set some rows of the variables to `function(their rows, their gradient)`."""
        raise NotImplementedError

    def add_to_rows(self, function: Function, variables: Any, rows: Rows) -> None:
        """Add `function(zeros, a part of the gradient)` to a row, for each of its parts."""
        raise NotImplementedError

    def dense(self, gradient: Tensor, variable: Variable) -> Tensor:
        dtype = None if ops.is_tensor(gradient) else working_dtype(variable)
        return ops.convert_to_tensor(gradient, dtype, sparse=False)

    def all_finite(self, gradients: Sequence[Tensor]) -> Tensor:
        values = [g.values if self.is_sparse(g) else g for g in gradients if g is not None]
        return ops.all(self.stack([ops.all(ops.isfinite(x)) for x in values]))

    def replica_count(self) -> int:
        """The replicas that need an explicit sum. JAX and PyTorch make theirs beforehand."""
        return 1

    def sum_over_replicas(self, tensors: Any) -> Any:
        return tensors

    def once_for_replicas(self, function: Function, tensors: list[Tensor]) -> None:
        """Call `function(sums)` once, where `sums()` adds each tensor up over the replicas."""
        function(lambda: tensors)

    def on_every_copy(self, variable: Variable, update: Function, *args: Any) -> None:
        """Run `update` once for each device that holds a copy of the variable."""
        update(*args)

    def warn_if(self, holds_at: Function, update: Callable[[], Tensor], message: str) -> None:
        """Warn if something holds at the current update, also from inside a compiled step."""
        if holds_at(update()):
            warnings.warn(message, stacklevel=1)

    def trace(self, function: Function, weights: list[Variable], data: list[Any]) -> Graph:
        """`function(values of the weights, tensors like these KerasTensors) -> tensors`."""
        raise NotImplementedError

    def training_pass(self, model: keras.Model) -> Function:
        """`model(x, training=True)` for what that assigns, compiled if that is faster."""
        return lambda x: model(x, training=True)

    def native_weights(self, layer: keras.Layer) -> dict[int, tuple[str, Any, Any]]:
        """For a layer that holds a backend's module: each weight's name, kind and input axes."""
        return {}

    def native_norms(self, layers: list[keras.Layer]) -> list[Any]:
        """The backend's own batch normalizations."""
        return []

    def averaging(self, norms: list[Any]) -> contextlib.AbstractContextManager[Any]:
        """Have these measure the plain mean over the batches that they see."""
        return contextlib.nullcontext()

    def side_channel(self) -> tuple[Function, Function]:
        """A function that sends a number out of a compiled step, and one that reads the latest."""
        latest = {"value": math.nan}
        return lambda x: latest.update(value=x), lambda: latest["value"]


BACKEND = Backend()
