"""Finding the rows that sum up other rows."""

import re

import numpy as np
import pandas as pd

from .columns import Column

_WORD = r"(?:(?:grand|sub)[ -]?)?(?:totals?|sum|summe|gesamt|average|mean)"
_PLAIN_LABEL = rf"{_WORD}(?: ?\(.*\))? ?:?"
# A label such as "Total Recall" counts as a total only if the row adds up.
_LABEL = rf"{_WORD}\b.*|.* total:?"
_LAST = 3


def labelled(columns: dict[str, pd.Series]) -> list[int]:
    """The last rows, where a label such as `Total` stands that no row above them has."""
    count = len(next(iter(columns.values())))
    found = set[int]()
    for cells in list(columns.values())[:_LAST]:
        for at in range(max(0, count - _LAST), count):
            cell = cells.iloc[at]
            if isinstance(cell, str) and re.fullmatch(_PLAIN_LABEL, label := cell.strip().lower()):
                above = cells.iloc[: count - _LAST].astype("string").str.strip().str.lower()
                if not (above == label).any():
                    found.add(at)
    return sorted(found)


def by_their_sums(columns: list[Column]) -> list[int]:
    """Labelled rows that add up those since the last such row, and a last row that adds up all."""
    numeric = [x.values for x in columns if x.kind == "numeric"]
    count, marked = len(columns[0].values), set[int]()
    for column in columns:
        if column.kind == "categorical" and len(column.keys):
            codes = np.flatnonzero(column.keys.astype("string").str.fullmatch(_LABEL, case=False))
            marked.update(np.flatnonzero(np.isin(column.values, codes)).tolist())
    found: list[int] = []
    for at in sorted(marked) if len(marked) < count / 3 else ():
        start = found[-1] + 1 if found else 0
        if any(_adds_up(x[at], x[start:at]) for x in numeric):
            found.append(at)
    sums = [
        _adds_up(x[-1], np.delete(x, [*found, count - 1])) for x in numeric if not np.isnan(x[-1])
    ]
    if sums and sum(sums) > len(sums) / 2 and count - 1 not in found:
        found.append(count - 1)
    return found


def _adds_up(total: float, parts: np.ndarray) -> bool:
    parts = parts[np.abs(parts) > 0].astype("float64")
    return bool(
        len(parts) > 1 and abs(total) > 0 and np.isclose(total, parts.sum(), rtol=1e-4, atol=0)
    )
