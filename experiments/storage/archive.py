"""A problem's comparisons in MLflow, as a whole: starting over, publishing and reading back."""

import dataclasses
import json
import math
import time
from collections.abc import Iterable
from pathlib import Path

from ..analysis.baselines import Scores
from ..errors import KoptError, unknown
from ..records import Run, Study, digest
from . import codec
from .client import Client

_LATEST = "kopt.latest"
_REPORTED_CURVES = ("train_loss", "updates", "examples", "train_seconds")


def close_half_written(store: Client, experiment: str) -> None:
    running = "tags.`kopt.trial` LIKE '%' and attributes.status = 'RUNNING'"
    if suspects := {run.info.run_id for run in store.runs(experiment, running)}:
        # A trial is written in one go once it has ended, so a live writer is soon done.
        time.sleep(1)
        for run in store.runs(experiment, running):
            if run.info.run_id in suspects:
                store.end(run.info.run_id, "KILLED")


def publish(store: Client, experiment: str, study: Study) -> None:
    """Make this the comparison that `kopt report` and `kopt ui` show."""
    manifest = {"format": study.format, "time": time.time(), "study": dataclasses.asdict(study)}
    text = json.dumps(manifest, ensure_ascii=False, separators=(",", ":"))
    # An experiment that the user has named may hold several problems.
    other = store.experiment_tags(experiment).get(_LATEST)
    if other and (problem := json.loads(other)["study"]["problem"]) != study.problem:
        store.tag_experiment(experiment, f"{_LATEST}.{digest(problem)}", other)
    store.tag_experiment(experiment, _LATEST, text)


def store_baselines(store: Client, experiment: str, study: Study, scores: Scores) -> None:
    text = json.dumps(scores, separators=(",", ":"))
    store.tag_experiment(experiment, f"kopt.baselines.{study.key}", text)


def baselines(store: Client, experiment: str, study: Study) -> Scores:
    return json.loads(store.experiment_tags(experiment).get(f"kopt.baselines.{study.key}", "{}"))


def with_curves(store: Client, run: Run, names: Iterable[str] | None = None) -> Run:
    """By default, those that a report shows."""
    if names is None:
        names = [x for x in run.result.curves if x in _REPORTED_CURVES or x.startswith("val_")]
    curves = {**run.result.curves, **{x: [*store.history(run.id, x).values()] for x in names}}
    return dataclasses.replace(run, result=dataclasses.replace(run.result, curves=curves))


def latest(
    store: Client, problems: Iterable[str] = (), experiment: str | None = None
) -> list[tuple[str, Study]]:
    """The experiment and last comparison of these problems; or of all, the newest first."""
    manifests = [
        (at, json.loads(text))
        for at, tags in store.experiments(_LATEST, store.chosen_experiment(experiment)).items()
        for name, text in tags.items()
        if name.startswith(_LATEST)
    ]
    if not manifests:
        raise KoptError("This store holds no comparison. Run `kopt compare` first.")
    found: dict[str, tuple[str, Study]] = {}
    for at, x in sorted(manifests, key=lambda x: x[1]["time"], reverse=True):
        if (name := x["study"]["problem"]) not in found:
            codec.check_format(x["format"])
            found[name] = at, Study(**{"format": x["format"]} | x["study"])
    chosen = {}
    for problem in problems:
        file, _, name = problem.rpartition(".py:")
        spellings = (problem, problem.lower(), Path(problem).stem, f"{Path(file).stem}.{name}")
        if (known := next((x for x in spellings if x in found), None)) is None:
            raise unknown("compared problem", problem, found)
        chosen[known] = found[known]
    return list((chosen or found).values())


def runs_of(store: Client, experiment: str, study: Study) -> list[Run]:
    """A comparison's runs, from the store alone, with the last point of each curve."""
    condition = f"params.study = '{study.key}'"
    if study.format > 1:
        condition += f" and tags.`{codec.membership(study)}` = 'true'"
    runs: dict[str, Run] = {}
    for stored in store.runs(experiment, condition):
        if stored.info.status in ("FINISHED", "FAILED"):
            run = codec.decode(stored)
            is_new = run.key not in runs or runs[run.key].result.error
            if (
                is_new
                and run.entry.key in study.contenders
                and run.trial.seed <= (study.seeds or math.inf)
            ):
                runs[run.key] = run
    return list(runs.values())
