"""The migration from format 1, which saved no roles, since they followed from names."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..model import selection
from ..model.binding import Resolved
from ..model.selection import Pattern

Described = Sequence[tuple[str, Sequence[int]]]


def resolved(variables: Described, patterns: Mapping[str, Sequence[Pattern]]) -> Resolved:
    """What format 1 resolved, from each variable's path and shape."""
    paths = [path for path, _ in variables]
    selected: dict[str, list[Any]] = {}
    for argument, given in patterns.items():
        found = [_matches(pattern, paths) for pattern in given]
        # Otherwise the patterns are for another model than the one that was saved.
        if all(found):
            selected[argument] = [list(given), sorted(set().union(*found))]
    return {"roles": _roles(variables), "depths": [], "selected": selected}


def _matches(pattern: Pattern, paths: list[str]) -> set[int]:
    """Numbers were part of a name, and what named nothing was searched for in the whole path."""
    if isinstance(pattern, int):
        return selection.matches(pattern, [[path] for path in paths])
    named = selection.matches(f"^(?:{pattern})$", [[path] for path in paths])
    named |= {i for i, path in enumerate(paths) if re.search(pattern, path.rpartition("/")[2])}
    return named or {i for i, path in enumerate(paths) if re.search(pattern, path)}


def _roles(variables: Described) -> list[list[Any]]:
    parts = [(*path.rpartition("/")[::2], tuple(shape)) for path, shape in variables]
    biases = {layer: shape for layer, name, shape in parts if name == "bias"}
    kernels = [i for i, (layer, name, _) in enumerate(parts) if layer and name.endswith("kernel")]
    roles: list[list[Any]] = []
    for position, (layer, name, shape) in enumerate(parts):
        bias, output_axes = biases.get(layer, ()), 1
        if layer.rpartition("/")[2] in ("query", "key", "value") and len(shape) == 3:
            output_axes = 2
        elif 1 < len(bias) < len(shape) and shape[-len(bias) :] == bias:
            output_axes = len(bias)
        is_last = [position] == kernels[-1:]
        kind = "embedding" if "embedding" in name else "hidden"
        if is_last and name != "recurrent_kernel" and not layer.endswith("attention_output"):
            kind = "output"
        if re.search("bias|gamma|beta|alpha|scale", name) or math.prod(shape) < 2:
            roles.append(["other", []])
        else:
            roles.append([kind, list(range(len(shape) - output_axes))])
    return roles
