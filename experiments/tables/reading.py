"""A table from a file of any kind, or from a DataFrame."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd
from pyarrow import parquet

from ..errors import KoptError, describe
from . import layout, text, workbook
from .layout import Cells
from .options import Options, check_size


def read(source: pd.DataFrame | str | Path, expected: Collection[str], options: Options) -> Cells:
    """The `expected` names help to find the header, the separator and the sheet."""
    kind = "frame" if isinstance(source, pd.DataFrame) else Path(source).suffix.lower()
    if options.sheet is not None and kind != ".xlsx":
        raise KoptError("--sheet is for .xlsx files only.")
    if isinstance(source, pd.DataFrame):
        return _frame(source, "The DataFrame")
    path = Path(source)
    if not path.exists():
        raise KoptError(f"There is no file {path}.")
    if not (size := path.stat().st_size) and path.is_file():
        raise KoptError(f"{path.name} is empty.")
    check_size(path.name, 0, 0, size)
    try:
        if kind in (".parquet", ".pq") or path.is_dir():
            return _parquet(path)
        if kind == ".xlsx":
            return workbook.read(path, expected, options.sheet)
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
    """A file, or a folder of parts."""
    whole = parquet.ParquetDataset(path.resolve())
    parts = [x.metadata for x in whole.fragments]
    size = sum(x.row_group(i).total_byte_size for x in parts for i in range(x.num_row_groups))
    check_size(path.name, sum(x.num_rows for x in parts), len(whole.schema), size)
    # Read as a dictionary, a long text that is repeated stays as small as it is in the file.
    texts = [x.name for x in whole.schema if str(x.type) in ("string", "large_string")]
    table = parquet.read_table(
        path.resolve(), read_dictionary=texts, coerce_int96_timestamp_unit="us"
    )
    cells = _frame(table.to_pandas(self_destruct=True), path.name)
    stored = (whole.schema.pandas_metadata or {}).get("columns", ())
    for name in {x["name"] for x in stored if x["pandas_type"] == "categorical"} & {*cells.columns}:
        cells.columns[name] = cells.columns[name].astype("category")
    cells.packed_texts = {name.strip() for name in texts}
    return cells
