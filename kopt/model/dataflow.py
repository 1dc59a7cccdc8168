"""Following the data through one forward pass, to see which kernels make the outputs.

It watches the backend's operations, so it sees into subclassed models and custom layers.
"""

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras

from ..backend import Graph, Tensor, backend
from ..backend.keras_internals import identity, sublayers

# Lengths to try for an axis that the model leaves open.
_LENGTHS = (32, 4, 256)


@dataclass
class Flow:
    """Variables, by their `identity`.

    Attributes:
        used: Those that took part in the pass, or in any part of it.
        kernels: Those that the data were multiplied by, in a matrix product or a convolution.
        last: Those from which the data reach an output without meeting another kernel.
        steps: Each operation on the data, in order: the variables that they met in it, the data
            that it took, and what it gave.
    """

    used: set[int] = field(default_factory=set)
    kernels: set[int] = field(default_factory=set)
    last: set[int] = field(default_factory=set)
    steps: list[tuple[set[int], list[Hashable], list[Hashable]]] = field(default_factory=list)


def follow(model: keras.Model) -> Flow | None:
    """None if the model can't be run on blank inputs."""
    if type(model).call is keras.Model.call:
        # One that only holds others, as a GAN does, has their outputs.
        flows = [follow(x) for x in sublayers(model) if isinstance(x, keras.Model)]
        parts = [x for x in flows if x]
        if not flows or len(parts) < len(flows):
            return None
        return Flow(
            {v for x in parts for v in x.used},
            {v for x in parts for v in x.kernels},
            {v for x in parts for v in x.last},
            [step for x in parts for step in x.steps],
        )
    for inputs in _possible_inputs(model):
        # A wrong length or dtype can raise anything.
        with contextlib.suppress(Exception), backend.eagerly():
            return _read(_trace(model, inputs), [identity(v) for v in model.variables])
    return None


def _possible_inputs(model: keras.Model) -> Iterator[Any]:
    """Keras records the shapes of a subclassed model's inputs, but not their dtypes."""
    inputs = getattr(model, "input", None)
    if inputs is None:
        if (shapes := (model.get_build_config() or {}).get("input_shape")) is None:
            return
        inputs = keras.tree.map_shape_structure(keras.KerasTensor, shapes)
    for length in _LENGTHS:
        for dtype in (None, "int32"):

            def blank(x: Any, length: int = length, dtype: str | None = dtype) -> Any:
                shape = [2, *(n or length for n in x.shape[1:])]
                return keras.KerasTensor(shape, dtype or x.dtype)

            yield keras.tree.map_structure(blank, inputs)


def _trace(model: keras.Model, inputs: Any) -> Graph:
    variables = model.variables

    def forward(values: list[Tensor], data: list[Tensor]) -> list[Tensor]:
        with keras.StatelessScope(list(zip(variables, values, strict=True)), collect_losses=True):
            outputs = model(keras.tree.pack_sequence_as(inputs, data), training=False)
        return [x for x in keras.tree.flatten(outputs) if x is not None]

    return backend.trace(forward, variables, keras.tree.flatten(inputs))


def _read(graph: Graph, variables: list[int]) -> Flow:
    flow = Flow()
    # A tensor is made of weights alone, or else it is data, and remembers the last kernels it met.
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
