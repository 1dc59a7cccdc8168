"""Recording one run of a kernel, as a program with fewer operations and the same result.

A rule is written for a compiler, which would fuse its many operations. PyTorch runs each as a pass
over memory. So scalar math moves to NumPy, a scalar factor is folded into a later operation, and a
term that a scalar cancels, such as a decay of 0, is left out while a guard on that scalar holds.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_flatten, tree_unflatten

from .program import ADD, COUNT, DIV, MUL, Instruction, Program, clamped, foreach, saturated

_ON_SCALARS: dict[str, Callable[..., Any]] = {
    **{x: getattr(operator, x) for x in ("add", "sub", "mul", "neg", "pow", "abs")},
    **{x: getattr(operator, x) for x in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{x: getattr(np, x) for x in ("sqrt", "log", "exp", "expm1", "maximum", "minimum")},
    **{x: getattr(np, x) for x in ("remainder", "bitwise_and", "bitwise_or", "logical_and")},
    **dict.fromkeys(["clone", "detach", "alias", "lift_fresh", "_to_copy"], lambda x: x),
    "div": operator.truediv,
    "rsub": lambda x, y: y - x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "where": lambda condition, x, y: x if condition else y,
    "zeros_like": lambda _: 0,
    "ones_like": lambda _: 1,
}
_AS_NUMPY = {torch.float32: np.float32, torch.float64: np.float64, torch.bool: np.bool_}
_AS_NUMPY |= {torch.int32: np.int32, torch.int64: np.int64}
_ON_LISTS = ("abs", "sign", "maximum", "minimum")


class UnrecordableError(Exception):
    """The kernel changes a tensor in place, or branches on one."""


@dataclass(frozen=True)
class Scalar:
    slot: int


@dataclass
class Scaled:
    """A slot of tensors, which have yet to be multiplied by `factor`, if that isn't None."""

    slot: int
    factor: Scalar | None = None


