"""Hashes of all that decides a trial's result. Where kopt can't tell, they are random."""

import functools
import uuid
from pathlib import Path

from keras import ops

import kopt
from kopt.backend import backend
from kopt.backend.keras_internals import exclusions, variable_key
from kopt.wrappers import inner_optimizer

from ..contenders.contender import Contender
from ..problems import callbacks
from ..problems.splits import hash_arrays
from ..records import digest
from ..seeding import ODD_SEED, untouched_random_state
from . import contents, probes
from .trainer import Trainer


def training_code() -> list[Path]:
    """Every file of the optimizers, and of the parts of the lab that a result depends on."""
    package, lab = Path(kopt.__file__).parent, Path(__file__).parents[1]
    files = [x for x in package.rglob("*.py") if not x.is_relative_to(lab)] + [*lab.glob("*.py")]
    for folder in ("training", "contenders", "problems"):
        files += (lab / folder).rglob("*.py")
    return sorted(files)


@functools.cache
def _of_kopt() -> str:
    sources = [file.read_text("utf-8") for file in training_code()]
    versions = [probes.versions()[f"version.{name}"] for name in ("keras", backend.name)]
    return digest(sources, versions)


def unique() -> str:
    return uuid.uuid4().hex[:16]


@untouched_random_state()
def of_problem(trainer: Trainer, epochs: int) -> str | None:
    """The data, the first weights, the callbacks, and what the model's steps compute."""
    problem, setup = trainer.problem, trainer.runner.setup
    steps, hooks = trainer.runner.describe_steps(), contents.of(callbacks.made(problem.callbacks))
    if steps is None or hooks is None:
        return None
    splits = problem.train, problem.validation, problem.test, problem.stopping
    # One that is evaluated after each epoch may change from the first pass to the second, too.
    data = [x and x.fingerprint(epochs if x is problem.train else 2) for x in splits]
    if pool := problem.pool:
        data += [pool.source, hash_arrays([pool.resampler.units])]
    variables, compiled = trainer.model.trainable_variables, inner_optimizer(setup.compiled)
    # Names decide routing and exclusions, and what is logged.
    names = [contents.unnumbered(v.path) for v in variables] + [x.name for x in trainer.metrics]
    spared = exclusions(compiled)[1]
    excluded = [
        i for i, v in enumerate(variables) if spared and variable_key(compiled, v) in spared
    ]
    first = (x for seed in (0, ODD_SEED) for x in trainer.first_values(seed))
    weights = hash_arrays(map(ops.convert_to_numpy, first))
    training = [trainer.runner.name, steps, setup.loss_scaling, hooks, excluded]
    return digest(_of_kopt(), data, training, names, weights)


def of_contender(contender: Contender) -> str:
    spec, hyperparameters = contender.spec, contender.hyperparameters({})
    settings = [contender.name, contender.batch_size, contender.schedule, spec.options]
    if not (spec.is_users or spec.has_schedule):
        return digest(settings, hyperparameters)
    code = contents.of(spec)
    return digest(settings, code) if code else unique()
