"""The pure functions that run a rule, and get compiled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import ops

from ..backend import Tensor, backend, dtype_of, working_dtype
from ..rules import Hyperparameters, Rule, State, Step
from ..settings import Settings
from .buckets import MASTER, Traits, widen

Tensors = dict[str, Any]
_PLAIN = Traits()


@dataclass(frozen=True)
class Kernels:
    """`common` holds the tensors that all variables have in common, such as the step count."""

    rule: Rule
    settings: Settings

    def hyperparameters(
        self, common: Tensors, dtype: str, traits: Traits = _PLAIN, missed: Tensor = None
    ) -> Hyperparameters:
        values = ops.unstack(ops.cast(common["numbers"], dtype))
        numbers = {
            name: value if self.settings.is_read(name) else None
            for name, value in zip(self.settings.numbers(), values, strict=True)
        }
        if not traits.decays:
            numbers["weight_decay"] = ops.zeros((), dtype)
        count = ops.cast(common["updates"], "int32") + 1
        if missed is not None:
            count = ops.maximum(count - ops.cast(missed, "int32"), 1)
        numbers.update(learning_rate=ops.cast(common["rate"], dtype), t=ops.cast(count, dtype))
        shared = State({name: ops.cast(x, dtype) for name, x in common["shared"].items()})
        return Hyperparameters(numbers, count, traits.plan, traits.decays, shared)

    def _arguments(
        self, traits: Traits, old: Tensors, given: Tensors, common: Tensors
    ) -> tuple[Tensor, Tensor, State, Hyperparameters]:
        dtype = working_dtype(old["w"])
        h = self.hyperparameters(
            common, dtype, traits, backend.gather(common["missed"], given["members"])
        )
        state = State(old["state"])
        w = widen(old["w"], state.pop(MASTER, None))
        for name in traits.from_weights:
            # The weights may have been loaded since `build` read them.
            state[name] = ops.where(ops.equal(h.t, 1), self.rule.init(w, h)[name], state[name])
        return ops.cast(given["g"], dtype) if "g" in given else None, w, state, h

    def takes_stacks(self, common: Tensors) -> bool:
        """Each variable of a stack has its own `h.t`, which an `ops.cond` can't take."""
        w, dtype = ops.ones((3, 2), "float32"), "float32"
        state = self.rule.init(w, self.hyperparameters(common, dtype))
        try:
            self.rule.step(
                w, w, state, self.hyperparameters(common, dtype, missed=ops.zeros((3, 1)))
            )
        except Exception:
            return False
        return True

    def descend(
        self,
        step_of: Step,
        all_traits: Sequence[Traits],
        operands: list[Tensors],
        inputs: list[Tensors],
        common: Tensors,
    ) -> list[Tensors]:
        """New weights and state for each bucket."""
        results = []
        for traits, old, given in zip(all_traits, operands, inputs, strict=True):
            g, w, state, h = self._arguments(traits, old, given, common)
            step, new = step_of(g, w, state, h)
            if new.keys() != state.keys():
                raise ValueError(
                    f"The rule returned the state {sorted(new)}, but `init` made {sorted(state)}."
                )
            after, before = {**new, MASTER: w - step}, {**state, MASTER: w}
            gate = _gate(traits, given)
            for name, x in after.items():
                if gate is not None:
                    after[name] = ops.where(gate, x, before[name])
                elif len(x.shape) < len(before[name].shape):
                    after[name] = ops.broadcast_to(x, before[name].shape)
            results.append({"w": ops.cast(after[MASTER], dtype_of(old["w"])), "state": after})
        return results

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
            terms = self.rule.measure(*self._arguments(traits, old, given, common))
            gate = _gate(traits, given)
            for name, x in terms.items():
                x = x if gate is None else ops.where(gate, x, ops.zeros_like(x))
                totals[name] = totals.get(name, 0.0) + ops.cast(ops.sum(x), dtype)
        new = self.rule.share(totals, self.hyperparameters(common, dtype))
        return {name: ops.where(common["due"], new[name], old) for name, old in shared.items()}


def _gate(traits: Traits, given: Tensors) -> Tensor | None:
    """Where the step counts: not between accumulated batches, nor in a lazy rule's idle rows."""
    active = given.get("active")
    if not traits.lazy:
        return active
    touched = ops.not_equal(given["g"], 0)
    if len(touched.shape) > 1:
        touched = ops.any(touched, axis=list(range(1, len(touched.shape))), keepdims=True)
    return touched if active is None else touched & active
