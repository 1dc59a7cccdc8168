"""From the rows of a file or a sheet to named columns, with every row used or accounted for."""

import collections
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..errors import KoptError
from .options import check_size, folded

HEADER_WITHIN = 30
UNNAMED = "unnamed column"
_CELLS_AT_ONCE = 200_000
Row = tuple[int, list[Any]]
"""A row's number, as a spreadsheet or an editor shows it, and its cells."""


@dataclass
class Cells:
    """A table as it was read.

    Attributes:
        rows: The number that each row has in its source.
        skipped: The numbers of the rows under the header that are no data, by the reason.
        separator: None if the source has types, and isn't mere text.
        is_from_people: False for Parquet and a DataFrame, whose types can be trusted.
        packed_texts: The columns of plain text that are held as categories only to save room.
    """

    source: str
    columns: dict[str, pd.Series]
    rows: np.ndarray
    skipped: dict[str, list[int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    separator: str | None = None
    is_from_people: bool = True
    packed_texts: set[str] = field(default_factory=set)


def _is_empty(cell: Any) -> bool:
    return not str(cell).strip()


def _filled(cells: Sequence[Any]) -> list[str]:
    return [str(x) for x in cells if not _is_empty(x)]


def names_any(cells: Sequence[Any], expected: Collection[str]) -> bool:
    return not set(map(folded, cells)).isdisjoint(map(folded, expected))


def header_among(top: Sequence[Row], expected: Collection[str]) -> int:
    """The first row that is about as full as any, and has an expected name if one has."""
    counts = [len(_filled(cells)) for _, cells in top]
    full = [i for i, count in enumerate(counts) if count > max(counts) / 2]
    named = [i for i, (_, cells) in enumerate(top) if names_any(cells, expected)]
    return ([i for i in full if i in named] or named[:1] or full)[0]


def top_of(rows: Iterator[Row], count: int = HEADER_WITHIN) -> list[Row]:
    """So many rows that hold anything, with the empty ones after the first of them."""
    top = list[Row]()
    for row in itertools.dropwhile(lambda x: not _filled(x[1]), rows):
        top.append(row)
        if not (count := count - bool(_filled(row[1]))):
            break
    return top


def column_names(header: Sequence[Any], source: str) -> list[str]:
    names = [str(x).strip() for x in header]
    for i, name in enumerate(names):
        # pandas calls a column so when it reads one without a name.
        if not name or re.fullmatch(r"Unnamed: \d+", name):
            names[i] = f"{UNNAMED} {i + 1}"
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise KoptError(f"{source} has two columns called {name!r}. Rename one.")
    return names


def arrange(
    rows: Iterator[Row],
    source: str,
    expected: Collection[str],
    as_series: Callable[[Sequence[Any]], pd.Series],
) -> Cells:
    """`as_series` packs part of a column, since each cell as an object would take too much room."""
    top = top_of(rows)
    if not top:
        raise KoptError(f"{source} is empty.")
    at = header_among(top, expected)
    header = top[at][1]
    while _is_empty(header[-1]):
        header = header[:-1]
    check_size(source, 0, len(header))
    names = column_names(header, source)
    skipped: dict[str, list[int]] = collections.defaultdict(list)
    data = _data_rows(itertools.chain(top[at + 1 :], rows), header, source, skipped)
    parts: list[list[pd.Series]] = [[as_series([])] for _ in names]
    numbers, count = [np.zeros(0, "int32")], 0
    while chunk := list(itertools.islice(data, max(1000, _CELLS_AT_ONCE // len(names)))):
        check_size(source, count := count + len(chunk), len(names))
        numbers.append(np.array([number for number, _ in chunk], "int32"))
        for own, cells in zip(parts, zip(*(x for _, x in chunk), strict=True), strict=True):
            own.append(as_series(cells))
    columns = {x: pd.concat(own, ignore_index=True) for x, own in zip(names, parts, strict=True)}
    notes = [f"The header is in row {top[at][0]}."] if at else []
    return Cells(source, columns, np.concatenate(numbers), skipped, notes)


def _data_rows(
    rows: Iterator[Row], header: list[Any], source: str, skipped: dict[str, list[int]]
) -> Iterator[Row]:
    width, footer, blank_lines = len(header), list[Row](), list[int]()
    for row in rows:
        number, cells = row
        if len(cells) < 2 and not _filled(cells):
            blank_lines.append(number)  # At the end of a file, these are no rows.
            continue
        if blank_lines:
            skipped["empty"] += blank_lines
            blank_lines.clear()
        if _is_empty(cells[0]) and not _filled(cells):
            skipped["empty"].append(number)
        elif cells[0] == header[0] and cells[:width] == header:
            skipped["repeating the header"].append(number)
        elif len(cells) < width and str(cells[0]).startswith("#"):
            skipped["comments"].append(number)
        elif len(cells) < width and len(_filled(cells)) == 1 and re.search(r"[^-\d.,]", cells[0]):
            footer.append(row)
        elif len(cells) < width or footer:
            number, cells = footer[0] if footer else row
            raise KoptError(
                f"Row {number} of {source} has {len(cells)} of the {width} fields, so there is no "
                f"telling which column it lacks, up to {header[-1]!r}. Add the separator for its "
                "empty cell, or give the right one with --separator."
            )
        elif len(cells) > width and (extra := _filled(cells[width:])):
            raise KoptError(
                f"Row {number} of {source} has a value, {extra[0]!r}, in a column without a name, "
                f"after {header[-1]!r}. Quote any cell that holds the separator, or give the right "
                "one with --separator."
            )
        else:
            yield row if len(cells) == width else (number, cells[:width])
    skipped["notes below the table"] += [number for number, _ in footer]
