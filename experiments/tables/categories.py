"""Which spellings are one category: in training only slips, and in new rows the nearest known."""

import numpy as np
import pandas as pd

_TRUTHS = dict.fromkeys(["true", "t", "yes", "y", "1"], "true")
_TRUTHS |= dict.fromkeys(["false", "f", "no", "n", "0"], "false")
_SHORT_WORDS = ("no", "y", "n", "m", "f", "t")
_GENOTYPE = "(?:" + "|".join(2 * x for x in "abcdefghijklmnopqrstuvwxyz") + ")+"


def tidy(cells: pd.Series) -> pd.Series:
    text = cells.str.normalize("NFKC") if cells.str.contains(r"[^ -~]").any() else cells
    return text.str.strip().str.lower().str.replace(r"[ \t\r\n]{2,}|[\t\r\n]", " ", regex=True)


def _as_word(texts: pd.Series) -> pd.Series:
    return tidy(texts).str.replace(r"([a-z])\.$", r"\1", regex=True)


def without_slips(spellings: pd.Series, counts: np.ndarray) -> pd.Series:
    """Each gets the commonest that differs only in case, spaces or a last full stop.

    In a short code such as Co, case may mean something, so there only a rare spelling is a slip. In
    a genotype such as Aa, none is.
    """
    words = _as_word(spellings)
    if words.is_unique:
        return spellings
    alike = pd.Series(counts, spellings.index).groupby(words)
    is_word = (words.str.len() > 2) | words.isin(_SHORT_WORDS)
    is_slip = (is_word | (counts < alike.transform("max") / 10)) & ~words.str.fullmatch(_GENOTYPE)
    return spellings.mask(is_slip, spellings[alike.transform("idxmax")].to_numpy())


def places(keys: pd.Index, levels: list[str]) -> np.ndarray:
    """Each key's place among the levels, by the nearest spelling that just one has; or else -1."""
    every = pd.Series([*levels, *keys], dtype="string")
    # Spreadsheets and pandas turn each of 7, 07 and 7.0 into the others.
    whole = _as_word(every).str.replace(r"^(-?)0*(\d+)(?:[.,]0+)?$", r"\1\2", regex=True)
    amounts = whole.str.replace(r"^(-?\d+)[.,](\d*[1-9])0*$", r"\1.\2", regex=True)
    is_truth = whole[: len(levels)].isin([*_TRUTHS, ""]).all()
    found = np.full(len(keys), -1)
    for texts in (every, _as_word(every), whole, whole.replace(_TRUTHS) if is_truth else amounts):
        known = texts[: len(levels)].drop_duplicates(keep=False)
        nearest = np.append(known.index, -1)[pd.Index(known).get_indexer(texts[len(levels) :])]
        found = np.where(found < 0, nearest, found)
    return found
