"""The leaderboard as text: for a terminal, a page, Markdown and a spreadsheet."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from .comparison import Comparison
from .wording import counted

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
    most = max((row["replicates"] for row in comparison.rows), default=0)
    replicates = ("" if study.seeds else "up to ") + counted(most, "replicate")
    return (
        f"{counted(study.epochs, 'epoch')}, {counted(study.trials, 'tuning trial')}, {replicates}"
    )


def _gap(row: dict[str, Any]) -> str:
    if math.isnan(row["gap"]):
        return ""
    has_interval = row["gap_low"] > -1 or math.isfinite(row["gap_high"])
    interval = f" ({percent(row['gap_low'])} to {percent(row['gap_high'])})"
    return percent(row["gap"]) + (interval if has_interval else "")


def _tuned(row: dict[str, Any]) -> str:
    names = {"learning_rate": ""}
    shown = ", ".join(f"{names.get(name, f'{name} ')}{x:g}" for name, x in row["tuned"].items())
    rate = row["hyperparameters"].get("learning_rate")
    untuned = f"{rate:g} (untuned)" if isinstance(rate, float) else "as given"
    return (shown or untuned) + (" (edge)" if row["edge"] else "")


def quality(comparison: Comparison) -> list[dict[str, str]]:
    """Who won, with what settings, and how sure that is."""
    study = comparison.study
    beside = study.metric if study.ranks_by == "loss" else study.ranks_by
    return [
        {
            "contender": row["contender"],
            "verdict": f"diverged {row['diverged']}/{row['replicates']}"
            if row["diverged"]
            else row["verdict"],
            f"val {study.ranks_by}": number(row["score"]),
            "behind (interval)": _gap(row),
            "replicates": str(row["replicates"]),
            "test loss": number(row["test_loss"]),
            **({f"test {beside}": number(row[f"test_{beside}"], 3)} if beside else {}),
            "rate": _tuned(row),
        }
        for row in comparison.rows
    ]


def baselines(comparison: Comparison) -> list[dict[str, str]]:
    """Simpler models, and the best network on the same replicates."""
    if not (rivals := comparison.rivals) or comparison.best is None:
        return []
    study, runs = comparison.study, comparison.best.finals[: rivals[0].replicates]
    metrics = dict.fromkeys(filter(None, [study.ranks_by, study.metric]))
    names = [f"{prefix}_{metric}" for prefix in ("val", "test") for metric in metrics]
    own = {name: sum(run.result.last(name) for run in runs) / len(runs) for name in names}
    rows = [("the best network", "", own), *((x.name, x.verdict, x.means) for x in rivals)]
    return [
        {"model": model, "against the network": verdict}
        | {name.replace("_", " ", 1): number(means[name]) for name in names}
        for model, verdict, means in rows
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
            f"untuned val {comparison.study.ranks_by}": "diverged"
            if row["default_diverged"]
            else number(row["default_score"]),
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
        for table in filter(None, (rows, baselines(comparison))):
            cells = [list(table[0]), ["---"] * len(table[0]), *(row.values() for row in table)]
            lines += [f"| {' | '.join(map(text, row))} |" for row in cells] + [""]
    return "\n".join(lines)


def as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that begins like a formula."""
    value = json.dumps(value) if isinstance(value, dict | list) else value
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if is_formula else value


def csv(comparisons: Sequence[Comparison]) -> str:
    rows = [{"problem": c.study.problem, **row} for c in comparisons for row in c.rows]
    cells = pd.DataFrame([{name: as_text(x) for name, x in row.items()} for row in rows])
    return cells.to_csv(index=False, lineterminator="\n")
