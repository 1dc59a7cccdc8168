"""How an algorithm declares its hyperparameters, and which values each of them takes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ..backend import storage

NON_NEGATIVE = "[0, inf)"
POSITIVE = "(0, inf)"
FRACTION = "[0, 1)"

Stage = Literal["build", "step", "never"]
Values = Mapping[str, Any]
"""The value of each field, by its name."""


@dataclass(frozen=True)
class Field:
    """One constructor argument of an optimizer, which is also an attribute.

    Attributes:
        annotation: Its type, for the stubs that editors read.
        expected: Its valid values in words, for errors.
        on_gpu: For `matmul_dtype`, what "auto" means on a GPU.
        follows: Another field, whose value a group gives this one too, unless it gives both.
    """

    default: Any
    annotation: str
    expected: str
    parse: Callable[[Any], Any]
    is_number: bool = False
    neutral: float | None = None
    fixed_at: Stage = "build"
    shared: bool = False
    on_gpu: str = "float32"
    follows: str | None = None

    def check(self, name: str, value: Any) -> Any:
        if storage.is_variable(value):
            raise ValueError(
                f"`{name}` can't be a variable, since kopt wouldn't see later assignments to it. "
                f"Pass its value, and change that at any time with `optimizer.{name} = ...`."
            )
        try:
            return self.parse(value)
        except (TypeError, ValueError, re.error):
            raise ValueError(
                f"`{name}` must be {self.expected}. Received: {name}={value!r}"
            ) from None

    def is_on(self, value: Any) -> bool:
        return value is not None and value != self.neutral


def number(
    default: float | None,
    within: str = NON_NEGATIVE,
    *,
    optional: bool = False,
    neutral: float | None = None,
    whole: bool = False,
    fixed_at: Stage = "build",
    shared: bool = False,
    follows: str | None = None,
) -> Any:
    """Declare a hyperparameter. It reaches the rule as a tensor, and can change at any time.

    Args:
        default: Its value when none is given.
        within: The valid interval, such as `"[0, 1)"`.
        optional: Whether it can be `None`, in which case the rule sees `None`.
        neutral: A value that means the same as `None`, such as a momentum of 0.
        whole: Whether it must be an integer.
        fixed_at: After this stage, a number that is off can't be turned on.
        shared: Whether it concerns all variables together, so that no group can have its own.
        follows: The name of another number. A group that gives only that one sets both.
    """
    low, high = (float(end) for end in within[1:-1].split(","))
    optional = optional or neutral is not None or default is None

    def parse(value: Any) -> float | None:
        if value is None and optional:
            return None
        if isinstance(value, str | bytes | bool | np.bool_):
            raise TypeError
        # `str` reads np.float32(0.1) as the 0.1 that was meant.
        x = float(str(value) if isinstance(value, np.floating) else value)
        above = x > low or (x == low and within[0] == "[")
        below = x < high or (x == high and within[-1] == "]")
        if not (above and below) or (whole and not x.is_integer()):
            raise ValueError
        return int(x) if whole else x

    expected = f"{'an integer' if whole else 'a number'} in {within}"
    expected += " or None" if optional else ""
    annotation = ("int" if whole else "float") + (" | None" if optional else "")
    field = Field(default, annotation, expected, parse, True, neutral, fixed_at, shared)
    return replace(field, follows=follows)


def flag(default: bool) -> Any:
    """Declare a switch. The rule reads it from `self`, and it is fixed once built.

    Args:
        default: Its value when none is given.
    """

    def parse(value: Any) -> bool:
        if value not in (True, False):
            raise ValueError
        return bool(value)

    return Field(default, "bool", "True or False", parse)


def constant(default: float | None, within: str, whole: bool = False) -> Any:
    """Declare a number that shapes the state or the program. It is fixed once built."""
    return replace(number(default, within, whole=whole), is_number=False)


def size(default: int | None, minimum: int = 1) -> Any:
    """Declare a count that shapes the state or the program. It is fixed once built.

    Args:
        default: Its value when none is given. If this is `None`, the count is optional.
        minimum: The lowest valid value.
    """
    return constant(default, f"[{minimum}, inf)", whole=True)


def choice(default: str, *others: str) -> Any:
    """Declare one of a few words. It is fixed once built."""

    def parse(value: Any) -> str:
        if value not in (None, default, *others):
            raise ValueError
        return value or default

    return Field(default, "str | None", f"one of {[default, *others]}", parse)


def precision(on_gpu: str) -> Any:
    """Declare `matmul_dtype`, the precision of `h.matmul`. It is fixed once built.

    Args:
        on_gpu: What its default of "auto" means on a GPU: "bfloat16", "tensorfloat32" or
            "float32". On a CPU, "auto" means "float32".
    """
    field = choice("auto", "float32", "tensorfloat32", "bfloat16")
    return replace(field, on_gpu=field.check("on_gpu", on_gpu))


def parse_patterns(value: Any) -> tuple[str | int, ...]:
    entries = (value,) if isinstance(value, str) else tuple(value or ())
    return tuple(e if isinstance(e, int) else re.compile(e).pattern for e in entries)


def patterns() -> Any:
    """Declare a list of patterns that name variables. `Optimizer.select_variables` finds those."""
    expected = "a list of names or regular expressions"
    return Field((), "Patterns", expected, parse_patterns)
