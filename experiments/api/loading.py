"""From the `problem` argument to a `Problem`. Checking a name imports no framework."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import problems, userfiles
from ..errors import KoptError, unknown
from ..tables.options import Options

if TYPE_CHECKING:
    from ..problems.problem import Problem

_TEXT = (".csv", ".tsv", ".txt")
_TABLE_SUFFIXES = (*_TEXT, *(f"{x}.gz" for x in _TEXT), ".xlsx", ".parquet", ".pq")


def _is_table(text: str) -> bool:
    """A folder is one of Parquet parts."""
    name = problems.spelled(text)
    is_folder = text and name not in problems.BUILT_IN and Path(text).is_dir()
    return bool(is_folder) or name.endswith(_TABLE_SUFFIXES)


def check_name(text: str) -> None:
    if (
        problems.spelled(text) in problems.BUILT_IN
        or _is_table(text)
        or userfiles.is_reference(text)
    ):
        return
    if Path(text).is_file():
        raise KoptError(f"Can't read {text}. Tables must be CSV, TSV, Parquet or .xlsx files.")
    raise unknown("problem", text, problems.BUILT_IN)


def load(problem: Any, data_dir: str | Path | None = None, **table: Any) -> "Problem":
    """Load a built-in name, a table, `file.py:name`, or a `Problem`."""
    import pandas as pd

    from ..problems.problem import Problem

    text = "" if isinstance(problem, pd.DataFrame | Problem) else str(problem)
    if not isinstance(problem, pd.DataFrame | Problem):
        check_name(text)
    if data_dir is not None and not problems.spelled(text).startswith("fashion-"):
        raise KoptError("--data-dir is for the Fashion-MNIST problems only.")
    if isinstance(problem, pd.DataFrame) or _is_table(text):
        from ..tables.problem import TableProblem

        return TableProblem(Path(text) if text else problem, Options(**table))
    for name in (name for name, x in table.items() if x is not None and x != ()):
        raise KoptError(f"--{name.replace('_', '-')} is for tables only.")
    return problems.load(text, data_dir) if text else problem
