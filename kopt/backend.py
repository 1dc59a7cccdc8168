"""All that differs between TensorFlow, JAX and PyTorch, and all use of private Keras names."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops

Tensor: TypeAlias = Any
Variable: TypeAlias = Any

NAME: str = keras.backend.backend()
if NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "jax":
    import jax
elif NAME == "torch":
    import torch

# JAX compiles the whole step at once, and shards each variable's state like the variable.
PAYS_PER_VARIABLE = NAME != "jax"


def dtype_of(x: Tensor) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def working_dtype(x: Tensor) -> str:
    return "float64" if dtype_of(x) == "float64" else "float32"


def as_tensor(x: Any, dtype: str) -> Tensor:
    # On JAX, Keras passes Python floats through float32 on their way to float64.
    plain = isinstance(x, int | float | list)
    return ops.cast(ops.convert_to_tensor(np.asarray(x, dtype), dtype) if plain else read(x), dtype)


def handle(variable: Variable) -> Variable:
    """The object to read and assign: under TensorFlow, the current replica's own copy."""
    if NAME != "tensorflow":
        return variable
    native = variable.value if isinstance(variable, keras.Variable) else variable
    if isinstance(native, tf.distribute.DistributedValues):
        return native._get_on_device_or_primary()
    return native


def read(x: Any) -> Tensor:
    if NAME == "tensorflow":
        return tf.convert_to_tensor(handle(x))
    return x.value if isinstance(x, keras.Variable) else x


def assign(target: Any, value: Tensor) -> Tensor | None:
    """Store the value if the target is a variable, and hand it back if not."""
    if NAME == "tensorflow" and isinstance(target, tf.Variable):
        target.assign(value, read_value=False)
    elif isinstance(target, keras.Variable):
        target.assign(value)
    else:
        return value
    return None


def _map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, list):
        return [_map(function, *leaves) for leaves in zip(tree, *others, strict=True)]
    return function(tree, *others)


def in_place(function: Callable[..., Any], fuse: bool = True) -> Callable[..., Any]:
    """Turn the pure `function(values, *inputs) -> new values` into one that works on variables.

    The arguments nest lists and dicts. Among the values, variables are assigned, and the new
    version of a plain tensor is returned. TensorFlow only updates memory in place if the
    assignments are inside the XLA function.
    """
    if NAME == "jax":
        # A GPU's default of ten-bit products would swamp a preconditioner's small eigenvalues.
        function = jax.jit(jax.default_matmul_precision("highest")(function))

    def run(targets: Any, *inputs: Any) -> Any:
        new = function(*_map(read, [targets, *inputs]))
        if NAME == "torch":
            # PyTorch assigns by overwriting, so old state must not be a view of a live variable.
            new = _map(lambda x: x.clone() if _is_live(x) else x, new)
        return _map(assign, targets, new)

    if NAME != "tensorflow":
        return run
    # A partial, since TensorFlow would count all closures of `run` as one function that retraces.
    return tf.function(functools.partial(run), jit_compile=fuse or None, autograph=False)


def _is_live(x: Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter) or isinstance(x._base, torch.nn.Parameter)


