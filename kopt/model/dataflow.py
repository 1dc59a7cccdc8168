"""Following the data through one forward pass, to see which kernels make the outputs.

It watches the backend's operations, so it sees into subclassed models and custom layers.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import keras

from ..backend import Graph, Tensor, Variable, dtype_of, stepping, tracing
from ..backend.base import OperationKind
from ..backend.keras_internals import all_layers, identity, sublayers

_OPEN_LENGTH = 32
Example = Callable[[], Any] | None
"""A function that gives a batch of the model's inputs."""


class TraceError(ValueError):
    """Why a model's forward pass can't be followed."""


@dataclass(eq=False)
class Step:
    """An operation on the data: the variables that it meets, and the steps that it takes from."""

    kind: OperationKind
    variables: set[int]
    sources: list["Step"]


@dataclass
class Flow:
    """Variables, by their `identity`.

    Attributes:
        steps: In order.
        last: Those from which the data reach an output without meeting another kernel.
        tables: Those from which entries are looked up.
    """

    steps: list[Step] = field(default_factory=list)
    last: set[int] = field(default_factory=set)
    tables: set[int] = field(default_factory=set)

    @cached_property
    def used(self) -> set[int]:
        return {v for step in self.steps for v in step.variables}

    @cached_property
    def kernels(self) -> set[int]:
        """Those that the data are multiplied by, in a matrix product or a convolution."""
        return {v for step in self.steps if step.kind == "product" for v in step.variables}


def follow(model: keras.Model, example: Example) -> Flow:
    """Trace it on its own input spec, or else on the example. Only shapes and dtypes are used."""
    inner = [x for x in sublayers(model) if isinstance(x, keras.Model)]
    if type(model).call is keras.Model.call and inner:
        # A model that only holds others, as a GAN does, has their outputs.
        parts = [follow(x, example) for x in inner]
        return Flow(
            [step for x in parts for step in x.steps],
            {v for x in parts for v in x.last},
            {v for x in parts for v in x.tables},
        )
    causes = []
    for source, inputs in (("its input spec", lambda: _input_spec(model)), ("a batch", example)):
        try:
            if inputs:
                with stepping.eagerly():
                    graph = _trace(model, _blanks(model, inputs()))
                return _read(graph, model.variables)
        except Exception as error:
            causes.append(f"\nOn {source}: {type(error).__name__}: {error}")
    raise TraceError(
        f"Calling {model.name} failed. To show kopt what it takes, call "
        f"`optimizer.bind(model, inputs)` with a batch of its inputs.{''.join(causes)}"
    )


def _input_spec(model: keras.Model) -> Any:
    """For a subclassed model, Keras records the inputs' shapes, but not their dtypes."""
    if (inputs := getattr(model, "input", None)) is not None:
        return inputs
    if (shapes := (model.get_build_config() or {}).get("input_shape")) is None:
        raise ValueError("The model has none.")
    return keras.tree.map_shape_structure(keras.KerasTensor, shapes)


def _blanks(model: keras.Model, inputs: Any) -> Any:
    """Two examples, unless the model holds its batch size fixed, as a stateful layer does."""
    is_functional = getattr(model, "input", None) is not None
    is_fixed = is_functional or any(getattr(x, "stateful", False) for x in all_layers(model))

    def blank(x: Tensor) -> keras.KerasTensor:
        batch = x.shape[0] if is_fixed and x.shape[0] else 2
        return keras.KerasTensor([batch, *(n or _OPEN_LENGTH for n in x.shape[1:])], dtype_of(x))

    return keras.tree.map_structure(blank, inputs)


def _trace(model: keras.Model, inputs: Any) -> Graph:
    variables = model.variables

    def forward(values: list[Tensor], data: list[Tensor]) -> list[Tensor]:
        with keras.StatelessScope(list(zip(variables, values, strict=True)), collect_losses=True):
            outputs = model(keras.tree.pack_sequence_as(inputs, data), training=False)
        return [x for x in keras.tree.flatten(outputs) if x is not None]

    return tracing.trace(forward, variables, keras.tree.flatten(inputs))


def _read(graph: Graph, variables: list[Variable]) -> Flow:
    # A tensor either depends on weights alone, or is data.
    weights = {x: {identity(v)} for x, v in zip(graph.weights, variables, strict=True)}
    # A quantized layer passes its inputs' scale around the product, to meet its kernel's.
    scales = {identity(v) for v in variables if v.name == "kernel_scale"}
    data = {x: Step("other", set(), []) for x in graph.data}
    flow = Flow([*data.values()])
    latest_kernels: dict[Step, set[int]] = {x: set() for x in flow.steps}
    for kind, inputs, outputs in graph.operations:
        met = set().union(*(weights.get(x, ()) for x in inputs))
        kind = "product" if met & scales else kind
        step = Step(kind, met, [data[x] for x in inputs if x in data])
        if kind == "lookup":
            flow.tables |= met
        for x in outputs:
            weights.pop(x, None)
            data.pop(x, None)
        if not step.sources:
            weights |= dict.fromkeys(outputs, met)
            continue
        flow.steps.append(step)
        data |= dict.fromkeys(outputs, step)
        carried = set().union(*(latest_kernels[x] for x in step.sources))
        latest_kernels[step] = met if kind == "product" and met else carried
    flow.last = set().union(*(latest_kernels[data[x]] for x in graph.outputs if x in data))
    return flow
