"""Which variables share a bucket."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from ..backend import Variable, dtype_of, sharding, stepping, storage
from ..backend.base import layout_of
from ..rules import Rule
from ..rules.matrices import Matrix
from .buckets import Bucket, Pack, Single, Stack, Traits

PACK_FROM = 3
STACK_LIMIT = 2**25
"""The most numbers in one tensor of a stack. That bounds the memory of its step."""


def form_buckets(
    rule: Rule,
    variables: Sequence[Variable],
    all_traits: dict[int, Traits],
    pack_limit: int,
    largest_tensor: Callable[[Variable, Traits], int],
) -> list[Bucket]:
    """Only variables that take the same step can share one.

    Args:
        pack_limit: The most weights that a variable in a pack may have.
        largest_tensor: The most numbers in a variable, or in one tensor of its state.
    """
    alike = defaultdict(list)
    for position, traits in all_traits.items():
        w = variables[position]
        kind = _kind(rule, w, traits, pack_limit)
        shape = (*w.shape, sharding.stack_layout(w, (1, *w.shape))) if kind is Stack else ()
        alike[kind, traits, shape, dtype_of(w), storage.device_of(w)].append(position)
    buckets: list[Bucket] = []
    for (kind, traits, *_), positions in alike.items():
        parts, first = [[position] for position in positions], variables[positions[0]]
        if kind is Pack and len(positions) >= PACK_FROM:
            parts = [positions]
        elif kind is Stack and len(positions) > 1:
            parts = _bounded(positions, largest_tensor(first, traits), sharding.divisions(first))
        for part in parts:
            weights = [variables[p] for p in part]
            buckets.append((kind if len(part) > 1 else Single)(part, weights, traits))
    return buckets


def _kind(rule: Rule, w: Variable, traits: Traits, pack_limit: int) -> type[Bucket]:
    """The kind of bucket that it goes into, if there are others like it."""
    if rule.lazy:
        return Single
    if rule.stackable and isinstance(traits.plan, Matrix) and sharding.can_stack(w):
        return Stack
    can_pack = stepping.packs and rule.elementwise and rule.packable and not rule.linear
    fits = traits.plan is None and math.prod(w.shape) <= pack_limit and layout_of(w) is None
    return Pack if can_pack and fits else Single


def _bounded(positions: list[int], size: int, devices: int) -> list[list[int]]:
    """As few parts as the limit allows, of one length if possible, which the devices divide."""
    rounds = math.ceil(len(positions) / devices)
    parts = math.ceil(rounds / max(1, STACK_LIMIT // (size * devices)))
    length = math.ceil(rounds / parts) * devices
    return [positions[start : start + length] for start in range(0, len(positions), length)]


def take_turns(stacks: list[Stack]) -> None:
    """Let stacks be stepped at the same time only while they are within the limit together."""
    earlier: list[Variable] = []
    current: list[Stack] = []
    for stack in stacks:
        if sum(x.size for x in (*current, stack)) > STACK_LIMIT:
            earlier, current = [w for x in current for w in x.weights], []
        stack.waits_for = earlier
        current.append(stack)
