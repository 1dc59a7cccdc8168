"""`train`."""

import dataclasses
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from . import planning, problems, userfiles
from .errors import KoptError, known_keywords, whole_number
from .problems.problem import Problem
from .problems.tables import options as table_options
from .records import Result, Run, Trial, digest
from .report import files, terminal
from .seeding import untouched_tensorflow_seed
from .storage import archive
from .storage.client import Client
from .storage.runs import MlflowStorage
from .storage.spool import Spooled


@known_keywords
@table_options.documented
@userfiles.afresh()
@untouched_tensorflow_seed()
def train(
    problem: Problem | pd.DataFrame | str | Path = "digits",
    optimizer: Any = "adam",
    *,
    epochs: int | None = None,
    batch_size: int | str | None = None,
    schedule: str = "constant",
    seed: int = 1,
    save: str | Path | None = None,
    target: str | None = None,
    task: str | None = None,
    group: str | None = None,
    time: str | None = None,
    drop: Sequence[str] | None = None,
    keep: Sequence[str] | None = None,
    categorical: Sequence[str] | None = None,
    separator: str | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    early_stopping: bool | None = None,
    data_dir: str | Path | None = None,
    tracking_uri: str | None = None,
    experiment: str | None = None,
    json: bool = False,
    verbose: bool = True,
) -> Run:
    """Train once, without tuning, and log the run.

    Args:
        problem: A `Problem`, a built-in problem's name, `file.py:name`, or a table's path or
            DataFrame.
        optimizer: A name, a call such as `"adam(learning_rate=0.01)"`, a class, an instance,
            or a function that makes an optimizer.
        epochs: The problem's own by default.
        batch_size: A number or `"full"`. The problem's own by default.
        schedule: A schedule's name.
        seed: Decides the first weights and the order of the batches.
        save: A `.keras` file to write the model to.
        {table}
        data_dir: A folder with Fashion-MNIST's IDX files.
        tracking_uri: MLflow's default store by default.
        experiment: MLflow's experiment; `MLFLOW_EXPERIMENT_NAME` or `kopt/<problem>` by default.
        json: Whether to print the run's scores as one JSON object.
        verbose: Whether to show the problem's notes and the device.
    """
    table, path = table_options.among(locals()), planning.model_file(save)
    trial = Trial("final", whole_number("seed", seed, 0, 2**31 - 1), {})
    problem = problems.load(problem, data_dir, **table).on_one_split()
    terminal.show_notes(problem.notes if verbose else ())
    trainer, contenders = planning.prepare(
        problem, optimizer, batch_size, schedule, epochs, "train"
    )
    contender, *others = contenders
    if others or contender.spec.ranges:
        raise KoptError("`train` takes one optimizer and tunes nothing. Use `compare` for more.")
    planning.announce([planning.this_machine()], verbose)
    store, inputs = Client(tracking_uri), uuid.uuid4().hex[:16]
    entry = planning.entry(contender, inputs)
    place = store.experiment(problem.name or "custom", store.chosen_experiment(experiment))
    study = planning.study(trainer, [entry], inputs, contender.epochs, trials=0, seeds=1)
    archive.close_half_written(store, place)
    storage = Spooled(MlflowStorage(store, place, study, inputs), Path(files.FOLDER))
    run = Run(digest(inputs), entry, trial, Result(), contender.code({}, fixed=path is not None))
    run = storage.add(dataclasses.replace(run, result=trainer.run(contender, trial, path)))
    if json:
        terminal.print_run_json(run)
    return run
