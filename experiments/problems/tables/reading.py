"""Reading a CSV, TSV or Parquet file as text cells. DuckDB works out the dialect."""

import glob
import re
from pathlib import Path

import duckdb
import pandas as pd

from ...errors import KoptError, unknown

MAX_BYTES, MAX_ROWS, MAX_COLUMNS = 2**31, 10_000_000, 2000
_HEADER_WITHIN = 30


def read(path: Path, target: str | None) -> tuple[pd.DataFrame, str, str | None]:
    """The cells by column, the target's name as the file spells it, and the separator if any.

    The index counts the rows below the header from 1.
    """
    if not path.is_file():
        raise KoptError(f"There is no file {path}.")
    if not 0 < (size := path.stat().st_size) <= MAX_BYTES:
        raise KoptError(
            f"{path.name} has {size:,} bytes; the limit is 2 GiB."
            if size
            else f"{path.name} is empty."
        )
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
            connection.execute("SET enable_progress_bar = false")
            is_parquet = path.suffix.lower() in (".parquet", ".pq")
            cells, separator = (_parquet if is_parquet else _text)(connection, path, target)
    except duckdb.Error as error:
        reason = " ".join(
            re.split(r"\n\s*(?:Possible|The search space|LINE \d|file =)", str(error))[0].split()
        )[:400]
        if re.search("(?i)unicode|utf-?8|utf-?16|encod", reason):
            reason = "It isn't UTF-8 text. Save it with the encoding UTF-8."
        raise KoptError(f"Can't read {path.name}. {reason}") from error
    names = {_folded(name): name for name in cells}
    if target is None:
        raise KoptError(
            f"Say which column to predict with --target. "
            f"{path.name} has: {', '.join(list(cells)[:40])}."
        )
    if target not in cells and _folded(target) not in names:
        raise unknown("target column", target, cells)
    return cells, target if target in cells else names[_folded(target)], separator


def _folded(name: str) -> str:
    return " ".join(name.casefold().split())


def _check_size(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS:
        raise KoptError(
            f"{path.name} is over the limit of {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns."
        )


def _literal(path: Path) -> str:
    # DuckDB takes a path as a pattern.
    return glob.escape(str(path.absolute()))


def _parquet(
    connection: duckdb.DuckDBPyConnection, path: Path, _: str | None
) -> tuple[pd.DataFrame, None]:
    table = connection.read_parquet(_literal(path), hive_partitioning=False)
    _check_size(path, *table.shape)
    cells = table.select("CAST(COLUMNS(*) AS VARCHAR)").df().astype("string")
    cells.index += 1
    return cells.loc[:, ~cells.columns.str.startswith("__index_level_")], None


def _text(
    connection: duckdb.DuckDBPyConnection, path: Path, target: str | None
) -> tuple[pd.DataFrame, str]:
    file, lenient = _literal(path), "all_varchar = true, null_padding = true, strict_mode = false"
    sniff = f"SELECT Delimiter, len(Columns) FROM sniff_csv(?, {lenient})"
    separator, width = connection.execute(sniff, [file]).fetchall()[0]
    _check_size(path, 0, width)
    # The header is read as a row, and a spare column catches rows that are too long.
    spare = {str(i): "VARCHAR" for i in range(width + 1)}
    query = f"""
        SELECT * FROM read_csv(
            ?, {lenient}, delim = ?, columns = ?, auto_detect = false, header = false,
            quote = '"', escape = '"', parallel = false, hive_partitioning = false
        ) LIMIT {MAX_ROWS + _HEADER_WITHIN}
    """
    cells = connection.execute(query, [file, separator, spare]).df().astype("string")
    cells = cells.apply(lambda column: column.str.strip()).replace("", None).dropna(how="all")
    if cells.empty:
        raise KoptError(f"{path.name} is empty.")
    header = _header_row(cells.iloc[:_HEADER_WITHIN], target)
    names, cells = cells.iloc[header], cells.iloc[header + 1 :].reset_index(drop=True)
    _check_size(path, len(cells), width)
    cells.index += 1
    if repeated := names[names.duplicated() & names.notna()].tolist():
        raise KoptError(f"{path.name} has two columns called {repeated[0]!r}.")
    unnamed = cells.loc[:, names.isna().to_numpy()]
    # A first column without a name is the row index that pandas and R write.
    stray = unnamed.drop(columns=cells.columns[0], errors="ignore").dropna(how="all")
    if len(stray):
        raise KoptError(
            f"Row {stray.index[0]} of {path.name} has a value, "
            f"{stray.iloc[0].dropna().iloc[0]!r}, in a column without a name. "
            "Is a separator unquoted?"
        )
    cells = cells.loc[:, names.notna().to_numpy()].set_axis(names.dropna().tolist(), axis=1)
    # Joined exports repeat their header.
    return cells[~cells.eq(cells.columns).fillna(False).all(axis=1)], separator


def _header_row(top: pd.DataFrame, target: str | None) -> int:
    """The first row that is about as full as any, and names the target if one does."""
    filled = top.notna().sum(axis=1).to_numpy()
    full = [i for i, count in enumerate(filled) if count > filled.max() / 2]
    named = [i for i in full if target and _folded(target) in map(_folded, top.iloc[i].dropna())]
    return (named or full)[0]
