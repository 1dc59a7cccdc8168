"""One study's runs in MLflow."""

import dataclasses

from ..analysis.leaderboard import Leaderboard
from ..records import Result, Run, Study
from . import codec, view
from .archive import with_curves
from .client import Client


class MlflowStorage:
    """It can find the trials that had finished on these `inputs` when it was made."""

    def __init__(self, store: Client, experiment: str, study: Study, inputs: str) -> None:
        self._store, self._experiment, self._study, self._inputs = store, experiment, study, inputs
        self._own: dict[str, Run] = {}
        self._others: dict[str, Run] = {}
        self._tags: dict[str, dict[str, str]] = {}
        finished = f"tags.`kopt.inputs` = '{inputs}' and attributes.status = 'FINISHED'"
        for stored in store.runs(experiment, finished):
            run, is_own = codec.decode(stored), stored.data.params["study"] == study.key
            (self._own if is_own else self._others).setdefault(run.key, run)
            self._tags[run.id] = stored.data.tags

    def find(self, key: str) -> Result | None:
        if key in self._own:
            return self._own[key].result
        # Params can't change, so this study will need a whole copy.
        other = self._others.get(key)
        return with_curves(self._store, other, other.result.curves).result if other else None

    def add(self, run: Run) -> Run:
        hyperparameters = codec.as_stored(run.result.hyperparameters)
        result = dataclasses.replace(run.result, hyperparameters=hyperparameters)
        if run.key not in self._own:
            return dataclasses.replace(run, result=result, id=self._write(run))
        self._tag(self._own[run.key].id, {codec.membership(self._study): "true"})
        return dataclasses.replace(run, result=result, id=self._own[run.key].id)

    def with_curves(self, run: Run) -> Run:
        return with_curves(self._store, run) if run.key in self._own else run

    def label(self, board: Leaderboard) -> None:
        """Mark each contender's best setting as `final`, and choose what `kopt ui` draws."""
        drawn = min(
            [
                view.MOST_RUNS // max(1, len(board.standings)) or 1,
                *(len(x.finals) for x in board.standings),
            ]
        )
        for standing in board.standings:
            for run in standing.runs:
                if run.trial.phase == "race":
                    is_best = run.trial.tuned == standing.setting.tuned
                    phase = "final" if is_best else "race" if run.trial.tuned else "default"
                    tags = {"phase": phase}
                    if is_best and run.trial.seed <= drawn:
                        tags |= view.run_tags(self._study, run.entry)
                    elif self._tags[run.id].get("comparison") == self._study.comparison:
                        tags["comparison"] = ""
                    self._tag(run.id, tags)

    def _tag(self, run_id: str, tags: dict[str, str]) -> None:
        if not tags.items() <= self._tags[run_id].items():
            self._store.log(run_id, tags=tags)
            self._tags[run_id] |= tags

    def _write(self, run: Run) -> str:
        """It is FINISHED only once all of it is written."""
        name = f"{run.entry.name}: {run.trial.phase} {run.trial.seed}"
        seconds = run.result.curves.get("train_seconds", [0.0])[-1]
        run_id = self._store.start(self._experiment, name, {"kopt.trial": run.key}, seconds)
        self._store.log(run_id, *codec.encode(run, self._study, self._inputs))
        self._store.end(run_id, "FAILED" if run.result.error else "FINISHED")
        self._tags[run_id] = {"phase": run.trial.phase}
        return run_id
