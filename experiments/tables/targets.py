"""The column to predict: which rows have it, and whether it is a class or a number."""

import re

import numpy as np
import pandas as pd

from ..errors import KoptError, unknown
from . import categories, parsing
from .columns import Column
from .layout import Cells
from .options import Options, spelled

MAX_CLASSES = 1000
_FEW_VALUES = 20


def name_in(cells: Cells, target: str | None) -> str:
    if target is not None and (name := spelled(target, cells.columns)):
        return name
    numbers = [x for x in cells.columns if re.fullmatch(r"[-+]?[\d.,/-]*\d", x)]
    is_data = len(numbers) > len(cells.columns) / 2 or any(re.search("[.,]", x) for x in numbers)
    if cells.separator and is_data:
        raise KoptError(
            f"The header of {cells.source} seems to be missing: its first row holds values, such "
            f"as {numbers[0]}. Add a row of names above it, and give one as --target."
        )
    if cells.separator and len(cells.columns) == 1:
        raise KoptError(f"{cells.source} seems to have one column only. Give its --separator.")
    if target is None:
        raise KoptError(
            "Say which column to predict with --target. "
            f"{cells.source} has: {', '.join(list(cells.columns)[:40])}."
        )
    raise unknown("target column", str(target), cells.columns)


def wanted(cells: Cells, name: str, options: Options) -> parsing.Wanted:
    """Among classes, `NA` or `-` may be one. It is only taken for missing where it is rare."""
    column = cells.columns[name]
    if name in options.categorical:
        return parsing.Wanted("categorical", missing=("",))
    is_typed_as_classes = isinstance(column.dtype, pd.CategoricalDtype)
    if options.task == "regression":
        return parsing.Wanted("numeric" if is_typed_as_classes else None)
    if pd.api.types.infer_dtype(column) != "string" and name not in cells.packed_texts:
        return parsing.Wanted()
    texts = categories.tidy(column.astype("string").dropna())
    is_unclear, others = texts.isin(parsing.MAYBE_NO_VALUE), texts.drop_duplicates()
    others = others[~others.isin(parsing.NO_VALUE + parsing.MAYBE_NO_VALUE)]
    if others.empty or others.str.contains(r"\d").mean() > 0.5:
        return parsing.Wanted()
    # A source with types has its own way to say that a value is missing.
    if cells.separator is None or (others == "+").any():
        return parsing.Wanted(missing=parsing.NO_VALUE)
    if is_unclear.sum() > max(2, 0.02 * len(texts)):
        at = is_unclear.idxmax()
        raise KoptError(
            f"Column {name!r}, row {cells.rows[at]}: {column[at]!r} may be a class, or mean that "
            f"there is none. For a class, give --categorical {name!r}. Otherwise, empty the "
            f"{is_unclear.sum():,} such cells."
        )
    return parsing.Wanted()


def settled(target: Column, task: str | None) -> Column:
    """A numeric column for regression, or else one whose categories all occur."""
    name, rows, distinct = target.name, len(target.values), len(pd.unique(target.values))
    if distinct < 2:
        raise KoptError(f"{name!r} has a single value: one class leaves nothing to predict.")
    if target.kind == "date":
        raise KoptError(f"{name!r} holds dates. Predict a number of days instead.")
    if task == "regression" and target.kind != "numeric":
        raise KoptError(
            f"Regression needs numbers, but {name!r} holds values such as {target.labels[0]!r}."
        )
    is_few = target.is_whole and distinct <= min(_FEW_VALUES, rows / 5) and not target.unit
    if target.kind == "numeric" and (task == "regression" or not (task or is_few)):
        return target
    counts = pd.Series(target.values).value_counts().sort_index()
    if is_few and not task and distinct > 2 and counts.iloc[-1] < counts.max() / 3:
        raise KoptError(
            f"{name!r} has {distinct} whole numbers that thin out towards the largest, as counts "
            "do. Give --task regression for counts or scores, or --task classification for classes."
        )
    if distinct > min(MAX_CLASSES, rows / 2):
        raise KoptError(
            f"{name!r} has {distinct:,} classes in {rows:,} rows. "
            "That is too many to learn; is it an ID, or a number (--task regression)?"
        )
    classes = target.as_categories()
    used, codes = np.unique(classes.values, return_inverse=True)
    return Column(name, "categorical", codes, classes.keys[used], classes.labels[used])
