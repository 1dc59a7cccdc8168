"""Numbers from the ways that people spell them, without guessing where that is ambiguous.

Each function takes a column's distinct texts in lower case, each under the number of its first row.
"""

import re
import unicodedata

import numpy as np
import pandas as pd

from ..errors import KoptError

_SIGNS = "".join(x for x in map(chr, range(0x20D0)) if unicodedata.category(x) == "Sc")
_CURRENCY = rf"[a-z]{{0,3}}[{_SIGNS}]|usd|eur|gbp|chf|jpy|cny|inr|brl|aud|cad|sek|kr\.?|rs\.?|rp"
_UNIT = rf"[a-zà-žμ°%{_SIGNS}][a-zà-žμ°/. {_SIGNS}]{{0,20}}[23]?"
_AMOUNT = rf"^([-+]?)(?:({_CURRENCY}) ?)?([-+]?[\d.,'’ ]*\d[.,]?(?:e[-+]?\d+)?) ?({_UNIT})?$"
_PLAIN = r"[-+]?[\d.,]+(?:e[-+]?\d+)?|[-+]?inf(?:inity)?"
_MOST_UNITS = 8
_WITH_DECIMAL_POINT = ("$", "us$", "usd", "£", "gbp", "₹", "¥")
BOUND = r"(?:[<>≤≥~]=? ?[-\d.,]+|[\d.,]+ ?\+)(?: ?[a-z]+)?"


class AmbiguousError(KoptError):
    """Another column may yet show which mark the file uses for decimals."""


def changes_numbers(unit: str) -> bool:
    """Whether a number may mean something else with it than without."""
    return bool(unit) and not re.fullmatch(_CURRENCY, unit)


def _pattern(mark: str) -> str:
    group = "[, '’]" if mark == "." else "[. '’]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}})"
    return rf"[-+]?(?:(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?|inf|infinity)"


class Amounts:
    """A column's texts, each taken apart into a bare number and its unit or currency."""

    def __init__(self, name: str, texts: pd.Series) -> None:
        self.name, self.texts, self.bare = name, texts, texts
        self.units = texts.iloc[:0]
        if len(dressed := texts[~texts.str.fullmatch(_PLAIN)]):
            # An accountant writes -5 as (5) or 5-.
            dressed = dressed.str.replace("−", "-").str.replace(r"^\((.*)\)$", r"-\1", regex=True)
            dressed = dressed.str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)
            dressed = dressed[dressed.str.fullmatch(_AMOUNT)]
            units = dressed.str.replace(_AMOUNT, r"\2\4", regex=True)
            if units.nunique() > _MOST_UNITS:
                # These are words, as in an address.
                dressed, units = dressed[units == ""], units[units == ""]
            self.bare = texts.copy()
            self.bare.loc[dressed.index] = dressed.str.replace(_AMOUNT, r"\1\3", regex=True)
            self.units = units[units != ""]
        self.all_units = self.units.reindex(texts.index, fill_value="")
        self.usual_unit = self.all_units.mode()[0]
        self._fits = {mark: self.bare.str.fullmatch(_pattern(mark)) for mark in ".,"}
        self.is_number = self._fits["."] | self._fits[","]
        self.marks = [mark for mark, fits in self._fits.items() if fits.all()]

    @property
    def unit(self) -> str | None:
        """The one unit, in the singular. It is None if they don't agree on one."""
        distinct = {re.sub(r"(?<=\w\w\w)s$|\.$", "", x) for x in self.units.unique()} or {""}
        # A suffix that some cells lack, as in 985 beside 1.8K, changes its numbers.
        is_partial = len(self.units) < len(self.texts) and any(
            map(changes_numbers, distinct - {"%"})
        )
        return distinct.pop() if len(distinct) == 1 and not is_partial else None

    def _error(self, row: int, complaint: str, kind: type[KoptError] = KoptError) -> KoptError:
        return kind(f"Column {self.name!r}, row {row}: {self.texts[row]!r} {complaint}")

    def mark(self, known: str | None, separator: str | None, learned: dict[str, str] | None) -> str:
        """The decimal mark. What is `known` or `learned` only settles what has two readings."""
        if not self.marks:
            other = "decimal points" if self._fits["."].mean() > 0.5 else "decimal commas"
            row = self._fits["." if "points" in other else ","].idxmin()
            raise self._error(row, f"stands among {other}. Correct it, or give --categorical.")
        if len(self.marks) == 1:
            return self.marks[0]
        is_marked = self.bare.str.contains("[.,]")
        marked = self.bare[is_marked]
        if known or marked.empty or (self.unit in _WITH_DECIMAL_POINT and "," in marked.iloc[0]):
            return known or "."
        # Whatever writes 950 without decimals wouldn't give all other values exactly three.
        wholes = self.bare[~is_marked].str.lstrip("-+0")
        is_regular = len(marked) >= 5 or marked.str.endswith("0").any()
        is_suspect = (wholes.str.len() > (0 if is_regular else 2)).any()
        if self.unit not in _WITH_DECIMAL_POINT and re.fullmatch(_CURRENCY, self.unit or ""):
            is_suspect = True
        if learned is None:
            learned = {} if is_suspect else {".": "."}
        mark = learned.get("," if "," in marked.iloc[0] else ".")
        if mark == "," or (mark and separator != ";"):
            return mark
        complaint = (
            "is ambiguous, as its mark may be for decimals or thousands. Give the decimal mark: "
            "--decimal . or --decimal ,"
        )
        raise self._error(marked.index[0], complaint, AmbiguousError)

    def values(self, mark: str) -> np.ndarray:
        plain = self.bare.str.replace("[, '’]" if mark == "." else "[. '’]", "", regex=True)
        numbers = plain.str.replace(",", ".").str.removeprefix("+").astype("float64[pyarrow]")
        numbers = pd.Series(numbers.to_numpy("float64"), self.texts.index)
        if self.unit == "%":
            if len(large := numbers.drop(self.units.index).loc[lambda x: x.abs() > 1]):
                complaint = "stands among percentages. Add its % sign, or give --categorical."
                raise self._error(large.index[0], complaint)
            numbers.loc[self.units.index] /= 100
        return numbers.to_numpy()
