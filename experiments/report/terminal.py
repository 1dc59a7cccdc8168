"""A comparison in the terminal."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ..errors import printable
from ..records import Run
from . import tables
from .comparison import Comparison, finite_or_none
from .console import Console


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


def show_start(notes: Sequence[str], machines: Sequence[str]) -> None:
    for note in (*notes, f"Training with {' and '.join(machines)}."):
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
    text = tables.as_csv(frame)
    sys.stdout.buffer.write((printable(text) if sys.stdout.isatty() else text).encode())
