"""What people look at in MLflow: one run for each contender, and the experiment's description.

A summary is logged last, so it is among the newest runs, which are those that MLflow draws.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

from ..analysis.leaderboard import Leaderboard, Standing
from ..records import Study, digest
from . import codec, view
from .client import Client, Point

DESCRIPTION = "mlflow.note.content"
_BEGIN, _END = "<!-- kopt -->", "<!-- /kopt -->"


def find(store: Client, experiment: str, study: Study) -> list[Any]:
    """A comparison's summaries, best first."""
    found = store.runs(experiment, view.summaries_of(study))
    return sorted(found, key=lambda run: int(run.data.tags["rank"]))


def write(store: Client, experiment: str, board: Leaderboard, colours: Sequence[str]) -> str | None:
    """Returns the first one's id. Those of an earlier standing stay, but out of the view."""
    contents = [_contents(board, rank, colours[rank]) for rank in range(len(board.standings))]
    version = digest([[x.id for x in own.runs] for own in board.standings])
    old = find(store, experiment, board.study)
    if old and len(old) == len(contents) and all(x.data.tags["kopt.runs"] == version for x in old):
        return old[0].info.run_id
    for run in old:
        store.log(run.info.run_id, tags={"phase": "outdated summary"})
    run_id = None
    for points, params, tags in reversed(contents):
        name = f"{tags['rank']}. {tags['legend'][:150]} ({tags['verdict']})"
        run_id = store.write(experiment, name, (points, params, tags | {"kopt.runs": version}))
    return run_id


def _contents(
    board: Leaderboard, rank: int, colour: str
) -> tuple[list[Point], dict[str, Any], dict[str, str]]:
    standing, row, study = board.standings[rank], board.rows[rank], board.study
    points = [
        point
        for name in board.curve_names
        for point in codec.points(name, standing.curves(name).mean(0).tolist(), 0)
    ]
    points += _by_rate(standing)
    tags = {
        "phase": "summary",
        "comparison": study.comparison,
        "legend": row["contender"],
        "rank": str(rank + 1),
        "verdict": row["verdict"],
        "kopt.code": row["code"],
        "mlflow.runColor": colour,
    }
    numbers = {"score": row["score"], "behind": 0.0 if row["verdict"] == "best" else row["gap"]}
    tags |= {name: f"{x:.4g}" for name, x in numbers.items() if math.isfinite(x)}
    own = ("contender", "optimizer", "batch_size", "schedule", "replicates")
    params = row["hyperparameters"] | {name: row[name] for name in own} | {"epochs": study.epochs}
    return points, params, tags


def _by_rate(standing: Standing) -> list[Point]:
    """The screening runs as one curve, with a step for each rate."""
    rates, losses = standing.rates
    return [*codec.points(view.RATE_AXIS, rates, 0), *codec.points(view.LOSS_BY_RATE, losses, 0)]


def describe(store: Client, experiment: str, markdown: str) -> None:
    """Replace kopt's part of the description, and leave what the user wrote."""
    old = store.experiment_tags(experiment).get(DESCRIPTION, "")
    theirs = re.sub(f"(?s){_BEGIN}.*?{_END}", "", old).strip()
    new = f"{theirs}\n\n{_BEGIN}\n{markdown}\n{_END}".strip()
    if new != old and len(new) <= 5000:
        store.tag_experiment(experiment, DESCRIPTION, new)
