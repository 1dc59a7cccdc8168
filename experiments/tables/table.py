"""From a table as it was read to the rows and columns that a model learns from."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ..errors import KoptError, unknown
from . import encoding, leaks, parsing, reading, targets, totals
from .columns import Column
from .layout import Cells
from .options import Options, spelled

MIN_ROWS = 20
_COLUMNS_SHOWN = 200


@dataclass
class Table:
    """The columns that have a use, in the rows that have a target.

    Attributes:
        groups: Codes for the rows that must stay together, if any must.
        notes: All that was inferred or left out.
        details: A line for each column. These show cells, so they are for the terminal only.
    """

    target: Column
    features: list[Column]
    groups: np.ndarray | None
    time: Column | None
    notes: list[str]
    details: list[str]


def load(source: pd.DataFrame | str | Path, options: Options) -> Table:
    cells = reading.read(source, [] if options.target is None else [options.target], options)
    options = _as_spelled(options, cells)
    columns = _parsed(cells, options)
    target = targets.settled(columns.pop(str(options.target)), options.task)
    group = columns.get(options.group or "")
    if not (options.group or options.time):
        chosen = [*options.keep, *options.categorical]
        group = leaks.repeating_id(x for x in columns.values() if x.name not in chosen)
    reasons = {name: _why_not(x, target, group, options) for name, x in columns.items()}
    left_out = dict.fromkeys(options.drop, "--drop") | {k: x for k, x in reasons.items() if x}
    used = sorted(columns.keys() - left_out.keys(), key=str.casefold)
    features = [_as_feature(columns[name], options) for name in used]
    omitted = ", ".join(f"{name} ({why})" for name, why in left_out.items())
    if not features:
        raise KoptError(
            f"{cells.source} has no column to predict {target.name!r} from. "
            f"Left out: {omitted or 'none'}. --keep uses one anyway."
        )
    time = columns.get(options.time or "")
    groups, grouping = _groups(group, [*features, time] if time else features, target, options)
    notes = [*_overview(cells, target), *cells.notes, *grouping]
    if left_out:
        notes.append(f"Columns left out: {omitted}. --keep uses one anyway.")
    details = [_detail(x, x is target, cells.rows) for x in [target, *features[:_COLUMNS_SHOWN]]]
    if len(features) > _COLUMNS_SHOWN:
        details.append(f"{len(features) - _COLUMNS_SHOWN:,} more columns are used.")
    return Table(target, features, groups, time, notes, details)


def _as_spelled(options: Options, cells: Cells) -> Options:
    """The options, with each column's name as the table spells it."""
    target = targets.name_in(cells, options.target)

    def named(name: str, option: str) -> str:
        if (found := spelled(name, cells.columns)) is None:
            raise unknown(f"column for --{option}:", str(name), cells.columns)
        if found == target and option != "categorical":
            raise KoptError(f"{target!r} is the target, so it can't be given to --{option}.")
        return found

    return dataclasses.replace(
        options,
        target=target,
        group=None if options.group is None else named(options.group, "group"),
        time=None if options.time is None else named(options.time, "time"),
        drop=[named(x, "drop") for x in options.drop],
        keep=[named(x, "keep") for x in options.keep],
        categorical=[named(x, "categorical") for x in options.categorical],
    )


def _leave_out(cells: Cells, is_unwanted: np.ndarray, reason: str) -> None:
    if is_unwanted.any():
        cells.skipped[reason] = cells.rows[is_unwanted].tolist()
        cells.rows = cells.rows[~is_unwanted]
        for name, column in cells.columns.items():
            cells.columns[name] = column[~is_unwanted].reset_index(drop=True)


