"""Buckets: the variables that a rule sees as one tensor, with their state.

On TensorFlow and JAX, each variable that a step touches has a fixed overhead. So there, the small
variables of a `packable` rule form a `Pack`. Every other variable is a `Single`.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

import numpy as np
from keras import ops

from ..backend import Rows, Tensor, Tensors, Variable, arithmetic, dtype_of, storage, working_dtype
from ..backend.keras_internals import is_on_mesh
from ..settings.values import Membership

SMALL = 2**14
PACK_FROM = 3
WIDTH = 64
WEIGHTS, MASTER = "_weights", "master"

Gradients: TypeAlias = dict[int, Tensor | Rows]
"""By position in the optimizer's list of variables."""
Flags: TypeAlias = dict[int, Tensor]
"""For each position, whether its step counts. Empty if all do."""


class Given(TypedDict, total=False):
    """What a kernel gets for one bucket, besides its weights and state."""

    g: Tensor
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


class _Bucket:
    """`scalars` names the state that is one number for each variable."""

    shape: tuple[int, ...]
    constants: Given

    def __init__(self, positions: list[int], weights: list[Variable], traits: Traits) -> None:
        self.positions, self.weights, self.traits = positions, weights, traits
        self.device = storage.device_of(weights[0])
        self.state: dict[str, Variable] = {}
        self.scalars: set[str] = set()


class Single(_Bucket):
    """One variable, which is updated in place."""

    def __init__(self, position: int, weight: Variable, traits: Traits) -> None:
        super().__init__([position], [weight], traits)
        self.shape = tuple(weight.shape)
        self.is_small = math.prod(self.shape) <= SMALL
        self.constants = {"members": ops.convert_to_tensor(np.asarray(position), "int32")}

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[0]

    join_scalars = join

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


class Pack(_Bucket):
    """Small variables as one matrix, in which each takes up whole rows."""

    is_small = True

    def __init__(self, positions: list[int], weights: list[Variable], traits: Traits) -> None:
        super().__init__(positions, weights, traits)
        self._shapes = [tuple(w.shape) for w in weights]
        sizes = [math.prod(shape) for shape in self._shapes]
        self._rows = [math.ceil(size / WIDTH) for size in sizes]
        self.shape = (sum(self._rows), WIDTH)
        self.constants = {"members": self._column(positions, "int32")}
        if any(size % WIDTH for size in sizes):
            counts = [np.minimum(size - np.arange(0, size, WIDTH), WIDTH) for size in sizes]
            filled = np.concatenate(counts)[:, None]
            self.constants["filled"] = ops.convert_to_tensor(filled, "int32")

    def _column(self, values: Sequence[Any], dtype: str) -> Tensor:
        return ops.convert_to_tensor(self.join_arrays(values, are_scalars=True), dtype)

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return arithmetic.pack(tensors, WIDTH)

    def join_scalars(self, scalars: Sequence[Tensor]) -> Tensor:
        """From one number for each variable, a column with one for each row."""
        owners = self._column(range(len(scalars)), "int32")
        return arithmetic.gather(arithmetic.stack(scalars), owners)

    def join_arrays(self, arrays: Sequence[Any], are_scalars: bool) -> np.ndarray:
        if are_scalars:
            return np.repeat(arrays, self._rows)[:, None]
        padded = [np.pad(x.ravel(), (0, -x.size % WIDTH)) for x in arrays]
        return np.concatenate(padded).reshape(self.shape)

    def split_array(self, array: np.ndarray, are_scalars: bool) -> list[np.ndarray]:
        shapes = [() if are_scalars else shape for shape in self._shapes]
        parts = zip(np.split(array, np.cumsum(self._rows)[:-1]), shapes, strict=True)
        return [x.ravel()[: math.prod(shape)].reshape(shape) for x, shape in parts]

    def gradient(self, found: Gradients) -> Tensor | None:
        """With zeros for a variable that has none."""
        present = {p: found[p] for p in self.positions if p in found}
        if not present:
            return None
        dtypes = {dtype_of(g) for g in present.values()}
        dtype = dtypes.pop() if len(dtypes) == 1 else working_dtype(self.weights[0])
        pairs = zip(self.positions, self._shapes, strict=True)
        return self.join(
            [ops.cast(present[p], dtype) if p in present else ops.zeros(s, dtype) for p, s in pairs]
        )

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
        values = arithmetic.unpack(result[WEIGHTS], self._shapes)
        for weight, value in zip(self.weights, values, strict=True):
            storage.assign(storage.handle(weight), value)


Bucket: TypeAlias = Single | Pack


def form_buckets(
    variables: Sequence[Variable], all_traits: dict[int, Traits], largest: int, can_pack: bool
) -> list[Bucket]:
    """With `can_pack`, variables of up to `largest` weights that are alike form packs."""
    alike = defaultdict(list)
    for position, traits in all_traits.items():
        w = variables[position]
        fits = traits.plan is None and math.prod(w.shape) <= largest and not is_on_mesh(w)
        alike[fits, traits, dtype_of(w), storage.device_of(w)].append(position)
    buckets: list[Bucket] = []
    for (fits, traits, _, _), positions in alike.items():
        if can_pack and fits and len(positions) >= PACK_FROM:
            buckets.append(Pack(positions, [variables[p] for p in positions], traits))
        else:
            buckets += [Single(p, variables[p], traits) for p in positions]
    return buckets


@dataclass(slots=True)
class Work:
    """One bucket's part in a step."""

    bucket: Bucket
    traits: Traits
    given: Given

    def inputs(self) -> Given:
        return self.given | self.bucket.constants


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
