"""One study's runs in MLflow."""

import collections
import dataclasses

from ..analysis.leaderboard import Leaderboard
from ..records import Result, Run, Study
from . import codec
from .archive import with_curves
from .client import Client


class MlflowStorage:
    """Stores a study's runs, and finds finished trials whose problem has the key `inputs`.

    It first reads the runs that this very comparison used before. Only for a trial that isn't among
    them does it read the other runs of that trial's contender.
    """

    def __init__(self, store: Client, experiment: str, study: Study, inputs: str) -> None:
        self.store, self.experiment, self.study, self.inputs = store, experiment, study, inputs
        self._own: dict[str, Run] = {}
        self._others: dict[str, Run] = {}
        self._tags: dict[str, dict[str, str]] = {}
        self._searched: set[str] = set()
        self._read(f"tags.`{codec.membership(study)}` = 'true'")

    def _read(self, condition: str) -> None:
        finished = f"tags.`kopt.inputs` = '{self.inputs}' and attributes.status = 'FINISHED'"
        for stored in self.store.runs(self.experiment, f"{condition} and {finished}"):
            run, is_own = codec.decode(stored), stored.data.params["study"] == self.study.key
            (self._own if is_own else self._others).setdefault(run.key, run)
            self._tags.setdefault(run.id, stored.data.tags)

    def find(self, wanted: Run) -> Result | None:
        key, contender = wanted.key, wanted.entry.key
        if key not in self._own and contender not in self._searched:
            self._searched.add(contender)
            self._read(f"tags.`kopt.contender` = '{contender}'")
        if key in self._own:
            return self._own[key].result
        # Params can't change, so this study will need a whole copy.
        other = self._others.get(key)
        return with_curves(self.store, other, other.result.curves).result if other else None

    def add(self, run: Run) -> Run:
        hyperparameters = codec.as_stored(run.result.hyperparameters)
        result = dataclasses.replace(run.result, hyperparameters=hyperparameters)
        if run.key not in self._own:
            return dataclasses.replace(run, result=result, id=self._write(run))
        run_id, membership = self._own[run.key].id, codec.membership(self.study)
        if membership not in self._tags[run_id]:
            self.store.log(run_id, tags={membership: "true"})
        return dataclasses.replace(run, result=result, id=run_id)

    def with_curves(self, run: Run) -> Run:
        return with_curves(self.store, run) if run.key in self._own else run

    def label(self, board: Leaderboard) -> None:
        """Mark the runs of each contender's best setting as `final`."""
        changed = collections.defaultdict(list)
        for standing in board.standings:
            for run in standing.runs:
                if run.trial.phase == "race":
                    is_best = run.trial.tuned == standing.setting.tuned
                    phase = "final" if is_best else "race" if run.trial.tuned else "default"
                    if self._tags[run.id]["phase"] != phase:
                        changed[phase].append(run.id)
        for phase, runs in changed.items():
            self.store.retag(runs, "phase", phase)

    def _write(self, run: Run) -> str:
        run_id = self.store.write(
            self.experiment,
            codec.name_of(run),
            codec.encode(run, self.study, self.inputs),
            run.result.curves.get("train_seconds", [0.0])[-1],
            "FAILED" if run.result.error else "FINISHED",
        )
        self._tags[run_id] = {"phase": run.trial.phase}
        return run_id
