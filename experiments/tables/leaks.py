"""What would flatter a model: IDs, copies of the target, and rows that belong together."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from .columns import Column
from .layout import UNNAMED

_PERSON = r"(?i:patient|subject|participant|person|customer|client|user|student|employee)"
_ID = r"(?i:(^|[\W_])(id|uuid)$|^id[\W_])|[a-z]I[dD]$"
_NAMED_ID = rf"{_ID}|^{_PERSON}[\W_]?(?i:id|no\.?|nr|num|number|code)?$"
# These also name quantities and categories, so they count only where all values differ.
_MAYBE_ID = r"(?i)(^|[\W_])(key|index|row[\W_]?names?)$"
_CODE = r"[a-z]{1,8}[-_ ]?\d{3,}|[\da-f-]{16,}"
_MIN_GROUPS = 10


def is_named_as_id(name: str) -> bool:
    return bool(re.search(_NAMED_ID, name))


def _can_be_id(column: Column) -> bool:
    return column.kind == "categorical" or column.is_whole


def is_id(column: Column) -> bool:
    """Whether the column is an ID, which only tells rows apart."""
    known = column.known
    distinct = len(pd.unique(known))
    if not _can_be_id(column) or distinct <= max(0.9 * len(known), _MIN_GROUPS):
        return False
    if column.kind == "categorical" or is_named_as_id(column.name):
        return True
    if re.search(_MAYBE_ID, column.name):
        return True
    is_rising, span = bool(np.all(np.diff(known) > 0)), float(np.ptp(known))
    if column.name.startswith(UNNAMED):
        # What is left of an index once rows have been filtered or shuffled.
        return distinct == len(known) and (is_rising or span < 10 * distinct)
    return is_rising and span < 1.1 * distinct


def repeating_id(columns: Iterable[Column]) -> Column | None:
    """The one that most likely names a person, or else the one with the most values."""
    found = []
    for column in filter(_can_be_id, columns):
        distinct = len(pd.unique(column.known))
        is_coded = distinct >= 5 * _MIN_GROUPS and column.kind == "categorical"
        is_coded = is_coded and column.keys.astype("string").str.fullmatch(_CODE, case=False).all()
        if _MIN_GROUPS <= distinct < len(column.known) and (
            is_coded or is_named_as_id(column.name)
        ):
            found.append((bool(re.search(_PERSON, column.name)), distinct, column.name, column))
    return max(found, key=lambda x: x[:3])[-1] if found else None


def is_copy(column: Column, target: Column) -> bool:
    """Whether the column is the target in other words or units."""
    known = ~column.is_missing
    if known.mean() < 0.5:
        return False
    if column.kind == target.kind == "numeric":
        with np.errstate(all="ignore"):
            return bool(
                abs(np.corrcoef(column.values[known], target.values[known])[0, 1]) > 0.99999
            )
    if target.kind != "categorical" or len(pd.unique(column.values[:5000])) > len(target.keys) + 1:
        return False
    own, theirs = column.codes()[known].astype("int64"), target.values[known]
    pairs = own * len(target.keys) + theirs
    return len(pd.unique(pairs)) == len(pd.unique(own)) == len(pd.unique(theirs)) > 1


def row_codes(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Codes that rows share if these columns can't tell them apart."""
    codes = np.zeros(1, "int64")
    for values in columns:
        own, distinct = pd.factorize(values, use_na_sentinel=False)
        codes, combinations = pd.factorize(codes * len(distinct) + own)
        if len(combinations) == len(codes):
            break
    return codes


def repeat_by_chance(features: list[np.ndarray], target: np.ndarray) -> bool:
    """Whether so few values make many rows identical, as shuffling each column would too.

    A new row is then identical to an old one as well. To hold such rows out would test on
    combinations that the model is never asked about.
    """

    def repeats(columns: Iterable[np.ndarray]) -> int:
        return len(target) - row_codes(columns).max() - 1

    rng, cells = np.random.default_rng(0), row_codes(features)
    if (found := repeats([cells, target])) < len(target) / 4:
        return False
    # Equal features with other targets are a designed experiment, whose features go together.
    is_designed = len(target) - found > 1.1 * (cells.max() + 1)
    return (
        repeats(map(rng.permutation, [*([cells] if is_designed else features), target]))
        > 0.7 * found
    )
