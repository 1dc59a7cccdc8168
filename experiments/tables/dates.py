"""Dates from the ways that people spell them, as days since 1970.

Each function takes a column's distinct texts in lower case, each under the number of its first row.
"""

import datetime
import re

import numpy as np
import pandas as pd

from ..errors import KoptError
from .options import ORDERS

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"(?:[ t,]+\d{1,2}:\d\d.*)?"
_NUMBERED = rf"(\d{{1,2}})[-/.](\d{{1,2}})[-/.](\d{{4}}|\d\d)({_TIME})"
_NAMED = (
    rf"(?:[a-z]+,? )?(?:\d{{1,2}}[a-z.]{{0,2}}[- ]{_MONTH}|{_MONTH} \d{{1,2}}[a-z]{{0,2}}),?[- ]"
)
_YEAR_FIRST = rf"\d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}{_TIME}|\d{{4}}-(?:0[1-9]|1[0-2])"
_OF_YEAR = r"(0[1-9]|1[0-2])[-/.]((?:19|20)\d\d)"
_CLOCK = r"(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?(?: ?[ap]m)?"
PATTERN = rf"{_NUMBERED}|{_YEAR_FIRST}|{_NAMED}(?:\d{{4}}|\d\d){_TIME}"
PATTERN += rf"|{_OF_YEAR}|{_MONTH}[-, ]+\d{{4}}|{_CLOCK}"
LOCAL, ZONED, CLOCK = "dates in local time", "times with a UTC offset", "times of day"
_YEARS_AHEAD = 15
# A spreadsheet counts days from 1899-12-30, and shows that count once a cell has lost its format.
_SERIAL_OF_1970 = 25_569
_SERIALS, _RECENT_SERIALS = (5_000, 73_000), (36_526, 49_674)
_NAMED_AS_DATE = r"(?i:(^|[\W_])(date|dob|birthday|birthdate)($|[\W_])|^day$)|[a-z]Date($|[A-Z])"


