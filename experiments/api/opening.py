"""Finding a comparison's place in MLflow, and the earlier runs that it may use."""

import dataclasses
from dataclasses import dataclass

from ..contenders.contender import Contender
from ..records import Entry, Identity, Result, Run, Trial, digest
from ..storage import archive
from ..storage.client import Client
from ..storage.runs import MlflowStorage
from ..training import fingerprints
from .planning import Plan, new_study
from .reuse import Reuse


@dataclass(frozen=True)
class OpenStudy:
    """A study's storage, its contenders as that knows them, by name, and its fingerprint."""

    storage: MlflowStorage
    entries: dict[str, Entry]
    problem: Identity

    def run_of(self, contender: Contender, trial: Trial) -> Run:
        """The run of this trial, still without a result."""
        entry = self.entries[contender.name]
        key = digest(self.storage.inputs, entry.key, fingerprints.of_trial(contender, trial))
        lasting = dataclasses.replace(contender, length=trial.steps) if trial.steps else contender
        return Run(key, entry, trial, Result(), lasting.code(trial.tuned))


def open_study(
    plan: Plan,
    machines: list[str],
    store: Client,
    name: str | None,
    fresh: bool,
    resume: bool,
    deadline: float,
) -> OpenStudy:
    """`deadline` is for hashing the data, on the clock of `time.monotonic`."""
    trainer, question, objective = plan.trainer, plan.question, plan.racing.objective
    experiment = store.experiment(trainer.problem.name or "custom", store.chosen_experiment(name))
    reuse = Reuse(store, experiment, fresh, resume)
    problem = fingerprints.of_problem(trainer, deadline)
    inputs = reuse.problem_key(Identity(digest(problem.digest, machines), problem.unproven))
    entries = {
        x.name: x.entry(reuse.contender_key(fingerprints.of_contender(trainer, x), inputs))
        for x in plan.contenders.values()
    }
    length = trainer.problem.steps or trainer.problem.epochs, bool(trainer.problem.steps)
    key = digest(
        inputs, length, question.trials, repr(sorted(question.spans.items())), question.equal
    )
    study = new_study(trainer, key, {entries[k].key: x for k, x in plan.contenders.items()})
    study = dataclasses.replace(
        study,
        trials=question.trials,
        seeds=question.seeds,
        metric=study.metric if objective.metric == "loss" else objective.metric,
        ranks_by=objective.metric,
        maximize=objective.maximize,
        current=plan.racing.current,
        equal=question.equal,
        finished=False,
        is_proven=reuse.is_proven,
    )
    archive.close_half_written(store, experiment)
    return OpenStudy(MlflowStorage(store, experiment, study, inputs), entries, problem)
