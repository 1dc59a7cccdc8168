"""Telling numbers, dates and categories from their text, without guessing where it is ambiguous."""

import numpy as np
import pandas as pd

from ...errors import KoptError, unknown

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?", "-", "–", "—", ".")
_ORDERS = ("day-first", "month-first")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"(?:[ t,]+\d{1,2}:\d\d.*)?"
_NUMBERED_DATE = rf"\d{{1,2}}[-/.]\d{{1,2}}[-/.](?:\d{{4}}|\d\d){_TIME}"
_PLAIN_DATE = (
    rf"(?:\d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}"
    rf"|(?:[a-z]+,? )?(?:\d{{1,2}}[a-z.]{{0,2}}[- ]{_MONTH}"
    rf"|{_MONTH} \d{{1,2}}[a-z]{{0,2}}),?[- ]\d{{2,4}}){_TIME}"
)


def kind(column: pd.Series) -> str:
    return {"f": "numeric", "M": "date"}.get(column.dtype.kind, "categorical")


def _number(mark: str) -> str:
    group = "[, '’]" if mark == "." else "[. '’]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}})"
    return rf"[-+]?(?:(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?|inf|infinity)"


def parse(
    cells: pd.DataFrame, separator: str | None, decimal: str | None, dates: str | None
) -> pd.DataFrame:
    """Each column as floats, timestamps, or text in lower case."""
    if decimal not in (None, ".", ","):
        raise KoptError(f"--decimal must be . or , and not {decimal!r}.")
    if dates not in (None, *_ORDERS):
        raise unknown("order of dates", str(dates), _ORDERS)
    texts = {name: _tidy(cells[name]) for name in cells}
    # Only a column's distinct values are read, each under the number of its first row.
    values = {name: text.dropna().drop_duplicates() for name, text in texts.items()}
    bare = {name: _bare(x) for name, x in values.items()}
    fits = {
        name: {mark: x.str.fullmatch(_number(mark)) for mark in ".,"} for name, x in bare.items()
    }
    marks = {name: [mark for mark, ok in found.items() if ok.all()] for name, found in fits.items()}
    proven = {found[0] for found in marks.values() if len(found) == 1}
    hint = decimal or (proven.pop() if len(proven) == 1 else None)

    table = {}
    for name, text in texts.items():
        if marks[name]:
            mark = _decimal_mark(name, bare[name], marks[name], hint, separator)
            parsed = _numbers(name, bare[name], mark)
        elif (is_date := values[name].str.fullmatch(f"{_NUMBERED_DATE}|{_PLAIN_DATE}")).all():
            parsed = _dates(name, values[name], dates)
        else:
            _refuse_strays(name, text, values[name], fits[name]["."] | fits[name][","], "numbers")
            _refuse_strays(name, text, values[name], is_date, "dates")
            table[name] = text
            continue
        table[name] = parsed.set_axis(values[name]).reindex(text).set_axis(text.index)
    return pd.DataFrame(table)


def _tidy(cells: pd.Series) -> pd.Series:
    text = cells.str.normalize("NFKC") if cells.str.contains(r"[^ -~]").any() else cells
    text = text.str.strip().str.lower().str.replace(r"\s\s+", " ", regex=True)
    return text.mask(text.isin(_MISSING))


def _bare(values: pd.Series) -> pd.Series:
    """Without currency and percent signs, and with a plain minus, also for an accountant's (5)."""
    values = values.str.replace("−", "-").str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    return values.str.replace(r"^([-+]?)[$€£¥] ?", r"\1", regex=True).str.replace(
        r" ?[$€£¥%]$", "", regex=True
    )


def _decimal_mark(
    name: str, values: pd.Series, possible: list[str], hint: str | None, separator: str | None
) -> str:
    if len(possible) == 1:
        return possible[0]
    marked = values[values.str.contains("[.,]")]
    if hint or marked.empty:
        return hint or "."
    if separator != ";" and "," not in marked.iloc[0]:
        return "."
    raise KoptError(
        f"Column {name!r}, row {marked.index[0]}: {marked.iloc[0]!r} is ambiguous, as its mark may "
        "be for decimals or thousands. Give the decimal mark: --decimal . or --decimal ,"
    )


def _numbers(name: str, values: pd.Series, mark: str) -> pd.Series:
    plain = values.str.replace("[, '’]" if mark == "." else "[. '’]", "", regex=True)
    numbers = plain.str.replace(",", ".").astype("Float64").astype("float64")
    if len(endless := values[~(np.abs(numbers) < 1e150)]):
        raise KoptError(
            f"Column {name!r}, row {endless.index[0]}: {endless.iloc[0]!r} is infinite or too "
            "large. Remove it, or leave the cell empty."
        )
    return numbers


def _dates(name: str, values: pd.Series, order: str | None) -> pd.Series:
    numbered = values.str.fullmatch(_NUMBERED_DATE)
    parts = values[numbered].str.extract(r"(\d+)\D(\d+)").astype("int64")
    first, second = parts[0], parts[1]
    possible = [x for x, month in zip(_ORDERS, (second, first), strict=True) if (month <= 12).all()]
    possible = [x for x in possible if order in (None, x)]
    if not possible:
        raise KoptError(
            f"Column {name!r} has dates that aren't all {order or 'day-first or all month-first'}."
        )
    if len(possible) == 2 and len(unclear := parts[first != second]):
        raise KoptError(
            f"Column {name!r}, row {unclear.index[0]}: the date {values[unclear.index[0]]!r} is "
            "ambiguous. Give --dates day-first or --dates month-first."
        )
    if possible[0] == "day-first":
        values = values.mask(
            numbered, values.str.replace(r"^(\d+)\D(\d+)\D", r"\2/\1/", regex=True)
        )
    parsed = pd.to_datetime(values.str.upper(), format="mixed", utc=True, errors="coerce")
    if len(wrong := values[parsed.isna()]):
        raise KoptError(f"Column {name!r}, row {wrong.index[0]}: {wrong.iloc[0]!r} is not a date.")
    return parsed


def _refuse_strays(
    name: str, text: pd.Series, values: pd.Series, fits: pd.Series, what: str
) -> None:
    """A few words among many numbers are a mistake in the file, not a set of categories."""
    strays = values[~fits]
    if strays.empty:
        raise KoptError(f"Column {name!r} mixes decimal points and decimal commas.")
    if fits.sum() > 10 and (text.isin(strays).sum() < 0.1 * text.count() or len(strays) == 1):
        raise KoptError(
            f"Column {name!r} holds {what}, but row {strays.index[0]} has {strays.iloc[0]!r}. "
            "Correct it, or leave the cell empty."
        )
