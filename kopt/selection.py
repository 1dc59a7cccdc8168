"""Finding the variables that a user names."""

import re
from collections.abc import Iterable, Sequence

from .backend import Variable


def path_of(variable: Variable) -> str:
    """`head/kernel` for a Keras variable; a plain `tf.Variable` only has a name."""
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def matches(pattern: str | int, paths: Sequence[str]) -> set[int]:
    """The positions of the variables that one pattern selects.

    As in Keras, a pattern is searched for in each variable's own name. It also selects the layers
    that it names in full, so "head" takes that layer and leaves "multi_head_attention". Only if
    neither finds anything is it searched for anywhere in the path. An integer is a position.
    """
    if isinstance(pattern, int):
        return {pattern} & set(range(len(paths)))
    regex = re.compile(pattern)

    def is_named(path: str) -> bool:
        parts = path.split("/")
        runs = ("/".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        return bool(regex.search(parts[-1])) or any(map(regex.fullmatch, runs))

    named = {i for i, path in enumerate(paths) if is_named(path)}
    return named or {i for i, path in enumerate(paths) if regex.search(path)}


def select(
    argument: str, patterns: Iterable[str | int], paths: Sequence[str], strict: bool
) -> set[int]:
    selected: set[int] = set()
    for pattern in patterns:
        found = matches(pattern, paths)
        if strict and not found:
            shown = ", ".join(paths) if len(paths) <= 20 else ", ".join([*paths[:20], "..."])
            raise ValueError(f"`{argument}`: {pattern!r} matches no trainable variable of {shown}")
        selected |= found
    return selected


def pattern_for_path(path: str) -> str:
    return f"^{re.escape(path)}$"


def pattern_for(position: int, paths: Sequence[str]) -> str | int:
    """A pattern that selects one variable alone, and can be saved."""
    pattern = pattern_for_path(paths[position])
    return pattern if matches(pattern, paths) == {position} else position
