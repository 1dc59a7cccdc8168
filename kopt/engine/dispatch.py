"""Running the kernels on an engine's buckets, in as few calls as the backend allows."""

import functools
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from ..backend import Rows, Tensor, Tensors, sharding, sparsity, stepping, storage
from ..backend.base import Function
from ..backend.keras_internals import keras_allows_xla
from ..rules import Step, Update
from .buckets import Work
from .kernels import Common, Kernels, look_up
from .memory import Memory
from .replaying import Replayer


class Dispatcher:
    """Compiles the kernels, keeps them and calls them."""

    def __init__(self, kernels: Kernels, memory: Memory) -> None:
        self._kernels, self._memory = kernels, memory
        self._may_fuse = kernels.settings.values["fuse"]
        self._has_xla = self._may_fuse and keras_allows_xla()
        self._devices = list({storage.device_of(w) for w in memory.weights})
        self._compiled: dict[Hashable, Function] = {}
        self._replayer = Replayer(kernels, memory)

    def _compile(
        self,
        function: Function,
        *static: Any,
        shapes: Hashable = None,
        fuse: bool = True,
        division: Hashable = None,
    ) -> Function:
        bound: Function = functools.partial(function, *static)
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
            work = self._replayer.descend(step, work, common)
        large, small = [], defaultdict(list)
        for x in work:
            if x.bucket.is_small and x.traits.plan is None:
                small[x.bucket.device].append(x)
            else:
                large.append([x])
        for call in (*large, *small.values()):
            buckets, traits = [x.bucket for x in call], tuple(x.traits for x in call)
            shapes, fuse = tuple(bucket.shape for bucket in buckets), self._gains_by_fusing(call[0])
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

    def _gains_by_fusing(self, work: Work) -> bool:
        rule = self._kernels.rule
        if work.traits.plan is not None:
            return work.traits.is_stack and not rule.factorizes
        # A linear rule does too little to small variables to pay for a call into XLA.
        return not (rule.linear and work.bucket.is_small)

    def constrain(self, work: Work, common: Common) -> None:
        """Not compiled by itself: a constraint is the user's code, and may hold variables."""
        bucket, rule = work.bucket, self._kernels.rule

        def project(g: None, *arguments: Any) -> Update:
            assert rule.constrain
            return rule.constrain(bucket.project, *arguments)

        descend = functools.partial(self._kernels.descend, project, work.traits)
        with storage.on(bucket.device):
            given = look_up(work.inputs(), common)
            bucket.store(stepping.as_written(descend)(bucket.operands(), given, common))

    def descend_rows(self, work: Work, rows: Rows, common: Common) -> None:
        """Not fused: XLA would compile again for each length of batch."""
        rule, operands = self._kernels.rule, work.bucket.operands()
        given = look_up(work.inputs(), common)

        def descend(old: Tensors, g: Tensor) -> Tensors:
            return self._kernels.descend(rule.step, work.traits, old, given | {"g": g}, common)

        sparsity.update_rows(descend, operands, rows)
