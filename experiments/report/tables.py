"""The leaderboard as text: for a terminal, a page, Markdown and a spreadsheet."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from .comparison import Comparison

MISSING = "–"


def number(x: float, digits: int = 4) -> str:
    if not math.isfinite(x):
        return MISSING
    return f"{x:,.0f}" if min(1000, 10**digits) <= abs(x) < 1e9 else f"{x:.{digits}g}"


def percent(x: float) -> str:
    if abs(x) < 10:
        return f"{x:+.0%}" if abs(x) >= 0.0995 else f"{x:+.1%}"
    return f"{number(x + 1, 2)}×" if math.isfinite(x) else "∞"


def budget(comparison: Comparison) -> str:
    study = comparison.study
    counts = {"epoch": study.epochs, "tuning trial": study.trials, "final seed": study.seeds}
    return ", ".join(f"{n} {noun}{'' if n == 1 else 's'}" for noun, n in counts.items())


def _gap(row: dict[str, Any]) -> str:
    if math.isnan(row["gap"]):
        return ""
    has_interval = row["gap_low"] > -1 or math.isfinite(row["gap_high"])
    interval = f" ({percent(row['gap_low'])} to {percent(row['gap_high'])})"
    return percent(row["gap"]) + (interval if has_interval else "")


def _tuned(row: dict[str, Any]) -> str:
    names = {"learning_rate": ""}
    shown = ", ".join(f"{names.get(name, f'{name} ')}{x:g}" for name, x in row["tuned"].items())
    return (shown or "as given") + (" (edge)" if row["edge"] else "")


def quality(comparison: Comparison) -> list[dict[str, str]]:
    """Who won, with what settings, and how sure that is."""
    metric, seeds = comparison.study.metric, comparison.study.seeds
    return [
        {
            "contender": row["contender"],
            "verdict": f"diverged {row['diverged']}/{seeds}" if row["diverged"] else row["verdict"],
            "val loss": number(row["val_loss"]),
            "gap (95% interval)": _gap(row),
            "test loss": number(row["test_loss"]),
            **({f"test {metric}": number(row[f"test_{metric}"], 3)} if metric else {}),
            "tuned rate": _tuned(row),
        }
        for row in comparison.rows
    ]


def effort(comparison: Comparison) -> list[dict[str, str]]:
    """What it takes to reach the target loss, and how much tuning matters."""
    return [
        {
            "contender": row["contender"],
            "updates": number(row["updates_to_target"]),
            "examples": number(row["examples_to_target"]),
            "seconds": number(row["seconds_to_target"], 2),
            "good rates": _range(row["good_rates"]),
            "untuned val loss": "diverged"
            if row["default_diverged"]
            else number(row["default_val_loss"]),
        }
        for row in comparison.rows
    ]


def _range(rates: list[float] | None) -> str:
    if not rates:
        return MISSING
    low, high = rates
    return f"{low:g} only" if low == high else f"{low:.2g} to {high:.2g} ({number(high / low, 2)}×)"


def markdown(comparisons: Sequence[Comparison]) -> str:
    def text(cell: str) -> str:
        return re.sub(r"([\\`*\[\]<>|&~$#!]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(cell.split()))

    lines = []
    for comparison in comparisons:
        rows = [a | b for a, b in zip(quality(comparison), effort(comparison), strict=True)]
        lines += [f"## {text(comparison.study.problem)}", "", text(comparison.verdict), ""]
        if rows:
            cells = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
            lines += [f"| {' | '.join(map(text, row))} |" for row in cells] + [""]
    return "\n".join(lines)


def csv(comparisons: Sequence[Comparison]) -> str:
    def cell(value: Any) -> Any:
        value = json.dumps(value) if isinstance(value, dict | list) else value
        # A spreadsheet would run such a cell as a formula.
        is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if is_formula else value

    rows = [{"problem": c.study.problem, **row} for c in comparisons for row in c.rows]
    return pd.DataFrame([{name: cell(x) for name, x in row.items()} for row in rows]).to_csv(
        index=False, lineterminator="\n"
    )
