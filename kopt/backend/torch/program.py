"""A recorded kernel: a list of instructions over numbered slots.

A slot holds a NumPy scalar, a constant, or a list with one tensor for each variable of a batch.
"""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

_FEW = 8


@dataclass(frozen=True)
class Instruction:
    """`slots[result] = function(*slots[arguments])`.

    Attributes:
        in_place: A function that leaves the same result in its first argument, if one can.
        is_view: Whether the result may share memory with an argument.
    """

    function: Callable[..., Any]
    arguments: tuple[int, ...]
    result: int
    in_place: Callable[..., Any] | None = None
    is_view: bool = False
    is_pointwise: bool = True
    frees: tuple[int, ...] = ()


def foreach(name: str, keyword: str = "") -> Callable[..., Any]:
    """PyTorch's operation on lists of tensors. Its last argument may have to go by keyword."""
    function = getattr(torch, f"_foreach_{name}")
    with_tensor: Any = {"mul": {}, "add": {"alpha": 1}}.get(name.rstrip("_"))

    def run(first: list[torch.Tensor], *others: Any) -> Any:
        if keyword:
            return function(first, *others[:-1], **{keyword: others[-1]}) or first
        if with_tensor is not None and isinstance(others[0], float) and first[0].is_cpu:
            # PyTorch would make a tensor of the number again for each in the list.
            number = torch.scalar_tensor(others[0], dtype=first[0].dtype)
            return function(first, number, **with_tensor) or first
        return function(first, *others) or first

    return run


