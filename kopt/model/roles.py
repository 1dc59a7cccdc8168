"""What a variable is to its model, and which of its axes are a layer's inputs."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from ..backend import Variable
from ..rules.matrices import Matrix
from .selection import path_of

Kind = Literal["hidden", "output", "embedding", "other"]
_KERAS_VECTORS = re.compile(r"bias|gamma|beta|alpha|scale")


@dataclass(frozen=True)
class Role:
    """What `Optimizer.roles` tells about a variable.

    Args:
        kind: "hidden" or "output" for a kernel, "embedding" for a table, and "other" for biases,
            norms and the like. None if that can't be told.
        input_axes: The axes that a kernel sums over, or along which a table is looked up. None if
            they can't be told.
        is_kernel: Whether its layer says that it is a kernel, of whichever kind.
        trace_error: Why the model's forward pass couldn't tell its kind.
    """

    kind: Kind | None
    input_axes: tuple[int, ...] | None
    is_kernel: bool = False
    trace_error: str = field(default="", compare=False)


OTHER = Role("other", ())


def set_role(variable: Variable, kind: Kind, input_axes: Sequence[int] | None = None) -> None:
    """Say what a variable is, where Muon, SOAP or Shampoo can't tell. Do so before training.

    Args:
        variable: A weight, such as one that your own layer has just added.
        kind: "hidden" or "output" for a kernel, "embedding" for a table, or "other".
        input_axes: The axes that face the layer's inputs. By default, those that its layer says,
            or else all but the last.
    """
    rank = len(variable.shape)
    if kind not in get_args(Kind):
        raise ValueError(f"`kind` must be one of {get_args(Kind)}. Received: kind={kind!r}")
    if input_axes is not None:
        if not isinstance(input_axes, Sequence) or not all(
            x in range(-rank, rank) for x in input_axes
        ):
            raise ValueError(
                f"`input_axes` must list axes of {path_of(variable)}, which has {rank}. "
                f"Received: input_axes={input_axes!r}"
            )
        input_axes = tuple(sorted({axis % rank for axis in input_axes}))
    variable._kopt_role = Role(kind, input_axes)


def all_but_last(variable: Variable) -> tuple[int, ...]:
    return tuple(range(len(variable.shape) - 1))


def long_axes(variable: Variable) -> list[int]:
    return [axis for axis, length in enumerate(variable.shape) if length > 1]


def by_convention(variable: Variable) -> Role:
    """The role that follows from a variable's shape, and from the names that Keras uses."""
    name, axes = path_of(variable).rpartition("/")[2], long_axes(variable)
    if len(axes) < 2 or _KERAS_VECTORS.fullmatch(name):
        return OTHER
    input_axes = (axes[0],) if len(axes) == 2 else None
    return Role("embedding" if "embedding" in name else None, input_axes)


def without_model(variable: Variable) -> Role:
    """A variable that belongs to no layer is a hidden kernel, laid out as Keras's are."""
    role = by_convention(variable)
    if "/" in path_of(variable) or role.kind:
        return role
    return Role("hidden", all_but_last(variable))


def as_declared(variable: Variable, found: Role) -> Role:
    """The role from `set_role`, if that was called, and else the one that was `found`."""
    declared: Role | None = getattr(variable, "_kopt_role", None)
    if declared is None:
        return found
    if declared.kind == "other":
        return OTHER
    known = declared.input_axes if declared.input_axes is not None else found.input_axes or None
    return Role(declared.kind, all_but_last(variable) if known is None else known)


def as_matrix(variable: Variable, role: Role) -> Matrix | None:
    """A kernel as the matrix from its inputs to its outputs. None for a vector, such as a bias."""
    if role.input_axes is None:
        raise cannot_tell(variable, role, "the input axes")
    outputs = [axis for axis in range(len(variable.shape)) if axis not in role.input_axes]
    rows, columns = (
        math.prod(variable.shape[i] for i in axes) for axes in (role.input_axes, outputs)
    )
    return Matrix((rows, columns), (*role.input_axes, *outputs)) if min(rows, columns) > 1 else None


def cannot_tell(variable: Variable, role: Role, what: str) -> ValueError:
    return ValueError(
        f"kopt can't tell {what} of {path_of(variable)}, of shape {tuple(variable.shape)}. If the "
        "optimizer is built before `compile` or used without it, first call "
        "`optimizer.bind(model)`. Otherwise say what it is, as in "
        '`kopt.set_role(variable, "hidden", input_axes=[0])`; the other kinds are "output", '
        f'"embedding" and "other". {role.trace_error}'.strip()
    )
