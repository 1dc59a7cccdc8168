"""`train`."""

import uuid
from pathlib import Path
from typing import Any

import pandas as pd

from .. import userfiles
from ..errors import KoptError, known_keywords, whole_number
from ..execution.workers import Machines
from ..files import check_writable
from ..problems.problem import Problem
from ..records import Run, Trial
from ..report import files, terminal
from ..seeding import untouched_tensorflow_seed
from ..storage import archive
from ..storage.client import Client
from ..storage.runs import MlflowStorage
from ..storage.spool import Spooled
from ..tables import options as table_options
from . import loading, planning


@known_keywords
@table_options.as_keywords(table_options.ALL)
@userfiles.afresh()
@untouched_tensorflow_seed()
def train(
    problem: Problem | pd.DataFrame | str | Path = "digits",
    optimizer: Any = "adam",
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | str | None = None,
    schedule: str = "constant",
    seed: int = 1,
    save: str | Path | None = None,
    data_dir: str | Path | None = None,
    tracking_uri: str | None = None,
    experiment: str | None = None,
    json: bool = False,
    verbose: bool = True,
    **table: Any,
) -> Run:
    """Train once, without tuning, and log the run.

    Args:
        problem: A `Problem`, a built-in problem's name, `file.py:name`, or a table's path or
            DataFrame.
        optimizer: A name, a call such as `"adam(learning_rate=0.01)"`, a class, an instance,
            or a function that makes an optimizer.
        epochs: The problem's own by default.
        steps: How many batches to train on, in place of `epochs`.
        batch_size: A number or `"full"`. The problem's own by default.
        schedule: A schedule's name.
        seed: Decides the first weights and the order of the batches.
        save: A `.keras` file to write the model to.
        data_dir: A folder with Fashion-MNIST's IDX files.
        tracking_uri: MLflow's default store by default.
        experiment: MLflow's experiment. By default, MLflow's own choice, or else `kopt/<problem>`.
        json: Whether to print the run's scores as one JSON object.
        verbose: Whether to show the problem's notes and the device.
        **table
    """
    trial = Trial("final", whole_number("seed", seed, 0, 2**31 - 1), {})
    path = check_writable(save, [".keras"]) if save else None
    problem = loading.load(problem, data_dir, **table).lasting(epochs, steps).on_one_split()
    question = planning.Question(optimizer, batch_size, schedule)
    trainer, (contender, *others) = planning.prepare(problem, question, "train")
    if others or contender.spec.ranges:
        raise KoptError("`train` takes one optimizer and tunes nothing. Use `compare` for more.")
    kinds = Machines().kinds()
    if verbose:
        terminal.show_start(problem.notes, kinds)

    # A key that no other run has, since this one is never reused.
    key, store = uuid.uuid4().hex[:16], Client(tracking_uri)
    place = store.experiment(problem.name or "custom", store.chosen_experiment(experiment))
    archive.close_half_written(store, place)
    study = planning.new_study(trainer, key, {key: contender})
    storage = Spooled(MlflowStorage(store, place, study, key), Path(files.FOLDER))

    result, code = (
        trainer.run(contender, trial, path),
        contender.code({}, contender.steps if path else None),
    )
    run = storage.add(Run(key, contender.entry(key), trial, result, code))
    if json:
        terminal.print_run_json(run)
    return run
