"""Hashes of all that decides a trial's result. Where kopt can't tell, they are random."""

import contextlib
import functools
import importlib.metadata
import inspect
import platform
import re
import uuid
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from . import graphs
from .contenders import Contender
from .problems.splits import hash_arrays
from .trainer import Trainer
from .trials import digest

_HERE = Path(__file__).parent


@functools.cache
def _of_kopt() -> str:
    package = Path(inspect.getfile(importlib.import_module("kopt.optimizer"))).parent
    files = sorted({*package.rglob("*.py"), *_HERE.rglob("*.py")})
    sources = [file.read_text("utf-8") for file in files]
    return digest(sources, keras.__version__, tf.__version__, platform.machine())


def _unknown() -> str:
    return uuid.uuid4().hex[:16]


def of_problem(trainer: Trainer) -> str | None:
    """The data, the first weights, and the graphs of a training and an evaluation step."""
    problem, model = trainer.problem, trainer.model
    steps = [graphs.fingerprint(step, model.variables) for step in trainer.traced_steps]
    if None in steps:
        return None
    data = [
        split and split.fingerprint for split in (problem.train, problem.validation, problem.test)
    ]
    # Names decide routing and exclusions. Keras numbers them by how many layers it has made.
    paths = [re.sub(r"_\d+(?=/|$)", "", v.path) for v in model.trainable_variables]
    weights = hash_arrays(x.numpy() for x in trainer.first_values(0))
    return digest(_of_kopt(), data, steps, paths, weights, trainer.loss_scaling)


def of_contender(contender: Contender, trainer: Trainer) -> str:
    recipe = contender.recipe
    settings = [
        contender.name,
        contender.batch_size,
        contender.schedule,
        contender.hyperparameters({}),
    ]
    if not (recipe.is_users or callable(recipe.given.get("learning_rate"))):
        return digest(settings)
    sources = []
    for kind in (*recipe.kind.__mro__, *(recipe.inner.kind.__mro__ if recipe.inner else ())):
        with contextlib.suppress(OSError, TypeError):
            sources.append(inspect.getsource(kind))
    try:
        traced = _traced_update(recipe.make({}), trainer.model.trainable_variables)
    except Exception:
        # The contender's first trial meets the same error, and reports it.
        traced = None
    return digest(settings, sources, traced) if traced else _unknown()


def _traced_update(optimizer: Any, variables: list[Any]) -> str | None:
    optimizer.build(variables)
    update = tf.function(lambda gradients: optimizer.apply(gradients, variables), autograph=False)
    traced = update.get_concrete_function([tf.TensorSpec(v.shape, v.dtype) for v in variables])
    return graphs.fingerprint(traced, variables)
