"""The rule that picks a runner. It looks at no clock, so it always picks alike."""

from collections.abc import Callable

import keras
import numpy as np

from kopt import backend

from ...errors import KoptError
from ...problems import callbacks
from ...problems.streams import Stream, is_loader
from ...seeding import seed_all
from .. import configs
from ..backend import operations
from ..shared_model import SharedModel
from .fit import FitRunner
from .runner import EpochRunner, Runner

_OWN_LOOP = ("fit", "evaluate", "make_train_function", "make_test_function")


def _needs_fit(shared: SharedModel) -> str | None:
    """Why no compiled runner will do."""
    model, problem = shared.model, shared.problem
    splits = [x for x in (problem.train, problem.validation, problem.test) if x]
    streams = [x.open(0) for x in splits if isinstance(x, Stream)]
    reasons = {
        "the backend": backend.name not in ("tensorflow", "jax"),
        "run_eagerly": model.run_eagerly,
        "a callback": not all(map(callbacks.acts_between_epochs, shared.new_callbacks())),
        "a DataLoader": any(map(is_loader, streams)),
        "the model's own fit": _overrides(model, *_OWN_LOOP),
        "replicas": shared.is_distributed,
        "other optimizers": shared.others,
        "a limit in keras.config": keras.config.max_epochs() or keras.config.max_steps_per_epoch(),
    }
    if backend.name == "jax":
        reasons |= {
            "a stream": streams,
            "groups of unequal size": shared.is_uneven,
            "jit_compile=False": not model.jit_compile,
        }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _overrides(model: keras.Model, *methods: str) -> bool:
    own = [x for x in type(model).__mro__ if not x.__module__.startswith("keras.")]
    return any(name in vars(owner) for owner in own for name in methods)


def _compiled_runner(shared: SharedModel) -> EpochRunner:
    if backend.name == "tensorflow":
        from .tensorflow.runner import TensorFlowRunner

        return TensorFlowRunner(shared)
    from .jax import JaxRunner

    return JaxRunner(shared)


def _agrees(runner: Runner, reference: FitRunner) -> bool:
    """Whether both give the same numbers, twice, since a metric may keep state through a reset."""
    problem, first = runner.shared.problem, operations.copies(runner.variables)
    split, size = problem.validation, problem.evaluation_batch_size("full")
    if not isinstance(split, Stream):
        split = split.take(np.arange(min(split.examples, 2 * size + 1)), "validation")
    rows = []
    for each in (runner, reference):
        each.load(first)
        seed_all(0)
        rows.append([each.evaluate(split, size) for _ in range(2)])
    runner.load(first)
    return all(
        ours.keys() == theirs.keys()
        and np.allclose([ours[x] for x in theirs], [*theirs.values()], 1e-4, 1e-7, equal_nan=True)
        for ours, theirs in zip(*rows, strict=True)
    )


def choose(new_model: Callable[[], SharedModel]) -> tuple[Runner, str | None]:
    """The runner, and the reason if that is plain `fit`."""
    shared = new_model()
    if reason := _needs_fit(shared):
        return FitRunner(shared), reason
    try:
        runner = _compiled_runner(shared)
        if runner.has_slow_loop:
            return FitRunner(shared), "convolutions on a CPU"
        if not configs.users_code(shared.model.metrics) or _agrees(runner, FitRunner(new_model())):
            return runner, None
        reason = "a metric that only `evaluate` gets right"
    except KoptError:
        raise
    except Exception:
        # If the model itself is at fault, `fit` says so in its own words.
        reason = "a step or metric that can't be traced"
    return FitRunner(new_model()), reason
