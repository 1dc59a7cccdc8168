"""A problem from a user's table: an MLP that predicts one column from the others."""

import functools
import re
from pathlib import Path

import numpy as np
import pandas as pd

from ...errors import KoptError, unknown
from ..models import mlp
from ..problem import Problem
from ..resampling import Pool, Resampler
from ..splits import hash_arrays
from . import columns, features, reading

MIN_ROWS, MAX_CLASSES, MAX_NUMBERS = 20, 1000, 10**9
_FEW_VALUES = 20
_TASKS = ("classification", "regression")


def problem(
    path: Path,
    target: str | None = None,
    task: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
) -> Problem:
    if task is not None and task.lower() not in _TASKS:
        raise unknown("task", task, _TASKS)
    cells, target, separator = reading.read(path, target)
    table = columns.parse(cells, separator, decimal, dates)
    labels = table.pop(target)
    known = labels.notna().to_numpy()
    table, labels = table[known], labels[known]
    if len(labels) < MIN_ROWS:
        raise KoptError(
            f"{path.name} has {len(labels)} rows with a {target!r}; at least {MIN_ROWS} are needed."
        )
    y, classes = _targets(labels, task and task.lower())
    resampler = Resampler(len(y), y.ravel() if classes else None)
    seen = resampler.seen
    if len(np.unique(y[seen])) < 2:
        raise KoptError(
            f"{target!r} has a single value outside the test rows: "
            "one class leaves nothing to predict."
        )

    left_out = {name: reason for name in table if (reason := _unusable(table[name], seen))}
    used = sorted((name for name in table if name not in left_out), key=str.casefold)
    if not used:
        raise KoptError(
            f"{path.name} has no column to predict {target!r} from. Left out: {left_out}"
        )

    def encode(train: np.ndarray, rows: slice) -> np.ndarray:
        encoders = {x: features.encoder(table[x].iloc[train], table[x].iloc[seen]) for x in used}
        return np.hstack([encoders[x](table[x].iloc[rows]) for x in used], dtype="float32")

    def prepare(train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        targets = y if classes else (y - y[train].mean()) / (y[train].std() or 1.0)
        return encode(train, slice(None)), targets

    width = encode(seen, slice(1)).shape[1]
    if width * len(y) > MAX_NUMBERS:
        raise KoptError(
            f"{len(y):,} rows of {width:,} features are over the limit of {MAX_NUMBERS:,} numbers."
        )

    kinds: dict[str, list[str]] = {}
    for name in used:
        kinds.setdefault(columns.kind(table[name]), []).append(name)
    how = "regression on its standardized value"
    if classes:
        how = f"classification with {classes} classes"
    notes = [f"Task: predict {target!r}, {how}."]
    notes += [f"{kind.capitalize()} columns: {_some(names)}." for kind, names in kinds.items()]
    if left_out:
        notes.append(
            f"Columns left out: {_some([f'{name} ({why})' for name, why in left_out.items()])}."
        )
    if not known.all():
        notes.append(f"Rows left out for a missing target: {np.sum(~known):,}.")
    return Problem(
        functools.partial(mlp, width, (64, 64), classes),
        Pool(resampler, prepare, hash_arrays(pd.factorize(table[name])[0] for name in used)),
        name=path.stem,
        notes=tuple(notes),
        # About a thousand updates in an epoch at most, so that a large table stays quick.
        batch_size=int(np.clip(2 ** np.ceil(np.log2(len(y) / 1000)), 32, 1024)),
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:30]) + (f" and {len(names) - 30} more" if len(names) > 30 else "")


def _targets(labels: pd.Series, task: str | None) -> tuple[np.ndarray, int | None]:
    """The targets, and the number of classes if they are classes."""
    name, kind, distinct = labels.name, columns.kind(labels), labels.nunique()
    if distinct < 2:
        raise KoptError(
            f"{name!r} has a single value, {labels.iloc[0]}: one class leaves nothing to predict."
        )
    is_few = (
        kind == "numeric"
        and distinct <= min(_FEW_VALUES, len(labels) / 5)
        and (labels % 1 == 0).all()
    )
    task = task or ("classification" if kind == "categorical" or is_few else "regression")
    if task == "regression":
        if kind != "numeric":
            raise KoptError(
                f"Regression needs numbers, but {name!r} holds values such as {labels.iloc[0]!r}."
            )
        return labels.to_numpy("float64")[:, None], None
    if distinct > min(MAX_CLASSES, len(labels) / 2):
        raise KoptError(
            f"{name!r} has {distinct:,} classes in {len(labels):,} rows. "
            "That is too many to learn; is it an ID, or a number (--task regression)?"
        )
    codes = pd.factorize(labels)[0]
    return codes[:, None].astype("float32") if distinct == 2 else codes, distinct


def _unusable(column: pd.Series, seen: np.ndarray) -> str | None:
    values, kind = column.dropna(), columns.kind(column)
    if column.iloc[seen].nunique(dropna=False) < 2:
        return "constant" if len(values) else "empty"
    if kind == "date" or (kind == "numeric" and (values % 1 != 0).any()):
        return None
    is_distinct = values.nunique() > max(0.9 * len(values), MIN_ROWS / 2)
    if kind == "categorical":
        return "ID-like" if is_distinct else None
    is_named = re.search(r"(?i:(^|[\W_])(id|key|index)$)|[a-z]I[dD]$", str(column.name))
    is_counter = (
        values.is_unique
        and values.max() - values.min() < 1.1 * len(values)
        and values.is_monotonic_increasing
    )
    return "ID-like" if is_distinct and (is_named or is_counter) else None
