"""Errors that a user can act on."""

import difflib
import operator
import re
from collections.abc import Iterable
from typing import SupportsIndex


class KoptError(ValueError):
    """Its message names the cause, so the command shows it without a traceback."""


class OutOfTimeError(Exception):
    """The study's budget ended before this trial did."""


def unknown(what: str, name: str, choices: Iterable[str]) -> KoptError:
    by_lower_case = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(name.lower(), by_lower_case):
        hint = f"Did you mean {' or '.join(by_lower_case[x] for x in near)}?"
    else:
        names = list(by_lower_case.values())
        hint = f"Choose from: {', '.join(names if len(names) <= 40 else [*names[:40], '...'])}."
    return KoptError(f"Unknown {what} {name!r}. {hint}")


def describe(error: BaseException) -> str:
    """The error in a few lines, without the colours and call stacks that frameworks add."""
    if isinstance(error, KoptError):
        return str(error)
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()
    text = text.split("\n\nArguments received by")[0]
    if len(text) >= 900:
        text = f"{text[:300]} ... {text[-500:]}"
    return f"{type(error).__name__}: {text}"


def whole_number(name: str, value: object, low: int, high: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, SupportsIndex)
        or not low <= operator.index(value) <= high
    ):
        raise KoptError(
            f"{name} must be a whole number from {low} to {high:,}. Received: {value!r}"
        )
    return operator.index(value)
