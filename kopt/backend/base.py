"""What kopt needs of a backend, as small interfaces whose defaults use plain Keras.

An adapter implements all of them, and overrides only what its backend does differently or faster.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import keras
import numpy as np
from keras import ops

Tensor: TypeAlias = Any
Variable: TypeAlias = Any
Tensors: TypeAlias = dict[str, Tensor]
Shape: TypeAlias = tuple[int, ...]
Scope: TypeAlias = contextlib.AbstractContextManager[Any]
Function: TypeAlias = Callable[..., Any]
NativeWeight: TypeAlias = tuple[str, Any, tuple[int, ...] | None]
"""A weight's name, kind and input axes."""
OperationKind: TypeAlias = Literal["product", "sum", "lookup", "other"]
Method = TypeVar("Method", bound=Function)


def dtype_of(x: Tensor) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def working_dtype(x: Tensor) -> str:
    return "float64" if dtype_of(x) == "float64" else "float32"


def layout_of(variable: Variable) -> Any:
    """How a `keras.distribution` has laid it out over devices, if at all."""
    return getattr(variable, "_layout", None)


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

    With `slots`, repeated rows are summed: row `indices[i]` has the gradient `values[slots[i]]`.
    Unused values are 0, which keeps the shapes static and the norm right. Without `slots`,
    `values[i]` is one term of the gradient of row `indices[i]`.
    """

    indices: Tensor
    values: Tensor
    slots: Tensor | None = None


class Precision(NamedTuple):
    """What the factors of a matrix product are rounded to, on each kind of device."""

    on_cpu: str = "float32"
    on_gpu: str = "float32"


FULL = Precision()


class Operation(NamedTuple):
    """Each input and output is a key that names a tensor. A later operation may reuse a key.

    A "product" may multiply by a matrix. A "sum" adds tensors of one shape. A "lookup" takes
    entries from a tensor, by a tensor of indices.
    """

    kind: OperationKind
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]


class Graph(NamedTuple):
    """A traced function, with its operations in order."""

    weights: Sequence[Hashable]
    data: Sequence[Hashable]
    operations: Sequence[Operation]
    outputs: Sequence[Hashable]


class Arithmetic:
    """Operations that `keras.ops` lacks, or does too slowly."""

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return ops.stack(list(tensors))

    def gather(self, vector: Tensor, indices: Tensor) -> Tensor:
        return vector[indices]

    def unstack(self, x: Tensor) -> Sequence[Tensor]:
        return ops.unstack(x)

    def saturate(self, x: Tensor, limit: float) -> Tensor:
        """Clip to plus or minus the limit. Pass the step that comes of it to `unless_infinite`."""
        return ops.clip(x, -limit, limit)

    def unless_infinite(self, step: Tensor, g: Tensor) -> Tensor:
        """The step, but not finite where g isn't. Within `saturate`, this would cost XLA a copy."""
        return ops.where(ops.abs(g) < math.inf, step, ops.cast(g, dtype_of(step)))

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return ops.view(x, dtype)

    def integer_dtype(self) -> str:
        """The one in which to work on the bits of a float32."""
        return "int32"

    def shift(self, x: Tensor, places: int) -> Tensor:
        """Shift an integer's bits to the left, or to the right if `places` is negative."""
        return x << places if places > 0 else x >> -places

    def optimization_barrier(self, tensors: list[Tensor]) -> list[Tensor]:
        """Make XLA compute these tensors once, before it uses any of them.

        Otherwise it recomputes a cheap value at each use, and copies any variable that the value
        comes from if it also updates that variable.
        """
        return tensors

    def in_order(self, first: Tensors, x: Tensor, rest: Tensors) -> tuple[Tensors, Tensor, Tensors]:
        """Return the arguments, but make XLA finish `first` before it uses the other two."""
        x, *others = self.optimization_barrier([x, *first.values(), *rest.values()])
        found = dict(zip([*first, *rest], others, strict=True))
        return {k: found[k] for k in first}, x, {k: found[k] for k in rest}

    def after(self, done: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
        """The `tensors`, which a compiled step won't touch until it has computed `done`."""
        return self.optimization_barrier([*done, *tensors])[len(done) :]

    def pack(self, tensors: Sequence[Tensor], width: int) -> Tensor:
        """Concatenate the tensors into one matrix. Each starts a new row, padded with zeros."""
        raise NotImplementedError

    def unpack(self, matrix: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        raise NotImplementedError


class Algebra:
    """Products and factorizations of the matrices in a tensor's last two axes."""

    def matmul(self, a: Tensor, b: Tensor, precision: Precision = FULL) -> Tensor:
        """The result has the dtype of `a`."""
        return a @ b

    def narrowed(self, x: Tensor, precision: Precision) -> Tensor:
        """For a chain of products: x in their dtype, if no compiler drops the casts in between."""
        return x

    def take(self, x: Tensor, order: Tensor, axis: int) -> Tensor:
        """Each matrix's rows, for an axis of -2, or its columns, in an order of its own."""
        return ops.take_along_axis(x, ops.expand_dims(order, -3 - axis), axis)

    def factorize(self, x: Tensor, by_lapack: Function, by_products: Function) -> Tensor:
        """Call the faster one on x. Only LAPACK is quick at factorizing many small matrices."""
        return by_lapack(x)

    def eigh(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The eigenvalues of symmetric matrices, rising, and their eigenvectors as columns."""
        return ops.eigh(x)

    def orthonormal(self, x: Tensor, near: Tensor) -> Tensor:
        """The Q of x = Q R. Where x lacks a direction, the basis `near` may supply it."""
        return ops.qr(x)[0]


class Storage:
    """Reading, writing and placing variables."""

    def is_variable(self, x: object) -> bool:
        return isinstance(x, keras.Variable)

    def device_of(self, variable: Variable) -> str | None:
        """Its device, if the backend lets each variable have its own."""
        return None

    def on(self, device: str | None) -> Scope:
        """Create variables and run operations on this device."""
        return contextlib.nullcontext()

    def handle(self, variable: Variable) -> Variable:
        """The object to read and assign on the current replica."""
        return variable

    def read(self, x: Variable | Tensor) -> Tensor:
        return x.value if isinstance(x, keras.Variable) else x

    def first_value(self, variable: Variable) -> Tensor:
        """Its value for `build`, or zeros if it has none yet."""
        return self.read(variable)

    def as_tensor(self, x: Variable | Tensor, dtype: str) -> Tensor:
        if isinstance(x, int | float | list):
            # On JAX, Keras passes Python floats through float32 on their way to float64.
            x = ops.convert_to_tensor(np.asarray(x, dtype), dtype)
        return ops.cast(self.read(x), dtype)

    def assign(self, target: Variable | Tensor, value: Tensor) -> Tensor | None:
        """Store the value if the target is a variable, and return it if not."""
        if not isinstance(target, keras.Variable):
            return value
        target.assign(value)
        return None

    def assign_all(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self.assign(self.handle(variable), value)

    def add_to(self, variable: Variable, amount: Tensor) -> None:
        self.assign(variable, self.read(variable) + amount)


class Stepping(Storage):
    """Running a pure function on variables."""

    compiles = False
    """Whether `in_place` compiles its function."""
    packs = False
    """Whether to concatenate small variables, to cut the overhead for each."""

    def in_place(self, function: Function, fuse: bool = True) -> Function:
        """Turn the pure `function(values, *inputs) -> new values` into one that updates variables.

        The arguments are nested lists and dicts. Variables among the values are assigned, and the
        new value of a plain tensor is returned.
        """
        return self.as_written(function)

    def as_written(self, function: Function) -> Function:
        """`in_place`, without compiling."""

        def run(targets: Any, *inputs: Any) -> Any:
            new = function(*map_tree(self.read, [targets, *inputs]))
            return map_tree(self.assign, targets, new)

        return run

    def is_in_xla(self) -> bool:
        """Whether XLA is going to compile what runs now."""
        return False

    def can_replay(self) -> bool:
        """Whether to run kernels through `replay` now."""
        return False

    def replay(self, kernel: Function, weights: str, scalars: set[str], by_rows: bool) -> Function:
        """Record `kernel(old, given, common) -> new`, to step many variables with few operations.

        The result takes a list of (weights, state, given), and `common`. It overwrites the
        weights, which may be a plain tensor.

        Args:
            weights: The key of the weights in `old`. The other keys are state.
            scalars: The keys of state that is a single number.
            by_rows: Whether the kernel may run on some of the rows at a time.
        """
        raise NotImplementedError

    def compile(self, kernel: Function, weights: str, row: int, otherwise: Function) -> Function:
        """Like `replay`, by the backend's compiler, for a kernel that may get any rows at a time.

        Args:
            row: The weights in a row. Variables of all shapes are viewed as rows of this length.
            otherwise: The `replay` for what can't be compiled.
        """
        raise NotImplementedError

    def unrecorded(self, method: Method) -> Method:
        """Hide a method from AutoGraph and from autograd."""
        return method

    def eagerly(self) -> Scope:
        """Leave tracing, so that a value that is computed now can be kept."""
        return contextlib.nullcontext()


class Sparsity:
    """Sparse gradients, which only TensorFlow has."""

    def is_sparse(self, gradient: Tensor) -> bool:
        return False

    def dense(self, gradient: Tensor, variable: Variable) -> Tensor:
        dtype = None if ops.is_tensor(gradient) else working_dtype(variable)
        return ops.convert_to_tensor(gradient, dtype, sparse=False)

    def rows(self, gradient: Tensor, summed: bool) -> Rows:
        raise NotImplementedError

    def update_rows(self, function: Function, variables: dict[str, Variable], rows: Rows) -> None:
        """Set these rows to `function(rows, gradient)`, or add that for each unsummed term."""
        raise NotImplementedError


class Replicas:
    """Data parallelism that is left to the optimizer. JAX and PyTorch sum gradients earlier."""

    def replica_count(self) -> int:
        return 1

    def sum_over_replicas(self, tensors: Any) -> Any:
        return tensors

    def on_every_copy(self, variable: Variable, update: Function, *args: Any) -> None:
        """Run `update` once for each device that holds a copy of the variable."""
        update(*args)


class Sharding:
    """How a stack of weights lies on the mesh of a `keras.distribution`, which only JAX allows."""

    def can_stack(self, weight: Variable) -> bool:
        return layout_of(weight) is None

    def divisions(self, weight: Variable) -> int:
        """Among how many devices a stack of such weights is divided."""
        return 1

    def stack_layout(self, weight: Variable, shape: Shape) -> Any:
        """The layout for a tensor of this shape, which has a part for each weight of a stack."""
        return None

    def divided(self, kernel: Function, layout: Any) -> Function:
        """Have each device run `kernel(operands, inputs, common)` on its own part of a stack."""
        raise NotImplementedError

    def collect(self, stack: Tensor, weight: Variable) -> Tensor:
        """Give every device all of a divided stack."""
        return stack


class Tracing:
    """Looking into a model: its forward pass, and the backend's own modules in it."""

    def trace(self, function: Function, weights: list[Variable], data: list[Tensor]) -> Graph:
        """Trace `function(weights' values, data) -> tensors`, given the data as `KerasTensor`s."""
        raise NotImplementedError

    def training_pass(self, model: keras.Model) -> Function:
        """`model(x, training=True)` for its side effects, compiled if that is faster."""
        return lambda x: model(x, training=True)

    def native_module(self, layer: keras.Layer) -> Any:
        """The backend's module that this layer holds, if any."""
        return None

    def native_weights(self, layer: keras.Layer) -> dict[int, NativeWeight]:
        """The weights of the backend's module that this layer holds, by their `identity`."""
        return {}

    def native_norms(self, layers: list[keras.Layer]) -> list[Any]:
        """The backend's own batch normalizations."""
        return []

    def averaging(self, norms: list[Any]) -> Scope:
        """Make those keep the plain mean over the batches that they see."""
        return contextlib.nullcontext()

    def staying_finite(self, norms: list[Any]) -> Scope:
        """At its end, those whose statistics aren't finite get back what they had."""
        return contextlib.nullcontext()


class Adapter(Arithmetic, Algebra, Stepping, Sparsity, Replicas, Sharding, Tracing):
    """As it is, this serves backends that only load and run models, such as NumPy."""


ADAPTER = Adapter()
