import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_optimization_barrier

from .base import (
    Adapter,
    Function,
    Graph,
    Operation,
    OperationKind,
    Rows,
    Scope,
    Shape,
    Tensor,
    Variable,
    working_dtype,
)
from .tensorflow_algebra import TensorFlowAlgebra, has_gpu, is_in_xla

_PRODUCTS = ("MatMul", "Einsum", "Conv", "While", "If", "RNN", "LSTM", "GRU")
_BY_SHAPE = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


def _kind(op: Any) -> OperationKind:
    if op.type in ("AddV2", "AddN") and op.inputs[0].shape.is_compatible_with(op.inputs[-1].shape):
        return "sum"
    is_product = any(word in op.type for word in _PRODUCTS)
    return "product" if is_product else "lookup" if "Gather" in op.type else "other"


class TensorFlow(TensorFlowAlgebra, Adapter):
    compiles = packs = True

    def is_variable(self, x: object) -> bool:
        return isinstance(x, keras.Variable | tf.Variable)

    def device_of(self, variable: Variable) -> str | None:
        native = variable.value if isinstance(variable, keras.Variable) else variable
        is_shared = isinstance(native, tf.distribute.DistributedValues)
        return native.device if isinstance(native, tf.Variable) and not is_shared else None

    def on(self, device: str | None) -> Scope:
        return tf.device(device) if device else contextlib.nullcontext()

    def handle(self, variable: Variable) -> Variable:
        native = variable.value if isinstance(variable, keras.Variable) else variable
        if isinstance(native, tf.distribute.DistributedValues):
            return native._get_on_device_or_primary()
        return native

    def read(self, x: Any) -> Tensor:
        return tf.convert_to_tensor(self.handle(x))

    def first_value(self, variable: Variable) -> Tensor:
        # A variable that a `tf.function` creates gets its value only once tracing has ended.
        native = self.handle(variable)
        return (
            self.read(native) if native.is_initialized() else tf.zeros(native.shape, native.dtype)
        )

    def assign(self, target: Any, value: Tensor) -> Tensor | None:
        if not isinstance(target, tf.Variable):
            return super().assign(target, value)
        target.assign(value, read_value=False)
        return None

    def add_to(self, variable: Variable, amount: Any) -> None:
        variable.assign_add(amount, read_value=False)

    def pack(self, tensors: Sequence[Tensor], width: int) -> Tensor:
        zeros = functools.cache(lambda n: tf.zeros(n, tensors[0].dtype))
        flat, parts = tf.constant([-1]), []
        for x in tensors:
            parts.append(x if x.shape.rank == 1 else tf.reshape(x, flat))
            # A gradient's shape may be unknown while it is traced.
            size = x.shape.num_elements()
            if size is None:
                parts.append(tf.zeros([-tf.size(x) % width], x.dtype))
            elif size % width:
                parts.append(zeros(-size % width))
        return tf.reshape(tf.concat(parts, 0), (-1, width))

    def unpack(self, matrix: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
        sizes = [x for n in map(math.prod, shapes) for x in (n, -n % matrix.shape[1])]
        parts = zip(tf.split(tf.reshape(matrix, [-1]), sizes)[::2], shapes, strict=True)
        return [x if len(shape) == 1 else tf.reshape(x, shape) for x, shape in parts]

    def is_in_xla(self) -> bool:
        return is_in_xla()

    def optimization_barrier(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(xla_optimization_barrier(tensors)) if self.is_in_xla() else tensors

    def after(self, done: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
        with tf.control_dependencies(done):
            return super().after(done, tf.identity_n(tensors))

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return tf.bitcast(x, dtype)

    def integer_dtype(self) -> str:
        # Outside XLA, TensorFlow would move int32 tensors from the GPU to the host to work on them.
        return "int64" if has_gpu() and not is_in_xla() else "int32"

    def shift(self, x: Tensor, places: int) -> Tensor:
        if places > 0:
            return tf.bitwise.left_shift(x, places)
        return tf.bitwise.right_shift(x, -places)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        # `ops.stack` converts each tensor anew, which shows in the time to the first step.
        return tf.stack(tensors)

    def unstack(self, x: Tensor) -> Sequence[Tensor]:
        return tf.unstack(x)

    def gather(self, vector: Tensor, indices: Tensor) -> Tensor:
        return tf.gather(vector, indices)

    def in_place(self, function: Function, fuse: bool = True) -> Function:
        """TensorFlow only updates memory in place if the assignments are inside the XLA function.

        The partial keeps it from taking all these closures for one function that retraces.
        """
        run = functools.partial(super().in_place(function))
        return tf.function(run, jit_compile=fuse or None, autograph=False)

    def unrecorded(self, method: Any) -> Any:
        return tf.autograph.experimental.do_not_convert(method)

    def eagerly(self) -> Scope:
        return tf.init_scope()

    def is_sparse(self, gradient: Tensor) -> bool:
        return isinstance(gradient, tf.IndexedSlices)

    def rows(self, gradient: Tensor, summed: bool) -> Rows:
        indices, values = gradient.indices, tf.cast(gradient.values, working_dtype(gradient))
        if not summed:
            return Rows(indices, values)
        count = tf.size(indices)
        if not self.is_in_xla() or gradient.dense_shape is None:
            slots = tf.unique(indices).idx
        else:
            # XLA makes `unique` a sequential loop. This costs a number for each row of the table.
            firsts = tf.math.unsorted_segment_min(tf.range(count), indices, gradient.dense_shape[0])
            slots = tf.gather(firsts, indices)
        return Rows(indices, tf.math.unsorted_segment_sum(values, slots, count), slots)

    def update_rows(self, function: Function, variables: dict[str, Variable], rows: Rows) -> None:
        if rows.slots is None:
            zeros = {name: tf.zeros((), v.dtype) for name, v in variables.items()}
            for name, x in function(zeros, rows.values).items():
                variables[name].scatter_add(tf.IndexedSlices(x, rows.indices))
            return
        old = {name: v.sparse_read(rows.indices) for name, v in variables.items()}
        # Repeated indices carry equal rows, so the order of the writes doesn't matter.
        for name, x in function(old, tf.gather(rows.values, rows.slots)).items():
            variables[name].scatter_update(tf.IndexedSlices(x, rows.indices))

    def dense(self, gradient: Tensor, variable: Variable) -> Tensor:
        if not self.is_sparse(gradient):
            return super().dense(gradient, variable)
        values = tf.cast(gradient.values, working_dtype(variable))
        return tf.math.unsorted_segment_sum(values, gradient.indices, variable.shape[0])

    def replica_count(self) -> int:
        return tf.distribute.get_strategy().num_replicas_in_sync

    def sum_over_replicas(self, tensors: Any) -> Any:
        context = tf.distribute.get_replica_context() if self.replica_count() > 1 else None
        return context.all_reduce("SUM", tensors) if context else tensors

    def on_every_copy(self, variable: Variable, update: Function, *args: Any) -> None:
        native = variable.value

        def on_each(strategy: Any, *args: Any) -> None:
            if isinstance(native, tf.distribute.DistributedValues):
                strategy.extended.update(native, lambda _, *a: update(*a), args, group=False)
            else:
                # There is one copy. The strategy would keep XLA from that variable's device.
                update(*strategy.experimental_local_results(args)[0])

        strategy = getattr(native, "distribute_strategy", None) or tf.distribute.get_strategy()
        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            tf.__internal__.distribute.interim.maybe_merge_call(on_each, strategy, *args)
        elif isinstance(native, tf.distribute.DistributedValues):
            with strategy.scope():
                on_each(strategy, *args)
        else:
            update(*args)

    def trace(self, function: Function, weights: list[Variable], data: list[Tensor]) -> Graph:
        specs = [[tf.TensorSpec(x.shape, x.dtype) for x in xs] for xs in (weights, data)]
        was_inlining = tf.config.functions_run_eagerly()
        try:
            # While tracing, this inlines the `tf.function`s inside.
            tf.config.run_functions_eagerly(True)
            graph = tf.function(function).get_concrete_function(*specs).graph
        finally:
            tf.config.run_functions_eagerly(was_inlining)
        operations = [
            Operation(_kind(op), [x.name for x in op.inputs], [x.name for x in op.outputs])
            for op in graph.get_operations()
            if op.inputs and op.type not in _BY_SHAPE
        ]
        inputs, count = [x.name for x in graph.inputs], len(weights)
        return Graph(
            inputs[:count],
            inputs[count : count + len(data)],
            operations,
            [x.name for x in graph.outputs],
        )

    def training_pass(self, model: keras.Model) -> Function:
        def forward(x: Any) -> None:
            model(x, training=True)

        if model.run_eagerly:
            return forward
        return tf.function(
            lambda x: model.distribute_strategy.run(forward, (x,)), reduce_retracing=True
        )


ADAPTER = TensorFlow()
