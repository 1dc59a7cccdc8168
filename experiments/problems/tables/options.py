"""What a user can say about a table, and the limits on one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from ...errors import KoptError, unknown

Function = TypeVar("Function", bound=Callable[..., Any])
MAX_BYTES, MAX_ROWS, MAX_COLUMNS, MAX_NUMBERS = 2**31, 10_000_000, 2000, 10**9
ORDERS = ("day-first", "month-first", "year-first")
SERIAL = "serial"
TASKS = ("classification", "regression")
_SEPARATORS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}


@dataclass
class Options:
    """The keywords of `compare` and `train` that concern a table.

    Args:
        target: A table's column to predict.
        task: `"classification"` or `"regression"`, for a table; inferred by default.
        group: A table's column whose rows stay together in a split, such as a patient's ID.
        time: A table's column to split by: the past trains, and the future scores.
        drop: A table's columns to leave out.
        keep: A table's columns to use, although they look like an ID or a copy of the target.
        categorical: A table's columns whose values are categories, whatever they look like.
        separator: The character between a text file's cells. By default, kopt finds it.
        sheet: The name of a workbook's sheet. By default, it is the one with the target.
        decimal: A table's decimal mark, if that is ambiguous.
        dates: `"day-first"`, `"month-first"` or `"year-first"`, if a table's dates are ambiguous;
            `"serial"` if they are a spreadsheet's counts of days.
        early_stopping: Whether a table's trials stop early, as they do by default.
    """

    target: str | None = None
    task: str | None = None
    group: str | None = None
    time: str | None = None
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()
    categorical: Sequence[str] = ()
    separator: str | None = None
    sheet: str | None = None
    decimal: str | None = None
    dates: str | None = None
    early_stopping: bool = True

    def __post_init__(self) -> None:
        for name in ("drop", "keep", "categorical"):
            given = getattr(self, name)
            setattr(self, name, [given] if isinstance(given, str | int) else list(given))
        self.task = self.task and self.task.lower()
        if self.task not in (None, *TASKS):
            raise unknown("task", str(self.task), TASKS)
        if self.dates not in (None, *ORDERS, SERIAL):
            raise unknown("order of dates", str(self.dates), [*ORDERS, SERIAL])
        if self.decimal not in (None, ".", ","):
            raise KoptError(f"--decimal must be . or , and not {self.decimal!r}.")
        if self.separator is not None:
            self.separator = _SEPARATORS.get(self.separator.lower(), self.separator)
            if len(self.separator) != 1 or self.separator in '"\r\n':
                raise KoptError(f"--separator must be one character, or tab: {self.separator!r}.")


def among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a function's arguments that are about a table."""
    return {x.name: arguments[x.name] for x in fields(Options)}


def documented(function: Function) -> Function:
    """Put the words for these options in the place of `{table}` in its docstring."""
    words = (Options.__doc__ or "").partition("Args:")[2].strip()
    function.__doc__ = (function.__doc__ or "").replace("{table}", words)
    return function


def folded(name: object) -> str:
    return " ".join(str(name).casefold().split())


def spelled(name: object, among: Iterable[str]) -> str | None:
    """The name as the table spells it."""
    among = list(among)
    return str(name) if str(name) in among else {folded(x): x for x in among}.get(folded(name))


def check_size(source: str, rows: int, columns: int, size: int = 0, numbers: int = 0) -> None:
    limits = {
        "bytes; the limit is 2 GiB": (size, MAX_BYTES),
        f"rows; the limit is {MAX_ROWS:,}": (rows, MAX_ROWS),
        f"columns; the limit is {MAX_COLUMNS:,}": (columns, MAX_COLUMNS),
        f"numbers; the limit is {MAX_NUMBERS:,}": (numbers or rows * columns, MAX_NUMBERS),
    }
    for words, (count, limit) in limits.items():
        if count > limit:
            raise KoptError(f"{source} has at least {count:,} {words}.")
