"""A comparison in the terminal."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from rich import box
from rich.table import Table

from ..errors import printable
from ..records import Run
from . import tables, wording
from .comparison import Comparison, finite_or_none
from .console import Console

_STYLES = {"best": "bold green", "worse": "dim"}


def _table(console: Console, rows: list[dict[str, str]]) -> None:
    is_narrow = console.width < 110
    table = Table(box=box.SIMPLE_HEAD, padding=(0, int(not is_narrow), 0, 0), show_edge=False)
    for name in rows[0]:
        table.add_column(name.replace(" ", "\n", is_narrow), overflow="fold")
    for row in rows:
        table.add_row(*row.values(), style=_STYLES.get(row.get("verdict", "")))
    console.print(table, "")


def show(comparison: Comparison, console: Console) -> None:
    study = comparison.study
    console.print(f"\n{study.problem}: {tables.budget(comparison)}\n", style="bold")
    if comparison.standings:
        _table(console, tables.quality(comparison))
        console.print(
            f"Effort to reach a validation loss of {tables.number(comparison.target_loss)}, "
            "and the need for tuning:\n"
        )
        _table(console, tables.effort(comparison))
    if simpler := tables.baselines(comparison):
        splits = wording.counted(comparison.rivals[0].replicates, "replicate")
        console.print(f"Simpler models, on the same rows as the first {splits}:\n")
        _table(console, simpler)
    for name, error in comparison.errors.items():
        console.print(f"{name} failed. {error}", style="red")
    for caveat in comparison.caveats:
        console.print(caveat, style="yellow")
    console.print(wording.coverage(comparison))
    console.print(f"Report: {comparison.report}", soft_wrap=True)
    if comparison.saved:
        console.print(f"Model: {comparison.saved}", soft_wrap=True)
    console.print(f"\n{comparison.verdict}", style="bold")
    if expected := wording.expectation(comparison):
        console.print(expected)
    if comparison.paste_line and not wording.says_keep(comparison):
        console.print(comparison.paste_line, soft_wrap=True)


def show_run(run: Run, saved: Path | None, console: Console) -> None:
    result = run.result
    console.print(f"{run.code}, MLflow run {run.id}", soft_wrap=True)
    if result.diverged:
        epoch = len(result.curves["val_loss"]) - 1
        console.print(f"It diverged in epoch {epoch}. Try a lower rate.")
    for name in sorted([*result.curves, *result.summary]):
        if name.startswith(("train_", "val_", "test_")) and not result.diverged:
            console.print(f"  {name:<20} {result.last(name):.4g}")
    if saved:
        console.print("Nothing was saved." if result.diverged else f"Saved {saved}")


def show_notes(notes: Sequence[str]) -> None:
    for note in notes:
        Console(stderr=True).print(note, soft_wrap=True)


def print_json(comparisons: Sequence[Comparison]) -> None:
    results = [comparison.to_json() for comparison in comparisons]
    suite = {"report": results[0]["report"], "comparisons": results}
    print(json.dumps(results[0] if len(results) == 1 else suite, allow_nan=False))


def print_run_json(run: Run) -> None:
    result = run.result
    scores = {name: result.last(name) for name in (*result.curves, *result.summary)}
    print(json.dumps(finite_or_none({"run_id": run.id, "diverged": result.diverged, **scores})))


def print_csv(frame: pd.DataFrame) -> None:
    cells = frame.map(tables.as_text).rename(columns=tables.as_text)
    text = cells.to_csv(index=False, lineterminator="\n")
    sys.stdout.buffer.write((printable(text) if sys.stdout.isatty() else text).encode())
