"""One small training problem, and the ways to run it that the contract compares."""

import contextlib
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import keras
import numpy as np
from keras import ops

from .. import backend
from ..backend import dtype_of, stepping, working_dtype
from ..model.roles import set_role
from ..optimizer import Optimizer

Weights = dict[str, np.ndarray]

# Enough steps to pass a preconditioner's refresh. Three biases, so that they get packed.
STEPS, BATCH = 12, 2
SHAPES = {
    "matrix": (4, 4),
    "embeddings": (4, 4),
    **{f"bias_{i}": (4,) for i in range(3)},
    "scalar": (),
    "empty": (0, 3),
}
SIZE = sum(map(math.prod, SHAPES.values()))


def sixty_fourths(seed: int, *shape: int) -> np.ndarray:
    """Numbers in (-1, 1) that are exact in every float type, as are their short sums."""
    return (np.random.default_rng(seed).integers(-32, 32, shape) * 2 + 1).astype("float32") / 64


def split(flat: np.ndarray) -> Weights:
    parts = np.split(flat, np.cumsum([math.prod(shape) for shape in SHAPES.values()])[:-1])
    return {name: x.reshape(SHAPES[name]) for name, x in zip(SHAPES, parts, strict=True)}


START = split(sixty_fourths(0, SIZE))
EXAMPLES = sixty_fourths(1, STEPS * BATCH, SIZE)


class Subject:
    """Makes fresh copies of the optimizer under test."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.kind, self.config = type(optimizer), optimizer.get_config()
        self.name = optimizer.algorithm_name
        self.rate = float(ops.convert_to_numpy(optimizer.learning_rate))

    def __call__(self, **settings: Any) -> Optimizer:
        optimizer = self.kind.from_config(self.config)
        if "matmul_dtype" in optimizer.settings.fields:
            # Rounded products would differ from one way of training to the next.
            optimizer.matmul_dtype = "float32"
        for name, value in settings.items():
            setattr(optimizer, name, value)
        return optimizer

    def decays(self) -> list[str]:
        """The settings that a group's `weight_decay` gives."""
        fields = self().settings.fields
        return [name for name, x in fields.items() if "weight_decay" in (name, x.follows)]

    def schedule(self) -> Any:
        return keras.optimizers.schedules.ExponentialDecay(self.rate, 1, 0.8)

    def busy_settings(self) -> dict[str, Any]:
        """Many features at once, so that one training run covers how they interact."""
        return {
            "learning_rate": self.schedule(),
            "global_clipnorm": 2.0,
            "weight_decay": 0.1,
            "exclude_from_weight_decay": ["bias_0", "scalar"],
            "use_ema": True,
            "ema_momentum": 0.5,
            "ema_overwrite_frequency": 5,
        }

    def resumable_model(self) -> keras.Model:
        # Two batches to an update and three to an epoch: every other epoch ends in mid-update.
        return model(self(gradient_accumulation_steps=2, **self.busy_settings()))


@keras.saving.register_keras_serializable("kopt.testing")
class Probe(keras.layers.Layer):
    """Its output's gradient is the input plus curvature × weights."""

    def __init__(self, curvature: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.curvature = curvature
        self.parts = [self.add_weight(shape, "zeros", name=name) for name, shape in SHAPES.items()]
        load(self.parts, START)
        set_role(self.parts[0], "hidden")

    def build(self, input_shape: Any) -> None:
        pass

    def call(self, x: Any) -> Any:
        w = ops.concatenate([ops.reshape(part, (math.prod(part.shape),)) for part in self.parts])
        return ops.sum(ops.cast(w * (x + self.curvature / 2 * w), "float32"), axis=-1)

    def compute_output_spec(self, x: Any) -> Any:
        return keras.KerasTensor((None,))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"curvature": self.curvature}


@keras.saving.register_keras_serializable("kopt.testing")
def output_as_loss(_: Any, output: Any) -> Any:
    return output


def model(optimizer: Any, dtype: str = "float32", curvature: float = 0.5) -> keras.Model:
    inputs = keras.Input((SIZE,))
    network = keras.Model(inputs, Probe(curvature, dtype=dtype, name="probe")(inputs))
    network.dtype_policy = dtype
    network.compile(optimizer, output_as_loss)
    return network


def fit(network: keras.Model, examples: np.ndarray = EXAMPLES, **options: Any) -> Weights:
    options = {"batch_size": BATCH, "shuffle": False, "verbose": 0} | options
    network.fit(examples, np.zeros(len(examples), "float32"), **options)
    return values(network.weights)


def variables(dtype: str = "float32", count: int | None = None) -> list[Any]:
    return [keras.Variable(START[name], dtype=dtype, name=name) for name in list(START)[:count]]