def _parsed(cells: Cells, options: Options) -> dict[str, Column]:
    """The columns that have a use, in the rows that have a target."""
    target = str(options.target)
    _leave_out(cells, np.isin(np.arange(len(cells.rows)), totals.labelled(cells.columns)), "totals")
    # Such a row may be a remark, whose words mustn't spoil a column of numbers.
    is_blank = cells.columns[target].astype("string").str.strip().fillna("") == ""
    _leave_out(cells, is_blank.to_numpy(bool), f"with an empty {target!r}")
    _check_enough(cells, target)
    wanted = {x: parsing.Wanted("categorical", ("",)) for x in options.categorical}
    for name in list(cells.columns):
        if name == options.group or (name != options.time and leaks.is_named_as_id(name)):
            is_key = name == options.group or name in options.drop
            wanted.setdefault(name, parsing.Wanted("categorical" if is_key else None, is_id=True))
        elif name in options.drop and name != options.time:
            del cells.columns[name]
    wanted[target] = targets.wanted(cells, target, options)
    columns = parsing.Parser(cells, options).parse(cells.columns, wanted)

    def leave_out(is_unwanted: np.ndarray, reason: str) -> None:
        _leave_out(cells, is_unwanted, reason)
        for column in columns.values() if is_unwanted.any() else ():
            column.values = column.values[~is_unwanted]

    sums = totals.by_their_sums(list(columns.values()))
    leave_out(np.isin(np.arange(len(cells.rows)), sums), "sums of other rows")
    for name in filter(None, (target, options.time)):
        leave_out(columns[name].is_missing, f"with no value for {name!r}")
    _check_enough(cells, target)
    if options.time and columns[options.time].kind == "categorical":
        raise KoptError(
            f"--time needs dates or numbers, but {options.time!r} holds "
            f"{columns[options.time].summary()}."
        )
    return columns


def _check_enough(cells: Cells, target: str) -> None:
    if len(cells.rows) < MIN_ROWS:
        raise KoptError(
            f"{cells.source} has {len(cells.rows)} rows with a {target!r}; "
            f"at least {MIN_ROWS} are needed."
        )


def _why_not(column: Column, target: Column, group: Column | None, options: Options) -> str | None:
    if column.name in options.drop:
        return "--drop"
    if len(pd.unique(column.values)) < 2:
        return "constant" if len(column.known) else "empty"
    if column.name in options.keep:
        return None
    if column is group:
        return "the group"
    if column.name == options.time:
        return "the time" if column.kind == "numeric" else None
    if leaks.is_copy(column, target):
        return "a copy of the target"
    if column.name not in options.categorical and leaks.is_id(column):
        return f"ID-like: {column.remark}" if column.remark else "ID-like"
    return None


def _as_feature(column: Column, options: Options) -> Column:
    """An ID isn't a quantity."""
    is_id = column.is_whole and leaks.is_named_as_id(column.name)
    if is_id and column.name not in options.keep:
        return dataclasses.replace(column.as_categories(), remark="an ID, by its name")
    return column


def _groups(
    group: Column | None, columns: list[Column], target: Column, options: Options
) -> tuple[np.ndarray | None, list[str]]:
    """Equal rows of two groups are two observations, so groups are never joined."""
    if group is not None:
        how = "" if options.group else f" It looks like an ID; --keep {group.name!r} uses it."
        note = f"Rows are split in {len(pd.unique(group.known)):,} groups by {group.name!r}.{how}"
        alone = group.codes().max() + group.is_missing.cumsum()
        return np.where(group.is_missing, alone, group.codes()), [note]
    features = [x.values for x in columns]
    codes = leaks.row_codes([*features, target.values])
    if not (repeats := len(codes) - codes.max() - 1):
        return None, []
    if leaks.repeat_by_chance(features, target.values):
        return None, [f"Rows that repeat others, as they must with so few values: {repeats:,}."]
    return codes, [f"Rows that repeat others: {repeats:,}. Identical rows stay in one split."]


def _overview(cells: Cells, target: Column) -> list[str]:
    how = f"classification with {len(target.keys)} classes" if len(target.keys) else "regression"
    how += "" if encoding.log_offset(target) is None else ", on a log scale for its long tail"
    found = {reason: rows for reason, rows in cells.skipped.items() if rows}
    skipped = "; ".join(f"{len(x):,} {reason} (first in row {x[0]})" for reason, x in found.items())
    rows = f"Rows used: {len(cells.rows):,}." + (f" Rows left out: {skipped}." if skipped else "")
    return [f"Task: predict {target.name!r}, {how}.", rows]


def _detail(column: Column, is_target: bool, rows: np.ndarray) -> str:
    text = f"Column {column.name}: {column.summary()}"
    if len(column.keys) > encoding.MAX_LEVELS and not is_target:
        text += f"; only the {encoding.MAX_LEVELS} commonest get an input"
    if column.kind != "categorical":
        low, high = encoding.usual_range(column.known)
        if len(far := rows[(column.values < low) | (column.values > high)]):
            text += f"; {len(far):,} far from the rest (first in row {far[0]})"
    return f"{text}."
