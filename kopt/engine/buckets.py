"""Where an optimizer's state lives in memory.

TensorFlow and PyTorch pay a fixed price for each variable that a step touches. So small variables
of one shape that follow an elementwise rule keep their state stacked in shared tensors.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from keras import ops

from ..backend import Tensor, Variable, backend, dtype_of, working_dtype

SMALL = 2**14
STACK_FROM = 3
MASTER = "master"


@dataclass(frozen=True)
class Traits:
    """All that the compiled step of a variable depends on, besides its shape."""

    plan: Hashable = None
    decays: bool = True
    lazy: bool = False
    from_weights: tuple[str, ...] = ()


@dataclass
class Bucket:
    """One variable or a stack of them, with their state."""

    positions: list[int]
    weights: list[Variable]
    traits: Traits
    state: dict[str, Variable] = field(default_factory=dict)
    scalars: set[str] = field(default_factory=set)

    @property
    def stacked(self) -> bool:
        return len(self.weights) > 1

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weights[0].shape)

    def __post_init__(self) -> None:
        # The positions as a tensor, so that equal variables can share one compiled step.
        self.members = self.per_member([ops.convert_to_tensor(p, "int32") for p in self.positions])
        self.device = backend.device_of(self.weights[0])

    @property
    def small(self) -> bool:
        return math.prod(self.shape) <= SMALL

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return backend.stack(tensors) if self.stacked else tensors[0]

    def per_member(self, scalars: Sequence[Tensor]) -> Tensor:
        """One scalar for each variable, shaped to broadcast over the stack."""
        shape = (len(scalars), *[1] * len(self.shape)) if self.stacked else ()
        return ops.reshape(self.join(scalars), shape)

    def operands(self) -> dict[str, Any]:
        """The weights and state, as `backend.in_place` takes them."""
        state = {name: backend.handle(v) for name, v in self.state.items()}
        if self.stacked:
            return {"w": self.join([backend.read(w) for w in self.weights]), "state": state}
        return {"w": backend.handle(self.weights[0]), "state": state}

    def store(self, result: dict[str, Any]) -> None:
        """Write back what `backend.in_place` couldn't: the weights of a stack."""
        if self.stacked:
            for weight, value in zip(self.weights, ops.unstack(result["w"]), strict=True):
                backend.assign(backend.handle(weight), value)


def form_buckets(
    variables: Sequence[Variable], all_traits: dict[int, Traits], can_stack: Callable[[], bool]
) -> list[Bucket]:
    alike = defaultdict(list)
    for position, traits in all_traits.items():
        variable = variables[position]
        alike[
            tuple(variable.shape), dtype_of(variable), backend.device_of(variable), traits
        ].append(position)
    buckets = []
    for (shape, _, _, traits), positions in alike.items():
        worth_it = len(positions) >= STACK_FROM and math.prod(shape) <= SMALL
        together = backend.pays_per_variable and worth_it and traits.plan is None and can_stack()
        for members in [positions] if together else [[p] for p in positions]:
            buckets.append(Bucket(members, [variables[p] for p in members], traits))
    return buckets


def is_narrow(x: Tensor) -> bool:
    return dtype_of(x) != working_dtype(x)


def widen(visible: Tensor, master: Tensor | None) -> Tensor:
    """The float32 value behind 16-bit weights, in which small steps add up.

    The master copy counts only where it still rounds to the visible value. Elsewhere something
    outside the optimizer has set the weight, and that wins.
    """
    if master is None:
        return visible
    current = ops.equal(ops.cast(master, dtype_of(visible)), visible)
    return ops.where(current, master, ops.cast(visible, "float32"))
