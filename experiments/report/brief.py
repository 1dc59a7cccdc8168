"""A comparison in brief, for a terminal or a notebook: a short table, the verdict and the code."""

import io
from pathlib import Path

import pandas as pd
from markupsafe import Markup
from rich import box
from rich.table import Table

from ..analysis.leaderboard import Leaderboard
from . import code, tables, wording
from .console import Console

_STYLES = {"best": "bold green", "worse": "dim"}


def _tables(board: Leaderboard) -> list[list[dict[str, str]]]:
    return [rows for rows in (tables.short(board), tables.baselines(board)) if rows]


def _where(board: Leaderboard, report: Path | None) -> str:
    caveats = len(wording.caveats(board))
    count = f", with {wording.counted(caveats, 'caveat')}" if caveats else ""
    return f"Report{count}: {report}"


def show(board: Leaderboard, report: Path | None, saved: Path | None, console: Console) -> None:
    console.print(f"\n{board.study.problem}: {tables.budget(board)}\n", style="bold")
    for rows in _tables(board):
        table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), show_edge=False, pad_edge=False)
        for name in rows[0]:
            table.add_column(name, overflow="fold")
        for row in rows:
            table.add_row(*row.values(), style=_STYLES.get(row.get("verdict", "")))
        console.print(table, "")
    if note := wording.cost_note(board):
        console.print(f"{note}\n", style="dim", soft_wrap=True)
    for name, error in board.errors.items():
        console.print(f"{name} failed. {error}", style="red")
    console.print(wording.verdict(board), style="bold", soft_wrap=True)
    if text := code.of_winner(board):
        console.print(f"\n{text}", soft_wrap=True)
    if report:
        console.print(f"\n{_where(board, report)}", soft_wrap=True)
    if saved:
        console.print(f"Model: {saved}", soft_wrap=True)


def as_text(board: Leaderboard, report: Path | None, saved: Path | None) -> str:
    text = io.StringIO()
    show(board, report, saved, Console(file=text, force_jupyter=False, color_system=None))
    return "\n".join(line.rstrip() for line in text.getvalue().strip().splitlines())


def as_html(board: Leaderboard, report: Path | None) -> str:
    parts = [Markup("<p><b>{}</b>: {}</p>").format(board.study.problem, tables.budget(board))]
    parts += [Markup(pd.DataFrame(x).to_html(index=False, border=0)) for x in _tables(board)]
    parts.append(Markup("<p>{}</p>").format(wording.cost_note(board)))
    parts += [Markup("<p>{} failed. {}</p>").format(*error) for error in board.errors.items()]
    parts.append(Markup("<p><b>{}</b></p>").format(wording.verdict(board)))
    if text := code.of_winner(board):
        parts.append(Markup("<pre><code>{}</code></pre>").format(text))
    if report:
        parts.append(Markup("<p>{}</p>").format(_where(board, report)))
    # A notebook would take the text between two dollar signs for a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
