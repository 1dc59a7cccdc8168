"""Running the kernels on an engine's buckets, in as few calls as the backend allows."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from ..backend import Rows, Tensor, Tensors, sharding, sparsity, stepping, storage
from ..backend.base import Function
from ..backend.keras_internals import keras_allows_xla
from ..rules import Step
from . import rounding
from .buckets import WEIGHTS, Single, Work
from .kernels import Common, Kernels, look_up
from .memory import Memory

COMPILE_FROM = 2**20


class Dispatcher:
    """Compiles the kernels, keeps them and calls them."""

    def __init__(self, kernels: Kernels, memory: Memory) -> None:
        self._kernels, self._memory = kernels, memory
        self._may_fuse = kernels.settings.values["fuse"]
        self._has_xla = self._may_fuse and keras_allows_xla()
        self._devices = list({storage.device_of(w) for w in memory.weights})
        self._rounded_weights = sum(math.prod(x.shape) for x in memory.buckets if x.traits.rounded)
        self._compiled: dict[Hashable, Function] = {}
        self._replays: dict[Step, dict[int, Function]] = {}

    def _compile(
        self,
        function: Function,
        *static: Any,
        shapes: Hashable = None,
        fuse: bool = True,
        division: Hashable = None,
    ) -> Function:
        bound = functools.partial(function, *static)
        if not stepping.compiles:
            # There is nothing to keep, and `torch.compile` may fail to trace the look-up.
            return stepping.in_place(bound)
        key = (function, static, shapes, fuse, division)
        if key not in self._compiled:
            bound = sharding.divided(bound, division) if division else bound
            self._compiled[key] = stepping.in_place(bound, fuse and self._has_xla)
        return self._compiled[key]

    def on_all(self, function: Function, static: tuple[Any, ...], *arguments: Any) -> Any:
        """Call a function of all variables. It is fused only if they are on one device."""
        is_on_one = len(self._devices) == 1
        with storage.on(self._devices[0] if is_on_one else None):
            return self._compile(function, *static, fuse=is_on_one)(*arguments)

    def share(self, work: list[Work], common: Common) -> Tensors:
        """Update the shared state, and return it."""
        shared = {name: storage.handle(v) for name, v in self._memory.shared.items()}
        inputs = [x.inputs() for x in work]
        traits, operands = tuple(x.traits for x in work), [x.bucket.operands() for x in work]
        self.on_all(self._kernels.share, (traits,), shared, operands, inputs, common)
        return {name: storage.read(v) for name, v in shared.items()}

    def descend(self, step: Step, work: list[Work], common: Common) -> None:
        """A device's small variables share a call. A large one has its own, compiled per shape."""
        if self._may_fuse and stepping.can_replay():
            work = self._replay(step, work, common)
        large, small = [], defaultdict(list)
        for x in work:
            if x.bucket.is_small and x.traits.plan is None:
                small[x.bucket.device].append(x)
            else:
                large.append([x])
        for call in (*large, *small.values()):
            buckets, traits = [x.bucket for x in call], tuple(x.traits for x in call)
            # Matrix rules gain nothing from fusing, and would lose LAPACK by it. A linear
            # rule does too little to small variables to pay for a call into XLA.
            is_trivial = self._kernels.rule.linear and buckets[0].is_small
            fuse = traits[0].plan is None and not is_trivial
            shapes = tuple(bucket.shape for bucket in buckets)
            descend = self._compile(
                self._kernels.descend_all,
                step,
                traits,
                shapes=shapes,
                fuse=fuse,
                division=buckets[0].division,
            )
            inputs = [x.inputs() for x in call]
            with storage.on(buckets[0].device):
                results = descend([bucket.operands() for bucket in buckets], inputs, common)
            for bucket, result in zip(buckets, results, strict=True):
                bucket.store(result)

    def _replay(self, step: Step, work: list[Work], common: Common) -> list[Work]:
        """A recording takes one count and one depth. Return the stacks that have several."""
        missed, depths = common["missed"].tolist(), self._memory.depths
        scalars = {k: x for k, x in common.items() if k in ("numbers", "updates", "rate", "shared")}
        known, batches, left = self._replays.setdefault(step, {}), defaultdict(list), []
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
        """Variables that take the same step share its recordings."""
        bucket, traits = work.bucket, work.traits
        is_uniform = self._kernels.rule.elementwise and traits.plan is None and bool(bucket.shape)
        w = storage.read(bucket.weights[0])
        row = self._row_to_compile(work) if is_uniform else None
        key = (step, traits, w.dtype, w.device, row if is_uniform else bucket.shape)
        if key not in self._compiled:
            kernel = functools.partial(self._kernels.descend, step, traits)
            scalars = bucket.scalars if bucket.shape and not traits.is_stack else set()
            replay = stepping.replay(kernel, WEIGHTS, scalars, is_uniform or traits.is_stack)
            self._compiled[key] = stepping.compile(kernel, WEIGHTS, row, replay) if row else replay
        return self._compiled[key]

    def _row_to_compile(self, work: Work) -> int | None:
        """Rounding takes dozens of operations. With much rounded state, compiling them pays."""
        if not work.traits.rounded or self._rounded_weights < COMPILE_FROM:
            return None
        shape, dtype = work.bucket.shape, self._kernels.settings.values["state_dtype"]
        return math.prod(shape[1:]) if work.traits.lazy else rounding.shortest_row(shape, dtype)

    def descend_rows(self, work: Work, rows: Rows, common: Common) -> None:
        """Not fused: XLA would compile again for each length of batch."""
        rule, operands = self._kernels.rule, work.bucket.operands()
        given = look_up(work.inputs(), common)

        def descend(old: Tensors, g: Tensor) -> Tensors:
            return self._kernels.descend(rule.step, work.traits, old, given | {"g": g}, common)

        sparsity.update_rows(descend, operands, rows)


def _differ(work: Work, missed: list[int], depths: list[int]) -> bool:
    """Whether some of a stack's variables take another step than the rest."""
    kinds = {(missed[p], (depths and depths[p]) or 0) for p in work.bucket.positions}
    return len(kinds) > 1 or ("active" in work.given and work.given["active"].ndim > 0)
