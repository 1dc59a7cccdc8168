"""One step of a rule, from the summed gradients to the assigned weights."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from keras import ops

from ..backend import Rows, Tensor, Variable, backend, dtype_of, working_dtype
from ..backend.keras_internals import keras_allows_xla
from ..model.selection import path_of
from ..rules import Hyperparameters, Rule, Step
from ..settings import Settings
from . import averages, gradients
from .buckets import Bucket, Traits
from .gradients import Gradients
from .kernels import Kernels, Tensors
from .memory import SUM, Memory

handle, read = backend.handle, backend.read


class Engine:
    """Steps a rule over some weights. `calls` is the variable that counts its steps."""

    def __init__(
        self,
        rule: Rule,
        settings: Settings,
        weights: list[Variable],
        traits: list[Traits],
        calls: Variable,
    ) -> None:
        self.rule, self.settings, self.kernels = rule, settings, Kernels(rule, settings)
        self.memory = Memory(self.kernels, weights, traits, calls)
        self._batches: int | None = settings.values["gradient_accumulation_steps"]
        self._can_fuse = settings.values["fuse"] and keras_allows_xla()
        self._devices = list({backend.device_of(w) for w in weights})
        self._compiled: dict[Any, Callable[..., Any]] = {}

    def _compile(
        self, function: Callable[..., Any], *static: Any, shapes: Hashable = None, fuse: bool = True
    ) -> Any:
        key = (function, static, shapes, fuse)
        if key not in self._compiled:
            bound = functools.partial(function, *static)
            self._compiled[key] = backend.in_place(bound, fuse and self._can_fuse)
        return self._compiled[key]

    def _compile_for_all(self, function: Callable[..., Any], *static: Any) -> Any:
        """For all variables at once. XLA can't reach those on another device than its own."""

        def run(*arguments: Any) -> Any:
            with backend.on(self._devices[0] if is_on_one else None):
                return self._compile(function, *static, fuse=is_on_one)(*arguments)

        is_on_one = len(self._devices) == 1
        return run

    def step(self, raw: Gradients, rate: Tensor) -> None:
        """All of `apply`, on one device."""
        common = self.memory.common(rate)
        h = self.kernels.hyperparameters(common, self.memory.dtype)
        found, lazy = self._read_gradients(raw)
        found = gradients.unscale(found, h)
        active: dict[int, Tensor] = {}
        if self._batches:
            found, active = self._accumulate(found, common["due"])
        self._descend(gradients.clip(found, h), lazy, active, common)
        self._constrain(found, active)
        if self.settings.values["use_ema"]:
            self._average(h, common["due"])
        self._count(raw, active, common["due"])

    def _count(self, present: Collection[int], active: dict[int, Tensor], due: Tensor) -> None:
        memory = self.memory
        backend.assign(handle(memory.calls), read(memory.calls) + 1)
        if any(p not in present for p in memory.bucket_of):
            no = ops.convert_to_tensor(False)
            missed = [
                due & ~active.get(p, no) if p in memory.bucket_of and p not in present else no
                for p in range(len(memory.weights))
            ]
            now = ops.cast(backend.stack(missed), dtype_of(memory.missed))
            backend.assign(handle(memory.missed), read(memory.missed) + now)

    def update_one(self, position: int, gradient: Tensor, rate: Tensor) -> None:
        """The rule alone, on one variable."""
        common = self.memory.common(rate) | {"due": ops.convert_to_tensor(True)}
        self._descend(*self._read_gradients({position: gradient}), {}, common)

    def swap(self, averaged: bool, positions: Sequence[int]) -> None:
        """Move to the rule's averaged or training weights."""
        chosen = set(positions)
        work = [
            (bucket, dataclasses.replace(bucket.traits, lazy=False), _gate(bucket, chosen, {}))
            for bucket in self.memory.buckets
            if chosen.intersection(bucket.positions)
        ]
        step = self.rule.to_average if averaged else self.rule.to_training
        self._run(step, work, self.memory.common(0.0))

    def finalize(self, positions: Sequence[int]) -> None:
        """Leave the weights that training has earned in the model."""
        if self.rule.keeps_average:
            self.swap(True, positions)
            self._constrain(positions, {})
        started = self.memory.common(0.0)["updates"] > 0
        for position in positions:
            weight, extras = self.memory.weights[position], self.memory.extras[position]
            if averages.AVERAGE in extras:
                average = ops.where(started, read(extras[averages.AVERAGE]), read(weight))
                backend.assign(handle(weight), average)

    def _read_gradients(self, raw: Gradients) -> tuple[Gradients, set[int]]:
        """Dense or summed sparse gradients, and the positions whose idle rows stay as they are."""
        found: Gradients = {}
        lazy = set()
        for position, gradient in raw.items():
            bucket = self.memory.bucket_of.get(position)
            if bucket is None:
                continue
            sparse = backend.is_sparse(gradient)
            if sparse and self.rule.lazy:
                lazy.add(position)
            if sparse and self._can_skip_rows(bucket):
                found[position] = backend.summed_rows(gradient)
                continue
            found[position] = backend.dense(gradient, bucket.weights[0])
            shape = tuple(found[position].shape)
            if None not in shape and shape != bucket.shape:
                name = path_of(self.memory.weights[position])
                raise ValueError(f"{name} has shape {bucket.shape}, but its gradient has {shape}.")
        return found, lazy

    def _can_skip_rows(self, bucket: Bucket) -> bool:
        if bucket.stacked or bucket.scalars or self._batches or not self.rule.elementwise:
            return False
        if self.rule.lazy:
            return True
        if not self.rule.rests_without_gradient:
            return False
        if bucket.traits.decays:
            # Decay moves every row, so it can't start once a step skips rows.
            self.settings.fix("weight_decay")
        return not (bucket.traits.decays and self.settings.is_on("weight_decay"))

    def _accumulate(self, found: Gradients, due: Tensor) -> tuple[Gradients, dict[int, Tensor]]:
        sums = {p: handle(self.memory.extras[p][SUM]) for p in self.memory.bucket_of}
        # A variable without a gradient now may have had one in an earlier batch of this update.
        active = {
            p: due if p in found else due & ops.any(ops.not_equal(read(total), 0))
            for p, total in sums.items()
        }
        tensors = [
            {"sum": total, "g": found[p] if p in found else ops.zeros_like(read(total))}
            for p, total in sums.items()
        ]
        means = self._compile_for_all(gradients.accumulate, self._batches)(tensors, due)
        return {p: mean["g"] for p, mean in zip(sums, means, strict=True)}, active

    def _descend(
        self, found: Gradients, lazy: set[int], active: dict[int, Tensor], common: Tensors
    ) -> None:
        work = []
        for bucket in self.memory.buckets:
            present = [found[p] for p in bucket.positions if p in found]
            if not present:
                continue
            traits = bucket.traits
            if lazy.intersection(bucket.positions):
                traits = dataclasses.replace(traits, lazy=True)
            if isinstance(present[0], Rows):
                self._descend_rows(bucket, traits, present[0], common)
                continue
            g = bucket.join(_fill(bucket, found))
            work.append((bucket, traits, {"g": g, **_gate(bucket, found, active)}))
        if self.memory.shared and work:
            buckets, all_traits, inputs = zip(*work, strict=True)
            shared = {name: handle(v) for name, v in self.memory.shared.items()}
            operands = [bucket.operands() for bucket in buckets]
            self._compile_for_all(self.kernels.share, all_traits)(
                shared, operands, [*inputs], common
            )
            common = common | {"shared": {name: read(v) for name, v in shared.items()}}
        self._run(self.rule.step, work, common)

    def _descend_rows(self, bucket: Bucket, traits: Traits, rows: Rows, common: Tensors) -> None:
        # Not fused: XLA would compile again for each length of batch.
        def descend(old: Tensors, g: Tensor) -> Tensors:
            given = {"g": g, "members": bucket.members}
            return self.kernels.descend(self.rule.step, [traits], [old], [given], common)[0]

        backend.update_rows(descend, bucket.operands(), rows)

    def _run(self, step: Step, work: list[tuple[Bucket, Traits, Tensors]], common: Tensors) -> None:
        """A device's small variables share a call. A large one has its own, compiled per shape."""
        large, small = [], defaultdict(list)
        for item in work:
            if item[0].small and item[1].plan is None:
                small[item[0].device].append(item)
            else:
                large.append([item])
        for call in (*large, *small.values()):
            buckets, traits, inputs = zip(*call, strict=True)
            # Matrix rules gain nothing from fusing, and XLA's `eigh` is many times slower.
            fuse, shapes = traits[0].plan is None, tuple(bucket.shape for bucket in buckets)
            descend = self._compile(self.kernels.descend, step, traits, shapes=shapes, fuse=fuse)
            with backend.on(buckets[0].device):
                results = descend([bucket.operands() for bucket in buckets], [*inputs], common)
            for bucket, result in zip(buckets, results, strict=True):
                bucket.store(result)

    def _constrain(self, positions: Collection[int], active: dict[int, Tensor]) -> None:
        for position in positions:
            weight = self.memory.weights[position]
            if weight.constraint is not None:
                old = read(weight)
                new = ops.cast(weight.constraint(old), dtype_of(old))
                new = ops.where(active[position], new, old) if active else new
                backend.assign(handle(weight), new)

    def _average(self, h: Hyperparameters, due: Tensor) -> None:
        tensors = [
            {"w": handle(weight)} | {name: handle(v) for name, v in extras.items() if name != SUM}
            for weight, extras in zip(self.memory.weights, self.memory.extras, strict=True)
            if averages.AVERAGE in extras
        ]
        momentum = ops.where(ops.equal(h.t, 1), ops.zeros_like(h.t), h.ema_momentum)
        period = h.ema_overwrite_frequency
        overwrite = ops.convert_to_tensor(False) if period is None else due & h.every(period)
        self._compile_for_all(averages.advance)(tensors, momentum, due, overwrite)


def _gate(bucket: Bucket, present: Collection[int], active: dict[int, Tensor]) -> Tensors:
    """Which variables a bucket has and, unless all do, which of them take this step."""
    given = {"members": bucket.members}
    flags = [p in present for p in bucket.positions]
    if active:
        given["active"] = bucket.per_member([active[p] for p in bucket.positions])
    elif not all(flags):
        given["active"] = bucket.per_member([ops.convert_to_tensor(flag) for flag in flags])
    return given


def _fill(bucket: Bucket, found: Gradients) -> list[Tensor]:
    """The gradient of each variable in a bucket, in one dtype, with zeros for a missing one."""
    present = {p: found[p] for p in bucket.positions if p in found}
    if len({g.dtype for g in present.values()}) > 1:
        present = {p: ops.cast(g, working_dtype(bucket.weights[0])) for p, g in present.items()}
    example = next(iter(present.values()))
    return [present[p] if p in present else ops.zeros_like(example) for p in bucket.positions]
