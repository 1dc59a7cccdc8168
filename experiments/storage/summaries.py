"""What people look at in MLflow: a run for each contender, a description, and their own run.

A summary is logged last, so it is among the newest runs, which are those that MLflow draws.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..analysis.leaderboard import Leaderboard
from ..records import Study, digest
from . import codec, uris, view
from .client import Client, Point, active_run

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
    # The screening runs as one curve, with a step for each rate.
    rates, losses = standing.rates
    points += [*codec.points(view.RATE_AXIS, rates, 0), *codec.points(view.LOSS_BY_RATE, losses, 0)]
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


def describe(store: Client, experiment: str, markdown: str) -> None:
    """Replace kopt's part of the description, and leave what the user wrote."""
    old = store.experiment_tags(experiment).get(DESCRIPTION, "")
    theirs = re.sub(f"(?s){_BEGIN}.*?{_END}", "", old).strip()
    new = f"{theirs}\n\n{_BEGIN}\n{markdown}\n{_END}".strip()
    if new != old and len(new) <= 5000:
        store.tag_experiment(experiment, DESCRIPTION, new)


def tell_active_run(store: Client, experiment: str, tags: dict[str, str], report: Path) -> None:
    """The MLflow run that is active around a study may be in another store than the study."""
    if (run := active_run()) is None:
        return
    own, is_served = Client(), store.uri.startswith(("http://", "https://"))
    link = view.link(uris.address(store.uri) if is_served else "", experiment)
    tags = tags | {"kopt.link": link, "kopt.store": uris.shown(store.uri)}
    # The description is the one place where MLflow's page makes a link of a link.
    notes = own.data(run).tags.get(DESCRIPTION, "")
    if link not in notes and (is_served or own.uri == store.uri) and len(notes) < 4500:
        tags[DESCRIPTION] = f"{notes}\n\n[kopt's study]({link})".strip()
    own.log(run, tags=tags)
    own.attach(run, report)
