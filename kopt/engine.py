"""One step of a built optimizer, from the summed gradients to the assigned weights."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from keras import ops

from . import averages, backend, gradients, kernels
from .backend import Rows, Tensor, Variable, handle, read
from .gradients import Gradients
from .kernels import Rule, Tensors
from .layout import MASTER, Group, Kind, form_groups, is_narrow
from .rules import Hyperparameters
from .selection import path_of

if TYPE_CHECKING:
    from .optimizer import Optimizer

SUM = "gradient_sum"


class Engine:
    """Owns an optimizer's variables and its compiled functions."""

    def __init__(self, optimizer: "Optimizer", variables: list[Variable], kinds: list[Kind]):
        self.optimizer, self.settings, self.variables = optimizer, optimizer.settings, variables
        self.dtype = max(map(backend.working_dtype, variables), default="float32")
        self.numbers = optimizer.new_variable("hyperparameters", self._number_vector())
        self._compiled: dict[Any, Callable[..., Any]] = {}

        trained = {
            position: kinds[position]
            for position, v in enumerate(variables)
            if math.prod(v.shape) and not getattr(v, "overwrite_with_gradient", False)
        }
        self.groups = form_groups(
            variables, trained, optimizer.elementwise and not optimizer.is_lazy
        )
        self.group_of = {p: group for group in self.groups for p in group.positions}
        common = self._common(rate=0.0, shared={})
        for group in self.groups:
            self._create_state(group, common)
        shared = optimizer.init_shared(kernels.hyperparameters(self.settings, common, self.dtype))
        self.shared = {name: optimizer.new_variable(name, x) for name, x in shared.items()}
        self.extras = [self._create_extras(p) for p in range(len(variables))]

    def _number_vector(self) -> Tensor:
        return backend.as_tensor(list(self.settings.numbers().values()), self.dtype)

    def refresh_numbers(self) -> None:
        self.numbers.assign(self._number_vector())

    def _prefix(self, position: int) -> str:
        return path_of(self.variables[position]).replace("/", "_").replace(":", "_")

    def _create_state(self, group: Group, common: Tensors) -> None:
        first = group.weights[0]
        dtype = backend.working_dtype(first)
        w = ops.cast(group.join([read(weight) for weight in group.weights]), dtype)
        h = kernels.hyperparameters(self.settings, common, dtype, group.kind)
        state = dict(self.optimizer.init(w, h))
        shifted = self.optimizer.init(w + 1, h)
        copies = tuple(
            name for name, x in state.items() if ops.any(ops.not_equal(x, shifted[name]))
        )
        group.kind = dataclasses.replace(group.kind, from_weights=copies)
        if is_narrow(first):
            state[MASTER] = w
        for name, x in state.items():
            if len(x.shape) == 0:
                group.scalars.add(name)
                x = group.per_member([x] * len(group.weights))
            label = f"{self._prefix(group.positions[0])}_{name}"
            group.state[name] = self.optimizer.new_variable(label, x, first)

    def _create_extras(self, position: int) -> dict[str, Variable]:
        """The state that the base class needs for a variable, whatever the rule."""
        optimizer, weight, extras = self.optimizer, self.variables[position], {}
        if optimizer.gradient_accumulation_steps:
            zeros = ops.zeros(tuple(weight.shape), backend.working_dtype(weight))
            extras[SUM] = optimizer.new_variable(f"{self._prefix(position)}_{SUM}", zeros, weight)
        if optimizer.use_ema and not getattr(weight, "overwrite_with_gradient", False):
            extras |= averages.create(optimizer, weight, self._prefix(position))
        return extras

    def _common(self, rate: Any, shared: dict[str, Variable]) -> Tensors:
        calls = read(self.optimizer.call_counter)
        batches = self.optimizer.gradient_accumulation_steps
        return {
            "numbers": read(self.numbers),
            "updates": calls // batches if batches else calls,
            "due": ops.equal((calls + 1) % batches, 0) if batches else ops.convert_to_tensor(True),
            "rate": backend.as_tensor(rate, self.dtype),
            "shared": {name: read(v) for name, v in shared.items()},
        }

    def _compile(
        self,
        function: Callable[..., Any],
        *static: Any,
        variant: Hashable = None,
        fuse: bool = True,
    ) -> Any:
        key = (function, static, variant, fuse)
        if key not in self._compiled:
            bound = functools.partial(function, *static)
            self._compiled[key] = backend.in_place(bound, fuse and self.optimizer.fuse)
        return self._compiled[key]

    def step(self, raw: Gradients) -> None:
        """All of `apply`, on one device."""
        common = self._common(self.optimizer.learning_rate, self.shared)
        h = kernels.hyperparameters(self.settings, common, self.dtype)
        found, lazy = self._read_gradients(raw)
        found = gradients.unscale(found, h)
        active: dict[int, Tensor] = {}
        if self.optimizer.gradient_accumulation_steps:
            found, active = self._accumulate(found, common["due"])
        self._descend(gradients.clip(found, h), lazy, active, common)
        self._constrain(found, active)
        if self.optimizer.use_ema:
            self._average(h, common["due"])
        counter = handle(self.optimizer.call_counter)
        backend.assign(counter, read(counter) + 1)

    def update_one(self, position: int, gradient: Tensor, rate: Any) -> None:
        """The rule alone, on one variable."""
        common = self._common(rate, self.shared) | {"due": ops.convert_to_tensor(True)}
        self._descend(*self._read_gradients({position: gradient}), {}, common)

    def move(self, rule: Rule, positions: Sequence[int]) -> None:
        """Run a rule that needs no gradient, such as a swap to the averaged weights."""
        common = self._common(0.0, self.shared)
        chosen = set(positions)
        work = [
            (group, dataclasses.replace(group.kind, lazy=False), self._gate(group, chosen, {}))
            for group in self.groups
            if chosen.intersection(group.positions)
        ]
        self._run(rule, work, common)

    def _read_gradients(self, raw: Gradients) -> tuple[Gradients, set[int]]:
        """Dense or summed sparse gradients, and the positions whose idle rows stay as they are."""
        found: Gradients = {}
        lazy = set()
        for position, gradient in raw.items():
            group = self.group_of.get(position)
            if group is None:
                continue
            sparse = backend.is_sparse(gradient)
            if sparse and self.optimizer.is_lazy:
                lazy.add(position)
            if sparse and self._can_skip_rows(group):
                found[position] = Rows.of(gradient)
                continue
            found[position] = backend.dense(gradient, group.weights[0])
            shape = tuple(found[position].shape)
            if None not in shape and shape != group.shape:
                name = path_of(self.variables[position])
                raise ValueError(f"{name} has shape {group.shape}, but its gradient has {shape}.")
        return found, lazy

    def _can_skip_rows(self, group: Group) -> bool:
        optimizer = self.optimizer
        if group.stacked or group.scalars or optimizer.gradient_accumulation_steps:
            return False
        if not optimizer.elementwise:
            return False
        if optimizer.is_lazy:
            return True
        if not optimizer.rests_without_gradient:
            return False
        if group.kind.decays:
            # Decay moves every row, so it can't start once a step skips rows.
            self.settings.fix("weight_decay")
        return not (group.kind.decays and self.settings.is_on("weight_decay"))

    def _accumulate(self, found: Gradients, due: Tensor) -> tuple[Gradients, dict[int, Tensor]]:
        sums = {p: handle(self.extras[p][SUM]) for p in self.group_of}
        # A variable without a gradient now may have had one in an earlier batch of this update.
        active = {
            p: due if p in found else due & ops.any(ops.not_equal(read(total), 0))
            for p, total in sums.items()
        }
        tensors = [
            {"sum": total, "g": found[p] if p in found else ops.zeros_like(read(total))}
            for p, total in sums.items()
        ]
        batches = self.optimizer.gradient_accumulation_steps
        means = self._compile(gradients.accumulate, batches)(tensors, due)
        return {p: mean["g"] for p, mean in zip(sums, means, strict=True)}, active

    def _gate(self, group: Group, present: Any, active: dict[int, Tensor]) -> Tensors:
        if active:
            return {"active": group.per_member([active[p] for p in group.positions])}
        flags = [p in present for p in group.positions]
        if all(flags):
            return {}
        return {"active": group.per_member([ops.convert_to_tensor(flag) for flag in flags])}

    def _descend(
        self, found: Gradients, lazy: set[int], active: dict[int, Tensor], common: Tensors
    ) -> None:
        work, rule = [], self.optimizer.full_step
        for group in self.groups:
            present = [found[p] for p in group.positions if p in found]
            if not present:
                continue
            kind = group.kind
            if lazy.intersection(group.positions):
                kind = dataclasses.replace(kind, lazy=True)
            if isinstance(present[0], Rows):
                self._descend_rows(group, kind, present[0], common)
                continue
            g = group.join(_fill(group, found))
            work.append((group, kind, {"g": g, **self._gate(group, found, active)}))
        if self.shared and work:
            groups, kinds, inputs = zip(*work, strict=True)
            shared = {name: handle(v) for name, v in self.shared.items()}
            operands = [group.operands() for group in groups]
            self._compile(kernels.share, self.optimizer, kinds)(shared, operands, [*inputs], common)
            common = common | {"shared": {name: read(v) for name, v in shared.items()}}
        self._run(rule, work, common)

    def _descend_rows(self, group: Group, kind: Kind, rows: Rows, common: Tensors) -> None:
        # Not fused: XLA would compile again for each length of batch.
        rule, variables = self.optimizer.full_step, [group.operands()]
        inputs = [{"g": rows.gradient()}]
        new = kernels.descend(self.optimizer, rule, [kind], rows.gather(variables), inputs, common)
        rows.scatter(variables, new)

    def _run(self, rule: Rule, work: list[tuple[Group, Kind, Tensors]], common: Tensors) -> None:
        """Small variables share one call. A large one has its own, compiled once per shape."""
        small = [item for item in work if item[0].small and item[1].plan is None]
        calls = [[item] for item in work if not (item[0].small and item[1].plan is None)]
        for call in filter(None, [*calls, small]):
            groups, kinds, inputs = zip(*call, strict=True)
            # Matrix rules gain nothing from fusing, and XLA's `eigh` is many times slower.
            fuse, shapes = kinds[0].plan is None, tuple(group.shape for group in groups)
            descend = self._compile(
                kernels.descend, self.optimizer, rule, kinds, variant=shapes, fuse=fuse
            )
            results = descend([group.operands() for group in groups], [*inputs], common)
            for group, result in zip(groups, results, strict=True):
                group.store(result)

    def _constrain(self, positions: Any, active: dict[int, Tensor]) -> None:
        for position in positions:
            variable = self.variables[position]
            if variable.constraint is not None:
                old = read(variable)
                new = ops.cast(variable.constraint(old), backend.dtype_of(old))
                new = ops.where(active[position], new, old) if active else new
                backend.assign(handle(variable), new)

    def _average(self, h: Hyperparameters, due: Tensor) -> None:
        tensors = [
            {"w": handle(weight)} | {name: handle(v) for name, v in extras.items() if name != SUM}
            for weight, extras in zip(self.variables, self.extras, strict=True)
            if averages.AVERAGE in extras
        ]
        momentum = ops.where(ops.equal(h.t, 1), ops.zeros_like(h.t), h.ema_momentum)
        period = h.ema_overwrite_frequency
        overwrite = ops.convert_to_tensor(False) if period is None else due & h.every(period)
        self._compile(averages.advance)(tensors, momentum, due, overwrite)

    def finalize(self, positions: Sequence[int]) -> None:
        """Leave the weights that training has earned in the model."""
        if self.optimizer.keeps_average:
            self.move(self.optimizer.to_average, positions)
            self._constrain(positions, {})
        if self.optimizer.use_ema:
            started = self._common(0.0, {})["updates"] > 0
            for position in positions:
                weight, average = (
                    self.variables[position],
                    self.extras[position].get(averages.AVERAGE),
                )
                if average is not None:
                    backend.assign(handle(weight), ops.where(started, read(average), read(weight)))


def _fill(group: Group, found: Gradients) -> list[Tensor]:
    """The gradient of each variable in a group, in one dtype, with zeros for a missing one."""
    present = {p: found[p] for p in group.positions if p in found}
    if len({g.dtype for g in present.values()}) > 1:
        dtype = backend.working_dtype(group.weights[0])
        present = {p: ops.cast(g, dtype) for p, g in present.items()}
    example = next(iter(present.values()))
    return [present[p] if p in present else ops.zeros_like(example) for p in group.positions]
