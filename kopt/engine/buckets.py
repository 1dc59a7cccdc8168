"""Buckets: the variables that a rule sees as one tensor, with their state.

On TensorFlow and JAX, each variable that a step touches has a fixed overhead. So there, the small
variables of a `packable` rule form a `Pack`. On every backend, a `stackable` rule's matrices of
one shape form a `Stack`, whose products are batched. Any other variable is a `Single`.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypedDict

import numpy as np
from keras import ops

from ..backend import (
    Rows,
    Shape,
    Tensor,
    Tensors,
    Variable,
    arithmetic,
    dtype_of,
    sharding,
    storage,
    working_dtype,
)
from ..backend.base import layout_of
from ..settings.values import Membership

SMALL = 2**14
WIDTH = 64
WEIGHTS, MASTER = "_weights", "master"

Gradients: TypeAlias = dict[int, Tensor | Rows]
"""By position in the optimizer's list of variables."""
Flags: TypeAlias = dict[int, Tensor]
"""For each position, whether its step counts. Empty if all do."""


class Given(TypedDict, total=False):
    """What a kernel gets for one bucket, besides its weights and state."""

    g: Tensor  # Until `inputs` joins them, a list with each member's.
    active: Tensor  # Where the step counts. Absent if it does everywhere.
    members: Tensor  # Each row's position. As a tensor, it lets equal buckets share compiled code.
    filled: Tensor  # How many weights each row of a pack holds before its padding.
    missed: Tensor  # The updates in which it had no gradient.
    depth: Tensor


@dataclass(frozen=True)
class Traits:
    """All that the compiled step of a variable depends on, besides its shape.

    Attributes:
        from_weights: The state that starts as a function of the weights.
        rounded: The state that is stored in `state_dtype`.
    """

    plan: Hashable = None
    decays: bool = True
    lazy: bool = False
    groups: Membership = ()
    from_weights: tuple[str, ...] = ()
    rounded: tuple[str, ...] = ()
    is_stack: bool = False


