"""How many blocks lie between a variable and its model's outputs, for `layer_decay`."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import keras

from . import blocks, dataflow
from .dataflow import Flow, Step

_MOST_PLAIN_LAYERS = 40


def depths(
    model: keras.Model | None, example: dataflow.Example, patterns: Sequence[str]
) -> dict[int, int]:
    """By each variable's `identity`. The `patterns`, if any, name the blocks."""
    advice = "`layer_decay` follows the data through the model."
    if model is None:
        raise ValueError(f"{advice} In a custom loop, first call `optimizer.bind(model)`.")
    try:
        flow = dataflow.follow(model, example)
    except dataflow.TraceError as error:
        raise ValueError(f"{advice} If it can't, set the rates by `groups`. {error}") from None
    if patterns:
        return _along_longest_paths(flow, blocks.named(model, flow, patterns))
    block_of, is_residual = blocks.find(model, flow)
    found = _along_longest_paths(flow, block_of)
    if not is_residual and (deepest := max(found.values(), default=0)) > _MOST_PLAIN_LAYERS:
        raise ValueError(
            f"kopt can't tell the blocks of {model.name}, so `layer_decay` would count {deepest} "
            "single layers, and the lowest would hardly learn. Say which layers belong together, "
            r'as in `layer_decay_blocks=[r"block\d+"]`: those with the same match in their names.'
        )
    return found


def _along_longest_paths(flow: Flow, block_of: dict[int, Hashable]) -> dict[int, int]:
    """Only a block with a kernel counts. A norm outside of any has the depth of the one before."""
    counted = {block_of[v] for v in flow.kernels}
    within: dict[Step, Hashable] = {}
    entered: dict[Step, int] = {}  # When the data last met a variable of that block.
    for place, step in enumerate(flow.steps):
        own = [(place, block_of[v]) for v in step.variables if block_of[v] in counted]
        before = [(entered[x], within[x]) for x in step.sources]
        entered[step], within[step] = max(own or before or [(-1, None)], key=lambda x: x[0])
    found: dict[int, int] = defaultdict(int)
    # For each block that may come next: the most blocks from there to an output, with itself.
    ahead: dict[Step, dict[Hashable, int]] = defaultdict(dict)
    for step in reversed(flow.steps):
        paths = ahead.pop(step, {})
        depth = max((n - (block == within[step]) for block, n in paths.items()), default=0)
        for v in step.variables:
            found[v] = max(found[v], depth)
        if step.kind == "product" and step.variables:
            paths = {within[step]: depth + 1}
        for source in step.sources:
            known = ahead[source]
            known |= {block: n for block, n in paths.items() if n > known.get(block, 0)}
    return found
