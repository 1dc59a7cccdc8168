"""Which of a model's variables form one block, and so share a depth.

A block is what repeats along the residual path. The layers say that where they can: one that is
made of others is a block, unless it is a stack of blocks. Where they don't, the data's flow does.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras

from ..backend import tracing
from ..backend.keras_internals import identity, own_variables, sublayers
from .dataflow import Flow, Step
from .layers import members

Keys = frozenset[int]
"""Variables, by their `identity`."""
_LIBRARY_PARTS = ("MultiHeadAttention", "MultiheadAttention", "GroupedQueryAttention", "RNN")


@dataclass
class _Layer:
    """One of Keras's, or a module of the backend. `inner` are those within it that have weights."""

    kind: type
    own: Keys
    inner: list["_Layer"]

    @cached_property
    def variables(self) -> Keys:
        return self.own.union(*(x.variables for x in self.inner))

    def walk(self) -> Iterator["_Layer"]:
        yield self
        for x in self.inner:
            yield from x.walk()

    def repeated(self) -> Iterator["_Layer"]:
        """The layers within it that may be blocks, and have a sibling of their class."""
        for layer in self.walk():
            counts = Counter(x.kind for x in layer.inner)
            for x in layer.inner:
                is_part = any(kind.__name__ in _LIBRARY_PARTS for kind in x.kind.__mro__)
                if x.inner and counts[x.kind] > 1 and not is_part:
                    yield x


def _as_layer(layer: Any) -> _Layer:
    if isinstance(layer, keras.Layer) and (module := tracing.native_module(layer)) is not None:
        layer = module
    if isinstance(layer, keras.Layer):
        own, inner = own_variables(layer), sublayers(layer)
    else:
        own, inner = layer.parameters(recurse=False), layer.children()
    parts = [x for x in map(_as_layer, inner) if x.variables]
    return _Layer(type(layer), frozenset(map(identity, own)), parts)


def find(model: keras.Model, flow: Flow) -> tuple[dict[int, Hashable], bool]:
    """Each variable's block, and whether residual connections make up much of the model."""
    root = _as_layer(model)
    branches = _branches(flow, root)
    layers = list(_unstacked(root, branches, root.variables))
    # A tied table belongs to the larger of its layers, which is the head.
    blocks = {v: x.variables for x in sorted(layers, key=_size) for v in x.variables}
    for branch in branches:
        _join(blocks, branch)
    shapes = {identity(v): tuple(v.shape) for v in model.variables}
    for parts in _repeats(blocks, branches, {v: shapes[v] for v in flow.kernels}):
        _join(blocks, parts)
    in_branches = frozenset().union(*branches)
    if 3 * len(in_branches & flow.kernels) <= len(flow.kernels):
        return dict(blocks), False
    plain = [x.variables for x in layers if not (x.inner or x.variables & in_branches)]
    return blocks | _as_one(plain, flow), True


def named(model: keras.Model, flow: Flow, patterns: Sequence[str]) -> dict[int, Hashable]:
    """Each variable's block, which is its path up to the end of a pattern's match."""
    paths = {key: x.names[0] for key, x in members(model).items()}
    blocks: dict[int, Hashable] = {}
    for pattern in patterns:
        # So that "block_1" doesn't take "block_10".
        regex = re.compile(rf"(?<![^\W_])(?:{pattern})(?![^\W_])")
        found = {key: x[: match.end()] for key, x in paths.items() if (match := regex.search(x))}
        if not found:
            shown = ", ".join([*paths.values()][:20])
            raise ValueError(f"`layer_decay_blocks`: {pattern!r} is in no path of {shown}.")
        blocks |= found
    others = [x.own for x in _as_layer(model).walk() if not x.own & blocks.keys()]
    return {v: own for own in others for v in own} | _as_one(others, flow) | blocks


def _as_one(layers: list[Keys], flow: Flow) -> dict[int, Hashable]:
    """All that lies between two blocks counts once, except for an output layer."""
    return {v: "between" for x in layers if x & flow.kernels and not x & flow.last for v in x}


def _size(layer: _Layer) -> int:
    return len(layer.variables)


def _join(blocks: dict[int, Keys], variables: Keys) -> None:
    joined = frozenset().union(*(blocks[v] for v in variables))
    blocks |= dict.fromkeys(joined, joined)


def _branches(flow: Flow, root: _Layer) -> list[Keys]:
    """The variables that each residual connection passes by, with those of its projection."""
    layer_of = {v: x.own for x in root.walk() for v in x.own}
    # A shared variable belongs where it is first used.
    first_use = {v: step for step in reversed(flow.steps) for v in step.variables}
    earlier: dict[Step, int] = {}  # A bit for the step, and for each that it depends on.
    found = []
    for place, step in enumerate(flow.steps):
        earlier[step] = 1 << place
        for source in step.sources:
            earlier[step] |= earlier[source]
        if step.kind != "sum" or len(step.sources) != 2:
            continue
        ends = [earlier[x] for x in step.sources]
        if (fork := (ends[0] & ends[1]).bit_length() - 1) < 0:
            continue
        later = [(i, x) for i in range(fork + 1, place) if earlier[x := flow.steps[i]] >> fork & 1]
        sides = [
            {v for i, x in later if end >> i & 1 for v in x.variables if first_use[v] is x}
            for end in ends
        ]
        short, long = sorted(({layer_of[v] for v in x & flow.kernels} for x in sides), key=len)
        if len(short) <= 1 and long - short:
            found.append(frozenset().union(*sides))
    # A connection that passes other branches, as in a U-Net, marks no block.
    return [x for x in found if not any(other < x for other in found)]


def _unstacked(layer: _Layer, branches: list[Keys], everything: Keys) -> Iterator[_Layer]:
    """The outermost layers that aren't models or stacks."""
    own = [x for x in branches if x <= layer.variables]
    held = [{x for x in own if x <= block.variables} for block in layer.repeated()]
    is_stack = bool(held) and (set().union(*held) == {*own} or max(map(len, held)) > 1)
    # PyTorch has no class for a model, so there only a residual connection makes a block.
    is_model = issubclass(layer.kind, keras.Model) or not (
        issubclass(layer.kind, keras.Layer) or own
    )
    is_all = layer.variables == everything
    if not (is_stack or is_model or is_all) or issubclass(layer.kind, keras.layers.Bidirectional):
        yield layer
        return
    yield _Layer(layer.kind, layer.own, [])
    for inner in layer.inner:
        yield from _unstacked(inner, own, everything)


def _repeats(
    blocks: dict[int, Keys], branches: list[Keys], shapes: dict[int, Hashable]
) -> Iterator[Keys]:
    """The variables of each run of lone branches that recurs, such as attention and then an MLP."""
    owners = [blocks[min(x)] for x in branches]
    looks = [
        Counter(shapes[v] for v in branch if v in shapes) if owners.count(owner) == 1 else object()
        for branch, owner in zip(branches, owners, strict=True)
    ]

    def covered(start: int, period: int) -> int:
        end = start + period
        while looks[end : end + period] == looks[start : start + period]:
            end += period
        return end - start if end > start + period else 0

    start = 0
    while start < len(branches):
        period = max(range(1, len(branches) - start + 1), key=lambda x: covered(start, x))
        end = start + max(covered(start, period), 1)
        yield from (frozenset().union(*branches[i : i + period]) for i in range(start, end, period))
        start = end
