"""What a user can say about a table, and the limits on one."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any, TypeVar

from ..errors import KoptError, unknown

Function = TypeVar("Function", bound=Callable[..., Any])
MAX_BYTES, MAX_ROWS, MAX_COLUMNS, MAX_NUMBERS = 2**31, 10_000_000, 2000, 10**9
ORDERS = ("day-first", "month-first", "year-first")
SERIAL = "serial"
TASKS = ("classification", "regression")
_SEPARATORS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}


def _option(description: str, default: object = None) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass
class Options:
    """Each is a keyword of `compare` and `train`, and an option of their commands."""

    target: str | None = _option("A table's column to predict.")
    task: str | None = _option("A table's task, classification or regression; inferred by default.")
    group: str | None = _option("A column whose rows stay in one split, such as a patient's ID.")
    time: str | None = _option("A column to split by: the past trains, and the future scores.")
    drop: Sequence[str] = _option("Columns to leave out.", ())
    keep: Sequence[str] = _option("Columns to use, even if they look like an ID or a leak.", ())
    categorical: Sequence[str] = _option("Columns to read as categories.", ())
    separator: str | None = _option("A text file's separator, such as ; or tab; found by default.")
    sheet: str | None = _option("A workbook's sheet; by default, the one with the columns.")
    decimal: str | None = _option("A table's decimal mark, . or , if that is ambiguous.")
    dates: str | None = _option(
        "day-first, month-first or year-first, if a table's dates are ambiguous; serial if they "
        "are a spreadsheet's counts of days."
    )
    early_stopping: bool | None = _option("Whether a table's trials stop early, as by default.")

    def __post_init__(self) -> None:
        for name in ("drop", "keep", "categorical"):
            given = getattr(self, name)
            setattr(self, name, [given] if isinstance(given, str | int) else list(given or ()))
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


ALL = fields(Options)
FOR_READING = tuple(x for x in ALL if x.name in ("separator", "sheet", "decimal", "dates"))


def as_keywords(options: Sequence[Field[Any]]) -> Callable[[Function], Function]:
    """Show these in place of a function's `**table`, in its signature and in its docstring."""

    def decorate(function: Any) -> Any:
        *own, _ = inspect.signature(function).parameters.values()
        kind = inspect.Parameter.KEYWORD_ONLY
        added = [
            inspect.Parameter(x.name, kind, default=x.default, annotation=x.type) for x in options
        ]
        function.__signature__ = inspect.signature(function).replace(parameters=own + added)
        lines = "\n    ".join(f"{x.name}: {x.metadata['help']}" for x in options)
        function.__doc__ = inspect.cleandoc(function.__doc__ or "").replace("**table", lines)
        return function

    return decorate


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
