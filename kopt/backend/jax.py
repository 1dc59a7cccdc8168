import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax import numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from .base import (
    Adapter,
    Function,
    Graph,
    Operation,
    OperationKind,
    Scope,
    Shape,
    Tensor,
    Tensors,
    Variable,
    layout_of,
    map_tree,
)
from .jax_algebra import JaxAlgebra

_PRODUCTS = ("dot_general", "conv_general_dilated")
_LOOPS = ("scan", "while", "cond")


def _kind(equation: Any) -> OperationKind:
    name = equation.primitive.name
    if name == "add" and len({x.aval.shape for x in equation.invars}) == 1:
        return "sum"
    return "product" if name in _PRODUCTS + _LOOPS else "lookup" if name == "gather" else "other"


def _operations(jaxpr: Any) -> Iterator[Operation]:
    def passed(sources: Any, targets: Any) -> Iterator[Operation]:
        return (Operation("other", [id(a)], [id(b)]) for a, b in zip(sources, targets, strict=True))

    for equation in jaxpr.eqns:
        name, inputs, outputs = equation.primitive.name, equation.invars, equation.outvars
        called = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
        called = getattr(called, "jaxpr", called)
        if called is None or name in _LOOPS or len(called.invars) != len(inputs):
            yield Operation(_kind(equation), [*map(id, inputs)], [*map(id, outputs)])
            continue
        yield from passed(inputs, called.invars)
        yield from _operations(called)
        yield from passed(called.outvars, outputs)


@functools.partial(jax.jit, static_argnums=1)
def _pack(tensors: list[Tensor], width: int) -> Tensor:
    return jnp.vstack(
        [jnp.pad(x.ravel(), (0, -x.size % width)).reshape(-1, width) for x in tensors]
    )


@functools.partial(jax.jit, static_argnums=1)
def _unpack(matrix: Tensor, shapes: tuple[Shape, ...]) -> list[Tensor]:
    sizes = [*map(math.prod, shapes)]
    ends = np.cumsum([math.ceil(size / matrix.shape[1]) for size in sizes])
    parts = zip(jnp.split(matrix, ends[:-1]), sizes, shapes, strict=True)
    return [rows.ravel()[:size].reshape(shape) for rows, size, shape in parts]


def _sharding(weight: Variable) -> Any:
    layout = layout_of(weight)
    return getattr(layout, "backend_layout", layout)


class Jax(JaxAlgebra, Adapter):
    compiles = packs = True

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return jax.jit(jnp.stack)(list(tensors))

    def unstack(self, x: Tensor) -> Sequence[Tensor]:
        return jnp.unstack(x)

    def pack(self, tensors: Sequence[Tensor], width: int) -> Tensor:
        return _pack(list(tensors), width)

    def unpack(self, matrix: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        return _unpack(matrix, tuple(shapes))

    def is_in_xla(self) -> bool:
        return not jax.config.jax_disable_jit

    def in_order(self, first: Tensors, x: Tensor, rest: Tensors) -> tuple[Tensors, Tensor, Tensors]:
        if jax.default_backend() != "cpu":
            return super().in_order(first, x, rest)
        first = dict(zip(first, self.optimization_barrier([*first.values()]), strict=True))
        return first, self.after([*first.values()], [x])[0], rest

    def after(self, done: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
        if jax.default_backend() != "cpu":
            return super().after(done, tensors)
        # Adding a zero that is computed from `done` makes them depend on it.
        zero = jnp.fmin(sum(abs(x[(0,) * x.ndim]).astype("float32") for x in done), 0)
        return [x + zero.astype(x.dtype) for x in tensors]

    def optimization_barrier(self, tensors: list[Tensor]) -> list[Tensor]:
        if jax.default_backend() != "cpu":
            return jax.lax.optimization_barrier(tensors)
        # On a CPU, XLA drops barriers before it fuses. But it never repeats a division.
        return [x / jnp.where(x == x, 1, x) if x.dtype.kind == "f" else x for x in tensors]

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return jax.lax.bitcast_convert_type(x, dtype)

    def in_place(self, function: Function, fuse: bool = True) -> Function:
        return super().in_place(jax.jit(jax.default_matmul_precision("highest")(function)))

    def eagerly(self) -> Scope:
        return jax.ensure_compile_time_eval()

    def can_stack(self, weight: Variable) -> bool:
        return True

    def divisions(self, weight: Variable) -> int:
        layout = _sharding(weight)
        # State that is spread over several hosts couldn't be saved by one of them.
        is_whole = layout is not None and layout.is_fully_replicated and layout.is_fully_addressable
        return layout.mesh.size if is_whole else 1

    def stack_layout(self, weight: Variable, shape: Shape) -> Any:
        if (layout := _sharding(weight)) is None:
            return None
        if self.divisions(weight) > 1:
            return NamedSharding(layout.mesh, PartitionSpec(layout.mesh.axis_names))
        own = layout.spec if shape[1:] == tuple(weight.shape) else ()
        return NamedSharding(layout.mesh, PartitionSpec(None, *own))

    def divided(self, kernel: Function, layout: Any) -> Function:
        def run(operands: Any, inputs: Any, common: Any) -> Any:
            own = map_tree(lambda x: layout.spec if x.ndim else PartitionSpec(), [operands, inputs])
            specs = {"in_specs": (*own, PartitionSpec()), "out_specs": own[0]}
            on_each = jax.shard_map(kernel, mesh=layout.mesh, check_vma=False, **specs)
            return on_each(operands, inputs, common)

        return run

    def collect(self, stack: Tensor, weight: Variable) -> Tensor:
        if self.divisions(weight) == 1:
            return stack
        return jax.lax.with_sharding_constraint(stack, _sharding(weight))

    def trace(self, function: Function, weights: list[Variable], data: list[Tensor]) -> Graph:
        specs = [[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in xs] for xs in (weights, data)]
        jaxpr = jax.make_jaxpr(function)(*specs).jaxpr
        inputs, count = [*map(id, jaxpr.invars)], len(weights)
        return Graph(
            inputs[:count], inputs[count:], [*_operations(jaxpr)], [*map(id, jaxpr.outvars)]
        )

    def training_pass(self, model: keras.Model) -> Function:
        compiled = jax.jit(lambda *args: model.stateless_call(*args, training=True)[1])

        def run(x: Any) -> None:
            trainable, others = model.trainable_variables, model.non_trainable_variables
            new = compiled([v.value for v in trainable], [v.value for v in others], x)
            for variable, value in zip(others, new, strict=True):
                variable.assign(value)

        return run


ADAPTER = Jax()
