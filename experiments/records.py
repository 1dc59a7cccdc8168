"""How studies and their runs are written in MLflow's params, tags and metrics, and read back."""

import ast
import contextlib
import dataclasses
import json
import math
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from . import view
from .errors import KoptError, unknown
from .tracking import Point, Store, StoreError
from .trials import Entry, Result, Run, Study, Trial, metric_name

FORMAT = 1
_OWN_PARAMS = ("optimizer", "contender", "study", "seed", "batch_size", "schedule", "epochs")
_REPORTED_CURVES = ("val_loss", "train_loss", "updates", "examples", "train_seconds")
_FACTS = ("compiled_as", "timing", "version.")


def points(name: str, values: Iterable[float], first_step: int) -> Iterator[Point]:
    # MLflow would store inf as the largest finite number.
    for step, value in enumerate(values, first_step):
        yield metric_name(name), value if math.isfinite(value) else math.nan, step


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def as_stored(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """What is read back once these have been logged."""
    return {k: _literal(str(x)) for k, x in sorted(hyperparameters.items()) if k not in _OWN_PARAMS}


def _check_format(version: int) -> None:
    if version > FORMAT:
        raise KoptError("These runs were logged by a newer kopt. Upgrade it to read them.")


def _read(stored: Any) -> Run:
    """A run with the last point of each curve, which is all that a search returns."""
    params, tags, metrics = stored.data.params, stored.data.tags, stored.data.metrics
    _check_format(int(tags["kopt.format"]))
    is_summary = re.compile(r"test_.*|compile_seconds|state_bytes").fullmatch
    result = Result(
        as_stored(params),
        {name: [x] for name, x in metrics.items() if not is_summary(name)},
        {name: x for name, x in metrics.items() if is_summary(name)},
        {name: x for name, x in tags.items() if name.startswith(_FACTS)},
        tags["diverged"] == "true",
        tags.get("error"),
    )
    entry = Entry(
        tags["kopt.contender"],
        params["contender"],
        params["optimizer"],
        _literal(params["batch_size"]),
        params["schedule"],
    )
    trial = Trial(tags["phase"], int(params["seed"]), json.loads(tags["kopt.tuned"]))
    return Run(tags["kopt.trial"], entry, trial, result, tags["kopt.code"], stored.info.run_id)


def with_curves(store: Store, run: Run, names: Iterable[str] = _REPORTED_CURVES) -> Run:
    curves = {**run.result.curves, **{name: store.history(run.id, name) for name in names}}
    return dataclasses.replace(run, result=dataclasses.replace(run.result, curves=curves))


class Ledger:
    """One problem's experiment, as a study reads and adds to it."""

    def __init__(self, store: Store, problem: str) -> None:
        self.store, self.experiment = store, store.experiment(problem)
        self._known: dict[str, tuple[Run, str, str]] = {}
        self._unlogged = Path("kopt-reports") / "unlogged"

    def generation(self, inputs: str, fresh: bool) -> str:
        """Starting over makes a new generation of trials. It deletes nothing."""
        name = f"kopt.generation.{inputs}"
        if fresh:
            self.store.tag_experiment(self.experiment, name, uuid.uuid4().hex[:8])
        return self.store.experiment_tags(self.experiment).get(name, "")

    def recall(self, inputs: str, study: Study) -> None:
        """Learn which trials on these inputs have finished, in this study or another."""
        self._inputs = inputs
        finished = f"tags.`kopt.inputs` = '{inputs}' and attributes.status = 'FINISHED'"
        for stored in self.store.runs(self.experiment, finished):
            run, home = _read(stored), stored.data.params["study"]
            if run.key not in self._known or self._known[run.key][1] != study.key:
                self._known[run.key] = run, home, stored.data.tags["comparison"]
        running = "tags.`kopt.trial` LIKE '%' and attributes.status = 'RUNNING'"
        if suspects := {r.info.run_id for r in self.store.runs(self.experiment, running)}:
            # A trial is written in one go once it has ended, so a live writer is soon done.
            time.sleep(1)
            for stored in self.store.runs(self.experiment, running):
                if stored.info.run_id in suspects:
                    self.store.end(stored.info.run_id, "KILLED")

    def find(self, study: Study, wanted: Run) -> Run | None:
        """The finished run of this trial, entered in this study."""
        spooled = self._unlogged / f"{wanted.key}.json"
        if wanted.key not in self._known:
            if not spooled.exists():
                return None
            result = Result(**json.loads(spooled.read_text("utf-8")))
            run = self.add(study, dataclasses.replace(wanted, result=result))
            spooled.unlink(missing_ok=True)
            return run
        run, home, comparison = self._known[wanted.key]
        if home != study.key:
            # Params can't change, so a study with another budget gets its own copy.
            result = with_curves(self.store, run, run.result.curves).result
            return self.add(study, dataclasses.replace(wanted, result=result))
        if run.trial.phase == "tune":
            return run
        if comparison != study.comparison and run.trial.phase == "final":
            self.store.log(run.id, tags=view.run_tags(study, run.entry))
        return with_curves(self.store, run)

    def add(self, study: Study, run: Run) -> Run:
        """Log a run. It is FINISHED only once all of it is written."""
        result = dataclasses.replace(
            run.result, hyperparameters=as_stored(run.result.hyperparameters)
        )
        try:
            return dataclasses.replace(run, result=result, id=self._write(study, run))
        except (StoreError, KeyboardInterrupt):
            if not result.error:
                self._spool(run.key, result)
            raise

    def _spool(self, key: str, result: Result) -> None:
        """Keep a result that MLflow didn't take, for the next attempt. The disk may be full."""
        with contextlib.suppress(OSError):
            self._unlogged.mkdir(parents=True, exist_ok=True)
            partial = self._unlogged / f"{key}.partial"
            partial.write_text(json.dumps(dataclasses.asdict(result)), "utf-8")
            partial.replace(partial.with_suffix(".json"))

    def _write(self, study: Study, run: Run) -> str:
        entry, trial, result = run.entry, run.trial, run.result
        seconds = result.curves.get("train_seconds", [0.0])[-1]
        run_id = self.store.start(
            self.experiment,
            f"{entry.name}: {trial.phase} {trial.seed}",
            {"kopt.trial": run.key},
            seconds,
        )
        own = (
            entry.optimizer,
            entry.name,
            study.key,
            trial.seed,
            entry.batch_size,
            entry.schedule,
            study.epochs,
        )
        tags = {
            "phase": trial.phase,
            "diverged": str(result.diverged).lower(),
            "kopt.format": str(FORMAT),
            "kopt.inputs": self._inputs,
            "kopt.contender": entry.key,
            "kopt.tuned": json.dumps(trial.settings),
            "kopt.code": run.code,
            **view.run_tags(study, entry),
            **result.facts,
            **({"error": result.error} if result.error else {}),
        }
        steps = len(result.curves.get("val_loss", ()))
        series = {**result.curves, **{name: [x] for name, x in result.summary.items()}}
        metrics = [p for name, xs in series.items() for p in points(name, xs, steps - len(xs))]
        self.store.log(
            run_id,
            metrics,
            {**result.hyperparameters, **dict(zip(_OWN_PARAMS, own, strict=True))},
            tags,
        )
        self.store.end(run_id, "FAILED" if result.error else "FINISHED")
        return run_id

    def conclude(self, study: Study) -> None:
        """Make this the comparison that `kopt report` and `kopt ui` show."""
        manifest = {"format": FORMAT, "time": time.time(), "study": dataclasses.asdict(study)}
        self.store.tag_experiment(
            self.experiment,
            "kopt.latest",
            json.dumps(manifest, ensure_ascii=False, separators=(",", ":")),
        )
        self.store.tag_experiment(self.experiment, view.TAG, view.state(study))


def latest(store: Store, problems: Iterable[str] = ()) -> list[tuple[str, Study]]:
    """The experiment and last comparison of these problems; or of all, the newest first."""
    found = {
        problem: (experiment, json.loads(tags["kopt.latest"]))
        for problem, (experiment, tags) in store.experiments().items()
        if "kopt.latest" in tags
    }
    if not found:
        raise KoptError("This store holds no finished comparison. Run `kopt compare` first.")
    _check_format(max(manifest["format"] for _, manifest in found.values()))
    chosen = []
    for problem in problems:
        file, _, name = problem.rpartition(".py:")
        spellings = (problem, problem.lower(), Path(problem).stem, f"{Path(file).stem}.{name}")
        chosen.append(next((x for x in spellings if x in found), None))
        if chosen[-1] is None:
            raise unknown("compared problem", problem, found)
    names = dict.fromkeys(chosen) or sorted(found, key=lambda x: -found[x][1]["time"])
    return [(found[x][0], Study(**found[x][1]["study"])) for x in names if x]


def runs_of(store: Store, experiment: str, study: Study) -> list[Run]:
    """A comparison's runs, from the store alone."""
    runs: dict[str, Run] = {}
    for stored in store.runs(experiment, f"params.study = '{study.key}'"):
        if stored.info.status in ("FINISHED", "FAILED"):
            run = _read(stored)
            is_new = run.key not in runs or runs[run.key].result.error
            if is_new and run.entry.key in study.contenders and run.trial.seed <= study.seeds:
                runs[run.key] = run
    return [
        run if run.trial.phase != "final" or run.result.error else with_curves(store, run)
        for run in runs.values()
    ]
