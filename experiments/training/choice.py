"""The rule that picks a runner. It looks at no clock, so it always picks alike."""

import keras

from kopt.backend import backend

from ..problems import callbacks
from ..problems.streams import is_loader
from .fit import FitRunner
from .runner import Runner
from .setup import Setup


def _needs_fit(setup: Setup) -> str | None:
    """Why no compiled runner will do."""
    model, problem = setup.model, setup.problem
    splits = [x for x in (problem.train, problem.validation, problem.test) if x]
    streams = [x.open(0) for x in splits if x.is_stream]
    own_callbacks = callbacks.made(problem.callbacks, many_trials=not setup.once)
    reasons = {
        "the backend": backend.name not in ("tensorflow", "jax"),
        "run_eagerly": model.run_eagerly,
        "a callback": not all(map(callbacks.acts_between_epochs, own_callbacks)),
        "a DataLoader": any(map(is_loader, streams)),
        "the model's own fit": _overrides(model, "fit", "evaluate", "make_train_function"),
        "replicas": setup.replicas > 1 or keras.distribution.distribution() is not None,
        "other optimizers": setup.others,
    }
    if backend.name == "jax":
        reasons |= {
            "a stream": streams,
            "groups of unequal size": setup.is_uneven,
            "jit_compile=False": not model.jit_compile,
        }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _overrides(model: keras.Model, *methods: str) -> bool:
    own = [x for x in type(model).__mro__ if not x.__module__.startswith("keras.")]
    return any(name in vars(owner) for owner in own for name in methods)


def choose(setup: Setup) -> tuple[Runner, str | None]:
    """The runner, and the reason if that is plain `fit`."""
    if reason := _needs_fit(setup):
        return FitRunner(setup), reason
    if backend.name == "tensorflow":
        from .tensorflow.runner import TensorFlowRunner

        return TensorFlowRunner(setup), None
    from .jax import JaxRunner

    runner = JaxRunner(setup)
    return (FitRunner(setup), "convolutions on a CPU") if runner.has_slow_loop else (runner, None)
