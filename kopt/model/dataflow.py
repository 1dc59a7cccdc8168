"""Following the data through one forward pass, to see which kernels make the outputs.

It watches the backend's operations, so it sees into subclassed models and custom layers.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import keras

from ..backend import Graph, Tensor, dtype_of, stepping, tracing
from ..backend.keras_internals import identity, sublayers

_OPEN_LENGTH = 32
Example = Callable[[], Any] | None
"""A function that gives a batch of the model's inputs."""


class TraceError(ValueError):
    """Why a model's forward pass can't be followed."""


@dataclass
class Flow:
    """Variables, by their `identity`.

    Attributes:
        used: Those that took part in the pass.
        kernels: Those that the data were multiplied by, in a matrix product or a convolution.
        last: Those from which the data reach an output without meeting another kernel.
        steps: Each operation on the data, in order: its variables, its inputs and its outputs.
    """

    used: set[int] = field(default_factory=set)
    kernels: set[int] = field(default_factory=set)
    last: set[int] = field(default_factory=set)
    steps: list[tuple[set[int], list[Hashable], list[Hashable]]] = field(default_factory=list)


def follow(model: keras.Model, example: Example) -> Flow:
    """Trace it on its own input spec, or else on the example. Only shapes and dtypes are used."""
    inner = [x for x in sublayers(model) if isinstance(x, keras.Model)]
    if type(model).call is keras.Model.call and inner:
        # A model that only holds others, as a GAN does, has their outputs.
        parts = [follow(x, example) for x in inner]
        return Flow(
            {v for x in parts for v in x.used},
            {v for x in parts for v in x.kernels},
            {v for x in parts for v in x.last},
            [step for x in parts for step in x.steps],
        )
    causes = []
    for source, inputs in (("its input spec", lambda: _input_spec(model)), ("a batch", example)):
        try:
            if inputs:
                with stepping.eagerly():
                    graph = _trace(model, keras.tree.map_structure(_blank, inputs()))
                return _read(graph, [identity(v) for v in model.variables])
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


def _blank(x: Tensor) -> keras.KerasTensor:
    return keras.KerasTensor([2, *(n or _OPEN_LENGTH for n in x.shape[1:])], dtype_of(x))


def _trace(model: keras.Model, inputs: Any) -> Graph:
    variables = model.variables

    def forward(values: list[Tensor], data: list[Tensor]) -> list[Tensor]:
        with keras.StatelessScope(list(zip(variables, values, strict=True)), collect_losses=True):
            outputs = model(keras.tree.pack_sequence_as(inputs, data), training=False)
        return [x for x in keras.tree.flatten(outputs) if x is not None]

    return tracing.trace(forward, variables, keras.tree.flatten(inputs))


def _read(graph: Graph, variables: list[int]) -> Flow:
    flow = Flow()
    # A tensor either depends on weights alone, or is data. Data map to their latest kernels.
    weights: dict[Hashable, set[int]] = {
        x: {v} for x, v in zip(graph.weights, variables, strict=True)
    }
    data: dict[Hashable, set[int]] = {x: set() for x in graph.data}
    for is_product, inputs, outputs in graph.operations:
        met = set().union(*(weights.get(x, ()) for x in inputs))
        taken = [x for x in inputs if x in data]
        carried = [data[x] for x in taken]
        for x in outputs:
            weights.pop(x, None)
            data.pop(x, None)
        if not carried:
            weights |= dict.fromkeys(outputs, met)
            continue
        flow.used |= met
        flow.steps.append((met, taken, list(outputs)))
        if is_product:
            flow.kernels |= met
        data |= dict.fromkeys(outputs, met if is_product and met else set().union(*carried))
    flow.last = set().union(*(data.get(x, ()) for x in graph.outputs))
    return flow