def unrecorded(method: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a method away from AutoGraph and from PyTorch's autograd."""
    if NAME == "tensorflow":
        return tf.autograph.experimental.do_not_convert(method)
    return torch.no_grad()(method) if NAME == "torch" else method


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Step out of tracing, where a value computed now would be lost."""
    if NAME == "tensorflow":
        return tf.init_scope()
    return torch.no_grad() if NAME == "torch" else contextlib.nullcontext()


def stack(tensors: Sequence[Tensor]) -> Tensor:
    # `ops.stack` converts each tensor anew, which shows in the time to the first step.
    return tf.stack(tensors) if NAME == "tensorflow" else ops.stack(list(tensors))


@dataclass(frozen=True)
class Rows:
    """A sparse gradient (TensorFlow only), with repeated rows summed.

    Row `indices[i]` has the gradient `sums[slots[i]]`. Spare sums are 0, so that no shape depends
    on how many rows are distinct, and the norm of `sums` is that of the dense gradient.
    """

    indices: Tensor
    slots: Tensor
    sums: Tensor

    @classmethod
    def of(cls, gradient: Tensor) -> "Rows":
        slots = tf.unique(gradient.indices).idx
        values = tf.cast(gradient.values, working_dtype(gradient))
        sums = tf.math.unsorted_segment_sum(values, slots, tf.size(gradient.indices))
        return cls(gradient.indices, slots, sums)

    def gradient(self) -> Tensor:
        return tf.gather(self.sums, self.slots)

    def gather(self, variables: Any) -> Any:
        return _map(lambda v: v.sparse_read(self.indices), variables)

    def scatter(self, variables: Any, rows: Any) -> None:
        # Repeated indices carry equal rows, so the order of the writes doesn't matter.
        _map(lambda v, r: v.scatter_update(tf.IndexedSlices(r, self.indices)), variables, rows)


def is_sparse(gradient: Tensor) -> bool:
    return NAME == "tensorflow" and isinstance(gradient, tf.IndexedSlices)


def dense(gradient: Tensor, variable: Variable) -> Tensor:
    if is_sparse(gradient):
        values = tf.cast(gradient.values, working_dtype(variable))
        return tf.math.unsorted_segment_sum(values, gradient.indices, variable.shape[0])
    dtype = None if ops.is_tensor(gradient) else working_dtype(variable)
    return ops.convert_to_tensor(gradient, dtype, sparse=False)


def all_finite(gradients: Sequence[Tensor]) -> Tensor:
    values = [g.values if is_sparse(g) else g for g in gradients if g is not None]
    return ops.all(stack([ops.all(ops.isfinite(x)) for x in values]))


def replica_count() -> int:
    """The replicas that need an explicit sum. JAX's compiler adds its own."""
    return tf.distribute.get_strategy().num_replicas_in_sync if NAME == "tensorflow" else 1


def sum_over_replicas(tensors: Any) -> Any:
    context = tf.distribute.get_replica_context() if replica_count() > 1 else None
    return context.all_reduce("SUM", tensors) if context else tensors


class KerasOptimizer(keras.optimizers.Optimizer):
    """Keras's base class, with names for the private parts that kopt and Keras's callbacks use."""

    _learning_rate: Any

    @property
    def model_variables(self) -> list[Variable]:
        return self._trainable_variables

    @property
    def call_counter(self) -> Variable:
        """Counts calls of `apply`, where `iterations` counts updates."""
        return self._iterations

    @property
    def rate_source(self) -> Any:
        """The learning rate's variable, schedule or callable."""
        return self._learning_rate

    def replace_rate_source(self, source: Any) -> None:
        if isinstance(self._learning_rate, keras.Variable):
            self._untrack_variable(self._learning_rate)
        self._learning_rate = source
        if wrapped := getattr(self, "optimizer", None):
            wrapped.replace_rate_source(source)

    def adopt(self, variables: list[Variable], averages: list[Any], sums: list[Any]) -> None:
        """Record what Keras's own `build` would."""
        self._trainable_variables.extend(variables)
        self.__dict__.update(
            _trainable_variables_indices={self.key(v): i for i, v in enumerate(variables)},
            _accumulated_gradients=sums,
            built=True,
        )
        if self.use_ema:
            self.__dict__.update(_model_variables_moving_average=averages)

    def key(self, variable: Variable) -> Any:
        return self._var_key(variable)

    def position(self, variable: Variable) -> int:
        self._check_variables_are_known([variable])
        return self._get_variable_index(variable)

    def trainable_pairs(self, gradients: Any, variables: Any) -> list[tuple[Tensor, Variable]]:
        """Drop missing gradients, and store those that float8 layers want stored as they are."""
        pairs = self._filter_empty_gradients(gradients, variables)
        return list(zip(*self._overwrite_variables_directly_with_gradients(*pairs), strict=True))

    def new_variable(self, name: str, value: Tensor, like: Variable = None) -> Variable:
        same_shape = like is not None and tuple(like.shape) == tuple(value.shape)
        return self.add_variable(
            tuple(value.shape),
            functools.partial(_copy, value),
            dtype_of(value),
            aggregation="only_first_replica",
            layout=getattr(like, "_layout", None) if same_shape else None,
            name=name,
        )

    def on_every_copy(self, update: Callable[..., None], *args: Any) -> None:
        """Run `update` once for each device that holds a copy of the variables."""
        if NAME != "tensorflow":
            return update(*args)

        def on_each(strategy: Any, *args: Any) -> None:
            counter = self._iterations.value
            strategy.extended.update(counter, lambda _, *a: update(*a), args, group=False)

        strategy = self._distribution_strategy
        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            tf.__internal__.distribute.interim.maybe_merge_call(on_each, strategy, *args)
        elif isinstance(self._iterations.value, tf.distribute.DistributedValues):
            with strategy.scope():
                on_each(strategy, *args)
        else:
            update(*args)


def _copy(value: Tensor, shape: Any, dtype: str) -> Tensor:
    return ops.copy(value) if NAME != "tensorflow" else value


def all_layers(model: keras.Model) -> list[keras.Layer]:
    return list(model._flatten_layers())


def side_channel() -> tuple[Callable[[Tensor], Any], Callable[[], float]]:
    """A function that sends a number out of a compiled step, and one that reads the latest."""
    if NAME == "tensorflow":
        with tf.init_scope():
            variable = tf.Variable(np.nan, trainable=False)
        return variable.assign, lambda: float(variable.numpy())
    latest = {0: np.nan}
    store = functools.partial(latest.__setitem__, 0)
    return functools.partial(jax.debug.callback, store) if NAME == "jax" else store, lambda: float(
        latest[0]
    )


def store_within_wrapper(store: Any) -> Any:
    """The inner optimizer's part of a file, if a loss-scaling wrapper saved this store."""
    path = f"{getattr(store, '_h5_entry_path', '')}/inner_optimizer"
    return store.get(path) if hasattr(store, "has_path") and store.has_path(path) else None


def record_optimizer(model: keras.Model, optimizer: Any) -> None:
    """Make `model.save` describe this optimizer, without compiling the model again."""
    model._compile_config.config["optimizer"] = optimizer


def calls_so_far(optimizer: Any) -> Variable:
    return optimizer._iterations
