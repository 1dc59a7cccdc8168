"""A study without a model or a store: results come from a formula, and are kept in a dict."""

import dataclasses
import functools

from kopt.experiments.execution import driver
from kopt.experiments.records import Entry, Result, Run, digest


class MemoryStorage:
    def __init__(self):
        self.runs = {}

    def find(self, key):
        return self.runs[key].result if key in self.runs else None

    def add(self, run):
        return run if run.result.error else self.runs.setdefault(run.key, run)


class FormulaWorker:
    retired = False

    def __init__(self, loss):
        self.loss, self.trained = loss, []

    def submit(self, contender, trial):
        self.trained.append(contender)
        try:
            return driver.finished(Result(curves={"val_loss": [self.loss(contender, trial)]}))
        except ArithmeticError as error:
            return driver.finished(Result(error=repr(error)))


def planned(name, trial):
    entry = Entry(name, name, name, 32, "constant")
    return Run(digest(name, dataclasses.asdict(trial)), entry, trial, Result(), "")


def carry_out(protocol, workers, storage=None):
    runs = {name: functools.partial(planned, name) for name in protocol.samplers}
    return driver.carry_out(
        protocol.ask, runs, workers, storage or MemoryStorage(), lambda *_: None
    )
