"""Telling kopt's optimizers about their model and their `fit`.

Keras has no hook for that, so importing kopt wraps `compile` and `fit`. Both wrappers leave a model
alone unless its optimizer is kopt's or has kopt's options. The first only notes, for the lab,
whether it was given an optimizer at all.
"""

import copy
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from . import wrappers
from .backend import keras_internals as internals
from .callbacks import AveragedWeights, needs_averaged_weights
from .optimizer import Optimizer
from .options import refreshes_batch_norm

Method = Callable[..., Any]
_on_the_default: "weakref.WeakValueDictionary[int, keras.Model]" = weakref.WeakValueDictionary()


def chosen_optimizer(model: keras.Model) -> Any:
    """None if `compile` was given none, and fell back on Keras's default."""
    return None if id(model) in _on_the_default else model.optimizer


class _RateKeeper(keras.callbacks.Callback):
    """Fits schedules to this `fit`, and warns of a rate that stays at 0."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        super().__init__()
        self._optimizers, self._is_first_batch = optimizers, False
        self._began_at_zero: list[Optimizer] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # At every epoch, since only then is it known where `BackupAndRestore` resumes.
        self._is_first_batch, batches = True, self.params.get("steps") or 0
        for optimizer in self._optimizers:
            optimizer._fit_schedule(epoch * batches, self.params.get("epochs", 0) * batches)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # By now, other callbacks have set the epoch's rate.
        if self._is_first_batch:
            self._is_first_batch = False
            self._began_at_zero = [x for x in self._optimizers if _rests(x, ahead=1)]
            for optimizer in self._began_at_zero:
                if optimizer._is_scheduled:
                    warnings.warn(optimizer._stuck_message(), stacklevel=1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for optimizer in self._optimizers:
            # A number that another callback moves may be 0 for a moment at either end.
            is_suspect = optimizer._is_scheduled or optimizer in self._began_at_zero
            if is_suspect and _rests(optimizer, ahead=-1):
                warnings.warn(optimizer._stuck_message(), stacklevel=1)


def _rests(optimizer: Optimizer, ahead: int) -> bool:
    if not optimizer._is_scheduled:
        return optimizer._rate_as_typed() == 0
    if not optimizer._may_rest():
        return False
    update = max(0, int(ops.convert_to_numpy(optimizer.iterations)) + ahead)
    return float(optimizer._rate_at(update)) == 0 and bool(optimizer._rests_at(update))


class _BetweenFits:
    """Holds the step that `fit` compiled, and watches the rate if `train_on_batch` uses it."""

    def __init__(self, step: Method, optimizers: list[Optimizer]) -> None:
        self.step, self._optimizers = step, optimizers

    def __call__(self, *args: Any) -> Any:
        for optimizer in self._optimizers:
            optimizer._watch_rate()
        return self.step(*args)


def _bind(model: keras.Model) -> list[Optimizer]:
    optimizers = wrappers.optimizers_of(model)
    for optimizer in optimizers:
        optimizer.bind(model)
    return optimizers


def _wrap_compile(original: Method) -> Method:
    @functools.wraps(original)
    def compile(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        result = original(model, *args, **kwargs)
        _on_the_default.pop(id(model), None)
        if not args and "optimizer" not in kwargs:
            _on_the_default[id(model)] = model
        is_kopts = _bind(model) and wrappers.within(model.optimizer, model.trainable_variables)
        if is_kopts and wrappers.take_over(model.optimizer):
            # Keras would save the optimizer without the wrapper that `compile` gave it.
            internals.record_optimizer(model, model.optimizer)
        return result

    return compile


def _callbacks(arguments: dict[str, Any], optimizers: list[Optimizer]) -> Any:
    """The user's, after kopt's, so that all of them see the averaged weights."""
    given: Any = arguments.get("callbacks")
    is_list = isinstance(given, keras.callbacks.CallbackList)
    theirs = given.callbacks if is_list else keras.tree.flatten(given or [])
    ours: list[keras.callbacks.Callback] = [_RateKeeper(optimizers)]
    if needs_averaged_weights(arguments["self"]):
        own = [x for x in theirs if isinstance(x, AveragedWeights)]
        theirs = [x for x in theirs if x not in own]
        ours.append(copy.copy(own[0]) if own else AveragedWeights())
        ours[-1]._join(arguments, theirs)
    if not is_list:
        return ours + theirs
    for callback in ours:
        callback.set_model(arguments["self"])
        callback.set_params(given.params or {})
    extended = copy.copy(given)
    extended.callbacks = ours + theirs
    return extended


def _wrap_fit(original: Method) -> Method:
    @functools.wraps(original)
    def fit(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        # MLflow's autolog may stand between two of these wrappers.
        optimizers = _bind(model)
        is_ours = optimizers or refreshes_batch_norm(getattr(model, "optimizer", None))
        if not is_ours or any(x._is_in_fit for x in optimizers):
            return original(model, *args, **kwargs)
        call = inspect.signature(original).bind(model, *args, **kwargs)
        callbacks = call.arguments["callbacks"] = _callbacks(call.arguments, optimizers)
        if isinstance(model.train_function, _BetweenFits):
            model.train_function = model.train_function.step
        try:
            for optimizer in optimizers:
                optimizer._is_in_fit = True
                optimizer._settings.on_change()
            return original(*call.args, **call.kwargs)
        except KeyboardInterrupt:
            # Whoever stops a `fit` by hand goes on to use the model.
            for callback in getattr(callbacks, "callbacks", callbacks):
                if isinstance(callback, AveragedWeights):
                    callback._leave_training()
            raise
        finally:
            for optimizer in optimizers:
                optimizer._is_in_fit = False
            if model.train_function and any(x._is_scheduled for x in optimizers):
                model.train_function = _BetweenFits(model.train_function, optimizers)

    return fit


def install() -> None:
    """Each method is wrapped where it is defined, so that Keras doesn't take it for overridden."""
    for name, wrap in (("compile", _wrap_compile), ("fit", _wrap_fit)):
        for owner in keras.Model.__mro__:
            if name in vars(owner) and owner.__module__.startswith("keras."):
                setattr(owner, name, wrap(vars(owner)[name]))
