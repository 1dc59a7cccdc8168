"""What a model's layers say about their variables."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import keras
from keras import layers

from ..backend import Variable, tracing
from ..backend.keras_internals import identity, own_variables, sublayers
from .roles import OTHER, Role, all_but_last, by_convention, long_axes

_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_OUTPUTS_LAST = (
    *(layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D),
    *(layers.SeparableConv1D, layers.SeparableConv2D),
    *(layers.SimpleRNNCell, layers.GRUCell, layers.LSTMCell),
)


@dataclass
class Member:
    """A variable of a model, frozen or not.

    Attributes:
        names: Its path through the nested layers, such as `model/backbone/dense/kernel`. A shared
            layer's variable has several.
        address: Its place in the model, whatever the layers are called and whichever are frozen.
            Keras loads weights by such places.
        layer: The one that made it.
    """

    variable: Variable
    names: list[str]
    role: Role
    address: str
    layer: keras.Layer


def members(model: keras.Layer) -> dict[int, Member]:
    """By each variable's `identity`."""
    found: dict[int, Member] = {}
    for member in _walk(model, model.name, ""):
        known = found.setdefault(identity(member.variable), member)
        if known is not member:
            known.names += member.names
    return found


def _walk(layer: keras.Layer, path: str, address: str) -> Iterator[Member]:
    # Inner layers first: the layer that made a variable knows its role best.
    counts: Counter[str] = Counter()
    for inner in sublayers(layer):
        # A loaded functional model is a `Functional`, whichever class it was saved as.
        kind = "Model" if isinstance(inner, keras.Model) else type(inner).__name__
        counts[kind] += 1
        yield from _walk(inner, f"{path}/{inner.name}", f"{address}{kind}{counts[kind]}/")
    native = tracing.native_weights(layer)
    for variable in own_variables(layer):
        name, role = variable.name, _role(layer, variable)
        if identity(variable) in native:
            name, found, axes = native[identity(variable)]
            role = Role(None, axes, is_kernel=True) if found == "kernel" else Role(found, axes)
        # A layer with one output has a kernel of one column.
        is_matrix = len(variable.shape) > 1 and (role.is_kernel or role.kind == "embedding")
        role = role if is_matrix or len(long_axes(variable)) > 1 else OTHER
        counts[stem := re.sub(r"_\d+$", "", name)] += 1
        yield Member(variable, [f"{path}/{name}"], role, f"{address}{stem}{counts[stem]}", layer)


def _role(layer: keras.Layer, variable: Variable) -> Role:
    if _holds_experts(layer):
        return Role("hidden", (1,), (0,)) if len(variable.shape) == 3 else OTHER
    if (axes := _input_axes(layer, variable)) is not None:
        return Role(None, axes, _batch_axes(layer, variable), is_kernel=True)
    if isinstance(layer, layers.Embedding) and variable.name == "embeddings":
        return Role("embedding", (0,))
    if variable.name == "reverse_embeddings":
        return Role("output", (0,))
    return by_convention(variable)


def _holds_experts(layer: keras.Layer) -> bool:
    """KerasHub's mixtures of experts lay their kernels out as (experts, inputs, outputs)."""
    return any(
        kind.__module__.startswith("keras_hub.") and kind.__name__.endswith(("Experts", "MoEBlock"))
        for kind in type(layer).__mro__
    )


def _letters(layer: layers.EinsumDense) -> list[str]:
    """Those of the inputs, of the kernel and of the outputs."""
    return re.split(",|->", layer.equation.replace(" ", ""))


def _batch_axes(layer: keras.Layer, variable: Variable) -> tuple[int, ...]:
    """A kernel's axes that its inputs and its outputs both have."""
    if not isinstance(layer, layers.EinsumDense) or variable.name == "lora_kernel_b":
        return ()
    inputs, kernel, outputs = _letters(layer)
    return tuple(
        axis for axis, letter in enumerate(kernel) if letter in inputs and letter in outputs
    )


def _input_axes(layer: keras.Layer, variable: Variable) -> tuple[int, ...] | None:
    """For the kernel of one of Keras's layers."""
    # A quantized layer also has a `kernel_scale`.
    if not re.search("kernel(_[ab])?$", variable.name):
        return None
    if variable.name == "lora_kernel_b":
        return (0,)
    if isinstance(layer, layers.EinsumDense):
        _, kernel, outputs = _letters(layer)
        return tuple(axis for axis, letter in enumerate(kernel) if letter not in outputs)
    window = tuple(range(len(variable.shape) - 2))
    if isinstance(layer, _TRANSPOSED):
        return (*window, len(variable.shape) - 1)
    if isinstance(layer, _DEPTHWISE) or variable.name == "depthwise_kernel":
        # Each output channel sums over the window of one input channel.
        return window
    if isinstance(layer, _OUTPUTS_LAST) or type(layer).__name__ == "ConvLSTMCell":
        return all_but_last(variable)
    return None
