import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from .base import Backend, Function, Rows, Tensor, Variable, map_tree, working_dtype


class TensorFlow(Backend):
    def handle(self, variable: Variable) -> Variable:
        native = variable.value if isinstance(variable, keras.Variable) else variable
        if isinstance(native, tf.distribute.DistributedValues):
            return native._get_on_device_or_primary()
        return native

    def read(self, x: Any) -> Tensor:
        return tf.convert_to_tensor(self.handle(x))

    def assign(self, target: Any, value: Tensor) -> Tensor | None:
        if not isinstance(target, tf.Variable):
            return super().assign(target, value)
        target.assign(value, read_value=False)
        return None

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        # `ops.stack` converts each tensor anew, which shows in the time to the first step.
        return tf.stack(tensors)

    def in_place(self, function: Function, fuse: bool = True) -> Function:
        """TensorFlow only updates memory in place if the assignments are inside the XLA function.

        It gets a partial, since it would count all closures as one function that retraces.
        """
        run = functools.partial(super().in_place(function))
        return tf.function(run, jit_compile=fuse or None, autograph=False)

    def unrecorded(self, method: Function) -> Function:
        return tf.autograph.experimental.do_not_convert(method)

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        return tf.init_scope()

    def is_sparse(self, gradient: Tensor) -> bool:
        return isinstance(gradient, tf.IndexedSlices)

    def summed_rows(self, gradient: Tensor) -> Rows:
        slots = tf.unique(gradient.indices).idx
        values = tf.cast(gradient.values, working_dtype(gradient))
        sums = tf.math.unsorted_segment_sum(values, slots, tf.size(gradient.indices))
        return Rows(gradient.indices, slots, sums)

    def update_rows(self, function: Function, variables: Any, rows: Rows) -> None:
        old = map_tree(lambda v: v.sparse_read(rows.indices), variables)
        new = function(old, tf.gather(rows.sums, rows.slots))
        # Repeated indices carry equal rows, so the order of the writes doesn't matter.
        map_tree(lambda v, x: v.scatter_update(tf.IndexedSlices(x, rows.indices)), variables, new)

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
            strategy.extended.update(native, lambda _, *a: update(*a), args, group=False)

        strategy = getattr(native, "distribute_strategy", None) or tf.distribute.get_strategy()
        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            tf.__internal__.distribute.interim.maybe_merge_call(on_each, strategy, *args)
        elif isinstance(native, tf.distribute.DistributedValues):
            with strategy.scope():
                on_each(strategy, *args)
        else:
            update(*args)

    def side_channel(self) -> tuple[Function, Callable[[], float]]:
        with tf.init_scope():
            variable = tf.Variable(math.nan, trainable=False)
        return variable.assign, lambda: float(variable.numpy())


BACKEND = TensorFlow()
