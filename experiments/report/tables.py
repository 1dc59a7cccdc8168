"""The leaderboard as text: for a terminal, a page, Markdown and a spreadsheet."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ..analysis.leaderboard import Leaderboard
from .wording import counted, size, verdict

_LARGEST_GAP = 100


def number(x: float, digits: int = 4, otherwise: str = "not measured") -> str:
    if not math.isfinite(x):
        return otherwise
    return f"{x:,.0f}" if min(1000, 10**digits) <= abs(x) < 1e9 else f"{x:.{digits}g}"


def percent(x: float) -> str:
    if abs(x) > _LARGEST_GAP:
        return f"over {_LARGEST_GAP:+,.0%}" if x > 0 else f"under {-_LARGEST_GAP:+,.0%}"
    return f"{x:+,.0%}" if abs(x) >= 0.0995 else f"{x:+.1%}"


def budget(comparison: Leaderboard) -> str:
    study = comparison.study
    length = counted(study.steps, "step") if study.steps else counted(study.epochs, "epoch")
    length = f"the time of {length}" if study.equal == "time" else length
    if comparison.is_scouted:
        return f"{length}, and one run of each setting"
    most = max((row["replicates"] for row in comparison.rows), default=0)
    replicates = ("" if study.seeds else "up to ") + counted(most, "replicate")
    return f"{length}, {counted(study.trials, 'tuning trial')}, {replicates}"


def _times(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 9.95 else 1}f}x" if math.isfinite(ratio) else ""


def gap(row: dict[str, Any]) -> str:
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


def _score(row: dict[str, Any], name: str, digits: int = 4) -> str:
    return number(row[name], digits, "diverged" if row["diverged"] else "not measured")


def _heading(name: str) -> str:
    """With spaces, so that a long name such as `sparse_categorical_accuracy` can wrap."""
    return name.replace("_", " ")


def short(comparison: Leaderboard) -> list[dict[str, str]]:
    """Who won, by how much, and at which rate."""
    return [
        {name: x for name, x in row.items() if name != "replicates" and not name.startswith("test")}
        for row in quality(comparison)
    ]


def quality(comparison: Leaderboard) -> list[dict[str, str]]:
    """Who won, with what settings, and how sure that is."""
    study = comparison.study
    beside = study.metric if study.ranks_by == "loss" else study.ranks_by
    return [
        {
            "contender": row["contender"],
            "verdict": f"diverged {row['diverged']}/{row['replicates']}"
            if row["diverged"]
            else row["verdict"],
            _heading(f"val_{study.ranks_by}"): _score(row, "score"),
            "behind (interval)": gap(row),
            "replicates": str(row["replicates"]),
            "test loss": _score(row, "test_loss"),
            **({_heading(f"test_{beside}"): _score(row, f"test_{beside}", 3)} if beside else {}),
            "rate": _tuned(row),
            **({"steps": f"{row['steps']:,}"} if study.equal == "time" else {}),
            "time": _times(row["time_ratio"]),
            "state": _times(row["state_ratio"]),
        }
        for row in comparison.rows
    ]


def baselines(comparison: Leaderboard) -> list[dict[str, str]]:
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
        | {_heading(name): number(means[name]) for name in names}
        for model, verdict, means in rows
    ]


def effort(comparison: Leaderboard) -> list[dict[str, str]]:
    """What it takes to reach the target loss, and how much tuning matters."""
    return [
        {
            "contender": row["contender"],
            "seconds for a fit": number(row["fit_seconds"], 2),
            "state's size": size(row["state_bytes"]),
            "updates": number(row["updates_to_target"], otherwise="never"),
            "examples": number(row["examples_to_target"], otherwise="never"),
            "seconds": number(row["seconds_to_target"], 2, "never"),
            "good rates": _range(row["good_rates"]) or ("none" if row["diverged"] else "not tuned"),
            f"untuned val {comparison.study.ranks_by}": "diverged"
            if row["default_diverged"]
            else number(row["default_score"]),
        }
        for row in comparison.rows
    ]


def _range(rates: list[float] | None) -> str:
    if not rates:
        return ""
    low, high = rates
    return f"{low:g} only" if low == high else f"{low:g} to {high:g}"


def escaped(text: str) -> str:
    """The text, escaped for Markdown."""
    return re.sub(r"([\\`*\[\]<>|&~$#!]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))


def markdown(comparisons: Sequence[Leaderboard]) -> str:
    lines = []
    for comparison in comparisons:
        rows = [a | b for a, b in zip(quality(comparison), effort(comparison), strict=True)]
        lines += [f"## {escaped(comparison.study.problem)}", "", escaped(verdict(comparison)), ""]
        for table in filter(None, (rows, baselines(comparison))):
            cells = [list(table[0]), ["---"] * len(table[0]), *(row.values() for row in table)]
            lines += [f"| {' | '.join(map(escaped, row))} |" for row in cells] + [""]
    return "\n".join(lines)


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that begins like a formula."""
    value = json.dumps(value) if isinstance(value, dict | list) else value
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if is_formula else value


def as_csv(frame: pd.DataFrame) -> str:
    cells = frame.map(_as_text).rename(columns=_as_text)
    return cells.to_csv(index=False, lineterminator="\n")


def csv(comparisons: Sequence[Leaderboard]) -> str:
    rows = [{"problem": c.study.problem, **row} for c in comparisons for row in c.rows]
    return as_csv(pd.DataFrame(rows))
