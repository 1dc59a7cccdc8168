"""A study without a model or a store: results come from a formula, and are kept in a dict."""

import contextlib
import dataclasses
import functools
import math

from kopt.experiments.errors import OutOfTimeError
from kopt.experiments.execution import driver
from kopt.experiments.records import Entry, Result, Run, digest

STEPS = 160


class MemoryStorage:
    def __init__(self):
        self.runs = {}

    def find(self, wanted):
        return self.runs[wanted.key].result if wanted.key in self.runs else None

    def add(self, run):
        return run if run.result.error else self.runs.setdefault(run.key, run)


class FormulaWorker:
    is_available, lookahead = True, 0.0

    def __init__(self, loss, seconds=None):
        self.loss, self.trained, self.seconds = loss, [], seconds or {}

    def submit(self, contender, trial):
        self.trained.append((contender, trial))
        try:
            loss = self.loss(contender, trial)
        except ArithmeticError as error:
            return driver.finished(Result(error=repr(error)))
        curves = {"val_loss": [9.0, loss], "val_auc": [0.5, loss / 10]}
        curves |= {unit: [0, 1] for unit in ("updates", "examples")}
        batches = trial.steps or STEPS
        curves["train_seconds"] = [0, batches * self.seconds.get(contender, 1)]
        summary = {"batches": batches, "compile_seconds": 0, "other_seconds": 0, "state_bytes": 8}
        rate = {"learning_rate": 1e-3} | dict(trial.tuned)
        return driver.finished(Result(rate, curves, summary, diverged=loss == math.inf))


class Unobserved:
    def on_round(self, asked):
        pass

    def on_run(self, run, seconds):
        pass


def planned(name, trial):
    entry = Entry(name, name, name, 32, "constant")
    return Run(
        digest(name, dataclasses.asdict(trial) | {"to_beat": None}), entry, trial, Result(), ""
    )


def carry_out(protocol, workers, storage=None, ask=None):
    runs = {name: functools.partial(planned, name) for name in protocol.samplers}
    study = driver.Driver(runs, storage or MemoryStorage())
    with contextlib.suppress(OutOfTimeError):
        study.run(ask or protocol.ask, workers, Unobserved())
    return [run for own in study.history.values() for run in own]
