"""Problems: data, a model and a loss. They know no optimizer."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import userfiles
from ..errors import KoptError, describe, unknown

if TYPE_CHECKING:
    from .problem import Problem

# name: module, function, arguments, description
BUILT_IN: dict[str, tuple[str, str, tuple[str, ...], str]] = {
    "digits": ("bundled", "digits", (), "8×8 handwritten digits, MLP 64-64-10"),
    "breast-cancer": ("bundled", "breast_cancer", (), "tumour diagnosis, MLP 30-32-1"),
    "diabetes": ("bundled", "diabetes", (), "disease progression, MLP 10-32-1"),
    "linear": ("synthetic", "linear", (), "least squares with condition number 100"),
    "sparse": ("synthetic", "sparse", (), "an embedding of features from frequent to rare"),
    "mnist1d-linear": ("mnist1d", "problem", ("linear",), "MNIST-1D, logistic regression"),
    "mnist1d-mlp": ("mnist1d", "problem", ("mlp",), "MNIST-1D, residual MLP"),
    "mnist1d-cnn": ("mnist1d", "problem", ("cnn",), "MNIST-1D, three convolutions"),
    "mnist1d-transformer": ("mnist1d", "problem", ("transformer",), "MNIST-1D, small transformer"),
    "fashion-mlp": ("fashion", "problem", ("mlp",), "Fashion-MNIST, MLP 784-128-10 (a download)"),
    "fashion-cnn": ("fashion", "problem", ("cnn",), "Fashion-MNIST, two convolutions (a download)"),
}
_TEXT = (".csv", ".tsv", ".txt")
TABLE_SUFFIXES = (*_TEXT, *(f"{x}.gz" for x in _TEXT), ".xlsx", ".parquet", ".pq")


def _spelled(text: str) -> str:
    return text.strip().lower().replace("_", "-")


def check_name(text: str) -> None:
    name = _spelled(text)
    if name in BUILT_IN or name.endswith(TABLE_SUFFIXES) or userfiles.is_reference(text):
        return
    if Path(text).is_file():
        raise KoptError(f"Can't read {text}. Tables must be CSV, TSV, Parquet or .xlsx files.")
    raise unknown("problem", text, BUILT_IN)


def load(problem: Any, data_dir: str | Path | None = None, **table_options: Any) -> "Problem":
    """The problem for a built-in name, a table, `file.py:name`, or a `Problem`."""
    import pandas as pd

    from .problem import Problem

    is_frame = isinstance(problem, pd.DataFrame)
    text = "" if is_frame or isinstance(problem, Problem) else str(problem)
    name = _spelled(text)
    if not (is_frame or isinstance(problem, Problem)):
        check_name(text)
    given = {option: x for option, x in table_options.items() if x is not None}
    if data_dir is not None and not name.startswith("fashion-"):
        raise KoptError("--data-dir is for the Fashion-MNIST problems only.")
    if is_frame or name.endswith(TABLE_SUFFIXES):
        from .tables.options import Options
        from .tables.problem import TableProblem

        return TableProblem(problem if is_frame else Path(text), Options(**given))
    if given:
        raise KoptError(f"--{next(iter(given)).replace('_', '-')} is for tables only.")
    if not text:
        return problem
    if name in BUILT_IN:
        module, function, arguments, _ = BUILT_IN[name]
        options = {"data_dir": Path(data_dir)} if data_dir else {}
        make = getattr(importlib.import_module(f".builtin.{module}", __name__), function)
        found = make(*arguments, **options)
        found.name, found.is_small = name, True
        return found
    return _from_file(text)


def _from_file(reference: str) -> "Problem":
    from .problem import Problem

    found = userfiles.load(reference)
    try:
        found = found() if callable(found) else found
    except Exception as error:
        raise KoptError(f"Calling {reference} failed. {describe(error)}") from error
    if not isinstance(found, Problem):
        raise KoptError(f"{reference} must be a Problem, or a function that returns one.")
    file, _, name = reference.rpartition(":")
    found.name = found.name or f"{Path(file).stem}.{name}"
    found.source = f"{Path(file).resolve()}:{name}"
    return found