def clamped(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Clamp to ±1, in the fewest passes on a CPU and the fewest calls on a GPU."""
    if tensors[0].is_cpu:
        return [x.clamp(-1, 1) for x in tensors]
    return list(torch._foreach_clamp_max(torch._foreach_clamp_min(tensors, -1), 1))


def clipped(x: torch.Tensor, limit: float) -> torch.Tensor:
    """An infinity becomes NaN. That compiles to faster code than a test for it does."""
    return x.clamp(-limit, limit) + (x - x)


saturate = torch.library.custom_op("kopt::saturate", clipped, mutates_args=())
"""One operation, which a recording replaces by `saturated`."""


def saturated(tensors: list[torch.Tensor], limit: float) -> list[torch.Tensor]:
    """They are nearly always within the limit, which takes one reading of them to see."""
    if not tensors[0].is_cpu:
        vectors = [torch.stack(torch._foreach_norm(tensors))]
    elif len(tensors) > _FEW:
        vectors = [torch._utils._flatten_dense_tensors(tensors)]
    else:
        vectors = [x.ravel() for x in tensors]
    is_within = all(x.dot(x).item() < limit**2 for x in vectors)
    return tensors if is_within else [clipped(x, limit) for x in tensors]


COUNT = 0
"""The slot that holds the number of variables in the piece."""
ADD, MUL, DIV = foreach("add", "alpha"), foreach("mul"), foreach("div")


@dataclass
class Program:
    """It is valid for the scalars that pass its guards. Others need a new recording.

    Attributes:
        on_scalars: The instructions that run once for a batch.
        on_tensors: Those that run for each piece of it.
        guards: The slots of the tests that the recording branched on, and their results.
    """

    slots: list[Any] = field(default_factory=lambda: [None])
    scalar_inputs: list[int] = field(default_factory=list)
    tensor_inputs: dict[str, int] = field(default_factory=dict)
    on_scalars: list[Instruction] = field(default_factory=list)
    on_tensors: list[Instruction] = field(default_factory=list)
    guards: list[tuple[int, bool]] = field(default_factory=list)
    scalar_outputs: dict[str, int] = field(default_factory=dict)
    tensor_outputs: dict[str, int] = field(default_factory=dict)

    def prepare(self, scalars: list[Any]) -> list[Any] | None:
        """The slots after the scalars' work, or None if a guard fails."""
        slots = self.slots.copy()
        for slot, value in zip(self.scalar_inputs, scalars, strict=True):
            slots[slot] = value
        with np.errstate(all="ignore"):
            for x in self.on_scalars:
                slots[x.result] = x.function(*map(slots.__getitem__, x.arguments))
        return slots if all(slots[slot] == was for slot, was in self.guards) else None

    def run(self, slots: list[Any], tensors: dict[str, list[torch.Tensor]]) -> None:
        for name, slot in self.tensor_inputs.items():
            slots[slot], slots[COUNT] = tensors[name], len(tensors[name])
        for x in self.on_tensors:
            slots[x.result] = x.function(*map(slots.__getitem__, x.arguments))
            for slot in x.frees:
                slots[slot] = None
        for name, slot in self.tensor_outputs.items():
            torch._foreach_copy_(tensors[name], slots[slot])

    @functools.cached_property
    def is_pointwise(self) -> bool:
        """If so, it is valid for tensors of any shape."""
        return all(x.is_pointwise for x in self.on_tensors)

    def finish(self) -> None:
        self.on_tensors = _needed(self.on_tensors, {*self.tensor_outputs.values()})
        self._merge_products()
        self.on_tensors = _needed(self.on_tensors, {*self.tensor_outputs.values()})
        wanted = {slot for x in self.on_tensors for slot in x.arguments}
        wanted |= {*self.scalar_outputs.values(), *(slot for slot, _ in self.guards)}
        self.on_scalars = _needed(self.on_scalars, wanted)
        self._reuse_memory()

    def _merge_products(self) -> None:
        """x + a (y z) and x + a (y / z) are one operation each."""
        uses = Counter([slot for x in self.on_tensors for slot in x.arguments])
        uses.update(self.tensor_outputs.values())
        made_by = {x.result: x for x in self.on_tensors}
        for place, x in enumerate(self.on_tensors):
            product = made_by.get(x.arguments[1]) if x.function is ADD else None
            if product and product.function in (MUL, DIV) and uses[product.result] == 1:
                name = "addcmul" if product.function is MUL else "addcdiv"
                self.on_tensors[place] = replace(
                    x,
                    function=foreach(name, "value"),
                    in_place=foreach(f"{name}_", "value"),
                    arguments=(x.arguments[0], *product.arguments, x.arguments[2]),
                )

    def _reuse_memory(self) -> None:
        """Work in place on any argument that is not needed later, often the variable itself."""
        outputs, steps = self.tensor_outputs, self.on_tensors
        last_use = {slot: place for place, x in enumerate(steps) for slot in x.arguments}
        last_use |= dict.fromkeys(outputs.values(), len(steps))
        viewed = {slot for x in steps if x.is_view for slot in (*x.arguments, x.result)}
        # For a slot that may be overwritten: the variable whose memory it is in, if any.
        homes: dict[int, str | None] = {self.tensor_inputs[name]: name for name in outputs}
        for place, x in enumerate(steps):
            done = tuple(
                {slot for slot in x.arguments if slot in homes and last_use[slot] == place}
            )
            first = x.arguments[0]
            overwrites = x.in_place is not None and first in done and first not in viewed
            homes[x.result] = homes[first] if overwrites else None
            function = x.in_place if overwrites and x.in_place else x.function
            steps[place] = replace(x, function=function, frees=done)
        for name, slot in list(outputs.items()):
            if homes.get(slot) == name:
                del outputs[name]
            elif homes.get(slot) is not None or slot in viewed:
                # Another variable's new value may be written over it first.
                outputs[name] = len(self.slots)
                self.slots.append(None)
                steps.append(Instruction(_clones, (slot,), outputs[name]))


def _clones(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [x.clone() for x in tensors]


def _needed(instructions: list[Instruction], wanted: set[int]) -> list[Instruction]:
    kept = []
    for x in reversed(instructions):
        if x.result in wanted:
            kept.append(x)
            wanted.update(x.arguments)
    return kept[::-1]
