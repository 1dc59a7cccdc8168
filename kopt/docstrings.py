"""Completing a class's docstring with the arguments that it inherits."""

import inspect
import re
import textwrap
from typing import Any


def entries(section: str) -> dict[str, str]:
    """Each name and its description, from the lines under a heading such as `Args:`."""
    found = re.findall(r"^    ([*\w]+): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: " ".join(description.split()) for name, description in found}


def _split(docstring: str | None) -> tuple[str, dict[str, str]]:
    """The text before `Args:`, and the description of each argument."""
    text, _, section = inspect.cleandoc(docstring or "").partition("\n\nArgs:\n")
    return text, entries(section)


def with_all_arguments(cls: Any, shared: str = "") -> str:
    """Each argument's description comes from the class, its kopt ancestors, or else `shared`."""
    known = entries(shared)
    for ancestor in reversed(cls.__mro__):
        if not ancestor.__module__.startswith("keras."):
            known |= _split(vars(ancestor).get("_own_doc", ancestor.__doc__))[1]
    text, cls._own_doc = _split(cls.__doc__)[0], cls.__doc__
    lines = []
    for name, parameter in inspect.signature(cls).parameters.items():
        name = f"**{name}" if parameter.kind == parameter.VAR_KEYWORD else name
        if name in known:
            lines += textwrap.wrap(f"    {name}: {known[name]}", 88, subsequent_indent=" " * 8)
    return "\n".join([text or cls.__name__, "", "Args:", *lines])
