"""Finding the variables that a user names."""

import re
from collections.abc import Iterable, Sequence

from ..backend import Variable
from ..backend.keras_internals import automatic_names, identity

Pattern = str | int
Names = Sequence[Sequence[str]]
"""For each variable its path, and then any other names that it has in its model."""


def path_of(variable: Variable) -> str:
    """`head/kernel` for a Keras variable; a plain `tf.Variable` only has a name."""
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def matches(pattern: Pattern, names: Names) -> set[int]:
    """The positions of the variables that one pattern selects.

    As in Keras, a pattern is searched for in each variable's own name. It also selects the layers
    and models that it names in full, so "head" takes that layer and leaves "multi_head_attention".
    The number that Keras gave a layer may be left out, unless the pattern is anchored as "^dense$"
    is. An integer is a position.
    """
    if isinstance(pattern, int):
        return {pattern} & set(range(len(names)))
    regex = re.compile(pattern)
    stems = set() if pattern[:1] + pattern[-1:] == "^$" else automatic_names()

    def unnumbered(part: str) -> str:
        stem, _, number = part.rpartition("_")
        return stem if number.isdigit() and stem in stems else part

    def is_named(path: str) -> bool:
        parts = path.split("/")
        spans = [(i, j) for j in range(len(parts) + 1) for i in range(j)]
        runs = ("/".join(x[i:j]) for x in (parts, [*map(unnumbered, parts)]) for i, j in spans)
        return bool(regex.search(parts[-1])) or any(map(regex.fullmatch, runs))

    return {i for i, paths in enumerate(names) if any(map(is_named, paths))}


def select(
    argument: str, patterns: Iterable[Pattern], names: Names, is_whole_model: bool
) -> set[int]:
    selected: set[int] = set()
    for pattern in patterns:
        if not (found := matches(pattern, names)):
            shown = [paths[-1] for paths in names[:20]] + (["..."] if len(names) > 20 else [])
            hint = (
                ""
                if is_whole_model
                else " To name nested models and frozen layers, first call `optimizer.bind(model)`."
            )
            if isinstance(pattern, str) and any(re.search(pattern, x[-1]) for x in names):
                hint = f" For every layer with that in its name, write '.*({pattern}).*'.{hint}"
            raise ValueError(
                f"`{argument}`: {pattern!r} matches no variable of {', '.join(shown)}.{hint}"
            )
        selected |= found
    return selected


def pattern_for_path(path: str) -> str:
    return f"^{re.escape(path)}$"


def patterns_for(chosen: Iterable[Variable], variables: Sequence[Variable]) -> list[Pattern]:
    """Patterns that select the chosen among these variables and no others, and can be saved."""
    keys, names = set(map(identity, chosen)), [[path_of(v)] for v in variables]
    found = {
        i: pattern_for_path(path_of(v)) for i, v in enumerate(variables) if identity(v) in keys
    }
    return [x if matches(x, names) == {i} else i for i, x in found.items()]