class _Bucket:
    """`scalars` names the state that is one number for each variable."""

    shape: tuple[int, ...]
    constants: Given
    division: Any = None
    """The layout by which devices divide its work, if they do."""

    def __init__(self, positions: list[int], weights: list[Variable], traits: Traits) -> None:
        self.positions, self.weights, self.traits = positions, weights, traits
        self.device = storage.device_of(weights[0])
        self.state: dict[str, Variable] = {}
        self.scalars: set[str] = set()

    def layout(self, shape: Shape) -> Any:
        """On a mesh, state that has the shape of its weight is sharded like that."""
        return layout_of(self.weights[0]) if shape == self.shape else None

    def inputs(self, given: Given) -> Given:
        return given | self.constants

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def split(self, joined: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def project(self, joined: Tensor) -> Tensor:
        """Apply each variable's constraint to its part."""
        pairs = zip(self.weights, self.split(joined), strict=True)
        return self.join(
            [ops.cast(w.constraint(x), dtype_of(x)) if w.constraint else x for w, x in pairs]
        )


class Single(_Bucket):
    """One variable, which is updated in place."""

    def __init__(self, positions: list[int], weights: list[Variable], traits: Traits) -> None:
        super().__init__(positions, weights, traits)
        self.shape = tuple(weights[0].shape)
        self.is_small = math.prod(self.shape) <= SMALL
        self.constants = {"members": ops.convert_to_tensor(np.asarray(positions[0]), "int32")}

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[0]

    join_scalars = join

    def split(self, joined: Tensor) -> Sequence[Tensor]:
        return [joined]

    def join_arrays(self, arrays: Sequence[Any], are_scalars: bool) -> np.ndarray:
        return np.asarray(arrays[0])

    def split_array(self, array: np.ndarray, are_scalars: bool) -> list[np.ndarray]:
        return [array]

    def gradient(self, found: Gradients) -> Tensor | Rows | None:
        return found.get(self.positions[0])

    def gate(self, present: Collection[int], active: Flags) -> Given:
        return {"active": active[self.positions[0]]} if active else {}

    def operands(self) -> Tensors:
        """The weights and state, as `stepping.in_place` takes them."""
        state = {name: storage.handle(v) for name, v in self.state.items()}
        return state | {WEIGHTS: storage.handle(self.weights[0])}

    def store(self, result: Tensors) -> None:
        """`stepping.in_place` has assigned everything."""


class _Joined(_Bucket):
    """Several variables as one tensor, in which `owners` says whose each row is.

    The state stays joined. The weights and gradients are joined at each step.
    """

    def _assign_rows(self, owners: np.ndarray, row: Shape) -> None:
        self.owners, self.shape = owners, (len(owners), *row)
        self._shapes = [tuple(w.shape) for w in self.weights]
        self.constants = {"members": self._column(self.positions, "int32")}

    def _per_row(self, values: Sequence[Any]) -> np.ndarray:
        return np.asarray(values)[self.owners].reshape(-1, *[1] * (len(self.shape) - 1))

    def _column(self, values: Sequence[Any], dtype: str) -> Tensor:
        return ops.convert_to_tensor(self._per_row(values), dtype)

    def join_scalars(self, scalars: Sequence[Tensor]) -> Tensor:
        """From one number for each variable, a column with one for each row."""
        owners = self._column(range(len(scalars)), "int32")
        return arithmetic.gather(arithmetic.stack(scalars), owners)

    def gradient(self, found: Gradients) -> list[Tensor] | None:
        """With zeros for a variable that has none."""
        present: dict[int, Tensor] = {p: found[p] for p in self.positions if p in found}
        if not present:
            return None
        if len(present) == len(self.positions) and len({g.dtype for g in present.values()}) == 1:
            return list(present.values())
        dtype, pairs = (
            working_dtype(self.weights[0]),
            zip(self.positions, self._shapes, strict=True),
        )
        return [
            ops.cast(present[p], dtype) if p in present else ops.zeros(s, dtype) for p, s in pairs
        ]

    def inputs(self, given: Given) -> Given:
        """Gradients are joined only now, so that one bucket's copy is alive at a time."""
        given = given | self.constants
        return given | {"g": self.join(given["g"])} if "g" in given else given

    def gate(self, present: Collection[int], active: Flags) -> Given:
        """Which rows take this step, unless all do."""
        if active:
            no = ops.convert_to_tensor(False)
            flags = [active.get(p, no) for p in self.positions]
            is_one = all(flag is flags[0] for flag in flags)
            return {"active": flags[0] if is_one else self.join_scalars(flags)}
        flags = [p in present for p in self.positions]
        return {} if all(flags) else {"active": self._column(flags, "bool")}

    def operands(self) -> Tensors:
        state = {name: storage.handle(v) for name, v in self.state.items()}
        return state | {WEIGHTS: self.join([storage.read(w) for w in self.weights])}

    def store(self, result: Tensors) -> None:
        """Write back the weights, since the kernel worked on a copy."""
        storage.assign_all(self.weights, self.split(result[WEIGHTS]))


class Pack(_Joined):
    """Small variables as one matrix, in which each takes up whole rows."""

    is_small = True

    def __init__(self, positions: list[int], weights: list[Variable], traits: Traits) -> None:
        super().__init__(positions, weights, traits)
        sizes = [math.prod(w.shape) for w in weights]
        self._rows = [math.ceil(size / WIDTH) for size in sizes]
        self._assign_rows(np.repeat(range(len(weights)), self._rows), (WIDTH,))
        if any(size % WIDTH for size in sizes):
            counts = [np.minimum(size - np.arange(0, size, WIDTH), WIDTH) for size in sizes]
            filled = np.concatenate(counts)[:, None]
            self.constants["filled"] = ops.convert_to_tensor(filled, "int32")

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return arithmetic.pack(tensors, WIDTH)

    def split(self, joined: Tensor) -> Sequence[Tensor]:
        return arithmetic.unpack(joined, self._shapes)

    def join_arrays(self, arrays: Sequence[Any], are_scalars: bool) -> np.ndarray:
        if are_scalars:
            return self._per_row(arrays)
        padded = [np.pad(x.ravel(), (0, -x.size % WIDTH)) for x in arrays]
        return np.concatenate(padded).reshape(self.shape)

    def split_array(self, array: np.ndarray, are_scalars: bool) -> list[np.ndarray]:
        shapes = [() if are_scalars else shape for shape in self._shapes]
        parts = zip(np.split(array, np.cumsum(self._rows)[:-1]), shapes, strict=True)
        return [x.ravel()[: math.prod(shape)].reshape(shape) for x, shape in parts]


class Stack(_Joined):
    """Matrices of one shape along a new first axis.

    Devices that would all step the same matrices divide them instead. The last one is repeated
    until each device has as many.

    Attributes:
        waits_for: The weights that a step updates before it starts on this stack. A compiler would
            otherwise start on all stacks at once, and need memory for all.
    """

    is_small = False

    def __init__(self, positions: list[int], weights: list[Variable], traits: Traits) -> None:
        super().__init__(positions, weights, replace(traits, is_stack=True))
        count, devices = len(weights), sharding.divisions(weights[0])
        self._assign_rows(np.minimum(range(count + -count % devices), count - 1), weights[0].shape)
        self.waits_for: list[Variable] = []
        self.division = self.layout(self.shape) if devices > 1 else None

    @property
    def size(self) -> int:
        """The most numbers in one of its tensors."""
        return max(math.prod(x.shape) for x in (self, *self.state.values()))

    def layout(self, shape: Shape) -> Any:
        return sharding.stack_layout(self.weights[0], shape)

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        if self.waits_for:
            tensors = arithmetic.after([*map(storage.read, self.waits_for)], list(tensors))
        return arithmetic.stack([tensors[owner] for owner in self.owners])

    def split(self, joined: Tensor) -> Sequence[Tensor]:
        return arithmetic.unstack(sharding.collect(joined, self.weights[0]))[: len(self.weights)]

    def join_arrays(self, arrays: Sequence[Any], are_scalars: bool) -> np.ndarray:
        return self._per_row(arrays) if are_scalars else np.stack([arrays[i] for i in self.owners])

    def split_array(self, array: np.ndarray, are_scalars: bool) -> list[np.ndarray]:
        return [x.reshape(()) if are_scalars else x for x in array[: len(self.weights)]]


Bucket: TypeAlias = Single | Pack | Stack


@dataclass(slots=True)
class Work:
    """One bucket's part in a step."""

    bucket: Bucket
    traits: Traits
    given: Given

    def inputs(self) -> Given:
        return self.bucket.inputs(self.given)


def holds_weight(filled: Tensor) -> Tensor:
    """For each number of a pack, whether it stands for a weight and not for padding."""
    return ops.arange(WIDTH, dtype="int32") < filled


def without_padding(state: Tensors, filled: Tensor | None) -> Tensors:
    """Zero a pack's padding. That isn't saved, and a loaded pack must equal the original."""
    if filled is None:
        return state
    mask = holds_weight(filled)
    return {
        name: ops.where(mask, x, ops.zeros_like(x)) if x.shape == mask.shape else x
        for name, x in state.items()
    }


def is_narrow(x: Tensor) -> bool:
    return dtype_of(x) != working_dtype(x)


def widen(visible: Tensor, master: Tensor | None) -> Tensor:
    """The float32 value behind 16-bit weights, in which small steps add up.

    The master copy is used only where it still rounds to the visible value. Elsewhere, something
    outside the optimizer has set the weight, so that value is used.
    """
    if master is None:
        return visible
    current = ops.equal(ops.cast(master, dtype_of(visible)), visible)
    return ops.where(current, master, ops.cast(visible, "float32"))
