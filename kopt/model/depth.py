"""How many layers lie between a variable and its model's outputs, for `layer_decay`.

A layer counts as one even if it is made of others, as a transformer's block is, since published
decays are per block. kopt looks inside nested models and stacks of blocks. A layer
without a matrix, such as a normalization, adds no depth.
"""

from collections import Counter
from collections.abc import Hashable, Iterator

import keras
from keras import layers

from ..backend import Variable, tracing
from ..backend.keras_internals import identity, own_variables, sublayers
from . import dataflow
from .roles import long_axes

_PARTS_OF_BLOCKS = (layers.MultiHeadAttention, layers.GroupQueryAttention, layers.RNN)


def depths(model: keras.Model | None, example: dataflow.Example) -> dict[int, int]:
    """By each variable's `identity`: the count along its longest path to an output."""
    advice = "`layer_decay` follows the data through the model."
    if model is None:
        raise ValueError(f"{advice} In a custom loop, first call `optimizer.bind(model)`.")
    try:
        flow = dataflow.follow(model, example)
    except dataflow.TraceError as error:
        raise ValueError(f"{advice} If it can't, set the rates by `groups`. {error}") from None
    units = list(_units(model))
    unit_of = {
        identity(v): place
        for place, unit in enumerate(units)
        if any(len(long_axes(v)) > 1 for v in unit)
        for v in unit
    }
    found: dict[int, int] = {}
    ahead: dict[Hashable, frozenset[int]] = {}
    for met, inputs, outputs in reversed(flow.steps):
        later = max((ahead.pop(x, frozenset()) for x in outputs), key=len, default=frozenset())
        own = {unit_of[v] for v in met if v in unit_of}
        for variable in met:
            found[variable] = max(found.get(variable, 0), len(later - own))
        for x in inputs:
            ahead[x] = max(ahead.get(x, frozenset()), later | own, key=len)
    # A unit's variables belong together, even those that the pass didn't use.
    for unit in units:
        keys = [identity(v) for v in unit]
        found |= dict.fromkeys(keys, max((found.get(key, 0) for key in keys), default=0))
    return found


def _units(layer: keras.Layer) -> Iterator[list[Variable]]:
    """The variables of each layer that counts as one."""
    if native := tracing.native_weights(layer):
        modules: dict[str, list[Variable]] = {}
        for v in layer.weights:
            modules.setdefault(native[identity(v)][0].rpartition("/")[0], []).append(v)
        yield from modules.values()
    elif isinstance(layer, keras.Model) or _holds_a_stack(layer):
        yield from ([v] for v in own_variables(layer))
        for inner in sublayers(layer):
            yield from _units(inner)
    else:
        yield layer.weights


def _holds_a_stack(layer: keras.Layer) -> bool:
    inner = sublayers(layer)
    blocks = Counter(
        type(x)
        for x in inner
        if any(y.weights for y in sublayers(x)) and not isinstance(x, _PARTS_OF_BLOCKS)
    )
    is_stack = max(blocks.values(), default=0) > 1 and not isinstance(layer, layers.Bidirectional)
    return is_stack or any(map(_holds_a_stack, inner))
