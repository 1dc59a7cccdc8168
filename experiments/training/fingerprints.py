"""Hashes of all that decides a trial's result. Where kopt can't tell, they are random."""

import contextlib
import functools
import inspect
import platform
import re
import uuid
from pathlib import Path

from keras import ops

import kopt
from kopt.backend import backend

from ..contenders.contender import Contender
from ..problems.splits import hash_arrays
from ..records import digest
from . import probes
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
    return digest(sources, versions, platform.machine())


def unique() -> str:
    return uuid.uuid4().hex[:16]


def of_problem(trainer: Trainer) -> str | None:
    """The data, the first weights, and what a training and an evaluation step compute."""
    if (steps := trainer.runner.describe_steps()) is None:
        return None
    splits = trainer.problem.train, trainer.problem.validation, trainer.problem.test
    data = [split and split.fingerprint for split in splits]
    if pool := trainer.problem.pool:
        data += [pool.source, hash_arrays([pool.resampler.units])]
    # Names decide routing and exclusions. Keras numbers them by how many layers it has made.
    paths = [re.sub(r"_\d+(?=/|$)", "", v.path) for v in trainer.model.trainable_variables]
    weights = hash_arrays(map(ops.convert_to_numpy, trainer.first_values(0)))
    return digest(_of_kopt(), data, steps, paths, weights)


def of_contender(contender: Contender, trainer: Trainer) -> str:
    spec, hyperparameters = contender.spec, contender.hyperparameters({})
    settings = [contender.name, contender.batch_size, contender.schedule, hyperparameters]
    if not (spec.is_users or spec.has_schedule):
        return digest(settings)
    sources = []
    for kind in (*spec.kind.__mro__, *(spec.inner.kind.__mro__ if spec.inner else ())):
        with contextlib.suppress(OSError, TypeError):
            sources.append(inspect.getsource(kind))
    try:
        traced = trainer.runner.describe_update(spec)
    except Exception:
        # The contender's first trial meets the same error, and reports it.
        traced = None
    return digest(settings, sources, traced) if traced else unique()
