"""The pure functions that run a rule, and get compiled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NotRequired, TypedDict

from keras import ops

from ..backend import Tensor, Tensors, arithmetic, dtype_of, stepping, working_dtype
from ..rules import Hyperparameters, Rule, State, Step
from ..rules.matrices import choose
from ..settings.values import Settings
from . import rounding
from .buckets import MASTER, WEIGHTS, Given, Traits, holds_weight, widen, without_padding

_PLAIN = Traits()


class Common(TypedDict):
    """What a kernel gets that is the same for all buckets."""

    numbers: Tensor  # `Settings.vector`.
    updates: Tensor  # How many came before this one.
    due: Tensor  # Whether this call makes an update, and doesn't just accumulate or skip.
    rate: Tensor
    shared: Tensors
    missed: Tensor  # This and the next have an entry for each variable.
    depth: NotRequired[Tensor]


@dataclass(frozen=True)
class Kernels:
    """In each, `old` holds a bucket's weights and state."""

    rule: Rule
    settings: Settings

    def hyperparameters(
        self, common: Common, dtype: str, traits: Traits = _PLAIN, given: Given | None = None
    ) -> Hyperparameters:
        settings, given = self.settings.within(traits.groups), given or Given()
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
        h = Hyperparameters(numbers, count, traits.plan, traits.decays, shared)
        if dtype == "float32":
            h.precision = settings.precision
        return h

    def _arguments(
        self, traits: Traits, old: Tensors, given: Given, common: Common
    ) -> tuple[Tensor, Tensor, State, Hyperparameters]:
        dtype = working_dtype(old[WEIGHTS])
        h = self.hyperparameters(common, dtype, traits, given)
        state = State(old)
        w = widen(state.pop(WEIGHTS), state.pop(MASTER, None))
        for name in traits.rounded:
            scale = state.pop(name + rounding.SCALE, None)
            state[name] = rounding.decode(state[name], scale, name in self.rule.squared_state)
        for name in traits.from_weights:
            # The weights may have been loaded since `build` read them.
            state[name] = choose(ops.equal(h.t, 1), self.rule.init(w, h)[name], state[name])
        g = ops.cast(given["g"], dtype) if "g" in given else None
        if limit := self._limit_for(g):
            g = arithmetic.saturate(g, limit)
        return g, w, state, h

    def _limit_for(self, g: Tensor | None) -> float | None:
        return self.rule.largest_gradient if g is not None and dtype_of(g) == "float32" else None

    def descend(
        self, step_of: Step, traits: Traits, old: Tensors, given: Given, common: Common
    ) -> Tensors:
        """A bucket's new weights and state."""
        new = self._descend(step_of, traits, old, given, common)
        if not (traits.rounded and traits.plan is None and "g" in given and stepping.is_in_xla()):
            return new
        # XLA would copy the old state, since both results read it. So one pass makes the weights,
        # and a later one the state. XLA drops the half of each pass that isn't used.
        done = {name: new[name] for name in (WEIGHTS, MASTER) if name in old}
        state = {name: x for name, x in old.items() if name not in done}
        done, g, state = arithmetic.in_order(done, given["g"], state)
        return self._descend(step_of, traits, old | state, given | {"g": g}, common) | done

    def _descend(
        self, step_of: Step, traits: Traits, old: Tensors, given: Given, common: Common
    ) -> Tensors:
        g, w, state, h = self._arguments(traits, old, given, common)
        step, new = step_of(g, w, State(state), h)
        if self._limit_for(g):
            step = arithmetic.unless_infinite(step, given["g"])
        if new.keys() != state.keys():
            raise ValueError(
                f"The rule returned the state {sorted(new)}, but `init` made {sorted(state)}."
            )
        after, before = {**new, MASTER: w - step}, {**state, MASTER: w}
        # The rounding follows one count, though a stack's variables have one each.
        count = ops.cast(common["updates"], "int32") + 1
        for name in traits.rounded:
            stored = {key: old[key] for key in (name, name + rounding.SCALE) if key in old}
            before |= stored
            if new[name] is not state[name]:
                how = dtype_of(old[name]), count, traits.is_stack, name in self.rule.squared_state
                stored = rounding.encode(name, new[name], *how)
            after |= stored
        gate = _gate(traits, given)
        for name, x in after.items():
            if gate is not None:
                after[name] = choose(gate, x, before[name])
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
        inputs: list[Given],
        common: Common,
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
        inputs: list[Given],
        common: Common,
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
                x = x if gate is None else choose(gate, x, ops.zeros_like(x))
                totals[name] = totals.get(name, 0.0) + ops.cast(ops.sum(x), dtype)
        new = self.rule.share(totals, self.hyperparameters(common, dtype))
        return {name: ops.where(common["due"], new[name], old) for name, old in shared.items()}


def look_up(given: Given, common: Common) -> Given:
    """Add the bucket's own entries of `missed` and `depth`."""
    given = given | {"missed": arithmetic.gather(common["missed"], given["members"])}
    if "depth" in common:
        given["depth"] = arithmetic.gather(common["depth"], given["members"])
    return given


def _gate(traits: Traits, given: Given) -> Tensor | None:
    """Where the step counts: only where it is `active`, and for a lazy rule only in used rows."""
    active = given.get("active")
    if not traits.lazy:
        return active
    touched = ops.not_equal(given["g"], 0)
    if len(touched.shape) > 1:
        touched = ops.any(touched, axis=list(range(1, len(touched.shape))), keepdims=True)
    return touched if active is None else touched & active
