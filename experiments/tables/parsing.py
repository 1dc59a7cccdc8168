"""Telling numbers, dates and categories apart. A column that has a type keeps it."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ..errors import KoptError
from . import dates, numbers
from .categories import tidy, without_slips
from .columns import Column, Kind, Spelling, plain
from .layout import Cells
from .options import SERIAL, Options
from .text import TEXT

NO_VALUE = ("", "n/a", "#n/a", "nan", "null", "<na>", "?", "\\n")
MAYBE_NO_VALUE = ("na", "-", "–", "—", ".")
# Among categories, each of these may be one.
_NO_NUMBER = (
    r"none|nil|nat|unknown|unk|missing|undefined|empty|blank|tbd|n\.? ?[ad]\.?|n/[dk]|-+|\.+|\?+"
    r"|not? (?:available|applicable|known|data|value|answer|recorded|reported|specified|given)"
    r"|#[a-z/0_ ]+[!?]|#+|err:\d+"
)
_FEW = 10


@dataclass(frozen=True)
class Wanted:
    """What is known of a column beforehand.

    Attributes:
        missing: The texts that stand for no value.
        near: A day that its dates are around.
        is_id: Whether words among its numbers are no fault.
        learned: How the column was spelled in training, if these are new rows.
    """

    kind: Kind | None = None
    missing: tuple[str, ...] = NO_VALUE + MAYBE_NO_VALUE
    near: float | None = None
    is_id: bool = False
    learned: Spelling | None = None


def _as_text(cell: object) -> str:
    """A typed number among texts, so that its point can't be taken for a thousands mark."""
    if isinstance(cell, float):
        return re.sub(r"\.\d{3}$", r"\g<0>0", repr(plain(float(cell))))
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)


class _Distinct:
    """A column's distinct values as text, each under the number of its first row."""

    def __init__(self, name: str, cells: pd.Series, rows: np.ndarray, missing: tuple[str, ...]):
        try:
            self.codes, self.labels = pd.factorize(cells)
        except (TypeError, NotImplementedError):
            raise KoptError(
                f"Column {name!r} holds lists or records. Give --drop {name!r}."
            ) from None
        if isinstance(self.labels, pd.CategoricalIndex):
            self.labels = self.labels.astype(self.labels.categories.dtype)
        # Each new value has a higher code than all before it.
        firsts = np.flatnonzero(np.diff(np.maximum.accumulate(self.codes), prepend=-1))
        is_text = isinstance(self.labels.dtype, pd.StringDtype)
        spelled = self.labels.array if is_text else [*map(_as_text, self.labels)]
        self.spelled = pd.Series(spelled, rows[firsts], TEXT)
        self.counts = pd.Series(np.bincount(self.codes[self.codes >= 0]), rows[firsts])
        self.name, self.all = name, tidy(self.spelled)
        self.texts = self.all[~self.all.isin(missing)]

    def share(self, chosen: pd.Series) -> float:
        """That of the cells which have these values, among those that have any of `chosen`'s."""
        counts = self.counts[chosen.index]
        return float(counts[chosen].sum() / counts.sum())

    def spread(self, values: np.ndarray, of: pd.Series, missing: float) -> np.ndarray:
        """For each row, from one for each of these distinct values."""
        by_code = np.full(len(self.all) + 1, missing, values.dtype)
        by_code[np.searchsorted(self.all.index, of.index)] = values
        return by_code[self.codes]

    def categories(self, remark: str = "", is_declared: bool = False) -> Column:
        own = self.spelled[self.texts.index].str.strip()
        keys = own if is_declared else without_slips(own, self.counts[own.index].to_numpy())
        if len(slips := own[own != keys]):
            example = f"{slips.iloc[0]!r} as {keys[slips.index[0]]!r}"
            remark = f"{remark}; spellings taken for slips: {len(slips):,}, such as {example}"
        usual = own[own == keys].drop_duplicates().sort_values()
        usual = usual.sort_values(key=tidy, kind="stable")
        labels = self.labels[np.searchsorted(self.all.index, usual.index)]
        values = self.spread(pd.Index(usual).get_indexer(keys).astype("int32"), keys, -1)
        return Column(
            self.name, "categorical", values, pd.Index(usual), labels, "", remark.strip("; ")
        )


