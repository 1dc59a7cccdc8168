"""Giving each optimizer's docstring all of its arguments, of which most are described once."""

import inspect
import re
import textwrap
from typing import Any


def _split(docstring: str | None) -> tuple[str, dict[str, str]]:
    """The text before `Args:`, and the description of each argument."""
    text, _, section = inspect.cleandoc(docstring or "").partition("\n\nArgs:\n")
    entries = re.findall(r"^    ([*\w]+): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return text, {name: " ".join(description.split()) for name, description in entries}


def with_all_arguments(cls: Any) -> str:
    """A class inherits the descriptions that it doesn't give itself."""
    text, own = _split(cls.__doc__)
    known = cls._descriptions = getattr(cls, "_descriptions", {}) | own
    lines = []
    for name, parameter in inspect.signature(cls).parameters.items():
        name = f"**{name}" if parameter.kind == parameter.VAR_KEYWORD else name
        if name in known:
            lines += textwrap.wrap(f"    {name}: {known[name]}", 88, subsequent_indent=" " * 8)
    return "\n".join([text or cls.__name__, "", "Args:", *lines])
