"""Where an optimizer's state lives in memory.

TensorFlow and JAX pay a fixed price for each variable that a step touches. So there, small
variables that follow an elementwise rule are packed: they keep their state in shared tensors, in
which each takes up whole rows.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from keras import ops

from ..backend import Tensor, Variable, backend, dtype_of, working_dtype
from ..backend.keras_internals import is_on_mesh
from ..settings import Membership

SMALL = 2**14
PACK_FROM = 3
WIDTH = 64
WEIGHTS, MASTER = "_weights", "master"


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


@dataclass
class Bucket:
    """One variable or a pack of them, with their state.

    Attributes:
        scalars: The state that is one number for each variable.
        members: The position of the variable, or of each row's. As a tensor, it lets equal
            variables share one compiled step.
        filled: How many weights each row holds before its padding, or None if there is no padding.
    """

    positions: list[int]
    weights: list[Variable]
    traits: Traits
    state: dict[str, Variable] = field(default_factory=dict)
    scalars: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.packed, self.device = len(self.weights) > 1, backend.device_of(self.weights[0])
        self.shapes = [tuple(w.shape) for w in self.weights]
        self._sizes = [math.prod(shape) for shape in self.shapes]
        self._rows = [math.ceil(size / WIDTH) for size in self._sizes]
        self.shape = (sum(self._rows), WIDTH) if self.packed else self.shapes[0]
        self.small = self.packed or self._sizes[0] <= SMALL
        self.members = self.constant(self.positions, "int32")
        self.filled: Tensor | None = None
        if self.packed and any(size % WIDTH for size in self._sizes):
            counts = [np.minimum(size - np.arange(0, size, WIDTH), WIDTH) for size in self._sizes]
            self.filled = ops.convert_to_tensor(np.concatenate(counts)[:, None], "int32")

    def constant(self, values: Sequence[Any], dtype: str) -> Tensor:
        """One number for each variable, shaped to broadcast over the bucket."""
        return ops.convert_to_tensor(self.join_arrays(values, are_scalars=True), dtype)

    def per_member(self, scalars: Sequence[Tensor]) -> Tensor:
        """The same from tensors."""
        if not self.packed:
            return scalars[0]
        return backend.gather(backend.stack(scalars), self.constant(range(len(scalars)), "int32"))

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return backend.pack(tensors, WIDTH) if self.packed else tensors[0]

    def join_arrays(self, arrays: Sequence[Any], are_scalars: bool) -> np.ndarray:
        if not self.packed:
            return np.asarray(arrays[0])
        if are_scalars:
            return np.repeat(arrays, self._rows)[:, None]
        padded = [np.pad(x.ravel(), (0, -x.size % WIDTH)) for x in arrays]
        return np.concatenate(padded).reshape(self.shape)

    def split_array(self, array: np.ndarray, are_scalars: bool) -> list[np.ndarray]:
        if not self.packed:
            return [array]
        parts = zip(np.split(array, np.cumsum(self._rows)[:-1]), self.shapes, strict=True)
        shapes = [(x, () if are_scalars else shape) for x, shape in parts]
        return [x.ravel()[: math.prod(shape)].reshape(shape) for x, shape in shapes]

    def operands(self) -> dict[str, Any]:
        """The weights and state, as `backend.in_place` takes them."""
        state = {name: backend.handle(v) for name, v in self.state.items()}
        if self.packed:
            return state | {WEIGHTS: self.join([backend.read(w) for w in self.weights])}
        return state | {WEIGHTS: backend.handle(self.weights[0])}

    def store(self, result: dict[str, Any]) -> None:
        """Write back what `backend.in_place` couldn't: the weights of a pack."""
        if self.packed:
            values = backend.unpack(result[WEIGHTS], self.shapes)
            for weight, value in zip(self.weights, values, strict=True):
                backend.assign(backend.handle(weight), value)


def form_buckets(
    variables: Sequence[Variable],
    all_traits: dict[int, Traits],
    largest_packed: int,
    can_pack: Callable[[], bool],
) -> list[Bucket]:
    alike = defaultdict(list)
    for position, traits in all_traits.items():
        w = variables[position]
        fits = traits.plan is None and math.prod(w.shape) <= largest_packed and not is_on_mesh(w)
        alike[fits, traits, dtype_of(w), backend.device_of(w)].append(position)
    buckets = []
    for (fits, traits, _, _), positions in alike.items():
        together = backend.packs and fits and len(positions) >= PACK_FROM and can_pack()
        for members in [positions] if together else [[p] for p in positions]:
            buckets.append(Bucket(members, [variables[p] for p in members], traits))
    return buckets


@dataclass(slots=True)
class Work:
    """A bucket's step. It is `given` a gradient `g`, and `active` where the step may not count."""

    bucket: Bucket
    traits: Traits
    given: dict[str, Tensor]

    def inputs(self) -> dict[str, Tensor]:
        """What it is given, with the bucket's own tensors."""
        inputs = self.given | {"members": self.bucket.members}
        return inputs if self.bucket.filled is None else inputs | {"filled": self.bucket.filled}


def holds_weight(filled: Tensor) -> Tensor:
    """For each number of a pack, whether it stands for a weight and not for padding."""
    return ops.arange(WIDTH, dtype="int32") < filled


def without_padding(state: dict[str, Tensor], filled: Tensor | None) -> dict[str, Tensor]:
    """With zeros in a pack's padding, which isn't saved, so that loading gives the same tensors."""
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

    The master copy counts only where it still rounds to the visible value. Elsewhere something
    outside the optimizer has set the weight, and that wins.
    """
    if master is None:
        return visible
    current = ops.equal(ops.cast(master, dtype_of(visible)), visible)
    return ops.where(current, master, ops.cast(visible, "float32"))