def in_days(stamps: pd.Series) -> np.ndarray:
    """A date such as 9999-12-31 is a database's word for none, and becomes NaN."""
    days = (stamps.dt.tz_localize(None) if stamps.dt.tz else stamps).to_numpy("datetime64[us]")
    days = (days - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    years = 1970 + days / 365.25
    return np.where((years > 1000) & (years < 2300), days, np.nan)


def as_text(days: float) -> str:
    return str(np.datetime64(int(np.floor(days)), "D"))


def from_serials(
    name: str, numbers: np.ndarray, is_date: bool, has_serials: bool
) -> np.ndarray | None:
    """Days since 1970, if these numbers are a spreadsheet's count of days; else None.

    Those of this century can't be told from quantities, unless the column's name says so, or the
    column `is_date`, or the user has said that the table `has_serials`.
    """
    known = numbers[~np.isnan(numbers)]

    def lie_within(low: int, high: int) -> bool:
        return bool(len(known) and low <= known.min() and known.max() <= high)

    is_recent = lie_within(*_RECENT_SERIALS)
    is_date = is_date or bool(re.search(_NAMED_AS_DATE, name))
    if (is_date and lie_within(*_SERIALS)) or (is_recent and has_serials):
        return numbers.astype("float64") - _SERIAL_OF_1970
    if is_recent and not np.any(known % 1) and len(np.unique(known)) > 10:
        first, last = (as_text(x - _SERIAL_OF_1970) for x in (known.min(), known.max()))
        raise KoptError(
            f"Column {name!r} has numbers from {known.min():.0f} to {known.max():.0f}, which is "
            f"how a spreadsheet counts the days from {first} to {last}. Give --dates serial if "
            f"they are dates, or --keep {name!r} if they are quantities."
        )
    return None


def _order(
    name: str, texts: pd.Series, parts: pd.DataFrame, given: str | None, learned: str | None
) -> str:
    first, second, last = (parts[i].astype("int64") for i in range(3))
    is_short = parts[2].str.len() == 2
    fits = {
        "day-first": first.between(1, 31) & second.between(1, 12),
        "month-first": first.between(1, 12) & second.between(1, 31),
        "year-first": is_short & (parts[0].str.len() == 2) & (second <= 12) & last.between(1, 31),
    }
    possible = [order for order in ORDERS if fits[order].all() and given in (None, order)]
    way_out = f"or --categorical {name!r} if these aren't dates"
    if not possible:
        order = given or max(fits, key=lambda x: fits[x].sum())
        row = fits[order].idxmin()
        raise KoptError(
            f"Column {name!r}, row {row}: {texts[row]!r} is no {order} date. Correct it, or give "
            f"--dates, {way_out}."
        )
    if learned in possible:
        return learned
    is_version = is_short & texts[parts.index].str.contains(r"^\d\.|^\d+\.\d\.")
    is_unclear = (first != second) | ("year-first" in possible)
    if not given and len(unclear := parts[is_version | (is_unclear & (len(possible) > 1))]):
        row, choices = unclear.index[0], " or ".join(f"--dates {x}" for x in possible)
        raise KoptError(
            f"Column {name!r}, row {row}: the date {texts[row]!r} is ambiguous. Give {choices}, "
            f"{way_out}."
        )
    return possible[0]


def _whole_years(years: pd.Series, near: float | None) -> pd.Series:
    """Two digits get the century that gives the shortest span, or that is `near` a known year."""
    numbers = years.astype("int64")
    short = np.unique(numbers[years.str.len() == 2])
    if not len(short):
        return years
    if near is None:
        latest = short[np.argmax(np.diff(short, append=short[0] + 100))]
        limit = datetime.date.today().year + _YEARS_AHEAD
        end = limit - (limit - latest) % 100
    else:
        end = int(near) + 50
    return years.mask(years.str.len() == 2, (end - (end - numbers) % 100).astype(years.dtype))


def parse(
    name: str,
    texts: pd.Series,
    order: str | None,
    near: float | None,
    learned: dict[str, str] | None,
) -> tuple[np.ndarray, dict[str, str]]:
    """The days, and how they are spelled. `near` is a day that they are known to be around."""
    near, spelling = None if near is None else 1970 + near / 365.25, {}
    spelled = texts.str.replace(f"^{_OF_YEAR}$", r"\2-\1", regex=True)
    if (is_clock := texts.str.fullmatch(_CLOCK)).all():
        spelled, spelling = "1970-01-01 " + texts, {"times": CLOCK}
    elif texts.str.contains(r":\d\d(?:\.\d+)? ?(?:[ap]m )?(?:z|utc|gmt|[-+]\d\d)").any():
        spelling = {"times": ZONED}
    if len(parts := texts[texts.str.fullmatch(_NUMBERED)].str.extract(_NUMBERED)):
        places = {"day-first": (2, 1, 0), "month-first": (2, 0, 1), "year-first": (0, 1, 2)}
        spelling["order"] = _order(name, texts, parts, order, (learned or {}).get("order"))
        year, month, day = (parts[i] for i in places[spelling["order"]])
        whole = _whole_years(year, near) + "-" + month + "-" + day + parts[3].fillna("")
        spelled.loc[parts.index] = whole
    short_named = rf"({_NAMED})(\d\d)({_TIME})"
    if len(parts := texts[texts.str.fullmatch(short_named)].str.extract(f"^{short_named}$")):
        spelled.loc[parts.index] = parts[0] + _whole_years(parts[1], near) + parts[2].fillna("")
    spelled = spelled.mask(spelled.str.contains(r"^(?:0\d|2[3-9]|[3-9]\d)\d\d[-/.]|[ -]9999\b"))
    parsed = pd.to_datetime(spelled.str.upper(), format="mixed", utc=True, errors="coerce")
    if len(wrong := texts[(parsed.isna() & spelled.notna()) | (is_clock & ~is_clock.all())]):
        raise KoptError(
            f"Column {name!r}, row {wrong.index[0]}: {wrong.iloc[0]!r} is not a date. Correct it, "
            f"or give --categorical {name!r}."
        )
    return in_days(parsed), spelling
