"""A column's values, whatever their kind."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

from . import dates

Kind = Literal["numeric", "date", "categorical"]
Spelling = dict[str, str]
"""For each mark in numbers, the decimal mark that it implied. For dates, `order` and `times`."""


@dataclass
class Column:
    """Numbers, dates or categories, as one array.

    Attributes:
        values: Numbers, or days since 1970, with NaN for missing; or indices into `keys`, with -1.
        keys: The categories, as text.
        labels: The same, in their own types.
        remark: What a user should know of how it was read.
    """

    name: str
    kind: Kind
    values: np.ndarray
    keys: pd.Index = field(default_factory=lambda: pd.Index([]))
    labels: pd.Index = field(default_factory=lambda: pd.Index([]))
    unit: str = ""
    remark: str = ""
    spelling: Spelling = field(default_factory=dict)

    @property
    def is_missing(self) -> np.ndarray:
        return self.values < 0 if self.kind == "categorical" else np.isnan(self.values)

    @property
    def known(self) -> np.ndarray:
        return self.values[~self.is_missing]

    @property
    def is_whole(self) -> bool:
        return self.kind == "numeric" and bool(np.all(self.known % 1 == 0))

    def codes(self) -> np.ndarray:
        """Equal for equal values, and -1 for missing ones."""
        return self.values if self.kind == "categorical" else pd.factorize(self.values)[0]

    def as_categories(self) -> "Column":
        if self.kind == "categorical":
            return self
        codes, distinct = pd.factorize(self.values, sort=True)
        labels = [dates.as_text(x) if self.kind == "date" else plain(x) for x in distinct.tolist()]
        return Column(self.name, "categorical", codes, pd.Index(map(str, labels)), pd.Index(labels))

    def summary(self) -> str:
        """Enough to see a misreading by."""
        known, missing = self.known, int(self.is_missing.sum())
        if self.kind == "categorical":
            counts = np.bincount(known)
            commonest = np.argsort(-counts, kind="stable")[:3]
            common = [f"{_short(self.labels[i])} ({counts[i]:,})" for i in commonest if counts[i]]
            text = f"{len(pd.unique(known)):,} categories, most often {', '.join(common)}"
        elif self.spelling.get("times") == dates.CLOCK:
            text = dates.CLOCK
        elif self.kind == "date":
            text = f"dates from {dates.as_text(known.min())} to {dates.as_text(known.max())}"
        else:
            unit = {"": "", "%": ", from percentages"}.get(self.unit, f" {self.unit}")
            text = f"numbers from {known.min():.7g} to {known.max():.7g}{unit}"
        return "; ".join(
            filter(None, [text, f"{missing:,} missing" if missing else "", self.remark])
        )


def plain(number: float) -> Any:
    return int(number) if float(number).is_integer() else number


def _short(label: Any) -> str:
    text = re.sub(r"\s+", " ", str(label))
    return text if len(text) <= 30 else f"{text[:27]}..."
