"""Hashes of the values that decide a trial's result, and what of the user's they can't cover."""

import contextlib
import functools
import importlib.metadata
import math
from pathlib import Path
from typing import Any

import keras
from keras import ops

import kopt
from kopt import backend
from kopt.backend.keras_internals import all_layers, excluded_variables
from kopt.integration.hooks import refuses_xla
from kopt.integration.wrappers import inner_optimizer
from kopt.model.roles import declaration_of

from ..contenders.composed import FunctionSpec
from ..contenders.contender import Contender
from ..contenders.parsing import options_of
from ..errors import OutOfTimeError
from ..problems.problem import Problem
from ..problems.splits import hash_arrays
from ..records import Identity, Trial, digest
from ..seeding import ODD_SEED, untouched_random_state
from . import configs
from .backend import devices, keras_settings
from .trainer import Trainer


@functools.cache
def _of_libraries() -> str:
    """kopt counts by its source, since a checkout changes without a new version."""
    homes = Path(kopt.__file__).parent, Path(__file__).parents[1]
    sources = [x.read_text("utf-8") for home in homes for x in sorted(home.rglob("*.py"))]
    versions = [devices.versions()[f"version.{name}"] for name in ("keras", backend.name, "numpy")]
    return digest(sources, versions, importlib.metadata.version("scikit-learn"))


def _of_data(problem: Problem, deadline: float) -> Identity:
    splits = problem.train, problem.validation, problem.test, problem.stopping
    batches = problem.train.batch_count(problem.batch_size)
    epochs = math.ceil(problem.steps / batches) if problem.steps else problem.epochs
    try:
        # A validation stream may change between passes too, so two are hashed.
        data = [
            x.fingerprint(epochs if x is problem.train else 2, deadline) if x else ""
            for x in splits
        ]
    except OutOfTimeError:
        return Identity("", "a stream that the budget left no time to read")
    if pool := problem.pool:
        data += [pool.source, hash_arrays([pool.resampler.units])]
    unproven = "a stream that comes out differently each time" if None in data else None
    return Identity(digest(data, problem.evaluation_batch_size("full")), unproven)


def _of_weights(trainer: Trainer) -> Identity:
    if not trainer.follows_the_seed:
        return Identity("", "first weights that don't follow the seed")
    first = (x for seed in (0, ODD_SEED) for x in trainer.first_values(seed))
    return Identity(hash_arrays(map(ops.convert_to_numpy, first)))


def _names(model: keras.Model) -> list[str]:
    """The layers' and variables' names, which decide what a pattern selects."""
    layers = [(x.name, type(x).__name__) for x in all_layers(model)]
    chosen = ["" if configs.is_automatic(name, kind) else name for name, kind in layers]
    return chosen + [v.name.rstrip("0123456789").removesuffix("_") for v in model.weights]


def _of_shared_model(trainer: Trainer) -> Identity:
    """What optimizers are told about the model, and what is logged of it."""
    shared, variables = trainer.runner.shared, trainer.model.trainable_variables
    spared = {*map(id, excluded_variables(inner_optimizer(shared.compiled), variables))}
    excluded = [id(v) in spared for v in variables]
    roles = [declaration_of(v) for v in variables]
    names = _names(trainer.model), [x.name for x in trainer.metrics]
    return Identity(
        digest(
            trainer.runner.name,
            refuses_xla(trainer.model),
            shared.loss_scaling,
            excluded,
            roles,
            names,
        )
    )


@untouched_random_state()
def of_problem(trainer: Trainer, deadline: float = math.inf) -> Identity:
    """All that the trials of every contender depend on."""
    parts = [
        trainer.runner.identity(),
        configs.of_callbacks(trainer.runner.shared.new_callbacks()),
        _of_data(trainer.problem, deadline),
        _of_weights(trainer),
        _of_shared_model(trainer),
    ]
    values = digest(
        _of_libraries(), keras_settings.current(), devices.precision(), [x.digest for x in parts]
    )
    return Identity(values, next((x.unproven for x in parts if x.unproven), None))


def _of_optimizer(optimizer: Any) -> Identity:
    found = configs.of_optimizer(optimizer)
    return Identity(digest(found.digest, options_of(optimizer)), found.unproven)


@untouched_random_state()
def of_contender(trainer: Trainer, contender: Contender) -> Identity:
    found = _of_optimizer(contender.spec.make({}))
    traced = trainer.runner.trace_optimizer(contender) if found.unproven else None
    settings = contender.name, contender.batch_size, contender.schedule
    return Identity(digest(settings, found.digest, traced), None if traced else found.unproven)


def of_trial(contender: Contender, trial: Trial) -> str:
    """A user's function may make something else of each rate that it is given."""
    made = None
    if isinstance(contender.spec, FunctionSpec):
        # If it fails, so will the trial, which reports why.
        with contextlib.suppress(Exception):
            made = _of_optimizer(contender.spec.make(contender.arguments(trial.tuned))).digest
    return digest(contender.steps, trial.phase, trial.seed, trial.tuned, trial.steps, made)