def name_of(variable: Any) -> str:
    return variable.name.removesuffix(":0")


def values(weights: Sequence[Any]) -> Weights:
    return {name_of(w): np.asarray(ops.convert_to_numpy(w), "float64") for w in weights}


def snapshot(network: keras.Model) -> Weights:
    everything = [*network.weights, *network.optimizer.variables]
    return {f"{i} {v.name}": ops.convert_to_numpy(v) for i, v in enumerate(everything)}


def load(weights: Sequence[Any], new: Weights) -> None:
    for w in weights:
        w.assign(new[name_of(w)].astype(working_dtype(w)))


def gradients(weights: Sequence[Any], step: int, curvature: float = 0.5) -> list[Any]:
    """What `fit` finds in its batch of this number."""
    batch, now = split(EXAMPLES.reshape(STEPS, BATCH, SIZE)[step].mean(0)), values(weights)
    return [
        ops.convert_to_tensor(batch[name] + curvature * now[name], dtype_of(w))
        for name, w in zip(now, weights, strict=True)
    ]


def native() -> Any:
    """The backend's own package."""
    return importlib.import_module(backend.name)


@contextlib.contextmanager
def op_by_op() -> Iterator[None]:
    """Turn off all compilation, kopt's own too."""
    with contextlib.ExitStack() as stack:
        if backend.name == "jax":
            stack.enter_context(native().disable_jit())
        elif backend.name == "tensorflow":
            config = native().config
            stack.callback(config.run_functions_eagerly, config.functions_run_eagerly())
            config.run_functions_eagerly(True)
        elif backend.name == "torch":
            stack.enter_context(mock.patch.object(stepping, "replays", False))
        yield


@contextlib.contextmanager
def float64_allowed() -> Iterator[bool]:
    """Outside TensorFlow, Keras caps results at 32 bits unless it is told not to."""
    if backend.name == "tensorflow" or not hasattr(keras.config, "x64_mode"):
        yield backend.name == "tensorflow"
        return
    before = keras.config.x64_mode()
    keras.config.set_x64_mode("explicit_x64")
    try:
        yield True
    finally:
        if backend.name == "jax" and before == "off":
            native().config.update("jax_explicit_x64_dtypes", "warn")
        keras.config.set_x64_mode(before)


def stepper(optimizer: Any, weights: list[Any], mode: str) -> Callable[[list[Any]], None]:
    """`apply`, run "eager" (op by op), "fused" (as by default), as a "graph" or under "xla"."""

    def apply(grads: list[Any]) -> None:
        with op_by_op() if mode == "eager" else contextlib.nullcontext():
            optimizer.apply(grads, weights)

    if mode in ("eager", "fused") or backend.name == "torch":
        return apply
    if backend.name == "tensorflow":
        return native().function(apply, jit_compile=mode == "xla", autograph=False)
    optimizer.build(weights)
    compiled = native().jit(optimizer.stateless_apply)

    def apply_statelessly(grads: list[Any]) -> None:
        state = optimizer.variables
        new = compiled([v.value for v in state], grads, [w.value for w in weights])
        for variable, value in zip([*weights, *state], [*new[0], *new[1]], strict=True):
            variable.assign(value)

    return apply_statelessly


def train(
    optimizer: Any,
    weights: list[Any] | None = None,
    mode: str = "eager",
    steps: Sequence[int] = range(STEPS),
    curvature: float = 0.5,
    finalize: bool = True,
) -> Weights:
    """What `fit` does, written out."""
    weights = variables() if weights is None else weights
    step = stepper(optimizer, weights, mode)
    for number in steps:
        step(gradients(weights, number, curvature))
    if finalize:
        with op_by_op():
            optimizer.finalize_variable_values(weights)
    return values(weights)


def distance(a: Weights, b: Weights) -> float:
    return float(np.max([np.max(np.abs(a[name] - b[name]), initial=0) for name in a]))


def assert_same(what: str, actual: Weights, expected: Weights, exactly: bool = False) -> None:
    """Equal to a thousandth of the distance that training moved, or bit for bit."""
    allowed = 0 if exactly else 1e-3 * distance(expected, START) + 5e-7
    for name, x in expected.items():
        gap = distance({name: actual[name]}, {name: x})
        if not gap <= allowed:
            raise AssertionError(f"{what}: `{name}` differs by {gap:.3g}, over {allowed:.3g}")


class NotApplicableError(Exception):
    """Why a property can't be checked here."""


def needs(condition: Any, reason: str) -> None:
    if not condition:
        raise NotApplicableError(reason)


def require(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)
