"""Reading a sheet of an .xlsx file."""

import contextlib
import warnings
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import openpyxl
import pandas as pd
from openpyxl.worksheet._reader import WorkSheetParser

from ..errors import KoptError, unknown
from . import layout
from .layout import Cells, Row
from .options import check_size, spelled


class _Sheet(WorkSheetParser):
    """openpyxl's own parser. Its public reader fills in all empty cells, and hides merged ones."""

    def __init__(self, sheet: Any) -> None:
        book = sheet.parent
        formats = book.epoch, book._date_formats, book._timedelta_formats
        super().__init__(sheet._get_source(), sheet._shared_strings, True, *formats)

    def rows(self) -> Iterator[Row]:
        width = last = 0
        for number, cells in self.parse():
            if values := {x["column"]: x["value"] for x in cells if x["value"] is not None}:
                check_size("The sheet", number, width := max(width, *values))
                yield from ((empty, []) for empty in range(last + 1, number))
                yield (last := number), [values.get(i + 1, "") for i in range(width)]


def _as_objects(cells: Sequence[Any]) -> pd.Series:
    return pd.Series([None if x == "" else x for x in cells], dtype=object)


def read(path: Path, expected: Collection[str], wanted: str | None) -> Cells:
    with zipfile.ZipFile(path) as archive:
        check_size(path.name, 0, 0, sum(x.file_size for x in archive.infolist()))
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.closing(openpyxl.load_workbook(path, read_only=True)) as book,
    ):
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        name = _sheet_with(sheets, expected, path) if wanted is None else spelled(wanted, sheets)
        if name is None:
            raise unknown("sheet", str(wanted), sheets)
        sheet = _Sheet(sheets[name])
        cells = layout.arrange(sheet.rows(), path.name, expected, _as_objects)
    columns = list(cells.columns.values())
    for area in sheet.merged_cells.mergeCell if sheet.merged_cells else ():
        first, end = cells.rows.searchsorted([area.min_row, area.max_row + 1])
        if first < end and cells.rows[first] == area.min_row and area.min_col <= len(columns):
            columns[area.min_col - 1].iloc[first:end] = columns[area.min_col - 1].iloc[first]
    if len(sheets) > 1:
        cells.notes.append(f"Only the sheet {name!r} was read; --sheet names another.")
    return cells


def _sheet_with(sheets: dict[str, Any], expected: Collection[str], path: Path) -> str:
    tops = {name: layout.top_of(_Sheet(sheet).rows()) for name, sheet in sheets.items()}
    tables = {name: top[layout.header_among(top, expected)][1] for name, top in tops.items() if top}
    named = [name for name, header in tables.items() if layout.names_any(header, expected)]
    if len(named) > 1:
        raise KoptError(f"{path.name} has several such sheets: {', '.join(named)}. Give --sheet.")
    return [*named, *tables, *sheets][0]
