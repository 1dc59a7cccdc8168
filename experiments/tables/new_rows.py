"""Reading new rows by what training learned about each column."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

from ..errors import KoptError
from . import categories, dates, numbers, parsing
from .columns import Column
from .encoding import MAX_LEVELS, Feature
from .layout import Cells
from .options import Options, spelled

_MULTIPLES = ("k", "m", "b", "mn", "bn", "mio", "thousand", "million", "billion")


def read(cells: Cells, features: list[Feature], options: Options) -> list[Column]:
    names = {x.name: spelled(x.name, cells.columns) for x in features}
    if missing := [repr(name) for name, found in names.items() if found is None]:
        raise KoptError(
            f"{cells.source} lacks what the model needs: the column {', '.join(missing[:40])}."
        )
    own = {name: cells.columns[str(found)] for name, found in names.items()}
    parsed = parsing.Parser(cells, options).parse(own, {x.name: _wanted(x) for x in features})
    return [_as_learned(parsed[x.name], x) for x in features]


def _wanted(feature: Feature) -> parsing.Wanted:
    """What the model knows as a category doesn't stand for a missing value."""
    levels = {x.lower() for x in feature.levels}
    missing = tuple(x for x in parsing.Wanted.missing if not x or x not in levels)
    near = feature.mean if feature.kind == "date" else None
    return parsing.Wanted(feature.kind, missing, near, learned=feature.spelling)


def _as_learned(column: Column, feature: Feature) -> Column:
    """With its categories in training's spelling. What would take a guess is refused."""
    if column.kind == "categorical":
        places = categories.places(column.keys, list(feature.levels))
        is_foreign = len(places) > 1 and len(column.known) > 2 and places.max() < 0
        if is_foreign and feature.width < MAX_LEVELS:
            now = f"no known category, but ones such as {column.keys[0]!r}"
            raise _misfit(column, now, f"others, such as {feature.levels[-1]!r}")
        keys = np.where(places < 0, column.keys, np.array(feature.levels, object)[places])
        return replace(column, keys=pd.Index(keys))
    now, then = (x.get("times", dates.LOCAL) for x in (column.spelling, feature.spelling or {}))
    if not len(column.known):
        return column
    if now != then and feature.spelling is not None:
        raise _misfit(column, now, then)
    if column.unit:
        is_other = feature.unit or numbers.changes_numbers(column.unit)
    elif feature.unit == "%":
        is_other = column.known.max() > max(1, min(feature.bounds[1], 2))
    else:
        is_other = feature.unit.lstrip("$€£") in _MULTIPLES
    if is_other and column.unit != feature.unit:
        units = (f"numbers in {x}" if x else "plain numbers" for x in (column.unit, feature.unit))
        raise _misfit(column, *units)
    return column


def _misfit(column: Column, now: str, then: str) -> KoptError:
    return KoptError(
        f"Column {column.name!r} holds {now}. The model has learned from {then}, so write them "
        "that way, and in the encoding UTF-8."
    )


def warn(column: Column, feature: Feature, rows: np.ndarray, is_used: np.ndarray) -> None:
    """Count the cells that the model can't use as they are."""
    found = {"missing": column.is_missing}
    if column.kind == "categorical":
        unknown = np.flatnonzero(~column.keys.isin(feature.levels))
        found["of no category that the model knows"] = np.isin(column.values, unknown)
    elif feature.scale:
        spread = feature.mean + 30 * feature.scale * np.array([-1, 1])
        low, high = spread if feature.spelling is None else feature.bounds
        why = "far from the values that the model knows, or in other units"
        found[why] = (column.values < low) | (column.values > high)
    affected = {why: rows[x & is_used] for why, x in found.items()}
    counts = [f"{len(x):,} {why} (first in row {x[0]})" for why, x in affected.items() if len(x)]
    if counts:
        warnings.warn(f"Cells of {column.name!r}: {'; '.join(counts)}.", stacklevel=4)
