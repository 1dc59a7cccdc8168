"""Stepping buckets on a backend that replays recordings of the kernels, as PyTorch does."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable

from ..backend import stepping, storage
from ..backend.base import Function
from ..rules import Step
from . import rounding
from .buckets import WEIGHTS, Single, Work
from .kernels import Common, Kernels
from .memory import Memory

COMPILE_FROM = 2**20
"""Rounding takes dozens of operations. From this many weights on, compiling them pays."""


class Replayer:
    """Variables that take the same step share its recordings."""

    def __init__(self, kernels: Kernels, memory: Memory) -> None:
        self._kernels, self._depths = kernels, memory.depths
        self._rounded_weights = sum(math.prod(x.shape) for x in memory.buckets if x.traits.rounded)
        self._by_kind: dict[Hashable, Function] = {}
        self._by_position: dict[Step, dict[int, Function]] = defaultdict(dict)

    def descend(self, step: Step, work: list[Work], common: Common) -> list[Work]:
        """A recording takes one count and one depth. Return the stacks that have several."""
        missed, depths = common["missed"].tolist(), self._depths
        scalars = {k: x for k, x in common.items() if k in ("numbers", "updates", "rate", "shared")}
        known, batches, left = self._by_position[step], defaultdict(list), []
        for x in work:
            bucket, position = x.bucket, x.bucket.positions[0]
            replay = known.get(position) or known.setdefault(position, self._recording(step, x))
            x.given["missed"] = missed[position]
            if depths:
                x.given["depth"] = depths[position]
            if type(bucket) is Single:
                batches[replay].append((bucket.weights[0], bucket.state, x.given))
            elif _differ(x, missed, depths):
                left.append(x)
            else:
                weights, given = bucket.operands()[WEIGHTS], x.inputs()
                del given["members"]
                replay([(weights, bucket.state, given)], scalars)
                bucket.store({WEIGHTS: weights})
        for replay, batch in batches.items():
            replay(batch, scalars)
        return left

    def _recording(self, step: Step, work: Work) -> Function:
        bucket, traits = work.bucket, work.traits
        is_uniform = self._kernels.rule.elementwise and traits.plan is None and bool(bucket.shape)
        w = storage.read(bucket.weights[0])
        row = self._row_to_compile(work) if is_uniform else None
        key = (step, traits, w.dtype, w.device, row if is_uniform else bucket.shape)
        if key not in self._by_kind:
            kernel = functools.partial(self._kernels.descend, step, traits)
            scalars = bucket.scalars if bucket.shape and not traits.is_stack else set()
            replay = stepping.replay(kernel, WEIGHTS, scalars, is_uniform or traits.is_stack)
            self._by_kind[key] = stepping.compile(kernel, WEIGHTS, row, replay) if row else replay
        return self._by_kind[key]

    def _row_to_compile(self, work: Work) -> int | None:
        if not work.traits.rounded or self._rounded_weights < COMPILE_FROM:
            return None
        shape, dtype = work.bucket.shape, self._kernels.settings.values["state_dtype"]
        return math.prod(shape[1:]) if work.traits.lazy else rounding.shortest_row(shape, dtype)


def _differ(work: Work, missed: list[int], depths: list[int]) -> bool:
    """Whether some of a stack's variables take another step than the rest."""
    kinds = {(missed[p], depths[p] if depths else 0) for p in work.bucket.positions}
    return len(kinds) > 1 or ("active" in work.given and work.given["active"].ndim > 0)
