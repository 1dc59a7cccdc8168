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
ROLES: dict[str, Kind] = {"vector": "other", **{kind: kind for kind in get_args(Kind)}}
"""The kind that each of a user's words stands for."""
Axes = tuple[int, ...]
_KERAS_VECTORS = re.compile(r"bias|gamma|beta|alpha|scale")


@dataclass(frozen=True)
class Role:
    """What `Optimizer.roles` tells about a variable.

    Args:
        kind: "hidden" or "output" for a kernel, "embedding" for a table, and "other" for biases,
            norms and the like. None if that can't be told.
        input_axes: The axes that a kernel sums over, or along which a table is looked up. None if
            they can't be told.
        batch_axes: The axes along which it holds separate matrices, such as one for each expert.
        is_kernel: Whether its layer says that it is a kernel, of whichever kind.
        trace_error: Why the model's forward pass couldn't tell its kind.
    """

    kind: Kind | None
    input_axes: Axes | None
    batch_axes: Axes = ()
    is_kernel: bool = False
    trace_error: str = field(default="", compare=False)


OTHER = Role("other", ())


def set_role(
    variable: Variable,
    kind: Kind | Literal["vector"],
    input_axes: Sequence[int] | None = None,
    batch_axes: Sequence[int] | None = None,
) -> None:
    """Say what a variable is, where kopt can't tell. Do so before training.

    Args:
        variable: A weight, such as one that your own layer has just added.
        kind: "hidden" or "output" for a kernel, "embedding" for a table, and "vector" or
            "other" for a bias, a norm's scale and the like.
        input_axes: The axes that face the layer's inputs. By default, those that its layer says,
            or else all but the last and the batch axes.
        batch_axes: The axes along which it holds separate matrices, such as one for each expert.
            By default, those that its layer says. With `[]`, it is one matrix.
    """
    if kind not in ROLES:
        raise ValueError(f"`kind` must be one of {[*ROLES]}. Received: kind={kind!r}")
    inputs, batch = (
        _axes(variable, "input_axes", input_axes),
        _axes(variable, "batch_axes", batch_axes),
    )
    if both := {*(inputs or ())} & {*(batch or ())}:
        raise ValueError(f"Axis {min(both)} can't be in both `input_axes` and `batch_axes`.")
    variable._kopt_role = ROLES[kind], inputs, batch


def _axes(variable: Variable, name: str, given: Sequence[int] | None) -> Axes | None:
    if given is None:
        return None
    rank = len(variable.shape)
    if not isinstance(given, Sequence) or not all(x in range(-rank, rank) for x in given):
        raise ValueError(
            f"`{name}` must list axes of {path_of(variable)}, which has {rank}. "
            f"Received: {name}={given!r}"
        )
    return tuple(sorted({axis % rank for axis in given}))


def all_but_last(variable: Variable) -> Axes:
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


def declaration_of(variable: Variable) -> tuple[Kind, Axes | None, Axes | None] | None:
    """The kind, the input axes and the batch axes that `set_role` was given, if it was called."""
    return getattr(variable, "_kopt_role", None)


def as_declared(variable: Variable, found: Role) -> Role:
    """The role from `set_role`, if that was called, and else the one that was `found`."""
    if (declared := declaration_of(variable)) is None:
        return found
    kind, inputs, batch = declared
    if kind == "other":
        return OTHER
    if batch is None:
        batch = tuple(x for x in found.batch_axes if x not in (inputs or ()))
    if inputs is None:
        inputs = tuple(x for x in found.input_axes or all_but_last(variable) if x not in batch)
    return Role(kind, inputs, batch)


def as_matrix(variable: Variable, role: Role) -> Matrix | None:
    """A kernel as the matrix from its inputs to its outputs. None for a vector, such as a bias."""
    if role.input_axes is None:
        raise cannot_tell(variable, role, "the input axes")
    shape, named = variable.shape, (*role.batch_axes, *role.input_axes)
    outputs = [axis for axis in range(len(shape)) if axis not in named]
    rows, columns = (math.prod(shape[i] for i in axes) for axes in (role.input_axes, outputs))
    if min(rows, columns) <= 1:
        return None
    return Matrix((rows, columns), (*named, *outputs), tuple(shape[i] for i in role.batch_axes))


def cannot_tell(variable: Variable, role: Role, what: str) -> ValueError:
    return ValueError(
        f"kopt can't tell {what} of {path_of(variable)}, of shape {tuple(variable.shape)}. If the "
        "optimizer is built before `compile` or used without it, first call "
        "`optimizer.bind(model)`. Otherwise say what it is, as in "
        '`kopt.set_role(variable, "hidden", input_axes=[0])`; the other kinds are "output", '
        f'"embedding" and "vector". {role.trace_error}'.strip()
    )