class Parser:
    """Reads the columns of one table, and learns its decimal mark from those that prove it."""

    def __init__(self, cells: Cells, options: Options) -> None:
        self._rows, self._separator, self._options = cells.rows, cells.separator, options
        self._is_from_people, self._packed_texts = cells.is_from_people, cells.packed_texts
        self._order = None if options.dates == SERIAL else options.dates
        self._proven: set[str] = set()

    def parse(self, cells: dict[str, pd.Series], wanted: dict[str, Wanted]) -> dict[str, Column]:
        """Empties `cells` as it goes, since a large table's text takes the most room."""
        names, found = list(cells), {}
        for is_last_try in (False, True):
            for name in list(cells):
                try:
                    found[name] = self._dated(name, cells[name], wanted.get(name, Wanted()))
                    del cells[name]
                except numbers.AmbiguousError as error:
                    if is_last_try:
                        raise KoptError(str(error)) from None
            # Between commas, a quoted "1,2" may as well be a pair.
            if len(self._proven) == 1 and self._proven != {self._separator}:
                mark = self._options.decimal or self._proven.pop()
                self._options = replace(self._options, decimal=mark)
        return {name: found[name] for name in names}

    def _dated(self, name: str, cells: pd.Series, wanted: Wanted) -> Column:
        """The column, as dates if its numbers are a spreadsheet's counts of days."""
        options = self._options
        is_date = wanted.kind == "date" and _begins_with_serials(cells)
        column = self._column(name, cells, replace(wanted, kind="numeric") if is_date else wanted)
        is_open = self._is_from_people and wanted.kind is None and not wanted.is_id
        is_open = is_open and name != options.target and name not in options.keep
        if column.kind != "numeric" or column.unit or not (is_date or is_open):
            return column
        days = dates.from_serials(name, column.values, is_date, options.dates == SERIAL)
        if days is None:
            return self._column(name, cells, wanted) if is_date else column
        return Column(name, "date", days, remark="from a spreadsheet's counts of days")

    def _column(self, name: str, cells: pd.Series, wanted: Wanted) -> Column:
        is_category = cells.dtype == "category" and name not in self._packed_texts
        if wanted.kind is None and (is_category or pd.api.types.is_bool_dtype(cells)):
            wanted = replace(wanted, kind="categorical", missing=("",))
        typed = _typed(name, cells)
        if typed and wanted.kind in (None, typed.kind):
            return self._checked(typed, cells.isna().to_numpy())
        distinct = _Distinct(name, cells, self._rows, wanted.missing)
        if wanted.kind == "categorical":
            return distinct.categories(is_declared=not wanted.is_id)
        texts = distinct.texts[~distinct.texts.str.fullmatch(_NO_NUMBER)]
        if texts.empty:
            nothing = np.full(len(cells), np.nan)
            return Column(name, wanted.kind, nothing) if wanted.kind else distinct.categories()
        amounts, is_date = numbers.Amounts(name, texts), texts.str.fullmatch(dates.PATTERN)
        if is_date.all() and wanted.kind != "numeric":
            days, spelling = dates.parse(name, texts, self._order, wanted.near, wanted.learned)
            column = Column(name, "date", distinct.spread(days, texts, np.nan), spelling=spelling)
            return self._checked(column, ~distinct.spread(np.ones(len(days), bool), texts, False))
        is_stored_as_text = self._separator is None and distinct.labels.inferred_type == "string"
        if wanted.kind is None and (remark := _why_codes(texts, is_stored_as_text)):
            return distinct.categories(remark)
        if amounts.is_number.all() and amounts.unit is not None and wanted.kind != "date":
            column = self._numeric(distinct, amounts, wanted.learned)
            return replace(column, remark="stored as text") if is_stored_as_text else column
        if wanted.is_id:
            return distinct.categories()
        return distinct.categories(_refuse_mixed(distinct, amounts, is_date, wanted.kind))

    def _numeric(
        self, distinct: _Distinct, amounts: numbers.Amounts, learned: Spelling | None
    ) -> Column:
        mark = amounts.mark(self._options.decimal, self._separator, learned)
        if len(amounts.marks) == 1:
            self._proven.add(mark)
        values = distinct.spread(amounts.values(mark), amounts.texts, np.nan)
        words = distinct.texts.drop(amounts.texts.index).tolist()
        remark = f"such as {', '.join(words[:3])}" if words else ""
        column = Column(distinct.name, "numeric", values, unit=amounts.unit or "", remark=remark)
        column.spelling = {x: mark for x in ".," if amounts.bare.str.contains(x, regex=False).any()}
        return self._checked(column, np.isnan(values))

    def _checked(self, column: Column, was_missing: np.ndarray) -> Column:
        if (is_endless := np.abs(column.values) > 1e150).any():
            at = is_endless.argmax()
            raise KoptError(
                f"Column {column.name!r}, row {self._rows[at]}: '{column.values[at]}' is infinite "
                f"or too large. Leave the cell empty, or give --drop {column.name!r}."
            )
        if far := int((column.is_missing & ~was_missing).sum()):
            column.remark = f"{far:,} of them dates such as 9999-12-31, which stand for none"
        # Counts and flags take half the room.
        with np.errstate(over="ignore"):
            narrow = column.values.astype("float32")
        if np.array_equal(narrow, column.values, equal_nan=True):
            column.values = narrow
        return column


