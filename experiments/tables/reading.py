"""A table from a file of any kind, or from a DataFrame."""

import contextlib
import warnings
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import pandas as pd
from pyarrow import parquet

from ..errors import KoptError, describe, unknown
from . import layout, text
from .layout import Cells, Row
from .options import MAX_ROWS, Options, check_size, spelled


def read(source: pd.DataFrame | str | Path, expected: Collection[str], options: Options) -> Cells:
    """The `expected` names help to find the header, the separator and the sheet."""
    kind = "frame" if isinstance(source, pd.DataFrame) else Path(source).suffix.lower()
    if options.sheet is not None and kind != ".xlsx":
        raise KoptError("--sheet is for .xlsx files only.")
    if isinstance(source, pd.DataFrame):
        return _frame(source, "The DataFrame")
    path = Path(source)
    if not path.is_file():
        raise KoptError(f"There is no file {path}.")
    if not (size := path.stat().st_size):
        raise KoptError(f"{path.name} is empty.")
    check_size(path.name, 0, 0, size)
    try:
        if kind in (".parquet", ".pq"):
            return _parquet(path)
        if kind == ".xlsx":
            return _workbook(path, expected, options.sheet)
        return text.read(path, expected, options.separator)
    except (KoptError, MemoryError):
        raise
    except Exception as error:
        raise KoptError(f"Can't read {path.name}. {describe(error)}") from error


def _frame(frame: pd.DataFrame, source: str) -> Cells:
    check_size(source, *frame.shape)
    header = [" ".join(map(str, x)) if isinstance(x, tuple) else x for x in frame.columns]
    names = layout.column_names(header, source)
    columns = {name: frame.iloc[:, i].reset_index(drop=True) for i, name in enumerate(names)}
    for name in frame.index.names:
        if name is not None:
            columns.setdefault(str(name), pd.Series(frame.index.get_level_values(name)))
    return Cells(source, columns, np.arange(1, len(frame) + 1), is_from_people=False)


def _parquet(path: Path) -> Cells:
    with path.open("rb") as file:
        about = parquet.read_metadata(file)
        size = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
        check_size(path.name, about.num_rows, about.num_columns, size)
        schema = about.schema.to_arrow_schema()
        # Read as a dictionary, a long text that is repeated stays as small as it is in the file.
        texts = [x.name for x in schema if "string" in str(x.type) and not x.type.num_fields]
        frame = (
            parquet.ParquetFile(file, read_dictionary=texts).read().to_pandas(self_destruct=True)
        )
    stored = (schema.pandas_metadata or {}).get("columns", ())
    categories = {x["name"] for x in stored if x["pandas_type"] == "categorical"}
    categories |= {x.name for x in schema if str(x.type).startswith("dictionary")}
    cells = _frame(frame, path.name)
    for name, original in zip(cells.columns, frame.columns, strict=False):
        if isinstance(cells.columns[name].dtype, pd.CategoricalDtype) or original in categories:
            cells.columns[name] = cells.columns[name].astype("category")
            if original not in categories:
                cells.packed_texts.add(name)
    return cells


def _rows_of(sheet: Any) -> Iterator[Row]:
    # A sheet may claim any size, and doesn't store the empty cells at the end of a row.
    sheet.reset_dimensions()
    width = 0
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        if number > MAX_ROWS:
            check_size(sheet.title, number, 0)
        width = max(width, len(cells))
        yield number, ["" if x is None else x for x in cells] + [""] * (width - len(cells))


def _as_objects(cells: Sequence[Any]) -> pd.Series:
    return pd.Series([None if x == "" else x for x in cells], dtype=object)


def _workbook(path: Path, expected: Collection[str], wanted: str | None) -> Cells:
    with zipfile.ZipFile(path) as archive:
        check_size(path.name, 0, 0, sum(x.file_size for x in archive.infolist()))
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
    ):
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        name = _sheet_with(sheets, expected, path) if wanted is None else spelled(wanted, sheets)
        if name is None:
            raise unknown("sheet", str(wanted), sheets)
        cells = layout.arrange(_rows_of(sheets[name]), path.name, expected, _as_objects)
    if len(sheets) > 1:
        cells.notes.append(f"Only the sheet {name!r} was read; --sheet names another.")
    return cells


def _sheet_with(sheets: dict[str, Any], expected: Collection[str], path: Path) -> str:
    tops = {name: layout.top_of(_rows_of(sheet))[0] for name, sheet in sheets.items()}
    tables = {name: top[layout.header_among(top, expected)][1] for name, top in tops.items() if top}
    named = [name for name, header in tables.items() if layout.names_any(header, expected)]
    if len(named) > 1:
        raise KoptError(f"{path.name} has several such sheets: {', '.join(named)}. Give --sheet.")
    return [*named, *tables, *sheets][0]
