"""Keeping a comparison's callbacks away from the files of the user's own training."""

import contextlib
import fnmatch
import functools
import glob
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras

from ..errors import KoptError
from ..problems.callbacks import WRITERS, Callback, acts_between_epochs

# Patterns for the user's paths that the running trial's callbacks have been turned away from.
_diverted: list[str] = []


@functools.cache
def _watch_for_reads() -> None:
    """A callback that opened such a path would get the user's old file, and not the trial's."""

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if _diverted and event == "open" and isinstance(arguments[0], str | os.PathLike):
            path = os.path.abspath(arguments[0])  # noqa: PTH100
            if any(fnmatch.fnmatch(path, pattern) for pattern in _diverted):
                raise KoptError(
                    f"A callback of yours opens {arguments[0]}, but in a comparison Keras's "
                    "callbacks write that file to a scratch folder. Take the path from the "
                    "callback that writes it, or use `self.model.load_weights`."
                )

    sys.addaudithook(refuse)


def _mirrored(path: Any, folder: Path) -> Path:
    whole = Path(os.path.abspath(path))  # noqa: PTH100
    return whole if whole.is_relative_to(folder) else folder / whole.relative_to(whole.anchor)


def _writable(path: Any, folder: Path) -> str:
    mirror = _mirrored(path, folder)
    mirror.parent.mkdir(parents=True, exist_ok=True)
    return str(mirror)


def _readable(path: Any, folder: Path) -> Any:
    mirror = _mirrored(path, folder)
    return str(mirror) if mirror.exists() else path


def _rerouted(method: Any, route: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda filepath, *args, **kwargs: method(route(filepath), *args, **kwargs)


@contextlib.contextmanager
def diverted(model: keras.Model, callbacks: list[Callback]) -> Iterator[None]:
    """What Keras's callbacks write, and what the model saves, goes to a temporary folder."""
    if all(map(acts_between_epochs, callbacks)):
        yield
        return
    with contextlib.ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        writable, readable = (functools.partial(x, folder=folder) for x in (_writable, _readable))
        routes = dict.fromkeys(("save", "save_weights", "export"), writable)
        for name, route in (routes | {"load_weights": readable}).items():
            vars(model)[name] = _rerouted(getattr(model, name), route)
            undo.callback(vars(model).pop, name)
        undo.callback(_diverted.clear)
        for callback in callbacks:
            for name in (x for kind, x in WRITERS.items() if isinstance(callback, kind)):
                path = getattr(callback, name)
                undo.callback(setattr, callback, name, path)
                setattr(callback, name, writable(path))
                # A checkpoint's path may have fields, such as {epoch}.
                _diverted.append(re.sub(r"{.*?}", "*", glob.escape(os.path.abspath(path))))  # noqa: PTH100
                _watch_for_reads()
        yield