def is_recording() -> bool:
    return isinstance(_get_current_dispatch_mode(), Recorder)


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.program = Program()
        # By `id`. Holding the tensor keeps its `id` from being reused.
        self._known: dict[int, tuple[torch.Tensor, Scalar | Scaled]] = {}
        self._kind: Any = np.float64  # That of the operation that is being recorded.
        self._tested: dict[int, Scaled] = {}

    def take_scalar(self, x: torch.Tensor, value: Any) -> None:
        self._known[id(x)] = x, (scalar := self._constant(value))
        self.program.scalar_inputs.append(scalar.slot)

    def take_tensor(self, name: str, x: torch.Tensor) -> None:
        slot = self.program.tensor_inputs[name] = self._constant(None).slot
        self._known[id(x)] = x, Scaled(slot)

    def give(self, name: str, x: torch.Tensor, is_scalar: bool) -> None:
        value = self._value(x)
        if is_scalar and isinstance(value, Scalar):
            self.program.scalar_outputs[name] = value.slot
        elif is_scalar or isinstance(value, Scalar):
            raise UnrecordableError
        else:
            self.program.tensor_outputs[name] = self._plain(value)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags:
            raise UnrecordableError
        result = op(*args, **kwargs)
        if name == "_local_scalar_dense":
            if not (isinstance(value := self._value(args[0]), Scalar) and isinstance(result, bool)):
                raise UnrecordableError
            return self._holds(bool, value)
        if name == "unbind" and isinstance(vector := self._value(args[0]), Scalar):
            for i, x in enumerate(result):
                self._known[id(x)] = x, self._scalar(operator.itemgetter(i), vector)
        elif not isinstance(result, torch.Tensor):
            whole = self._general(op, args, kwargs, None).slot
            for i, x in enumerate(result):
                part = self._emit(lambda all_, i=i: [own[i] for own in all_], whole, is_view=True)
                self._known[id(x)] = x, part
        elif result.dim() or any(isinstance(x, torch.Tensor) for x in tree_flatten(args)[0]):
            found = self._simplified(name, args, kwargs, result)
            self._known[id(result)] = result, found or self._general(op, args, kwargs, result)
        return result

    def _value(self, x: Any) -> Scalar | Scaled:
        if not isinstance(x, torch.Tensor):
            return self._constant(x)
        if id(x) in self._known:
            return self._known[id(x)][1]
        # A constant, or a variable that the rule keeps by itself.
        if x.dim() == 0 and x.dtype in _AS_NUMPY:
            kind = _AS_NUMPY[x.dtype]
            return self._scalar(lambda: kind(x.item()))
        return self._emit(lambda n: [x] * n, COUNT, is_view=True)

    def _constant(self, value: Any) -> Scalar:
        self.program.slots.append(value)
        return Scalar(len(self.program.slots) - 1)

    def _scalar(self, function: Callable[..., Any], *arguments: Scalar) -> Scalar:
        slots = tuple(x.slot for x in arguments)
        with np.errstate(all="ignore"):
            result = self._constant(function(*(self.program.slots[slot] for slot in slots)))
        self.program.on_scalars.append(Instruction(function, slots, result.slot))
        return result

    def _holds(self, test: Callable[..., Any], *arguments: Scalar) -> bool:
        """Test some scalars now, and add a guard that the test gives the same result later."""
        slot = self._scalar(test, *arguments).slot
        self.program.guards.append((slot, bool(self.program.slots[slot])))
        return self.program.guards[-1][1]

    def _emit(self, function: Callable[..., Any], *slots: int, **about: Any) -> Scaled:
        result = self._constant(None).slot
        about.setdefault("is_pointwise", not about.get("is_view"))
        self.program.on_tensors.append(Instruction(function, slots, result, **about))
        return Scaled(result)

    def _on_lists(self, name: str, *slots: int) -> Scaled:
        function = {"mul": MUL, "div": DIV}.get(name) or foreach(name)
        return self._emit(function, *slots, in_place=foreach(f"{name}_"))

    def _plain(self, x: Scaled) -> int:
        """The slot of its value, with the factor applied."""
        if x.factor is not None:
            if self._holds(operator.not_, x.factor):
                applied = self._emit(lambda batch: [*map(torch.zeros_like, batch)], x.slot)
            else:
                factor = self._scalar(float, x.factor).slot
                applied = self._emit(foreach("mul"), x.slot, factor, in_place=foreach("mul_"))
            x.slot, x.factor = applied.slot, None
        return x.slot

    def _factor(self, x: Scaled) -> Scalar:
        return x.factor or self._constant(1.0)

    def _times(self, x: Scaled, by: Scalar) -> Scaled:
        product = Scaled(
            x.slot, self._scalar(lambda a, b: float(a) * float(b), self._factor(x), by)
        )
        # Apply an extreme factor now, or the tensors or a ratio of factors could overflow.
        if not self._holds(lambda c: c == 0 or 1e-8 < abs(c) < 1e8, self._factor(product)):
            self._plain(product)
        return product

    def _plus(self, x: Scalar | Scaled, y: Scalar | Scaled) -> Scaled:
        if isinstance(x, Scalar):
            x, y = y, x
        assert isinstance(x, Scaled)
        a, b = self._factor(x), y if isinstance(y, Scalar) else self._factor(y)
        if self._holds(operator.not_, b):
            return x
        if self._holds(operator.not_, a):
            if isinstance(y, Scaled):
                return y
            return self._plus(Scaled(self._plain(x)), y)
        # The sum will be multiplied by `a` as rounded, so divide by that.
        kind = self._kind
        quotient = self._scalar(lambda a, b: np.float64(b) / kind(a), a, b).slot
        if isinstance(y, Scalar):
            return Scaled(self._on_lists("add", x.slot, quotient).slot, x.factor)
        if self._holds(lambda a, b: 0 < b < 1 and abs(a + b - 1) < 1e-15, a, b):
            return self._on_lists("lerp", x.slot, y.slot, b.slot)
        total = self._emit(ADD, x.slot, y.slot, quotient, in_place=foreach("add_", "alpha"))
        return Scaled(total.slot, x.factor)

    def _keeping_nan(self, x: Any, y: Any) -> Scaled:
        """y, with x's NaNs, as in Keras's `sign`. `isnan` and `where` take far longer."""
        finite = self._emit(clamped, self._plain(x))
        zero = self._constant(0.0).slot
        return self._emit(ADD, self._plain(y), finite.slot, zero, in_place=foreach("add_", "alpha"))

    def _simplified(
        self, name: str, args: Any, kwargs: Any, result: torch.Tensor
    ) -> Scalar | Scaled | None:
        """None for an operation that has to be run as it is."""
        has_options = kwargs.keys() & {"alpha", "rounding_mode"} or len(args) > 2 + (
            name == "where"
        )
        if has_options or not all(isinstance(x, torch.Tensor | int | float) for x in args):
            return None
        values: list[Any] = [self._value(x) for x in args]
        if all(isinstance(x, Scalar) for x in values):
            kind, function = _AS_NUMPY.get(result.dtype), _ON_SCALARS.get(name)
            if not (kind and function and (result.dim() == 0 or name == "_to_copy")):
                return None
            return self._scalar(lambda *xs: kind(function(*xs)), *values)
        is_alike = [
            isinstance(value, Scaled) and (x.shape, x.dtype) == (result.shape, result.dtype)
            for x, value in zip(args, values, strict=True)
        ]
        first = values[0]
        if name in ("where", "bitwise_and") and isinstance(first, Scalar):
            if args[0].dtype != torch.bool:
                return None
            chosen = 1 if self._holds(bool, first) else 2
            if chosen == len(args):
                return first
            return values[chosen] if is_alike[chosen] else None
        if name == "isnan" and isinstance(first, Scaled):
            self._tested[id(result)] = first
        if name == "where" and self._tested.get(id(args[0])) is values[1] and is_alike[2]:
            return self._keeping_nan(values[1], values[2])
        is_mixed = any(
            not a and isinstance(x, Scaled) for a, x in zip(is_alike, values, strict=True)
        )
        if is_mixed or result.dtype not in (torch.float32, torch.float64):
            return None
        self._kind = _AS_NUMPY[result.dtype]
        return self._arithmetic(name, *values)

    def _arithmetic(self, name: str, x: Any, y: Any = None, *others: Any) -> Scaled | None:
        """On tensors of one shape and dtype, and scalars."""
        minus_one = self._constant(-1.0)

        def negative(z: Scalar | Scaled) -> Any:
            return (
                self._times(z, minus_one)
                if isinstance(z, Scaled)
                else self._scalar(operator.neg, z)
            )

        if name in ("add", "sub"):
            return self._plus(x, y if name == "add" else negative(y))
        if name == "neg":
            return negative(x)
        if name == "zeros_like":
            return Scaled(x.slot, self._constant(0.0))
        if name == "mul" and isinstance(x, Scalar):
            return self._times(y, x)
        if name == "mul" and isinstance(y, Scalar):
            return self._times(x, y)
        if name == "div" and isinstance(y, Scalar):
            return self._times(x, self._scalar(lambda c: 1 / np.float64(c), y))
        if name == "saturate":
            return self._emit(saturated, self._plain(x), y.slot, is_view=True, is_pointwise=True)
        if isinstance(x, Scalar) or isinstance(y, Scalar):
            return None
        if name == "sqrt":
            if x.factor is None or not self._holds(lambda c: c > 0, x.factor):
                return self._on_lists(name, self._plain(x))
            return Scaled(self._on_lists(name, x.slot).slot, self._scalar(np.sqrt, x.factor))
        if name == "div":
            if y.factor is not None and self._holds(operator.not_, y.factor):
                self._plain(y)
            factor = self._scalar(lambda a, b: a / np.float64(b), self._factor(x), self._factor(y))
            return self._times(self._on_lists(name, x.slot, y.slot), factor)
        if name == "mul" or name in _ON_LISTS:
            return self._on_lists(name, *(self._plain(z) for z in (x, y) if z is not None))
        return None

    def _general(self, op: Any, args: Any, kwargs: Any, result: torch.Tensor | None) -> Scaled:
        """The operation itself, on one variable after another."""
        leaves, structure = tree_flatten((args, kwargs))
        places = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
        slots = []
        for x in map(leaves.__getitem__, places):
            value = self._value(x)
            if isinstance(value, Scalar):
                like = {"dtype": x.dtype, "device": x.device}
                value = self._emit(
                    lambda n, c, like=like: [torch.tensor(c, **like)] * n,
                    COUNT,
                    value.slot,
                    is_view=True,
                    is_pointwise=True,
                )
            slots.append(self._plain(value))
        is_flat = places == [i for i, x in enumerate(args) if isinstance(x, torch.Tensor)]
        is_flat = is_flat and not any(
            isinstance(x, list | tuple) for x in args[: max(places, default=0)]
        )
        template = [
            None if isinstance(x, torch.Tensor) else x for x in (args if is_flat else leaves)
        ]

        def run(count: int, *lists: list[Any]) -> list[Any]:
            results, filled = [], template.copy()
            for i in range(count):
                for place, tensors in zip(places, lists, strict=True):
                    filled[place] = tensors[i]
                given, named = (filled, options) if is_flat else tree_unflatten(filled, structure)
                results.append(op(*given, **named))
            return results

        options = kwargs if is_flat else {}
        name = op.overloadpacket.__name__
        is_pointwise = torch.Tag.pointwise in op.tags or name in (
            "_to_copy",
            "ones_like",
            "zeros_like",
        )
        is_view = op.is_view or name == "_unsafe_view"
        return self._emit(run, COUNT, *slots, is_view=is_view, is_pointwise=is_pointwise)
