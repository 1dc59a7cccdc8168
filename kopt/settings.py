"""How an optimizer declares its settings, and how their values are checked and kept."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .backend import backend

NON_NEGATIVE = "[0, inf)"
POSITIVE = "(0, inf)"
FRACTION = "[0, 1)"
_CLIPS = ("clipnorm", "clipvalue", "global_clipnorm")

Stage = Literal["build", "step", "never"]


@dataclass(frozen=True)
class Field:
    """One constructor argument of an optimizer, which is also an attribute."""

    default: Any
    expected: str
    parse: Callable[[Any], Any]
    is_number: bool = False
    is_patterns: bool = False
    neutral: float | None = None
    fixed_at: Stage = "build"

    def check(self, name: str, value: Any) -> Any:
        if backend.is_variable(value):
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
) -> Any:
    """Declare a hyperparameter. It reaches the rule as a tensor, and can change at any time.

    Args:
        default: Its value when none is given.
        within: The valid interval, such as `"[0, 1)"`.
        optional: Whether it can be `None`, in which case the rule sees `None`.
        neutral: A value that means the same as `None`, such as a momentum of 0.
        whole: Whether it must be an integer.
        fixed_at: From when on a number that is off can't be switched on.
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
    return Field(default, expected, parse, is_number=True, neutral=neutral, fixed_at=fixed_at)


def flag(default: bool) -> Any:
    """Declare a switch. The rule reads it from `self`, and it is fixed once built.

    Args:
        default: Its value when none is given.
    """

    def parse(value: Any) -> bool:
        if value not in (True, False):
            raise ValueError
        return bool(value)

    return Field(default, "True or False", parse)


def constant(default: float | None, within: str, whole: bool = False) -> Any:
    """Declare a number that shapes the state or the program. It is fixed once built."""
    field = number(default, within, whole=whole)
    return Field(default, field.expected, field.parse)


def size(default: int | None, minimum: int = 1) -> Any:
    """Declare a count that shapes the state or the program. It is fixed once built.

    Args:
        default: Its value when none is given. If this is `None`, the count is optional.
        minimum: The lowest valid value.
    """
    return constant(default, f"[{minimum}, inf)", whole=True)


def patterns() -> Any:
    """Declare a list of patterns that select variables: see `kopt.model.selection`."""

    def parse(value: Any) -> tuple[str | int, ...]:
        entries = (value,) if isinstance(value, str) else tuple(value or ())
        return tuple(e if isinstance(e, int) else re.compile(e).pattern for e in entries)

    return Field((), "a list of names or regular expressions", parse, is_patterns=True)


class Settings:
    """The values of an optimizer's fields.

    A compiled step can't change its structure. So from its stage on, a field's structural part is
    fixed: a switch's value, and whether a number is on. A change to that is refused, never ignored.
    """

    def __init__(self, fields: Mapping[str, Field], given: Mapping[str, Any]) -> None:
        self.objection: Callable[[Mapping[str, Any]], str | None] = lambda _: None
        self.fields = dict(fields)
        self.values: dict[str, Any] = {}
        self.on_change: Callable[[], None] = lambda: None
        self._fixed: dict[str, bool] = {}
        self.typed_rate: Any = None
        defaults = {name: field.default for name, field in fields.items()}
        for name, value in (defaults | dict(given)).items():
            self.set(name, value)

    def set(self, name: str, value: Any) -> None:
        if name not in self.fields:
            near = difflib.get_close_matches(name, [*self.fields, "learning_rate"])
            hint = f" Did you mean {' or '.join(near)}?" if near else ""
            raise ValueError(f"Unknown argument `{name}`.{hint}")
        value = self.fields[name].check(name, value)
        if name in self._fixed and value != self.values[name]:
            self._refuse_new_structure(name, value)
        limits = {key: (self.values | {name: value}).get(key) for key in _CLIPS}
        clips = {key: limit for key, limit in limits.items() if limit is not None}
        if len(clips) > 1:
            raise ValueError(f"Only one kind of clipping can be set. Received: {clips}")
        if self.values.get(name) != value and (
            reason := self.objection(self.values | {name: value})
        ):
            raise ValueError(reason)
        self.values[name] = value
        self.on_change()

    def _refuse_new_structure(self, name: str, value: Any) -> None:
        field = self.fields[name]
        if field.is_number and self._fixed[name] == field.is_on(value):
            return
        if field.is_number and self._fixed[name] and field.neutral is not None:
            return
        raise ValueError(
            f"`{name}` can't change from {self.values[name]!r} to {value!r} now: that needs "
            "other state or another compiled step. Give it to a new optimizer's constructor."
        )

    def fix(self, *names: str) -> None:
        for name in names:
            self._fixed.setdefault(name, self.fields[name].is_on(self.values[name]))

    def reach(self, stage: Stage) -> None:
        self.fix(*(name for name, field in self.fields.items() if field.fixed_at == stage))

    def is_on(self, name: str) -> bool:
        """Whether the compiled step makes use of this number."""
        return self._fixed.get(name, self.fields[name].is_on(self.values[name]))

    def is_read(self, name: str) -> bool:
        """Whether a rule gets this number as a tensor, and not as None."""
        return self.is_on(name) or self.fields[name].fixed_at == "never"

    def patterns(self) -> dict[str, tuple[str | int, ...]]:
        return {name: self.values[name] for name, field in self.fields.items() if field.is_patterns}

    def numbers(self) -> dict[str, float]:
        """Every hyperparameter, as it stands in the vector that the compiled step reads."""
        return {
            name: (field.neutral or 0.0) if self.values[name] is None else self.values[name]
            for name, field in self.fields.items()
            if field.is_number
        }
