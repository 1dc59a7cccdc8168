"""Reading a file of separated values."""

import contextlib
import csv
import gzip
import io
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from bs4 import UnicodeDammit

from ..errors import KoptError
from . import layout
from .layout import Cells, Row
from .options import MAX_BYTES, check_size

TEXT = pd.StringDtype("pyarrow")
# Of those that fit equally, a comma is the least likely, since it also stands inside numbers.
_SEPARATORS = "\t;|,"
_ROWS_SNIFFED, _LONGEST_LINE = 200, 2**24
_OPEN = r'"(.*[^"])?'


class _QuoteError(KoptError):
    def __init__(self, row: int) -> None:
        self.row = row


class _File:
    def __init__(self, path: Path) -> None:
        self.name = path.name
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            # Counted first, since a small file may unpack to more than there is memory for.
            lines = 0
            while part := file.read(_LONGEST_LINE):
                found = max(part.count(b"\n"), part.count(b"\r"))
                check_size(
                    self.name, (lines := lines + found) - layout.HEADER_WITHIN, 0, file.tell()
                )
                if not found and len(part) == _LONGEST_LINE:
                    raise KoptError(f"{self.name} has a line of over 16 MiB, which is the limit.")
            file.seek(0)
            self.bytes = file.read()
        decoded = UnicodeDammit(self.bytes, user_encodings=["utf-8", "windows-1252"])
        self._encoding, start = decoded.original_encoding, (decoded.unicode_markup or "")[:10_000]
        if "\0" in start:
            raise KoptError(f"{self.name} isn't text. Save it as CSV, with the encoding UTF-8.")
        # Excel writes and obeys such a first line.
        hint = re.match(r'"?sep=(.)"?[\r\n]', start)
        self.declared = hint[1] if hint else None
        self.joined_lines = 0

    def rows(self, separator: str, **dialect: Any) -> Iterator[Row]:
        lines = io.TextIOWrapper(io.BytesIO(self.bytes), self._encoding, newline="")
        first = lines.readline().removeprefix("\ufeff")
        text = itertools.chain(["" if self.declared else first], lines)
        reader = csv.reader(text, delimiter=separator, skipinitialspace=True, **dialect)
        self.joined_lines = end = 0
        try:
            for cells in reader:
                number, end = end + 1, reader.line_num
                if end > number and dialect.get("strict"):
                    self._check_joined(number, cells, separator)
                    self.joined_lines += end - number
                yield number, cells
        except csv.Error:
            raise _QuoteError(end + 1) from None

    def _check_joined(self, number: int, cells: list[str], separator: str) -> None:
        """Two stray quotes make a valid cell of all the rows between them."""
        for cell in cells:
            later = cell.splitlines()[1:]
            if later and len(cells) > 1:
                counts = {line.count(separator) for line in later[:-1] if line}
                is_two_rows = len(later) == 1 and cell.count(separator) == len(cells) - 1 > 1
                if counts == {len(cells) - 1} or is_two_rows:
                    raise _QuoteError(number)


def _sample(file: _File, separator: str) -> list[Row]:
    rows = list[Row]()
    with contextlib.suppress(_QuoteError):
        rows.extend(itertools.islice(file.rows(separator), 5 * _ROWS_SNIFFED))
    return [x for x in layout.top_of(iter(rows), _ROWS_SNIFFED) if "".join(x[1]).strip()]


def _fit(file: _File, separator: str, expected: Collection[str]) -> tuple[bool, float]:
    """Whether it shows an expected name, and how many rows it makes as wide as their header."""
    if not (rows := _sample(file, separator)):
        return False, 0
    header = rows[layout.header_among(rows[: layout.HEADER_WITHIN], expected)][1]
    is_named, matches = layout.names_any(header, expected), 0
    if is_named or len(header) > 1:
        matches = sum(len(cells) == len(header) for _, cells in rows)
    return is_named, matches + (len(header) > 1) / 2


def _as_series(cells: Sequence[Any]) -> pd.Series:
    return pd.Series(cells, dtype=TEXT)


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(MAX_BYTES - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


@_long_cells()
def read(path: Path, expected: Collection[str], separator: str | None) -> Cells:
    file = _File(path)
    separator = (
        separator or file.declared or max(_SEPARATORS, key=lambda x: _fit(file, x, expected))
    )

    def arranged(**dialect: Any) -> Cells:
        rows = file.rows(separator, strict=True, **dialect)
        return layout.arrange(rows, file.name, expected, _as_series)

    try:
        cells = arranged()
    except _QuoteError as error:
        try:
            # Some databases write a quote inside a cell as \".
            cells = arranged(escapechar="\\")
        except KoptError:
            raise _explained(file, separator, expected, error.row) from None
    cells.separator = separator
    if file.joined_lines:
        cells.notes.append(f"Lines that carry on a quoted cell from above: {file.joined_lines:,}.")
    return cells


def _explained(file: _File, separator: str, expected: Collection[str], row: int) -> KoptError:
    top = _sample(file, separator)[: layout.HEADER_WITHIN]
    header = top[layout.header_among(top, expected)][1] if top else []
    as_typed = next(x for n, x in file.rows(separator, quoting=csv.QUOTE_NONE) if n >= row)
    opened = (name for name, x in zip(header, as_typed, strict=False) if re.fullmatch(_OPEN, x))
    where = next((f"Column {name!r}, row {row}" for name in opened), f"Row {row}")
    return KoptError(
        f"{where} of {file.name} has a quote that isn't closed at the end of its cell. Close it, "
        'and write a quote inside such a cell as "". If that is no cell, give --separator.'
    )
