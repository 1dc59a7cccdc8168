"""The winner as code to paste."""

from ..analysis.leaderboard import Leaderboard


def of_winner(board: Leaderboard) -> str | None:
    """Code that runs wherever the user's `model` exists."""
    if board.best is None or board.advised in (None, board.users):
        return None
    run, size = board.best.finals[0], board.best.entry.batch_size
    # Runs of format 1 have neither of these facts.
    arguments = run.result.facts.get("kopt.compile", "loss=model.loss")
    own = run.result.facts.get("kopt.imports", "").splitlines()
    imports = [f"import {x}" for x in ("keras", "kopt") if f"{x}." in run.code + arguments]
    batch = {"full": "batch_size=len(x), ", "stream": ""}.get(str(size), f"batch_size={size}, ")
    advice = f"# Then fit with {batch}epochs={board.study.epochs}."
    if steps := board.rows[0]["steps"]:
        advice = f"# Then fit with {batch}steps_per_epoch={steps}, on data that repeat."
    lines = [*imports, *own, "", f"optimizer = {run.code}", _compile(arguments), advice]
    return "\n".join(lines).strip()


def _compile(arguments: str) -> str:
    if not arguments:
        return "# Pass it to `compile` where you build your model, so that your own metrics stay."
    given = ["optimizer=optimizer", *arguments.splitlines()]
    if len(arguments) < 50:
        return f"model.compile({', '.join(given)})"
    return "\n    ".join(["model.compile(", *(f"{x}," for x in given)]) + "\n)"
