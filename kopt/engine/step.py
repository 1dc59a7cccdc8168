"""One step of a rule, from the summed gradients to the assigned weights."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from keras import ops

from ..backend import Rows, Tensor, Variable, arithmetic, dtype_of, sparsity, storage
from ..model.selection import path_of
from ..rules import Hyperparameters, Rule
from ..settings.values import Settings
from . import averages, gradients
from .buckets import Bucket, Flags, Gradients, Single, Traits, Work
from .dispatch import Dispatcher
from .kernels import Common, Kernels
from .memory import SUM, Layout, Memory

handle, read = storage.handle, storage.read


class Engine:
    """Steps a rule over some weights. `calls` is the variable that counts its steps."""

    def __init__(self, rule: Rule, settings: Settings, layout: Layout, calls: Variable) -> None:
        self.rule, self.settings, self.kernels = rule, settings, Kernels(rule, settings)
        self.memory = Memory(self.kernels, layout, calls)
        self._dispatcher = Dispatcher(self.kernels, self.memory)
        self._batches: int | None = settings.values["gradient_accumulation_steps"]

    def step(self, raw: Gradients, rate: Tensor) -> None:
        """All of `apply`, on one device."""
        common = self.memory.common(rate)
        found, lazy = self._read_gradients(raw)
        if self.settings.is_on("loss_scale_factor"):
            found = gradients.unscale(found, self._hyperparameters(common))
        active: Flags = {}
        is_finite = None
        if self.memory.skipped is not None and found:
            is_finite = gradients.all_finite(found.values())
            common["due"] = common["due"] & is_finite
            active = dict.fromkeys(found, is_finite)
            found = gradients.zero_unless(is_finite, found) if self._batches else found
        if self._batches:
            found, active = self._accumulate(found, common["due"])
        self._descend(self._clip(found, common), lazy, active, common)
        self._constrain(found, active, common)
        if self.settings.values["use_ema"]:
            self._average(common)
        self._count(raw, active, common["due"], is_finite)

    def _hyperparameters(self, common: Common, groups: tuple[int, ...] = ()) -> Hyperparameters:
        return self.kernels.hyperparameters(common, self.memory.dtype, Traits(groups=groups))

    def _by_cohort(
        self, positions: Iterable[int], common: Common
    ) -> Iterator[tuple[list[int], Hyperparameters]]:
        cohorts = defaultdict(list)
        for position in positions:
            cohorts[self.memory.traits[position].groups].append(position)
        return ((own, self._hyperparameters(common, groups)) for groups, own in cohorts.items())

    def _count(
        self, present: Collection[int], active: Flags, due: Tensor, is_finite: Tensor | None
    ) -> None:
        """Advance the counters. A skipped step advances only `skipped`."""
        memory = self.memory
        taken = 1 if is_finite is None else ops.cast(is_finite, dtype_of(memory.calls))
        storage.add_to(handle(memory.calls), taken)
        if is_finite is not None:
            storage.add_to(handle(memory.skipped), 1 - taken)
        if not all(map(present.__contains__, memory.bucket_of)):
            no = ops.convert_to_tensor(False)
            missed = [
                due & ~active.get(p, no) if p in memory.bucket_of and p not in present else no
                for p in range(len(memory.weights))
            ]
            now = ops.cast(arithmetic.stack(missed), dtype_of(memory.missed))
            storage.add_to(handle(memory.missed), now)

    def update_one(self, position: int, gradient: Tensor, rate: Tensor) -> None:
        """The rule alone, on one variable."""
        common = self.memory.common(rate) | {"due": ops.convert_to_tensor(True)}
        self._descend(*self._read_gradients({position: gradient}), {}, common)

    def swap(self, averaged: bool, positions: Sequence[int]) -> None:
        """Move to the rule's averaged or training weights."""
        work = self._work_on(set(positions), {})
        step = self.rule.to_average if averaged else self.rule.to_training
        self._dispatcher.descend(step, work, self.memory.common(0.0))
        if averaged:
            self._project_weights(positions, {})

    def _work_on(self, chosen: set[int], active: Flags) -> list[Work]:
        """For a pass without gradients, over all rows of these variables."""
        flags = {p: flag for p, flag in active.items() if p in chosen}
        return [
            Work(bucket, replace(bucket.traits, lazy=False), bucket.gate(chosen, flags))
            for bucket in self.memory.buckets
            if chosen.intersection(bucket.positions)
        ]

    def finalize(self, positions: Sequence[int]) -> None:
        """Put the averaged weights into the model: the rule's, and then those of `use_ema`."""
        if self.rule.keeps_average:
            self.swap(True, positions)
        started = self.memory.common(0.0)["updates"] > 0
        for position in positions:
            weight, extras = self.memory.weights[position], self.memory.extras[position]
            if averages.AVERAGE in extras:
                average = ops.where(started, read(extras[averages.AVERAGE]), read(weight))
                storage.assign(handle(weight), average)

    def _read_gradients(self, raw: Gradients) -> tuple[Gradients, set[int]]:
        """Dense or sparse gradients, and the positions whose unused rows stay as they are."""
        found: Gradients = {}
        lazy = set()
        for position, gradient in raw.items():
            bucket, weight = self.memory.bucket_of.get(position), self.memory.weights[position]
            if bucket is None:
                continue
            if sparsity.is_sparse(gradient):
                if self.rule.lazy:
                    lazy.add(position)
                if self._can_skip_rows(bucket):
                    found[position] = sparsity.rows(gradient, self._needs_sums(bucket))
                    continue
            g = found[position] = sparsity.dense(gradient, weight)
            shape = self.memory.shapes[position]
            if g.shape != shape and None not in tuple(g.shape):
                raise ValueError(
                    f"{path_of(weight)} has shape {shape}, but its gradient has {tuple(g.shape)}."
                )
        return found, lazy

    def _can_skip_rows(self, bucket: Bucket) -> bool:
        if (
            not isinstance(bucket, Single)
            or bucket.scalars
            or self._batches
            or not self.rule.elementwise
        ):
            return False
        if self.rule.lazy:
            return True
        if not self.rule.rests_without_gradient:
            return False
        settings = self.settings.within(bucket.traits.groups)
        if bucket.traits.decays:
            # Decay moves every row, so it can't be turned on after a step that skips rows.
            settings.fix("weight_decay")
        return not (bucket.traits.decays and settings.is_on("weight_decay"))

    def _needs_sums(self, bucket: Bucket) -> bool:
        """Whether repeated rows must be summed before anything else is done to them."""
        settings = self.settings.within(bucket.traits.groups)
        clips = any(map(settings.is_on, ("clipnorm", "clipvalue", "global_clipnorm")))
        return clips or bool(bucket.state) or not self.rule.linear

    def _accumulate(self, found: Gradients, due: Tensor) -> tuple[Gradients, Flags]:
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
        means = self._dispatcher.on_all(gradients.accumulate, (self._batches,), tensors, due)
        return {p: mean["g"] for p, mean in zip(sums, means, strict=True)}, active

    def _clip(self, found: Gradients, common: Common) -> Gradients:
        if self.settings.is_on("global_clipnorm") and found:
            return gradients.clip_together(found, self._hyperparameters(common))
        if self.settings.is_on_anywhere("clipnorm") or self.settings.is_on_anywhere("clipvalue"):
            for positions, h in self._by_cohort(found, common):
                found = found | gradients.clip_each({p: found[p] for p in positions}, h)
        return found

    def _descend(self, found: Gradients, lazy: set[int], active: Flags, common: Common) -> None:
        work = []
        for bucket in self.memory.buckets:
            g = bucket.gradient(found)
            if g is None:
                continue
            traits, given = bucket.traits, bucket.gate(found, active)
            if lazy and bucket.positions[0] in lazy:
                traits = replace(traits, lazy=True)
            if type(g) is Rows:
                self._dispatcher.descend_rows(Work(bucket, traits, given), g, common)
            else:
                given["g"] = g
                work.append(Work(bucket, traits, given))
        if self.memory.shared and work:
            common = common | {"shared": self._dispatcher.share(work, common)}
        self._dispatcher.descend(self.rule.step, work, common)

    def _constrain(self, positions: Collection[int], active: Flags, common: Common) -> None:
        """Project the rule's copies of the weights, and then the weights."""
        chosen = {p for p in positions if self.memory.weights[p].constraint is not None}
        if self.rule.constrain and chosen:
            for work in self._work_on(chosen, active):
                self._dispatcher.constrain(work, common)
        self._project_weights(chosen, active)

    def _project_weights(self, positions: Iterable[int], active: Flags) -> None:
        for position in positions:
            weight = self.memory.weights[position]
            _project(weight, weight, active.get(position))

    def _average(self, common: Common) -> None:
        weights, extras, due = self.memory.weights, self.memory.extras, common["due"]
        averaged = [p for p, own in enumerate(extras) if averages.AVERAGE in own]
        for positions, h in self._by_cohort(averaged, common):
            owned = (extras[p] | {"w": weights[p]} for p in positions)
            tensors = [{k: handle(v) for k, v in own.items() if k != SUM} for own in owned]
            momentum = ops.where(ops.equal(h.t, 1), ops.zeros_like(h.t), h.ema_momentum)
            period = h.ema_overwrite_frequency
            overwrite = ops.convert_to_tensor(False) if period is None else due & h.every(period)
            self._dispatcher.on_all(averages.advance, (), tensors, momentum, due, overwrite)
            for p in positions:
                _project(extras[p][averages.AVERAGE], weights[p], due)
                if period is not None:
                    _project(weights[p], weights[p], overwrite)


def _project(copy: Variable, weight: Variable, is_due: Tensor | None) -> None:
    """Apply the weight's constraint, if it has one, to itself or to a copy of it."""
    if weight.constraint is not None:
        old = read(copy)
        new = ops.cast(weight.constraint(old), dtype_of(old))
        storage.assign(handle(copy), new if is_due is None else ops.where(is_due, new, old))
