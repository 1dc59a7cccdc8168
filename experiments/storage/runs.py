"""One study's runs in MLflow."""

import dataclasses

from ..records import Result, Run, Study
from . import codec, view
from .archive import with_curves
from .client import Client


class MlflowStorage:
    """It can find the trials that had finished on these `inputs` when it was made."""

    def __init__(self, store: Client, experiment: str, study: Study, inputs: str) -> None:
        self._store, self._experiment, self._study, self._inputs = store, experiment, study, inputs
        self._own: dict[str, tuple[Run, str]] = {}
        self._others: dict[str, Run] = {}
        finished = f"tags.`kopt.inputs` = '{inputs}' and attributes.status = 'FINISHED'"
        for stored in store.runs(experiment, finished):
            run = codec.decode(stored)
            if stored.data.params["study"] == study.key:
                self._own.setdefault(run.key, (run, stored.data.tags["comparison"]))
            else:
                self._others[run.key] = run

    def find(self, key: str) -> Result | None:
        if key in self._own:
            run = self._own[key][0]
            return (run if run.trial.phase == "tune" else with_curves(self._store, run)).result
        # Params can't change, so this study will need a whole copy.
        other = self._others.get(key)
        return with_curves(self._store, other, other.result.curves).result if other else None

    def add(self, run: Run) -> Run:
        hyperparameters = codec.as_stored(run.result.hyperparameters)
        result = dataclasses.replace(run.result, hyperparameters=hyperparameters)
        if run.key not in self._own:
            return dataclasses.replace(run, result=result, id=self._write(run))
        stored, comparison = self._own[run.key]
        if comparison != self._study.comparison and run.trial.phase == "final":
            self._store.log(stored.id, tags=view.run_tags(self._study, run.entry))
        return dataclasses.replace(stored, result=result)

    def _write(self, run: Run) -> str:
        """It is FINISHED only once all of it is written."""
        name = f"{run.entry.name}: {run.trial.phase} {run.trial.seed}"
        seconds = run.result.curves.get("train_seconds", [0.0])[-1]
        run_id = self._store.start(self._experiment, name, {"kopt.trial": run.key}, seconds)
        self._store.log(run_id, *codec.encode(run, self._study, self._inputs))
        self._store.end(run_id, "FAILED" if run.result.error else "FINISHED")
        return run_id
