"""Errors that a user can act on."""

import difflib
import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterable
from typing import ParamSpec, SupportsIndex, TypeVar

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


class KoptError(ValueError):
    """An error that you can act on. The command shows its message without a traceback."""


class KeywordError(KoptError, TypeError):
    """A function was given a keyword that it doesn't have."""


class TrainingError(KoptError):
    """An optimizer raised an exception, or its model couldn't be saved."""


class StoreError(KoptError):
    """The store couldn't be read or written."""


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


def known_keywords(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Answer an unknown keyword with the nearest names."""
    names = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        for name in kwargs.keys() - names:
            raise KeywordError(str(unknown("keyword", name, names)))
        return function(*args, **kwargs)

    return checked


def printable(text: str) -> str:
    """The text with control codes spelled out, since a terminal would obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: ascii(code[0])[1:-1], text)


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