def _begins_with_serials(cells: pd.Series) -> bool:
    return bool(cells.dropna()[:100].astype(str).str.fullmatch(r"\d{4,5}([.,]\d+)?").any())


def _why_codes(texts: pd.Series, is_stored_as_text: bool) -> str | None:
    if texts.str.fullmatch(r"\d+").all():
        if texts.str.match(r"0\d").any():
            return "codes, since some begin with 0"
        if texts.str.len().max() > 15:
            return "codes, since they are too long to be quantities"
    if is_stored_as_text and texts.str.fullmatch(r"[\d.,]+").all():
        is_uniform = texts.str.fullmatch(r"\d+").all() and texts.str.len().nunique() == 1
        if len(texts) <= 2 * _FEW or is_uniform:
            return "digits, but stored as text"
    return None


def _typed(name: str, cells: pd.Series) -> Column | None:
    kind = pd.api.types.infer_dtype(cells)
    if kind in ("integer", "floating", "mixed-integer-float", "decimal"):
        values = cells.astype("Float64" if kind != "decimal" else "float64")
        values = values.to_numpy("float64", na_value=np.nan)
        is_code = kind == "integer" and np.any(np.abs(values) >= 2**53)
        spelling = {".": "."} if np.any(values % 1 > 0) else {}
        return None if is_code else Column(name, "numeric", values, spelling=spelling)
    if kind in ("datetime64", "datetime", "date"):
        days = dates.in_days(pd.to_datetime(cells, utc=True, errors="coerce"))
        has_zone = any(getattr(x, "tzinfo", None) for x in cells.dropna()[:1])
        return Column(name, "date", days, spelling={"times": dates.ZONED} if has_zone else {})
    if kind in ("timedelta64", "timedelta"):
        seconds = pd.to_timedelta(cells).dt.total_seconds().to_numpy("float64", na_value=np.nan)
        return Column(name, "numeric", seconds, unit="s")
    return None


def _refuse_mixed(
    distinct: _Distinct, amounts: numbers.Amounts, is_date: pd.Series, kind: Kind | None
) -> str:
    """Words among many numbers are a fault in the file. Among a few, they get this remark."""
    texts, name = amounts.texts, distinct.name
    advice = "Correct it, or leave the cell empty."
    if kind is None:
        advice = f"Correct it, or give --categorical {name!r} or --drop {name!r}."
    is_bound = texts.str.fullmatch(numbers.BOUND)
    is_number = amounts.is_number & (
        (amounts.all_units == amounts.usual_unit) | (amounts.unit is not None)
    )
    for what, fits, near in (
        ("dates", is_date, is_date),
        ("numbers", is_number, amounts.is_number | is_bound),
    ):
        is_many = near.sum() > _FEW and (near.mean() > 0.5 or distinct.share(near) > 0.5)
        is_open_ended = what == "numbers" and is_bound.any() and distinct.share(fits) > 0.5
        is_required = kind == {"dates": "date", "numbers": "numeric"}[what]
        if (is_required or (kind is None and (is_many or is_open_ended))) and not fits.all():
            row, unit = fits.idxmin(), amounts.usual_unit and f" in {amounts.usual_unit!r}"
            raise KoptError(
                f"Column {name!r} holds {what}{unit}, but row {row} has {texts[row]!r}. {advice}"
            )
    return "numbers among words, read as categories" if distinct.share(is_number) > 0.5 else ""
