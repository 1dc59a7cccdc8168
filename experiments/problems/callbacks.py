"""A problem's callbacks, and what they need of a trial."""

from collections.abc import Callable
from typing import Any, TypeAlias

import keras
from keras import callbacks

from ..errors import KoptError, describe

Callback: TypeAlias = keras.callbacks.Callback
RATE_SETTERS = (callbacks.ReduceLROnPlateau, callbacks.LearningRateScheduler)
_BETWEEN_EPOCHS = (callbacks.EarlyStopping, callbacks.TerminateOnNaN, *RATE_SETTERS)
WRITERS = {
    callbacks.ModelCheckpoint: "filepath",
    callbacks.CSVLogger: "filename",
    callbacks.TensorBoard: "log_dir",
}
"""Keras's callbacks that write, and the attribute that says where."""
_BACKUPS = (callbacks.BackupAndRestore, callbacks.OrbaxCheckpoint)


def made(make: Callable[[], Any] | None) -> list[Callback]:
    """New callbacks, as for the user's own `fit`."""
    try:
        found = [x for x in keras.tree.flatten(make() if make else []) if x is not None]
    except Exception as error:
        raise KoptError(f"Calling `callbacks` failed. {describe(error)}") from error
    if strays := [x for x in found if not isinstance(x, callbacks.Callback)]:
        raise KoptError(f"`callbacks` must return Keras callbacks. Received: {strays[0]!r}")
    return found


def for_comparison(make: Callable[[], Any] | None) -> list[Callback]:
    """New callbacks without backups, and without writers unless another may read their files."""
    found = [x for x in made(make) if not isinstance(x, _BACKUPS)]
    others = [x for x in found if type(x) not in WRITERS]
    return others if all(map(acts_between_epochs, others)) else found


def acts_between_epochs(callback: Callback) -> bool:
    """Whether a compiled runner can call it, since it only acts between epochs."""
    return type(callback) in _BETWEEN_EPOCHS


def may_watch_validation(callback: Callback) -> bool:
    if type(callback) in _BETWEEN_EPOCHS:
        return getattr(callback, "monitor", "").startswith("val_")
    return True
