"""The pure functions that run a rule, and get compiled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from ..backend import Tensor, backend, dtype_of, working_dtype
from ..rules import Hyperparameters, Rule, State, Step
from ..settings import Settings
from . import rounding
from .buckets import MASTER, WEIGHTS, Traits, holds_weight, widen, without_padding

Tensors = dict[str, Any]
_PLAIN = Traits()


@dataclass(frozen=True)
class Kernels:
    """`common` holds the tensors that all variables have in common, such as the step count.

    `given` holds those of one bucket: its gradient `g`, where it is `active`, how many updates it
    has `missed`, its `depth`, and how far each row of a pack is `filled`.
    """

    rule: Rule
    settings: Settings

    def hyperparameters(
        self, common: Tensors, dtype: str, traits: Traits = _PLAIN, given: Tensors | None = None
    ) -> Hyperparameters:
        settings, given = self.settings.within(traits.groups), given or {}
        values = ops.unstack(ops.cast(common["numbers"], dtype))
        values = values[self.settings.start_in_vector(traits.groups) :]
        numbers = {
            name: value if settings.is_read(name) else None
            for name, value in zip(settings.numbers(), values, strict=False)
        }
        if not traits.decays:
            numbers["weight_decay"] = ops.zeros((), dtype)
        count = ops.cast(common["updates"], "int32") + 1
        if "missed" in given:
            count = ops.maximum(count - ops.cast(given["missed"], "int32"), 1)
        rate, scale = ops.cast(common["rate"], dtype), numbers.get("rate_scale")
        if numbers["layer_decay"] is not None and "depth" in given:
            factor = ops.power(numbers["layer_decay"], ops.cast(given["depth"], dtype))
            scale = factor if scale is None else scale * factor
        numbers["learning_rate"] = rate if scale is None else rate * scale
        numbers.update(rate_scale=1.0 if scale is None else scale, t=ops.cast(count, dtype))
        shared = State({name: ops.cast(x, dtype) for name, x in common["shared"].items()})
        return Hyperparameters(numbers, count, traits.plan, traits.decays, shared)

    def _arguments(
        self, traits: Traits, old: Tensors, given: Tensors, common: Tensors
    ) -> tuple[Tensor, Tensor, State, Hyperparameters]:
        dtype = working_dtype(old[WEIGHTS])
        h = self.hyperparameters(common, dtype, traits, given)
        state = State(old)
        w = widen(state.pop(WEIGHTS), state.pop(MASTER, None))
        for name in traits.rounded:
            state[name] = rounding.decode(state[name], state.pop(name + rounding.SCALE, None))
        for name in traits.from_weights:
            # The weights may have been loaded since `build` read them.
            state[name] = ops.where(ops.equal(h.t, 1), self.rule.init(w, h)[name], state[name])
        return ops.cast(given["g"], dtype) if "g" in given else None, w, state, h

    def takes_packs(self, common: Tensors) -> bool:
        """Each row of a pack has its own `h.t` and rate, which an `ops.cond` can't take."""

        def step(w: Tensor, column: Tensor, common: Tensors) -> None:
            state = self.rule.init(w, self.hyperparameters(common, "float32"))
            h = self.hyperparameters(common, "float32", given={"missed": column, "depth": column})
            self.rule.step(w, w, state, h)

        w, column = (ops.convert_to_tensor(np.ones((3, n), "float32")) for n in (2, 1))
        try:
            backend.rehearse(step, w, column, common)
        except Exception:
            return False
        return True

    def descend(
        self, step_of: Step, traits: Traits, old: Tensors, given: Tensors, common: Tensors
    ) -> Tensors:
        """A bucket's new weights and state."""
        new = self._descend(step_of, traits, old, given, common)
        if not (traits.rounded and traits.plan is None and "g" in given and backend.is_in_xla()):
            return new
        # The step is made from the old state, and XLA would copy all of that unless it must finish
        # the weights before it begins the state. What either pass doesn't need is never computed.
        done = {name: new[name] for name in (WEIGHTS, MASTER) if name in old}
        state = {name: x for name, x in old.items() if name not in done}
        done, g, state = backend.in_order(done, given["g"], state)
        return self._descend(step_of, traits, old | state, given | {"g": g}, common) | done

    def _descend(
        self, step_of: Step, traits: Traits, old: Tensors, given: Tensors, common: Tensors
    ) -> Tensors:
        g, w, state, h = self._arguments(traits, old, given, common)
        step, new = step_of(g, w, State(state), h)
        if new.keys() != state.keys():
            raise ValueError(
                f"The rule returned the state {sorted(new)}, but `init` made {sorted(state)}."
            )
        after, before = {**new, MASTER: w - step}, {**state, MASTER: w}
        for name in traits.rounded:
            stored = {key: old[key] for key in (name, name + rounding.SCALE) if key in old}
            before |= stored
            is_same = new[name] is state[name]
            dtype = dtype_of(old[name])
            after |= stored if is_same else rounding.encode(name, new[name], dtype, h._count)
        gate = _gate(traits, given)
        for name, x in after.items():
            if gate is not None:
                after[name] = ops.where(gate, x, before[name])
            elif len(x.shape) < len(before[name].shape):
                after[name] = ops.broadcast_to(x, before[name].shape)
        after |= without_padding({name: after[name] for name in new}, given.get("filled"))
        after[WEIGHTS] = ops.cast(after[MASTER], dtype_of(old[WEIGHTS]))
        return {name: after[name] for name in old}

    def descend_all(
        self,
        step_of: Step,
        all_traits: Sequence[Traits],
        operands: list[Tensors],
        inputs: list[Tensors],
        common: Tensors,
    ) -> list[Tensors]:
        return [
            self.descend(step_of, traits, old, look_up(given, common), common)
            for traits, old, given in zip(all_traits, operands, inputs, strict=True)
        ]

    def share(
        self,
        all_traits: Sequence[Traits],
        shared: Tensors,
        operands: list[Tensors],
        inputs: list[Tensors],
        common: Tensors,
    ) -> Tensors:
        """The new state of all variables together, from sums over every weight."""
        dtype = dtype_of(common["numbers"])
        totals = State()
        for traits, old, given in zip(all_traits, operands, inputs, strict=True):
            terms = self.rule.measure(*self._arguments(traits, old, look_up(given, common), common))
            gate = _gate(traits, given)
            if "filled" in given:
                gate = holds_weight(given["filled"]) & (True if gate is None else gate)
            for name, x in terms.items():
                x = x if gate is None else ops.where(gate, x, ops.zeros_like(x))
                totals[name] = totals.get(name, 0.0) + ops.cast(ops.sum(x), dtype)
        new = self.rule.share(totals, self.hyperparameters(common, dtype))
        return {name: ops.where(common["due"], new[name], old) for name, old in shared.items()}


def look_up(given: Tensors, common: Tensors) -> Tensors:
    """With the entries for its `members` from the vectors that have one for each variable."""
    names = [name for name in ("missed", "depth") if name in common]
    return given | {name: backend.gather(common[name], given["members"]) for name in names}


def _gate(traits: Traits, given: Tensors) -> Tensor | None:
    """Where the step counts: not between accumulated batches, nor in a lazy rule's idle rows."""
    active = given.get("active")
    if not traits.lazy:
        return active
    touched = ops.not_equal(given["g"], 0)
    if len(touched.shape) > 1:
        touched = ops.any(touched, axis=list(range(1, len(touched.shape))), keepdims=True)
    return touched if active is None else touched & active
