"""A problem's callbacks, and what they need of a trial."""

import dis
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeAlias

import keras
from keras import callbacks

from ..errors import KoptError, describe
from ..userfiles import is_library

Callback: TypeAlias = keras.callbacks.Callback
_RATE_SETTERS = (callbacks.ReduceLROnPlateau, callbacks.LearningRateScheduler)
_BETWEEN_EPOCHS = (callbacks.EarlyStopping, callbacks.TerminateOnNaN, *_RATE_SETTERS)
WRITERS = {
    callbacks.ModelCheckpoint: "filepath",
    callbacks.CSVLogger: "filename",
    callbacks.TensorBoard: "log_dir",
}
"""Keras's callbacks that write, and the attribute that says where."""
_BACKUPS = (callbacks.BackupAndRestore, callbacks.OrbaxCheckpoint)


def made(make: Callable[[], Any] | None) -> list[Callback]:
    """New ones, as for the user's own `fit`."""
    try:
        found = [x for x in keras.tree.flatten(make() if make else []) if x is not None]
    except Exception as error:
        raise KoptError(f"Calling `callbacks` failed. {describe(error)}") from error
    if strays := [x for x in found if not isinstance(x, callbacks.Callback)]:
        raise KoptError(f"`callbacks` must return Keras callbacks. Received: {strays[0]!r}")
    return found


def for_comparison(make: Callable[[], Any] | None) -> list[Callback]:
    """Without backups, and without writers unless another callback may read what they wrote."""
    found = [x for x in made(make) if not isinstance(x, _BACKUPS)]
    others = [x for x in found if type(x) not in WRITERS]
    return others if all(map(acts_between_epochs, others)) else found


def acts_between_epochs(callback: Callback) -> bool:
    """Whether it is known to need nothing that only `fit` itself can give it."""
    return type(callback) in _BETWEEN_EPOCHS


def may_watch_validation(callback: Callback) -> bool:
    if type(callback) in _BETWEEN_EPOCHS:
        return getattr(callback, "monitor", "").startswith("val_")
    return True


def sets_rate(callback: Callback) -> bool:
    return isinstance(callback, _RATE_SETTERS) or any(map(_assigns_rate, _code_of(callback)))


def _code_of(callback: Callback) -> Iterator[CodeType]:
    """That of its own methods, and of the functions that it holds, as a `LambdaCallback` does."""
    owners = [callback, *(x for x in type(callback).__mro__ if not is_library(x.__module__))]
    return (x.__code__ for owner in owners for x in vars(owner).values() if hasattr(x, "__code__"))


def _assigns_rate(code: CodeType) -> bool:
    stored = {x.argval for x in dis.get_instructions(code) if x.opname == "STORE_ATTR"}
    mentioned = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
    setters = {"assign", "setattr", "set_value"}
    return "learning_rate" in stored or ("learning_rate" in mentioned and bool(mentioned & setters))
