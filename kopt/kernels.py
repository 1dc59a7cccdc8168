"""The pure functions that run an optimizer's rule, and get compiled."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from keras import ops

from .backend import Tensor, dtype_of, working_dtype
from .layout import MASTER, Kind, widen
from .rules import Hyperparameters, State, Update
from .settings import Settings

if TYPE_CHECKING:
    from .optimizer import Optimizer

Rule = Callable[[Tensor, Tensor, State, Hyperparameters], Update]
Tensors = dict[str, Any]


def hyperparameters(
    settings: Settings, common: Tensors, dtype: str, kind: Kind | None = None
) -> Hyperparameters:
    """Unpack the tensors that all variables have in common, for one kind of variable."""
    kind = kind or Kind()
    values = ops.unstack(ops.cast(common["numbers"], dtype))
    numbers = {
        name: value if settings.is_on(name) or settings.fields[name].fixed_at == "never" else None
        for name, value in zip(settings.numbers(), values, strict=True)
    }
    if not kind.decays:
        numbers["weight_decay"] = ops.zeros((), dtype)
    count = ops.cast(common["updates"], "int32") + 1
    numbers.update(learning_rate=ops.cast(common["rate"], dtype), t=ops.cast(count, dtype))
    shared = State({name: ops.cast(x, dtype) for name, x in common["shared"].items()})
    return Hyperparameters(numbers, count, kind.plan, kind.decays, shared)


def _arguments(
    optimizer: "Optimizer", kind: Kind, old: Tensors, given: Tensors, common: Tensors
) -> tuple[Tensor, Tensor, State, Hyperparameters]:
    dtype = working_dtype(old["w"])
    h = hyperparameters(optimizer.settings, common, dtype, kind)
    state = State(old["state"])
    w = widen(old["w"], state.pop(MASTER, None))
    for name in kind.from_weights:
        # The weights may have been loaded since `build` read them.
        state[name] = ops.where(ops.equal(h.t, 1), optimizer.init(w, h)[name], state[name])
    return ops.cast(given["g"], dtype) if "g" in given else None, w, state, h


def _gate(kind: Kind, given: Tensors) -> Tensor | None:
    """Where the step counts: not between accumulated batches, nor in a lazy rule's idle rows."""
    active = given.get("active")
    if not kind.lazy:
        return active
    touched = ops.not_equal(given["g"], 0)
    if len(touched.shape) > 1:
        touched = ops.any(touched, axis=list(range(1, len(touched.shape))), keepdims=True)
    return touched if active is None else touched & active


def descend(
    optimizer: "Optimizer",
    rule: Rule,
    kinds: Sequence[Kind],
    operands: list[Tensors],
    inputs: list[Tensors],
    common: Tensors,
) -> list[Tensors]:
    """New weights and state for each group of variables."""
    results = []
    for kind, old, given in zip(kinds, operands, inputs, strict=True):
        g, w, state, h = _arguments(optimizer, kind, old, given, common)
        step, new_state = rule(g, w, state, h)
        if new_state.keys() != state.keys():
            raise ValueError(
                f"The rule returned the state {sorted(new_state)}, but `init` made {sorted(state)}."
            )
        new, before = {**new_state, MASTER: w - step}, {**state, MASTER: w}
        gate = _gate(kind, given)
        for name, x in new.items():
            if gate is not None:
                new[name] = ops.where(gate, x, before[name])
            elif len(x.shape) < len(before[name].shape):
                new[name] = ops.broadcast_to(x, before[name].shape)
        results.append({"w": ops.cast(new[MASTER], dtype_of(old["w"])), "state": new})
    return results


def share(
    optimizer: "Optimizer",
    kinds: Sequence[Kind],
    shared: Tensors,
    operands: list[Tensors],
    inputs: list[Tensors],
    common: Tensors,
) -> Tensors:
    """The new state of all variables together, from sums over every weight."""
    dtype = dtype_of(common["numbers"])
    totals = State()
    for kind, old, given in zip(kinds, operands, inputs, strict=True):
        terms = optimizer.measure(*_arguments(optimizer, kind, old, given, common))
        gate = _gate(kind, given)
        for name, x in terms.items():
            x = x if gate is None else ops.where(gate, x, ops.zeros_like(x))
            totals[name] = totals.get(name, 0.0) + ops.cast(ops.sum(x), dtype)
    new = optimizer.share(totals, hyperparameters(optimizer.settings, common, dtype))
    return {name: ops.where(common["due"], new[name], old) for name, old in shared.items()}
